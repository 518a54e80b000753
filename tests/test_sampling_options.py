"""Penalties, biases, choices and formats through the whole engine."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from jaxmm import LLM, EngineError, RawPrompt, RequestError, SamplingParams
from jaxmm.outputs.job import Job
from tests.support import DATA, HOUSE, SMALL, TINY, is_idle, noise, tiny_copy, user, wait_until

GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
END = 256
REFERENCE = json.loads((DATA / "tiny-idefics3/penalties.json").read_text())


@pytest.mark.parametrize("pages", [None, pytest.param(3, marks=pytest.mark.slow)])
def test_penalties_match_transformers_also_when_batched_and_preempted(tiny_llm, pages):
    cases = list(REFERENCE.values()) * 2
    prompts = [RawPrompt(case["prompt_ids"]) for case in cases]
    params = [replace(GREEDY, **case["options"]) for case in cases]
    if pages:
        pool = pages * tiny_llm.plan.kv_cache_bytes * 64 // tiny_llm.plan.kv_cache_tokens
        with LLM(TINY, **SMALL, kv_cache_memory_bytes=pool, max_model_len=128) as llm:
            replies = llm.chat(prompts, params)
            assert llm.stats.preemptions
    else:
        replies = tiny_llm.chat(prompts, params)
    assert [reply.token_ids for reply in replies] == [case["token_ids"] for case in cases]
    assert len({tuple(reply.token_ids) for reply in replies}) == len(REFERENCE)


def test_defaults_come_from_the_generation_config(tmp_path):
    case, folder = REFERENCE["repetition"], tiny_copy(tmp_path)
    config = {"top_k": 1, "max_new_tokens": 30, **case["options"]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    with LLM(folder, **SMALL) as llm:
        prompt, params = RawPrompt(case["prompt_ids"]), SamplingParams(ignore_eos=True)
        assert llm.chat(prompt, params).token_ids == case["token_ids"][:30]
        plain = llm.chat(prompt, replace(params, repetition_penalty=1, max_tokens=40))
        assert plain.token_ids == REFERENCE["plain"]["token_ids"]


@pytest.mark.parametrize("least", [0, 1, 5])
def test_min_tokens_holds_back_the_end_and_no_longer(tiny_llm, least):
    params = SamplingParams(min_tokens=least, logit_bias={END: 100, 65: 80}, stop_token_ids=[65])
    reply = tiny_llm.chat(user("Hi"), replace(params, temperature=0, logprobs=0))
    assert reply.token_ids.index(END) == least and 65 not in reply.token_ids
    assert reply.logprobs[-1].logprob < -0.1  # the model's own, without the bias


def test_choices_differ_repeat_with_a_seed_and_encode_their_image_once(tiny_llm):
    before, messages = tiny_llm.stats.encoded_images, user(noise(150, 150, 41), "Say")
    params = SamplingParams(n=6, max_tokens=8, seed=5, temperature=2)
    reply = tiny_llm.chat(messages, params)
    assert tiny_llm.stats.encoded_images == before + 1
    assert [choice.index for choice in reply.choices] == list(range(6))
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 6
    assert reply.token_ids == tiny_llm.chat(messages, replace(params, n=1)).token_ids
    _, again = tiny_llm.chat([user("Beside"), messages], [replace(params, n=2), params])
    assert [c.token_ids for c in again.choices] == [c.token_ids for c in reply.choices]


def test_a_full_batch_with_the_costliest_options_needs_no_new_program(tiny_llm):
    params = SamplingParams(
        n=tiny_llm.plan.max_num_seqs,
        max_tokens=5,
        min_tokens=5,
        logprobs=20,
        top_k=9,
        top_p=0.9,
        min_p=0.01,
        frequency_penalty=1,
        logit_bias=dict.fromkeys(range(256), 1),
        structured_outputs={"regex": "[a-z]+"},
    )
    before = tiny_llm.stats.compilations_after_ready
    choices = tiny_llm.chat(user(HOUSE), params).choices
    assert len(choices) == params.n
    for choice in choices:
        assert re.fullmatch("[a-z]{5}", choice.text) and len(choice.logprobs) == 5
        for entry in choice.logprobs:
            assert len(entry.top) == 20 and np.all(np.diff([top.logprob for top in entry.top]) <= 0)
    assert tiny_llm.stats.compilations_after_ready == before


def test_a_grammar_changes_nothing_for_its_neighbours(tiny_llm):
    free = replace(GREEDY, temperature=1, seed=1)
    bound = [replace(free, structured_outputs={"regex": rf"(\d[a-f]){{{n}}}"}) for n in (2, 9, 15)]
    alone = [tiny_llm.chat(user("Go"), params) for params in (free, *bound)]
    together = tiny_llm.chat([user("Go")] * 4, [free, *bound])
    assert [reply.token_ids for reply in together] == [reply.token_ids for reply in alone]
    for reply, params in zip(together[1:], bound, strict=True):
        assert re.fullmatch(params.structured_outputs["regex"], reply.text)
        assert reply.finish_reason == "stop"


@pytest.mark.parametrize("method", ["accept", "banned"])
def test_a_fault_in_one_requests_output_fails_it_alone(tiny_llm, monkeypatch, method):
    params, real = replace(GREEDY, max_tokens=300), getattr(Job, method)
    expected = tiny_llm.chat(user("Go"), params).token_ids
    monkeypatch.setattr(Job, method, lambda job, *rest: 1 / 0 if job.matcher else real(job, *rest))
    beside = tiny_llm.stream(user("Go"), params)
    first = next(beside)
    with pytest.raises(EngineError, match="division by zero"):
        tiny_llm.chat(user("Hi"), SamplingParams(structured_outputs={"regex": "a+"}))
    assert [piece.token_ids[0] for piece in (first, *beside)] == expected
    wait_until(lambda: is_idle(tiny_llm))


def test_a_format_that_proves_too_complex_is_the_requests_own_fault(tiny_llm):
    endless = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
    with pytest.raises(RequestError, match="too complex"):
        tiny_llm.chat(user("Hi"), SamplingParams(n=3, structured_outputs={"json": endless}))
    wait_until(lambda: is_idle(tiny_llm))


def test_min_tokens_gives_way_when_a_format_allows_only_an_end(tiny_llm):
    params = SamplingParams(min_tokens=5, structured_outputs={"choice": ["abc"]})
    assert tiny_llm.chat(user("Hi"), params).text == "abc"
    assert tiny_llm.chat(user("Hi"), replace(params, stop_token_ids=[98])).text == "a"
