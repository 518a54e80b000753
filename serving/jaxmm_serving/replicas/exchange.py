"""One HTTP request to a replica, and its response.

It uses h11, as the server does, so any header that the front accepts goes on byte for byte.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import h11

from jaxmm.common.units import MIB

_PIECE_BYTES = MIB // 4  # read or written at once

type RawHeaders = Sequence[tuple[bytes, bytes]]


class ReplicaLostError(Exception):
    """The replica could not be reached, or closed the connection before its response ended."""


class Forwarded(NamedTuple):
    target: bytes  # the path and the query
    method: str = "GET"
    headers: RawHeaders = ()  # without those that give the body's length
    body: bytes | bytearray = b""


class Exchange:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.status = 0
        self.headers: RawHeaders = ()
        self.has_ended = False
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.CLIENT)

    async def begin(self, request: Forwarded) -> None:
        """Sends the request, and waits for the response's status and headers."""
        headers = [*request.headers, (b"content-length", b"%d" % len(request.body))]
        if all(name != b"host" for name, _ in headers):
            headers.append((b"host", b"localhost"))
        head = h11.Request(method=request.method, target=request.target, headers=headers)
        await self._send(self._http.send(head))
        for start in range(0, len(request.body), _PIECE_BYTES):
            await self._send(request.body[start : start + _PIECE_BYTES])
        while not isinstance(response := self._http.next_event(), h11.Response):
            await self._receive()
        self.status = response.status_code
        self.headers = list(response.headers)

    async def read(self) -> bytes:
        """All of the body that has arrived. It waits for some, unless the body ends."""
        pieces: list[bytes | bytearray] = []
        while not self.has_ended:
            event = self._http.next_event()
            if isinstance(event, h11.Data):
                pieces.append(event.data)
            elif isinstance(event, h11.EndOfMessage):
                self.has_ended = True
            elif pieces:
                break
            else:
                await self._receive()
        return b"".join(pieces)

    async def read_all(self) -> bytes:
        body = b""
        while not self.has_ended:
            body += await self.read()
        return body

    async def _send(self, data: bytes | bytearray) -> None:
        if self._writer.is_closing():  # uvloop would raise a RuntimeError
            raise ConnectionResetError
        self._writer.write(data)
        await self._writer.drain()

    async def _receive(self) -> None:
        self._http.receive_data(await self._reader.read(_PIECE_BYTES))


@asynccontextmanager
async def exchange(socket: Path, request: Forwarded) -> AsyncIterator[Exchange]:
    """Leaving the block closes the connection, so the replica ends any work that is left."""
    try:
        reader, writer = await asyncio.open_unix_connection(str(socket))
        try:
            response = Exchange(reader, writer)
            await response.begin(request)
            yield response
        finally:
            writer.transport.abort()
    except (OSError, h11.RemoteProtocolError) as error:
        raise ReplicaLostError from error


async def get(socket: Path, path: bytes, seconds: float) -> bytes | None:
    """The body, if the replica answers with a 200 in time."""
    try:
        async with asyncio.timeout(seconds), exchange(socket, Forwarded(path)) as response:
            body = await response.read_all()
            return body if response.status == 200 else None
    except (ReplicaLostError, TimeoutError):
        return None
