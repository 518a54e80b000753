"""The bytes that pass between the front and a replica, which here is a bare socket."""

import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from jaxmm_serving.replicas import relay as relay_module
from jaxmm_serving.replicas.exchange import ReplicaLostError
from jaxmm_serving.replicas.relay import relay

BODY = b'{"b": 1.10, "a": null, "a": "\\u00e9 \xff"}' + b" " * 2**20
HEADERS = [(b"host", b"site"), (b"x-odd", b"\xff\x01"), (b"x-odd", b"again")]
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


def pass_on(response, seconds_a_write=0):
    """Returns what the replica read, and the messages for the client."""
    read, sent = [], []

    async def replica(reader, writer):
        read.extend([await reader.readuntil(b"\r\n\r\n"), await reader.readexactly(len(BODY))])
        with suppress(ConnectionError):
            for piece in response:
                writer.write(piece)
                await writer.drain()
                await asyncio.sleep(0)
        writer.close()

    async def send(message):
        await asyncio.sleep(seconds_a_write)
        sent.append(message)

    async def run(socket):
        scope = {"method": "POST", "raw_path": b"//a%2Fb", "query_string": b"c=%20"}
        scope["state"] = {"record": SimpleNamespace()}
        scope["headers"] = [*HEADERS, (b"transfer-encoding", b"chunked")]
        async with await asyncio.start_unix_server(replica, socket):
            await relay(socket, scope, BODY, send)

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(Path(folder, "0")))
    return read, sent


def test_a_request_and_its_response_pass_byte_for_byte():
    answer = b"HTTP/1.1 429 Busy\r\nretry-after: 1\r\ncontent-length: 3\r\n\r\n\x00\xffa"
    (head, body), (start, end) = pass_on([answer])
    assert body == BODY
    assert head == (
        b"POST //a%%2Fb?c=%%20 HTTP/1.1\r\nhost: site\r\nx-odd: \xff\x01\r\nx-odd: again\r\n"
        b"content-length: %d\r\n\r\n" % len(BODY)
    )
    assert start["status"] == 429
    assert start["headers"] == [(b"retry-after", b"1"), (b"content-length", b"3")]
    assert (end["body"], end["more_body"]) == (b"\x00\xffa", False)


def test_a_replica_that_ends_is_reported_only_while_another_could_still_answer():
    with pytest.raises(ReplicaLostError):
        pass_on([b"HTTP/1.1 200"])
    _, (_, piece) = pass_on([CHUNKED, b"2\r\nab\r\n"])
    assert (piece["body"], piece["more_body"]) == (b"ab", True)  # so it never looks complete


def test_a_reader_that_keeps_a_stream_waiting_is_dropped(monkeypatch):
    monkeypatch.setattr(relay_module, "LAG_SECONDS", 0.1)
    chunks = [b"10000\r\n" + bytes(2**16) + b"\r\n"] * 400
    _, (_, *pieces) = pass_on([CHUNKED, *chunks, b"0\r\n\r\n"], seconds_a_write=0.01)
    assert len(pieces) <= 10 and all(piece["more_body"] for piece in pieces)
