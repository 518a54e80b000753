"""A model whose layers all have a sliding window, through the whole engine, against transformers.

Gemma's tests have the models that also have full layers, whose growth causes preemption.
"""

import json

import pytest

from jaxmm import LLM
from tests.engine.test_speculation import NGRAM, forcing, from_known
from tests.models.test_families import GREEDY, assert_matches
from tests.support import DATA, SMALL

PHI3 = DATA / "checkpoints/phi3"
PAGE_VALUES = 2 * 2 * 2 * 64 * 16  # layers, keys and values, heads, tokens, head size


def start(pages, value_bytes=4, **settings):
    pool = {"kv_cache_memory_bytes": pages * PAGE_VALUES * value_bytes}
    return LLM(PHI3, hf_overrides={"sliding_window": 70}, **SMALL | pool | settings)


def check(llm, name):
    cases = list(json.loads((PHI3 / name).read_text()).values())
    assert_matches(llm.chat([case["messages"] for case in cases], GREEDY), cases)
    return cases


@pytest.mark.slow
def test_prompts_that_are_longer_than_the_pool_with_drafts_and_after_a_prefix_hit():
    with start(6, speculative_config=NGRAM) as llm:
        assert (llm.plan.kv_cache_tokens, llm.plan.max_model_len) == (384, 1024)
        cases = check(llm, "expected-window.json")
        assert len(cases[-1]["prompt_ids"]) > 384
        texts = [case["prompt_ids"] + case["token_ids"] for case in cases]
        with forcing(llm, from_known(texts, error_rate=0.3)):
            check(llm, "expected-window.json")
        assert 0 < llm.stats.accepted_tokens < llm.stats.draft_tokens

        replies = [llm.chat(cases[0]["messages"], GREEDY) for _ in range(2)]
        assert_matches(replies, [cases[0]] * 2)
        assert replies[1].cached_tokens >= 128


@pytest.mark.matrix
def test_with_an_fp8_cache():
    with start(6, value_bytes=1, kv_cache_dtype="fp8") as llm:
        check(llm, "expected-window-fp8.json")


@pytest.mark.matrix
def test_on_two_devices():
    with start(6, tensor_parallel_size=2) as llm:
        check(llm, "expected-window.json")
