"""Accepts connections while there are files for them, and closes those that send no request.

uvicorn has no public way to do either, so pyproject.toml stops at the version that is tested.
"""

import asyncio
import json
import logging
import math
import socket
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from itertools import islice
from typing import Any

import h11
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.h11_impl import H11Protocol

from jaxmm_serving.errors import error_body

logger = logging.getLogger("jaxmm")

_HEADER_SECONDS = 30
_CROWDED_SECONDS = 2  # how long a connection may go without a request while others wait for room
_DRAIN_BODY_SECONDS = 10  # how long a body may go on arriving once the server is stopping
_DRAIN_FLUSH_SECONDS = 60  # how long the end of a reply may then stay unsent
_RETRY_SECONDS = 0.02
_WARNING_SECONDS = 60  # between two warnings
_BATCH = 128  # connections accepted or closed in one turn of the event loop


class Acceptor:
    """At its limit it leaves new connections in the kernel's queue.

    The event loops' own acceptors go on until files run out. Then uvloop closes connections with
    no reply, and requests in progress cannot open a file.
    """

    def __init__(
        self, listener: socket.socket, limit: int, connect: Callable[[], "Connection"]
    ) -> None:
        self.open: set[Connection] = set()
        self.idle_since: dict[Connection, float] = {}  # those with no request, oldest first
        self._listener = listener
        self._limit = limit
        self._connect = connect
        self._opening: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._warned_at = -math.inf

    @property
    def is_full(self) -> bool:
        return len(self.open) >= self._limit

    def start(self) -> None:
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    async def stop(self) -> None:
        if self._retry:
            self._retry.cancel()
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._listener.close()
        await asyncio.gather(*self._opening)

    def _accept(self) -> None:
        if self.is_full:
            self._make_room(f"All {self._limit:,} connections are in use")
            return
        for _ in range(min(_BATCH, self._limit - len(self.open))):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._make_room(f"A connection cannot be accepted ({error.strerror})")
                return
            connection = self._connect()
            self.open.add(connection)
            task = asyncio.create_task(self._open(connection, accepted))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: "Connection", accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted)
        except OSError:  # the client has already left
            accepted.close()
            self.open.discard(connection)

    def _make_room(self, cause: str) -> None:
        now = time.monotonic()
        if now - self._warned_at > _WARNING_SECONDS:
            self._warned_at = now
            logger.warning(
                f"{cause}. New ones wait, and idle ones are closed. The limit of open files "
                "(ulimit -Hn) and --max-queued-requests set how many there can be."
            )
        for connection, since in list(islice(self.idle_since.items(), _BATCH)):
            if now - since > _CROWDED_SECONDS:
                connection.dismiss(429, "The server is out of connections. Try again shortly.")
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._listener.fileno())
        self._retry = loop.call_later(_RETRY_SECONDS, self.start)


class ChunkWriter:
    """Writes part of a chunked reply straight to the socket, once its headers have gone.

    The way through each middleware and h11 costs several times as much.
    """

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport = transport
        self._flow = flow

    @property
    def is_ready(self) -> bool:
        return not (self._flow.write_paused or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        if data:  # an empty chunk would end the reply
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))


class Connection(H11Protocol):
    """uvicorn's protocol, with the deadlines that it lacks. h11 also bounds the headers' size."""

    def __init__(self, acceptor: Acceptor, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._acceptor = acceptor
        self._header_timer: asyncio.TimerHandle | None = None
        self.app = partial(self._offer_chunk_writer, self.app)

    async def _offer_chunk_writer(self, app: Any, scope: Any, receive: Any, send: Any) -> None:
        if scope["http_version"] == "1.1":  # 1.0 has no chunks
            scope["state"]["chunk_writer"] = ChunkWriter(self.transport, self.flow)
        await app(scope, receive, send)

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._acceptor.idle_since[self] = time.monotonic()
        self._expect_headers()

    def data_received(self, data: bytes) -> None:
        had_request = self._has_request
        super().data_received(data)
        if not self._has_request:
            self._expect_headers()  # also bounds the rest of a body that was refused
        elif not had_request:
            self._stop_waiting()
            # Closing with a body unread could reset the connection and lose the reply.
            if self._acceptor.is_full and not self.cycle.more_body:
                closing = (b"connection", b"close")
                self.cycle.default_headers = [*self.cycle.default_headers, closing]

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._has_request and self in self._acceptor.open:
            self._acceptor.idle_since[self] = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        self._acceptor.open.discard(self)
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(_DRAIN_BODY_SECONDS, self._drain)

    def dismiss(self, status: int, message: str) -> None:
        """Closes the connection. A client that may be waiting for a reply is told why."""
        self._stop_waiting()
        if self.transport.is_closing():
            return
        has_begun = self.cycle is None or self.conn.trailing_data[0] or self._has_request
        if has_begun and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            self.transport.write(_raw_response(status, message))
        self.transport.close()

    def _expect_headers(self) -> None:
        if self._header_timer is None:
            message = f"The request's headers took over {_HEADER_SECONDS} s."
            self._header_timer = self.loop.call_later(_HEADER_SECONDS, self.dismiss, 408, message)

    def _stop_waiting(self) -> None:
        self._acceptor.idle_since.pop(self, None)
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None

    def _drain(self) -> None:
        """Only the engine's work may keep a stopping server waiting for long."""
        if self._has_request and self.cycle.more_body:
            self.dismiss(408, "The server is stopping, and the body has not arrived.")
        if self.transport.is_closing():
            self.loop.call_later(_DRAIN_FLUSH_SECONDS, self.transport.abort)
        else:
            self.loop.call_later(_DRAIN_BODY_SECONDS, self._drain)


def _raw_response(status: int, message: str) -> bytes:
    body = json.dumps(error_body(status, message))
    head = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        "content-type: application/json",
        f"content-length: {len(body)}",
        "retry-after: 1",
        "connection: close",
    ]
    return "\r\n".join([*head, "", body]).encode()
