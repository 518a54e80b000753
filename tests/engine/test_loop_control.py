"""Loop control through the whole engine: with overlapped steps, drafts and preemption."""

import json
import re
from dataclasses import replace

import pytest

from jaxmm import SamplingParams
from jaxmm.engine.step import Stepper
from tests.engine.test_speculation import NGRAM, forcing, from_known
from tests.support import TINY, is_idle, start_tight, wait_until

REFERENCE = json.loads((TINY / "ngrams.json").read_text())
PROMPT = REFERENCE["none"]["prompt_ids"]
GREEDY = SamplingParams(max_tokens=80, temperature=0, ignore_eos=True)
LOOPING = replace(GREEDY, **REFERENCE["none"]["options"])
DETECTION = {"min_pattern_size": 2, "max_pattern_size": 5, "min_count": 8}


@pytest.fixture(scope="module")
def llm():
    with start_tight(TINY, speculative_config=NGRAM) as started:
        yield started


def no_drafts(request, count):
    return []


@pytest.mark.parametrize("error_rate", [None, 0, 0.3])
def test_bans_match_transformers_with_drafts_and_preemption(llm, error_rate):
    cases = list(REFERENCE.values())
    texts = [PROMPT + case["token_ids"] for case in cases]
    assert len(set(map(tuple, texts))) == len(cases)
    # The first text has no ban, so the model would accept its drafts up to and past a banned token.
    guess = no_drafts if error_rate is None else from_known(texts, error_rate)
    before = llm.stats
    with forcing(llm, guess):
        params = [replace(GREEDY, **case["options"]) for case in cases]
        replies = llm.generate([PROMPT] * len(cases), params)
    assert [PROMPT + reply.token_ids for reply in replies] == texts
    assert llm.stats.preemptions > before.preemptions
    assert llm.stats.compilations_after_ready == before.compilations_after_ready


@pytest.mark.parametrize("size", [12, 13, 14, 15])
def test_a_request_has_drafts_until_they_could_pass_a_ban(llm, size):
    """Every draft is the token that the model wants most, so it is right unless it is banned."""
    params = replace(GREEDY, max_tokens=size + 1, logit_bias={7: 100, 8: 50})
    before = llm.stats.accepted_tokens
    with forcing(llm, lambda request, count: [7] * count):
        [reply] = llm.generate("a", replace(params, no_repeat_ngram_size=size))
    assert reply.token_ids == [7] * size + [8]
    assert llm.stats.accepted_tokens > before


def test_detection_ends_at_the_loops_last_token_with_drafts_and_preemption(llm):
    whole = REFERENCE["none"]["token_ids"]
    end = re.search(rb"(.{2,5}?)\1{7}", bytes(whole)).end()
    before = llm.stats
    for guess in (no_drafts, from_known([PROMPT + whole], 0), from_known([PROMPT + whole], 0.3)):
        with forcing(llm, guess):
            params = replace(LOOPING, repetition_detection=DETECTION, n=6)
            [reply] = llm.generate([PROMPT], params)
        endings = [(choice.token_ids, choice.finish_reason) for choice in reply.choices]
        assert endings == [(whole[:end], "repetition")] * 6
    assert llm.stats.accepted_tokens > before.accepted_tokens
    assert llm.stats.preemptions > before.preemptions


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"allowed_token_ids": list(b"xyz")}, "xyz"),
        ({"allowed_token_ids": [*b"xyz", 256], "min_tokens": 9}, "xyz"),
        ({"structured_outputs": {"regex": "xyzxyz"}}, "xyz"),
        ({"allowed_token_ids": list(b"a"), "prompt_logprobs": 0}, ""),
    ],
)
def test_a_reply_ends_when_every_token_is_banned(llm, options, text):
    [reply] = llm.generate("ab", SamplingParams(no_repeat_ngram_size=1, **options))
    assert sorted(reply.token_ids) == sorted(reply.text.encode()) == list(text.encode())
    assert reply.finish_reason == "repetition"
    assert bool(reply.prompt_logprobs) == ("prompt_logprobs" in options)
    wait_until(lambda: is_idle(llm))


@pytest.fixture
def unread(monkeypatch):
    """For each step: was the one before still unread at its forward pass, and at its sampler?"""
    steps = []
    find_bans = Stepper._find_bans

    def watch(stepper, step):
        at_forward_pass = stepper._in_flight is not None
        bans = find_bans(stepper, step)
        if step.decodes:
            steps.append((at_forward_pass, stepper._in_flight is not None))
        return bans

    monkeypatch.setattr(Stepper, "_find_bans", watch)
    return steps


@pytest.mark.parametrize(
    "neighbour",
    [
        {"repetition_detection": DETECTION},
        {"no_repeat_ngram_size": 60},
        {"vllm_xargs": {"no_repeat_ngram_size": 100}},
        {"vllm_xargs": {"ngram_size": 50, "window_size": 90}},
    ],
    ids=str,
)
def test_steps_overlap_wholly_beside_detection_and_bans_that_are_not_near(
    tiny_llm, unread, neighbour
):
    tiny_llm.generate([PROMPT] * 2, [LOOPING, replace(LOOPING, **neighbour)])
    assert len(unread) >= 79 and set(unread) == {(True, True)}


def test_a_ban_that_is_near_delays_only_the_sampler_and_only_while_it_runs(tiny_llm, unread):
    banning = replace(LOOPING, max_tokens=20, no_repeat_ngram_size=2)
    plain, _ = tiny_llm.generate([PROMPT] * 2, [LOOPING, banning])
    assert plain.token_ids == REFERENCE["none"]["token_ids"]
    assert set(unread) == {(True, True), (True, False)} and set(unread[25:]) == {(True, True)}
