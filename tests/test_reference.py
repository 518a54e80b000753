"""The whole engine against transformers in float32, with published weights and with tiny ones."""

import numpy as np
import pytest

from jaxmm import LLM, SamplingParams
from jaxmm.common.units import PAGE, cdiv
from tests.support import DATA, TINY, expected_cases, user

GREEDY = SamplingParams(max_tokens=32, temperature=0, logprobs=0, ignore_eos=True)
CASES = ["text", "one_image", "tiled_image", "two_images"]
each_case = pytest.mark.parametrize("name", CASES)
published_in_the_matrix = pytest.mark.parametrize(
    "model", ["tiny", pytest.param("smolvlm", marks=pytest.mark.matrix)], indirect=True
)


@pytest.fixture(scope="module", params=["tiny", pytest.param("smolvlm", marks=pytest.mark.slow)])
def model(request):
    if request.param == "tiny":
        return TINY, expected_cases(TINY / "expected.json")
    return request.getfixturevalue("smolvlm"), expected_cases(DATA / "smolvlm.json")


def ask(llm, case, messages=None, params=GREEDY):
    kwargs = case["mm_processor_kwargs"]
    return llm.chat(messages or case["messages"], params, mm_processor_kwargs=kwargs)


def prompt_ids(llm, messages, kwargs=None):
    return llm.tokenize(messages, mm_processor_kwargs=kwargs)


def page_bytes(name):
    return 2 * 2 * 2 * PAGE * 64 * 4 if name == TINY else 30 * 2 * 3 * PAGE * 64 * 4


def assert_matches(reply, case, record_property):
    assert reply.prompt_tokens == len(case["prompt_ids"])
    assert reply.token_ids == case["token_ids"]
    error = np.abs(np.subtract([entry.logprob for entry in reply.logprobs], case["logprobs"])).max()
    record_property("logprob_error", float(error))
    assert error < 1e-3


@pytest.mark.slow
class TestWholePrompts:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        settings = {"max_num_seqs": 1, "max_num_batched_tokens": 512, "max_model_len": 1024}
        settings["kv_cache_memory_bytes"] = 16 * page_bytes(model[0])
        with LLM(model[0], dtype="float32", **settings) as llm:
            yield llm

    @each_case
    def test_prompt_ids(self, llm, model, name):
        case = model[1][name]
        assert prompt_ids(llm, case["messages"], case["mm_processor_kwargs"]) == case["prompt_ids"]

    @each_case
    def test_alone_and_after_a_prefix_hit(self, llm, model, name, record_property):
        case = model[1][name]
        first, again = ask(llm, case), ask(llm, case)
        assert first.cached_tokens == 0
        assert again.cached_tokens == (len(case["prompt_ids"]) - 1) // PAGE * PAGE > 0
        assert_matches(first, case, record_property)
        assert_matches(again, case, record_property)


class TestChunksOf64:
    PAGES = 16

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        with LLM(
            model[0],
            dtype="float32",
            max_num_seqs=4,
            max_num_batched_tokens=64,
            max_model_len=cls.PAGES * PAGE,
            kv_cache_memory_bytes=cls.PAGES * page_bytes(model[0]),
            enable_prefix_caching=False,
        ) as llm:
            assert llm.plan.kv_cache_tokens == cls.PAGES * PAGE
            yield llm

    @each_case
    @published_in_the_matrix
    def test_alone(self, llm, model, name, record_property):
        assert_matches(ask(llm, model[1][name]), model[1][name], record_property)

    def test_in_a_batch(self, llm, model, record_property):
        cases = [model[1][name] for name in CASES]
        # A batch shares its settings, so each image asks for its own tile count instead.
        conversations = [
            user(
                *(
                    part.get("text") or {"url": part["image"], "max_dynamic_patch": tiles}
                    for part in case["messages"][0]["content"]
                )
            )
            for case, tiles in zip(cases, (1, 1, 4, 1), strict=True)
        ]
        for reply, case in zip(ask(llm, cases[2], conversations), cases, strict=True):
            assert_matches(reply, case, record_property)

    @each_case
    @published_in_the_matrix
    def test_after_preemption(self, llm, model, name, record_property):
        case = model[1][name]
        # An older request takes every other page, and needs one more while this one decodes.
        length = (self.PAGES - cdiv(len(case["prompt_ids"]), PAGE)) * PAGE - 20
        older = user("7" * (length - len(prompt_ids(llm, user("7"))) + 1))
        assert len(prompt_ids(llm, older)) == length
        before = llm.stats.preemptions
        _, reply = ask(llm, case, [older, case["messages"]])
        assert llm.stats.preemptions > before
        assert_matches(reply, case, record_property)
