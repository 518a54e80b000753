"""Passes one request to a replica, and its response back, as they are."""

import asyncio
import contextlib
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import Scope, Send

from jaxmm_serving.connections import ChunkWriter
from jaxmm_serving.delivery import LAG_SECONDS, LEAST_RATE
from jaxmm_serving.replicas.exchange import (
    Exchange,
    Forwarded,
    RawHeaders,
    ReplicaLostError,
    exchange,
)
from jaxmm_serving.reporting.record import RequestRecord

# These describe one connection, and the front has two.
_HOP_HEADERS = (b"connection", b"keep-alive", b"te", b"transfer-encoding", b"upgrade")
_NOT_SENT_ON = (*_HOP_HEADERS, b"content-length", b"expect", b"x-forwarded-for")
_NOT_SENT_BACK = (*_HOP_HEADERS, b"date", b"server")  # uvicorn adds the front's own


async def relay(socket: Path, scope: Scope, body: bytes | bytearray, send: Send) -> None:
    """It raises ReplicaLostError only while the client has been sent nothing.

    After that it leaves the response unfinished, and the server closes the client's connection.
    """
    state = scope["state"]
    record: RequestRecord = state["record"]
    record.is_logged = True
    has_begun = False
    try:
        async with exchange(socket, forwarded(scope, body)) as response:
            has_begun = True
            with contextlib.suppress(TimeoutError):
                await _relay_response(response, send, state.get("chunk_writer"))
    except ReplicaLostError:
        record.is_logged = False
        if not has_begun:
            raise
        record.cut_short_by = "error"


def forwarded(scope: Scope, body: bytes | bytearray) -> Forwarded:
    headers = _without(scope["headers"], _NOT_SENT_ON)
    if scope.get("client"):  # for the log
        headers.append((b"x-forwarded-for", scope["client"][0].encode("latin-1")))
    query = scope["query_string"]
    target = scope["raw_path"] + (b"?" + query if query else b"")
    return Forwarded(target, scope["method"], headers, body)


async def _relay_response(response: Exchange, send: Send, shortcut: ChunkWriter | None) -> None:
    """A slow reader holds up the replica's writes, and has as long as a lone server gives it."""
    sent_back = _without(response.headers, _NOT_SENT_BACK)
    await send({"type": "http.response.start", "status": response.status, "headers": sent_back})
    headers = Headers(raw=list(response.headers))
    if headers.get("transfer-encoding") != "chunked":
        shortcut = None
    seconds_left = LAG_SECONDS + int(headers.get("content-length", 0)) / LEAST_RATE
    loop = asyncio.get_running_loop()
    while not response.has_ended:
        data = await response.read()
        if shortcut and shortcut.is_ready and not response.has_ended:
            shortcut.write(data)
            continue
        due = loop.time() + seconds_left
        async with asyncio.timeout_at(due):
            more = not response.has_ended
            await send({"type": "http.response.body", "body": data, "more_body": more})
        seconds_left = due - loop.time()


def _without(headers: RawHeaders, names: tuple[bytes, ...]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name not in names]
