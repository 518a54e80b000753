"""`--scheduling-policy priority`, from a call to its reply."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxmm import LLM, OverloadedError, RequestError, SamplingParams
from jaxmm.intake.backlog import Backlog, Claim
from jaxmm.intake.lane import Lane
from jaxmm.intake.sender import Sender
from jaxmm.isolation.turns import Turns
from tests.support import SMALL, TINY, assert_same, noise, user, wait_until

GREEDY = SamplingParams(max_tokens=40, temperature=0, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def llm():
    with LLM(TINY, **SMALL, scheduling_policy="priority") as llm:
        yield llm


@pytest.mark.slow
def test_urgent_requests_overtake_a_backlog_whose_replies_are_unchanged(llm, tiny_llm):
    backlog = [user(f"Page {n}", {"url": noise(9, 9, n), "detail": "low"}) for n in range(40)]
    with ThreadPoolExecutor(1) as pool:
        answering = pool.submit(llm.chat, backlog, GREEDY, priority=1)
        wait_until(lambda: llm.stats.waiting > 8)
        urgent = [llm.chat(user(f"Now {n}"), SamplingParams(max_tokens=2)) for n in range(3)]
        assert not answering.done()
        replies = answering.result()
    assert all(reply.token_ids for reply in urgent) and llm.stats.preemptions > 0
    for reply, alone in zip(replies, tiny_llm.chat(backlog, GREEDY), strict=True):
        assert_same(reply, alone)


@pytest.mark.slow
def test_a_list_may_have_a_priority_for_each_prompt(llm):
    prompts = [user(f"Say {n}") for n in range(9)]
    pieces = llm.stream(prompts, SamplingParams(max_tokens=1), priority=[*range(9, 0, -1)])
    assert [piece.index for piece in pieces] == [*reversed(range(9))]


@pytest.mark.parametrize(
    ("priority", "message"),
    [(1, "scheduling_policy"), (0.5, "whole number"), (True, "whole number"), ([0, 0], "each")],
)
def test_a_priority_that_cannot_be_honoured_is_refused(tiny_llm, priority, message):
    with pytest.raises(RequestError, match=message):
        tiny_llm.chat(user("Hi"), priority=priority)


def test_the_urgent_get_the_next_thread_and_one_that_left_takes_none():
    lane, order = Lane(1, "test"), []

    async def main():
        all_queued = threading.Event()
        tasks = {"gate": asyncio.create_task(lane.run(Sender("gate"), all_queued.wait, 60))}
        for name, priority in {"late": 3, "a": 0, "left": -2, "b": 0, "urgent": -1}.items():
            tasks[name] = asyncio.create_task(lane.run(Sender(name, priority), order.append, name))
        await asyncio.sleep(0)
        tasks.pop("left").cancel()
        all_queued.set()
        await asyncio.gather(*tasks.values())

    asyncio.run(main())
    lane.close()
    assert order == ["urgent", "a", "b", "late"]


def test_an_urgent_document_gets_the_next_turn():
    turns, order = Turns(at_once=1, long_jobs=1), []

    def work(priority):
        with turns.taking(lambda: False, priority):
            order.append(priority)

    with ThreadPoolExecutor(2) as pool, turns.taking(lambda: False):
        for count, priority in enumerate((0, -1), 1):
            pool.submit(work, priority)
            wait_until(lambda count=count: len(turns._waiting) + len(order) >= count)
    assert order == [-1, 0]


def test_a_backlog_that_fills_the_queue_leaves_room_for_the_urgent():
    backlog = Backlog(800, has_priorities=True)
    Claim(backlog, priority=9).add(10)  # a straggler lends the backlog no urgency
    Claim(backlog).add(690)
    with pytest.raises(OverloadedError):
        Claim(backlog).add(1)
    Claim(backlog, priority=-1).add(100)
    with pytest.raises(OverloadedError):
        Claim(backlog, priority=-1).add(1)


def test_urgent_requests_may_fill_more_than_their_reserve():
    backlog = Backlog(800, has_priorities=True)
    backlog.change("list", 560, priority=1)
    backlog.change("urgent", 240, priority=0)
    with pytest.raises(OverloadedError):
        backlog.change("another", 1, priority=0)


def test_a_lone_list_and_urgent_requests_do_not_refuse_each_other():
    backlog = Backlog(800, has_priorities=True)
    backlog.change("list", 800, priority=1)
    backlog.change("urgent", 50, priority=0)
    backlog.change("list", 10, priority=1)
    with pytest.raises(OverloadedError):
        backlog.change("another list", 1, priority=1)


def test_spare_threads_are_for_the_more_urgent_alone():
    lane, order = Lane(1, "test", for_urgent=1), []

    async def main():
        may_end = threading.Event()
        long = asyncio.create_task(lane.run(Sender("long"), may_end.wait, 60))
        equal = asyncio.create_task(lane.run(Sender("equal"), order.append, "equal"))
        await asyncio.create_task(lane.run(Sender("urgent", -1), order.append, "urgent"))
        assert order == ["urgent"]
        may_end.set()
        await asyncio.gather(long, equal)

    asyncio.run(main())
    lane.close()
    assert order == ["urgent", "equal"]
