"""One call harms neither another call, nor its own finished replies."""

import asyncio
import inspect
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxmm import LLM, AsyncLLM, EngineError, RawPrompt, RequestError, SamplingParams
from jaxmm.intake.job_builder import JobBuilder
from jaxmm.intake.lane import Lane
from jaxmm.intake.sender import Sender
from jaxmm.media.picture import Picture
from jaxmm.outputs.job import Job
from jaxmm.params import PromptOptions
from tests.support import SMALL, TINY, assert_same, encoded, is_idle, noise, user, wait_until

SHORT = SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True)
CUT_SHORT = user(encoded(noise(99, 99), "JPEG")[:-128])  # its header is whole


OF_A_CALL = "return_exceptions", "use_tqdm", "lora_request", "priority"


def pictures(count):
    return [user(f"Say {i}", {"url": noise(9, 9, i), "detail": "low"}) for i in range(count)]


def test_calls_take_turns_on_the_worker_threads():
    lane, order = Lane(1, "test"), []

    async def main():
        all_queued = threading.Event()
        tasks = [asyncio.create_task(lane.run(Sender("gate"), all_queued.wait, 60))]
        for name in ("a1", "a2", "a3", "b1", "b2", "c1"):
            tasks.append(asyncio.create_task(lane.run(Sender(name[0]), order.append, name)))
        await asyncio.sleep(0)
        all_queued.set()
        await asyncio.gather(*tasks)

    asyncio.run(main())
    lane.close()
    assert order == ["a1", "b1", "c1", "a2", "b2", "a3"]


@pytest.mark.parametrize("shape", ["choices", "list"])
def test_two_tokens_do_not_wait_for_a_long_call(tiny_llm, shape):
    params = SamplingParams(max_tokens=40, ignore_eos=True, n=128 if shape == "choices" else 1)
    prompts = RawPrompt("a") if shape == "choices" else [RawPrompt("a")] * 1024
    long_call = tiny_llm.stream(prompts, params)
    next(long_call)
    tiny_llm.chat(user("Hi"), SHORT)
    assert tiny_llm.stats.waiting > 64
    long_call.close()
    wait_until(lambda: is_idle(tiny_llm))


def test_requests_that_wait_for_a_grammar_hold_up_no_plain_one(tiny_llm, monkeypatch):
    build = JobBuilder.build
    waiting, compiled = threading.Event(), threading.Event()

    def build_slowly(builder, conversation, params, *others):
        if params.structured_outputs:
            waiting.set()
            assert compiled.wait(60)
        return build(builder, conversation, params, *others)

    monkeypatch.setattr(JobBuilder, "build", build_slowly)
    bound = SamplingParams(max_tokens=2, structured_outputs={"regex": "[ab]{2}"})
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(tiny_llm.chat, [user("Go")] * 40, bound)
        waiting.wait(60)
        assert len(tiny_llm.chat(user("Hi"), SHORT).token_ids) == 2
        compiled.set()
        assert len(slow.result()) == 40


def test_an_error_in_a_long_list_carries_the_finished_replies(tiny_llm):
    asks = pictures(45)
    with pytest.raises(RequestError, match="conversation 40") as raised:
        tiny_llm.chat([*asks[:40], CUT_SHORT, *asks[40:]], SHORT)
    replies = raised.value.replies
    finished = [number for number, reply in enumerate(replies[:40]) if reply]
    assert len(replies) == 46 and replies[40] is None and len(finished) >= 20
    for number in finished[::7]:
        assert_same(replies[number], tiny_llm.chat(asks[number], SHORT))
    wait_until(lambda: is_idle(tiny_llm))


def test_errors_can_be_returned_in_place(tiny_llm, monkeypatch):
    asks = pictures(50)
    bad = {0: [{"role": "nobody"}], 3: user(b"%PDF"), 7: user("x" * 5000), 45: CUT_SHORT}
    bad |= dict.fromkeys(range(10, 32), CUT_SHORT)  # more than are prepared at once
    given = [bad.get(number, ask) for number, ask in enumerate(asks)]
    given[48] = user("This one fails while it runs")
    doomed_length = len(tiny_llm.tokenize(given[48]))
    accept = Job.accept

    def fail_one(job, *arguments):
        if job.request.prompt_length == doomed_length and not job.request.prompt.images:
            raise RequestError("Its text failed.")
        return accept(job, *arguments)

    monkeypatch.setattr(Job, "accept", fail_one)
    two = SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True, n=2)
    results = tiny_llm.chat(given, two, return_exceptions=True)
    for number, result in enumerate(results):
        if number in bad or number == 48:
            assert isinstance(result, RequestError) and f"conversation {number}." in str(result)
        else:
            assert [choice.index for choice in result.choices] == [0, 1]
    for number in (1, 33, 49):
        assert_same(results[number], tiny_llm.chat(asks[number], SHORT))
    assert isinstance(tiny_llm.chat(CUT_SHORT, SHORT, return_exceptions=True), RequestError)
    wait_until(lambda: is_idle(tiny_llm))


