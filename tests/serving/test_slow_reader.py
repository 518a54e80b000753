import asyncio
import itertools
import json
import math
from types import SimpleNamespace

import pytest

from jaxmm.errors import OverloadedError, RequestError
from jaxmm.intake.backlog import Backlog
from jaxmm.reply import Reply
from jaxmm_serving import delivery
from jaxmm_serving.reply_memory import ReplyMemory

MIB = 2**20


def stream(send, replies, tokens=math.inf, burst=1):
    """Streams an event for each write, and returns whether its request was ended."""
    ended = []

    async def bursts():
        try:
            for count in itertools.count(0, burst):
                if count >= tokens:
                    return
                await asyncio.sleep(0)
                yield [Reply("x", [token], 1, None) for token in range(count, count + burst)]
        finally:
            ended.append(True)

    def write(pieces):
        return [json.dumps([piece.token_ids[0] for piece in pieces])]

    async def run():
        receive = asyncio.Event().wait
        service = SimpleNamespace(receive=receive, reply_memory=ReplyMemory(replies))
        response = await delivery.send_stream(service, bursts(), write)
        await response({"state": {"record": SimpleNamespace()}}, receive, send)
        return bool(ended)

    return asyncio.run(run())


@pytest.mark.parametrize(("turns", "writes"), [(0, range(100, 201)), (20, range(8, 16))])
def test_a_reader_that_falls_behind_gets_its_pieces_together(turns, writes):
    sent = []

    async def send(message):
        for _ in range(turns):
            await asyncio.sleep(0)
        sent.extend([json.loads(message["body"])] if message.get("body") else [])

    assert stream(send, Backlog(None), tokens=200)
    assert [token for event in sent for token in event] == list(range(200))
    assert len(sent) in writes


def test_a_reader_that_keeps_a_stream_waiting_has_its_request_ended(monkeypatch):
    monkeypatch.setattr(delivery, "LAG_SECONDS", 0.2)
    sent = []

    async def send(message):
        await asyncio.sleep(0.01)  # no single wait is long
        sent.append(message)

    assert stream(send, Backlog(None))
    assert len(sent) <= 20


def test_pieces_that_pile_up_are_counted_and_end_the_stream_with_a_429():
    replies = Backlog(2 * MIB)
    other = ReplyMemory(replies)
    other.add(MIB)
    held = []
    sent = []

    async def send(message):
        for _ in range(50):  # fifty bursts come for each write
            await asyncio.sleep(0)
        held.append(replies.held)
        sent.append(message.get("body", b""))

    assert stream(send, replies, burst=5)
    assert max(held) == 2 * MIB
    assert held[-1] == MIB
    [error] = [body for body in sent if b"error" in body]
    assert json.loads(error.removeprefix(b"data: "))["error"]["code"] == "rate_limit_exceeded"


def test_a_short_reply_always_has_room_and_a_lone_one_has_a_limit():
    replies = Backlog(MIB)
    lone = ReplyMemory(replies)
    lone.add(1024 * MIB)
    with pytest.raises(RequestError, match="Lower n"):
        lone.add(1)
    short = ReplyMemory(replies)
    short.add(200_000)
    with pytest.raises(OverloadedError):
        short.add(200_000)
    lone.release()
    assert replies.held == 0


def test_a_large_reply_that_is_read_too_slowly_is_dropped(monkeypatch):
    monkeypatch.setattr(delivery, "LAG_SECONDS", 0.05)
    sent = []

    async def send(message):
        await asyncio.sleep(0.01)
        sent.append(message)

    asyncio.run(delivery._LargeResponse([b"x"] * 100)({}, None, send))
    assert len(sent) < 10
