"""A prompt's scores are transformers', whatever happens while it is being scored."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import LLM, EngineError, RawPrompt
from jaxmm.runtime.device_state import DeviceState
from tests.engine.faults import failing_call
from tests.engine.test_speculation import NGRAM, forcing
from tests.support import (
    HOUSE,
    SMALL,
    TINY,
    expected_cases,
    is_idle,
    start_tight,
    tiny_copy,
    user,
    wait_until,
)
from tests.test_vllm_library import GREEDY, SCORED, assert_scored

PROMPT = RawPrompt(expected_cases(TINY / "expected.json")["text"]["prompt_ids"][:150])
EXPECTED = {key: values[:149] for key, values in SCORED["text"].items()}
SCORE = replace(GREEDY, prompt_logprobs=1)


@pytest.mark.parametrize("how", ["refused", "later"])
def test_through_a_block_that_runs_out_of_memory(monkeypatch, how):
    blocks = count()

    def fails(_, name, __):
        return name.startswith("score") and next(blocks) in (19, 42)  # neither ends its step

    with LLM(TINY, **SMALL) as llm:
        monkeypatch.setattr(DeviceState, "call", failing_call(fails, how))
        assert_scored(llm.chat(PROMPT, SCORE), EXPECTED)
        assert llm.stats.rebuilds == 2


def test_beside_a_decode_with_drafts_in_flight(tiny_llm):
    talker, params = RawPrompt([7] * 5), replace(GREEDY, max_tokens=120)
    alone = tiny_llm.chat(talker, params).token_ids
    text = [7] * 5 + alone
    with start_tight(TINY, speculative_config=NGRAM) as llm:
        with forcing(llm, lambda request, most: text[request.computed :][:most]):
            # It takes the slot of the third short reply, when the others already have drafts.
            short = replace(GREEDY, max_tokens=12)
            replies = llm.chat([talker] * 4 + [PROMPT], [params, short, short, short, SCORE])
        assert llm.stats.accepted_tokens > 0
    assert replies[0].token_ids == alone
    assert_scored(replies[-1], EXPECTED)


@pytest.mark.slow
def test_on_two_devices():
    with start_tight(TINY, tensor_parallel_size=2) as llm:
        assert_scored(llm.chat(PROMPT, SCORE), EXPECTED)


def test_logits_that_are_not_finite_fail_only_their_own_prompt(tmp_path):
    folder = tiny_copy(tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.vision_model.post_layernorm.bias"][0] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with LLM(folder, **SMALL) as llm:
        with pytest.raises(EngineError, match="not finite"):
            llm.chat(user({"url": HOUSE, "detail": "low"}, "x" * 200), replace(SCORE, n=2))
        wait_until(lambda: is_idle(llm))
        assert_scored(llm.chat(PROMPT, SCORE), EXPECTED)
