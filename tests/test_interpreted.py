"""The whole engine with the GPU kernels in their interpreters, against its own XLA path."""

import jax
import numpy as np
import pytest

from jaxmm import LLM, SamplingParams
from tests.support import HOUSE, TINY, noise, user

pytest.importorskip("triton")

PARAMS = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
SCORED = SamplingParams(max_tokens=1, temperature=0, logprobs=0, prompt_logprobs=1)
# Chunks split the second image, and its prefill shares steps with the first request's decodes.
ASKS = [user({"url": HOUSE, "detail": "low"}, "What?"), user("See", noise(128, 50), "and say.")]


def run(kernels, dtype):
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "max_model_len": 128}
    settings["kv_cache_memory_bytes"] = "512KiB"
    with LLM(TINY, kernels=kernels, dtype=dtype, max_image_tokens=48, **settings) as llm:
        return llm.plan.kernels, llm.chat([*ASKS, user("Hi")], [PARAMS, PARAMS, SCORED])


def logprobs_in(reply):
    return [entry.logprob for entry in (*reply.logprobs, *(reply.prompt_logprobs or ())[1:])]


def assert_close(replies, expected, tolerance):
    for reply, wanted in zip(replies, expected, strict=True):
        assert reply.token_ids == wanted.token_ids
        np.testing.assert_allclose(logprobs_in(reply), logprobs_in(wanted), atol=tolerance)


@pytest.mark.slow
def test_triton_matches_xla():
    kernels, replies = run("triton", "float32")
    assert set(kernels.values()) == {"triton"} and len(kernels) == 9
    assert_close(replies, run("xla", "float32")[1], 1e-4)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter needs JAX 0.12")
@pytest.mark.matrix
def test_pallas_matches_xla():
    kernels, replies = run("pallas", "float16")
    assert {kernels[f"{kind}_attention"] for kind in ("vit", "prefill", "decode")} == {"pallas"}
    # Ten roundings of float16, at logits of about 1.
    assert_close(replies, run("xla", "float16")[1], 1e-2)
