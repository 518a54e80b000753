"""Sends a reply, whole or as events, and ends the work for it if its client leaves."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from jaxmm.chat.nesting import has_many_values
from jaxmm.errors import JaxmmError
from jaxmm.reply import Reply, join
from jaxmm_serving.errors import CLIENT_LEFT, error_body, error_response
from jaxmm_serving.json_encoding import encode_in_chunks
from jaxmm_serving.outbox import Outbox, Ping, Write
from jaxmm_serving.reply_memory import ReplyMemory, piece_bytes
from jaxmm_serving.reporting.record import RequestRecord
from jaxmm_serving.service import Bursts, Service

LAG_SECONDS = 60  # the most that a stream waits for its reader in all, while tokens pile up
LEAST_RATE = 2**16  # bytes a second; a whole reply's reader may fall behind it by LAG_SECONDS
_SMALL_BYTES = 2**19  # a reply that holds no more is built on the event loop
# One thread: more would only take the GIL from the event loop more often.
_LARGE_REPLIES = ThreadPoolExecutor(1, "jaxmm-large-replies")

type Json = dict[str, Any]


def json_response(content: Json) -> Response:
    """A response in ASCII, since text that a client or a model wrote may not be valid Unicode."""
    return Response(json.dumps(content), media_type="application/json")


def event(data: Json, prefix: str = "data: ") -> str:
    """One server-sent event."""
    return f"{prefix}{json.dumps(data)}\n\n"


def named_event(data: Json) -> str:
    """One that is named after its `type`."""
    return event(data, f"event: {data['type']}\ndata: ")


def comment() -> str:
    """A line that readers of server-sent events skip."""
    return ": ping\n\n"


async def send_result(service: Service, work: Coroutine[Any, Any, Json]) -> Response:
    """Responds with the JSON that `work` returns."""

    async def respond() -> Response:
        content = await work
        if has_many_values(content):
            return await _build_on_thread(lambda: content, service.reply_memory)
        return json_response(content)

    return await while_connected(respond(), service.receive) or Response(status_code=CLIENT_LEFT)


async def collect(bursts: Bursts, memory: ReplyMemory) -> list[Reply]:
    collected = []
    async with contextlib.aclosing(bursts):
        async for pieces in bursts:
            memory.add(sum(map(piece_bytes, pieces)))
            collected += pieces
    return collected


async def send_whole(
    service: Service, bursts: Bursts, write: Callable[[list[Reply]], Json]
) -> Response:
    """Joins the pieces into one reply a choice, and responds with what `write` makes of those."""
    memory = service.reply_memory

    async def respond() -> Response:
        collected = await collect(bursts, memory)

        def build() -> Json:
            replies = join(collected)
            collected.clear()
            return write(replies)

        if memory.size > _SMALL_BYTES:
            return await _build_on_thread(build, memory)
        return json_response(build())

    return await while_connected(respond(), service.receive) or Response(status_code=CLIENT_LEFT)


async def send_stream(
    service: Service,
    bursts: Bursts,
    write: Write,
    ending: Callable[[], Iterable[str]] = tuple,
    last_event: str = "",
    error_event: Callable[[Json], str] = event,
    ping: Ping = comment,
) -> Response:
    """Responds with the events that `write` makes of the pieces, and then those of `ending`.

    `last_event` closes the stream, even after an error. `ping` fills a silence.
    The headers wait for the first burst, so that a refusal gets a status of its own.
    """

    async def first_burst() -> list[Reply]:
        return await anext(bursts)

    first = await while_connected(first_burst(), service.receive)
    if first is None:
        return Response(status_code=CLIENT_LEFT)

    async def fill(outbox: Outbox, record: RequestRecord) -> None:
        record.cut_short_by = "abort"  # unless it reaches its end
        errors: list[JaxmmError] = []
        try:
            if first:
                outbox.add(first)
            outbox.keep_alive(ping, is_overdue=not first)
            async for pieces in bursts:
                outbox.add(pieces)
        except JaxmmError as error:
            errors.append(error)
            await bursts.aclose()
        try:
            await outbox.drain()
        except JaxmmError as error:
            errors.append(error)
        record.cut_short_by = "error" if errors else None
        if errors:
            body = error_body(error_response(errors[0]).status_code, str(errors[0]))
            await outbox.end_with(error_event(body) + last_event)
        else:
            await outbox.end_with("".join(ending()) + last_event)

    async def send_events(scope: Scope, send: Send) -> None:
        async with asyncio.timeout(None) as deadline:
            shortcut = scope["state"].get("chunk_writer")
            outbox = Outbox(send, shortcut, write, service.reply_memory, deadline, LAG_SECONDS)
            with contextlib.closing(outbox):
                await fill(outbox, scope["state"]["record"])

    return _EventStream(send_events, bursts)


async def _build_on_thread(build: Callable[[], Json], memory: ReplyMemory) -> Response:
    def encode() -> list[bytes]:
        chunks = []
        for chunk in encode_in_chunks(build()):
            memory.add(len(chunk))
            chunks.append(chunk)
        return chunks

    chunks = await asyncio.get_running_loop().run_in_executor(_LARGE_REPLIES, encode)
    response = _LargeResponse(chunks)
    memory.add(response.size - memory.size)  # only the text is left
    return response


class _LargeResponse(Response):
    """Sends a chunk at a time, so that its memory stays counted until the client has read it."""

    def __init__(self, chunks: list[bytes]) -> None:
        self.size = sum(map(len, chunks))
        super().__init__(headers={"Content-Length": str(self.size)}, media_type="application/json")
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(TimeoutError):  # the server then closes the connection
            async with asyncio.timeout(LAG_SECONDS + self.size / LEAST_RATE):
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
                for chunk in self._chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                await send({"type": "http.response.body"})


class _EventStream(Response):
    """Ends the request as soon as its client leaves. Starlette leaves that to the collector."""

    media_type = "text/event-stream"

    def __init__(
        self, send_events: Callable[[Scope, Send], Coroutine[Any, Any, None]], bursts: Bursts
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._send_events = send_events
        self._bursts = bursts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await self._send_events(scope, send)

        async with contextlib.aclosing(self._bursts):
            with contextlib.suppress(TimeoutError):  # the server then closes the connection
                await while_connected(respond(), receive)


async def while_connected[T](work: Coroutine[Any, Any, T], receive: Receive) -> T | None:
    """The work's result, or None if the client left first, which cancels the work."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.create_task(work)
    watching = asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.wait([working, watching])
    return None if working.cancelled() else working.result()