def test_async_calls_return_errors_in_place_too():
    with AsyncLLM(TINY, **SMALL) as llm:
        failed, reply = asyncio.run(
            llm.chat([CUT_SHORT, user("Hi")], SHORT, return_exceptions=True)
        )
        refused, raw = asyncio.run(llm.generate(["a" * 5000, "ab"], SHORT, return_exceptions=True))
    assert "cut short" in str(failed) and len(reply.token_ids) == 2
    assert "context length" in str(refused) and (raw.prompt, len(raw.token_ids)) == ("ab", 2)


def test_both_clients_have_each_method_with_named_keywords():
    def methods(client):
        found = inspect.getmembers(client, inspect.isfunction)
        return {k: list(inspect.signature(v).parameters) for k, v in found if k[0] != "_"}

    assert methods(AsyncLLM) == methods(LLM)
    options = list(inspect.signature(PromptOptions).parameters)
    assert methods(LLM)["tokenize"] == ["self", "messages", *options]
    for name in ("chat", "generate"):
        sampling, *keywords = methods(LLM)[name][2:]
        assert sampling == "sampling_params"
        assert set(keywords) == {*OF_A_CALL, *options}


def test_the_first_bad_conversation_is_named_though_a_later_one_fails_sooner(tiny_llm):
    slow = user(encoded(noise(900, 900), "JPEG")[:-128])
    with pytest.raises(RequestError, match=r"cut short.*conversation 0"):
        tiny_llm.chat([slow, user("x" * 5000)], SHORT)


def test_a_stream_starts_when_it_is_first_read(tiny_llm):
    before = tiny_llm.stats.generated_tokens
    stream = tiny_llm.stream(user("Unread"), SHORT)
    tiny_llm.chat(user("Hi"), SHORT)
    assert tiny_llm.stats.generated_tokens == before + 2
    assert len(list(stream)) == 2


def test_the_plain_client_works_inside_an_event_loop(tiny_llm):
    async def main():
        return tiny_llm.chat(user("Hi"), SHORT)

    assert_same(asyncio.run(main()), tiny_llm.chat(user("Hi"), SHORT))


def test_ctrl_c_aborts_a_call(tiny_llm):
    def interrupt():
        wait_until(lambda: tiny_llm.stats.running)
        os.kill(os.getpid(), signal.SIGINT)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    before = tiny_llm.stats.generated_tokens
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
            thread.submit(interrupt)
            tiny_llm.chat(pictures(40), SamplingParams(ignore_eos=True))
    finally:
        signal.signal(signal.SIGINT, usual)
    wait_until(lambda: is_idle(tiny_llm))
    assert tiny_llm.stats.generated_tokens - before < 2000


def test_closing_fails_calls_that_are_being_prepared_and_ends_their_thread(monkeypatch):
    def loop_threads():
        return {thread for thread in threading.enumerate() if thread.name == "jaxmm-calls"}

    begun, may_end = threading.Semaphore(0), threading.Event()

    def open_slowly(*_):
        begun.release()
        may_end.wait(60)
        raise RequestError("Too late.")

    async def main(llm):
        calls = asyncio.gather(
            llm.tokenize(*pictures(1)),
            llm.chat(pictures(1), SHORT, return_exceptions=True),
            return_exceptions=True,
        )
        for _ in range(2):
            assert await asyncio.to_thread(begun.acquire, timeout=60)
        llm.close()
        return await calls

    earlier = loop_threads()
    with AsyncLLM(TINY, **SMALL) as llm:
        assert len(loop_threads() - earlier) == 1
        monkeypatch.setattr(Picture, "__init__", open_slowly)
        raised, [returned] = asyncio.run(main(llm))
    may_end.set()
    assert all(isinstance(e, EngineError) and "closed" in str(e) for e in (raised, returned))
    wait_until(lambda: not loop_threads() - earlier)


def test_a_request_whose_text_fails_leaves_the_shared_prefix_cached(tiny_llm, monkeypatch):
    ask = user("A prefix that only this test uses. " * 6)

    def fail(*_):
        raise RequestError("Its text failed.")

    with monkeypatch.context() as patch, pytest.raises(RequestError):
        patch.setattr(Job, "accept", fail)
        tiny_llm.chat(ask, SHORT)
    assert tiny_llm.chat(ask, SHORT).cached_tokens >= 192


@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_exits_cleanly():
    script = f"""
import os, sys, pytest
from jaxmm import LLM, EngineError, RawPrompt, SamplingParams

params = SamplingParams(max_tokens=400, ignore_eos=True)
llm = LLM({str(TINY)!r}, **{SMALL})
stream = llm.stream(RawPrompt("a"), params)
next(stream)
if os.fork() == 0:
    for use in (llm.chat, llm.tokenize, lambda _: list(stream)):
        with pytest.raises(EngineError, match="forked"):
            use(RawPrompt("a"))
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
assert len(list(stream)) == 399
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
