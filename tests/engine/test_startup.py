"""Starts that once failed, or took long to."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import LLM, PlanError, SamplingParams, plan
from jaxmm.memory.planner import Planner
from jaxmm.runtime.compiler import compilations
from tests.engine.test_speculation import with_draft_layer
from tests.support import DATA, SMALL, TINY, noise, tiny_copy, user


def test_a_kv_cache_that_is_set_too_small_is_refused_before_anything_is_compiled(own_cache):
    before = compilations.value
    with pytest.raises(PlanError, match=r"Pass kv_cache_memory_bytes=\d+ or max_model_len=\d+"):
        LLM(TINY, **SMALL, kv_cache_memory_bytes="256KiB", max_model_len=2048)
    assert compilations.value == before


@pytest.mark.matrix
def test_its_plan_probes_no_other_model(monkeypatch):
    monkeypatch.setattr(Planner, "changed", lambda *_, **__: pytest.fail("it probed another"))
    found = plan(TINY, **SMALL, kv_cache_memory_bytes="256KiB", max_model_len=2048)
    flags = [each.split()[0] for each in found.suggestions]
    assert not found.fits and flags == ["--kv-cache-memory-bytes", "--max-model-len"]


@pytest.mark.matrix
def test_a_draft_layers_pages_are_not_copied_on_the_cpu(tmp_path):
    settings = {"dtype": "float32", "max_model_len": 8192, "max_num_seqs": 4}
    settings["hf_overrides"] = {"text_config": {"max_position_embeddings": 8192}}
    with LLM(
        with_draft_layer(tmp_path, "qwen3.5"), speculative_config={"method": "mtp"}, **settings
    ) as llm:
        assert llm.plan.max_model_len == 8192


@pytest.mark.matrix
def test_an_overflow_in_the_towers_last_block_is_clamped_in_float16(tmp_path):
    """In float32 one channel is 90,000 there. Either way, it is all that the next norm keeps."""
    folder = tiny_copy(tmp_path, source=DATA / "tiny-qwen2.5-vl")
    tensors = load_file(folder / "model.safetensors")
    last = max(name for name in tensors if name.endswith("mlp.down_proj.bias"))
    for name in (last, last.replace("mlp.down_proj", "attn.proj")):
        tensors[name][0] = 45_000
    save_file(tensors, folder / "model.safetensors")
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=3)
    values = []
    for dtype in ("float16", "float32"):
        with LLM(folder, **SMALL | {"dtype": dtype}, max_image_tokens=16, max_model_len=256) as llm:
            values.append(llm.chat(user(noise(56, 56), "?"), params).logprobs[0].logprob)
    np.testing.assert_allclose(*values, atol=2**-5)
