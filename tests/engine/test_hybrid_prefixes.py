"""A model with recurrent state answers after a prefix hit as it does with no cache."""

import asyncio

import numpy as np
import pytest

from jaxmm import AsyncLLM, SamplingParams
from jaxmm.bench.load import run_library
from jaxmm.bench.workloads import sessions
from tests.support import DATA, logprobs, noise, start_tight, user

GREEDY = SamplingParams(max_tokens=70, temperature=0, logprobs=0, ignore_eos=True)
AFTER = SamplingParams(max_tokens=8, temperature=0, logprobs=0, ignore_eos=True)


def assert_as_if_cold(llm, call, prompt, cached_tokens):
    """A salt of its own keeps a request from every hit."""
    [warm] = call([prompt], AFTER)
    [cold] = call([prompt], AFTER, cache_salt=f"{llm.stats.prompt_tokens}")
    assert (warm.cached_tokens, cold.cached_tokens) == (cached_tokens, 0)
    assert warm.token_ids == cold.token_ids
    np.testing.assert_allclose(logprobs(warm), logprobs(cold), atol=1e-3, rtol=0)


def ids(*values):
    return {"prompt_token_ids": list(values)}


@pytest.fixture(
    scope="module",
    params=[
        ("qwen3.5-moe", 1),  # whose programs tests/models/test_families.py needs too
        pytest.param(("qwen3.5-moe", 2), marks=pytest.mark.slow),
        pytest.param(("qwen3.5", 1), marks=pytest.mark.matrix),
    ],
    ids=str,
)
def llm(request):
    """It has five pages."""
    family, devices = request.param
    with start_tight(DATA / f"tiny-{family}", tensor_parallel_size=devices) as started:
        yield started


def test_a_second_turn_goes_on_from_the_reply(llm):
    [first] = llm.generate(ids(*range(100)), GREEDY)
    assert_as_if_cold(llm, llm.generate, ids(*range(100), *first.token_ids, 1, 2), 128)


def test_a_hit_may_end_inside_an_image(llm):
    first = user("Look:", noise(160, 160))
    tokens = llm.tokenize(first)
    assert tokens[63] == tokens[64] == 259 and len(tokens) < 136
    llm.chat(first, AFTER)
    second = [*first, {"role": "assistant", "content": "Noise."}, *user(noise(40, 40, 1))]
    assert_as_if_cold(llm, llm.chat, second, 64)


def test_a_snapshot_whose_pages_were_evicted_gives_way_to_an_earlier_one(llm):
    llm.generate(ids(*range(1, 101)), SamplingParams(max_tokens=1))
    llm.generate(ids(*range(1, 201)), SamplingParams(max_tokens=1))
    llm.generate(ids(*range(2, 150)), SamplingParams(max_tokens=1))  # takes three of the pages
    assert_as_if_cold(llm, llm.generate, ids(*range(1, 210)), 64)


def test_pages_whose_snapshot_was_evicted_are_computed_again(llm):
    llm.generate(ids(*range(3, 103)), SamplingParams(max_tokens=1))
    snapshots = llm._engine._loop._stepper._scheduler.cache.recurrent.pool
    for digest in list(snapshots._entry_of):
        snapshots.drop(digest)
    assert_as_if_cold(llm, llm.generate, ids(*range(3, 110)), 0)


def test_a_preempted_request_resumes_from_a_snapshot(llm):
    prompts = [ids(*range(4, 124)), ids(*range(5, 105))]
    params = [GREEDY, SamplingParams(max_tokens=60, temperature=0, logprobs=0, ignore_eos=True)]
    before = llm.stats
    together = llm.generate(prompts, params)
    after = llm.stats
    assert after.preemptions > before.preemptions
    assert after.tokens - before.tokens == (120 + 69) + (100 + 59) + 64  # or else 128 again
    for reply, prompt, own in zip(together, prompts, params, strict=True):
        [alone] = llm.generate(prompt, own, cache_salt="alone")
        assert reply.token_ids == alone.token_ids
        np.testing.assert_allclose(logprobs(reply), logprobs(alone), atol=1e-3, rtol=0)


def test_choices_share_their_prompt(llm):
    before = llm.stats.tokens
    llm.generate(ids(*range(6, 106)), SamplingParams(max_tokens=1, n=3))
    assert llm.stats.tokens - before == 100 + 2 * 36


@pytest.mark.matrix
def test_a_history_of_screenshots_costs_about_what_it_does_a_dense_model():
    async def computed_tokens(family):
        limits = {
            "max_num_seqs": 4,
            "max_num_batched_tokens": 1024,
            "max_image_tokens": 1024,
            "mm_processor_kwargs": {"max_pixels": 640 * 368},  # 880 tokens, as the real ones take
            "limit_mm_per_prompt": {"video": 0},
            "hf_overrides": {"text_config": {"max_position_embeddings": 8192}},
        }
        async with AsyncLLM(DATA / f"tiny-{family}", dtype="float32", **limits) as llm:
            await run_library(llm, sessions("screenshots", 8, 0, None), concurrency=4)
            return llm.stats.tokens

    dense, hybrid = (asyncio.run(computed_tokens(family)) for family in ("qwen3-vl", "qwen3.5"))
    print(dense, hybrid)
    assert 8 * 4 * 880 < dense < 8 * 5 * 880  # each screen once
    assert hybrid <= 1.2 * dense
