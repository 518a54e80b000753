"""Reads each request's body, and refuses early one that is too large or finds the queue full."""

import asyncio
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxmm.common.units import MIB, format_bytes
from jaxmm.errors import OverloadedError
from jaxmm.intake.backlog import Backlog, Claim
from jaxmm_serving.errors import CLIENT_LEFT, error_response
from jaxmm_serving.reply_memory import ReplyMemory

_MAX_VALUES = 2_000_000  # each becomes a Python object, of up to 25 times its text's size
_COPIES = 2  # a body is held as bytes, and again once it is parsed
_VALUE_BYTES = 100  # for a value's object, beside its text
_SMALL_BYTES = MIB // 4
_SMALL_VALUES = 2000
_SILENT_SECONDS = 60
_LEAST_RATE = 4096  # bytes a second; a body may fall behind it by _SILENT_SECONDS
_VALUE_MARKS = (b",", b"[", b"{")  # one of these comes before each value in JSON


class QueueLimits(NamedTuple):
    request_bytes: int = 256 * MIB
    requests: int = 4096
    queued_bytes: int | None = None  # of bodies
    reply_bytes: int | None = None


class Upload:
    """One request's body, and its claim on host memory."""

    def __init__(self, bodies: Backlog) -> None:
        self.data = bytearray()  # emptied once it has been parsed
        self.size = 0
        self.values = 0  # at most
        self.claim = Claim(bodies)

    @property
    def is_small(self) -> bool:
        """Whether work on it is short enough for the event loop."""
        return self.size <= _SMALL_BYTES and self.values <= _SMALL_VALUES

    def count_text(self, parsed_bytes: int) -> None:
        """Claims more if the parsed strings are larger than was assumed."""
        self.claim.add(max(0, parsed_bytes - _COPIES * self.size))


class QueueGuard:
    def __init__(
        self, app: ASGIApp, limits: QueueLimits, bodies: Backlog, replies: Backlog
    ) -> None:
        self._app = app
        self._limits = limits
        self._bodies = bodies
        self._replies = replies
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Health and metrics must answer however full the queue is. Only /tokens reads a GET's body.
        if scope["type"] != "http" or (scope["method"] != "POST" and scope["path"] != "/tokens"):
            return await self._app(scope, receive, send)
        upload = Upload(self._bodies)
        reply_memory = ReplyMemory(self._replies)
        scope["state"].update(upload=upload, reply_memory=reply_memory)
        self._requests += 1
        try:
            try:
                await self._read(scope, receive, upload)
            except (HTTPException, OverloadedError) as error:
                return await error_response(error)(scope, receive, send)
            unread = [{"type": "http.request", "body": upload.data}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, replay, send)
        finally:
            self._requests -= 1
            upload.data = bytearray()  # an idle connection keeps its last request's scope
            upload.claim.release()
            reply_memory.release()

    async def _read(self, scope: Scope, receive: Receive, upload: Upload) -> None:
        if self._requests > self._limits.requests:
            raise OverloadedError(
                f"The queue is at its limit of {self._limits.requests:,} requests "
                "(--max-queued-requests). Try again shortly."
            )
        stated = Headers(scope=scope).get("content-length", "")
        if stated.isdecimal():
            self._check(size=int(stated), values=0)
        loop = asyncio.get_running_loop()
        began = loop.time()
        last_chunk_at = began
        try:
            async with asyncio.timeout(_SILENT_SECONDS) as deadline:
                async for chunk in Request(scope, receive).stream():
                    values = sum(chunk.count(mark) for mark in _VALUE_MARKS)
                    upload.size += len(chunk)
                    upload.values += values
                    self._check(upload.size, upload.values)
                    upload.claim.add(_COPIES * len(chunk) + _VALUE_BYTES * values)
                    upload.data += chunk
                    last_chunk_at = loop.time()
                    due_at = began + upload.size / _LEAST_RATE
                    deadline.reschedule(min(last_chunk_at, due_at) + _SILENT_SECONDS)
        except TimeoutError:
            if last_chunk_at <= began + upload.size / _LEAST_RATE or upload.size == 0:
                raise HTTPException(408, f"The body stopped for {_SILENT_SECONDS} s.") from None
            message = f"The body came at under {_LEAST_RATE:,} bytes a second."
            raise HTTPException(408, message) from None
        except ClientDisconnect:
            raise HTTPException(CLIENT_LEFT, "The client left.") from None

    def _check(self, size: int, values: int) -> None:
        if size > self._limits.request_bytes:
            limit = format_bytes(self._limits.request_bytes)
            raise HTTPException(
                413, f"The body is over the limit of {limit} (--max-request-bytes)."
            )
        if values > _MAX_VALUES:
            raise HTTPException(
                413, f"The body has over {_MAX_VALUES:,} commas and opening brackets."
            )
