"""Quantised checkpoints through the whole engine, against each format's own library."""

import json
from dataclasses import replace

import numpy as np
import pytest

from jaxmm import LLM, SamplingParams, SettingsError, plan
from tests.models.test_families import GREEDY, assert_matches
from tests.support import (
    DATA,
    GIVEN_POOL,
    QUANTISED,
    SMALL,
    assert_same,
    expected_cases,
    jaxmm_in_process,
    logprobs,
    needs_gpu_compiler,
    tiny_copy,
    user,
)

SLOW = pytest.mark.slow
MATRIX = pytest.mark.matrix
ROUNDING = {"fp8": 0.3, "int4": 1.0}  # of a random model's log-probability
WITH_KV_SCALES = QUANTISED / "internvl-odd+compressed-nvfp4"


def start(folder, **settings):
    """Chunks of 32 tokens end inside images."""
    image_settings = expected_cases(folder / "expected.json")["text"]["mm_processor_kwargs"]
    settings = SMALL | GIVEN_POOL | settings
    return LLM(folder, max_model_len=320, mm_processor_kwargs=image_settings, **settings)


def answers(llm, cases):
    return llm.chat([case["messages"] for case in cases.values()], GREEDY)


@pytest.mark.parametrize(
    ("name", "kinds", "devices"),
    [
        pytest.param("qwen2-vl+awq", "int4", 1, marks=SLOW),
        pytest.param("idefics3+compressed-fp8", "fp8", 1, marks=SLOW),
        pytest.param("internvl-odd+compressed-nvfp4", "nvfp4", 1, marks=SLOW),
        pytest.param("internvl-odd+gptq-v2", "int4", 1, marks=MATRIX),
        pytest.param("qwen3-vl-moe+fp8", "fp8", 1, marks=MATRIX),
        pytest.param("qwen3-vl-moe+gptq", "int4", 1, marks=MATRIX),
        pytest.param("qwen3.5-moe+compressed-int4", "int4", 1, marks=MATRIX),
        pytest.param("qwen3.5-moe+fp8", "fp8", 1, marks=MATRIX),
        pytest.param("qwen3.5-moe+modelopt", "fp8+nvfp4", 1, marks=SLOW),
        pytest.param("ministral3+fp8", "fp8", 1, marks=MATRIX),
        pytest.param("ministral3+fp8", "fp8", 2, marks=MATRIX),
        pytest.param("glm4v+fp8", "fp8", 1, marks=MATRIX),
        pytest.param("glm4v+fp8", "fp8", 2, marks=MATRIX),
        pytest.param("qwen2-vl+awq", "int4", 2, marks=MATRIX),
        pytest.param("idefics3+compressed-fp8", "fp8", 2, marks=MATRIX),
        pytest.param("internvl-odd+compressed-nvfp4", "nvfp4", 4, marks=MATRIX),
        pytest.param("internvl-odd+gptq-v2", "int4", 2, marks=SLOW),
        pytest.param("qwen3-vl-moe+fp8", "fp8", 2, marks=SLOW),
        pytest.param("qwen3-vl-moe+gptq", "int4", 2, marks=SLOW),
        pytest.param("qwen3.5-moe+compressed-int4", "int4", 2, marks=MATRIX),
        pytest.param("qwen3.5-moe+fp8", "fp8", 4, marks=MATRIX),
        pytest.param("qwen3.5-moe+modelopt", "fp8+nvfp4", 2, marks=MATRIX),
    ],
)
def test_a_stored_format_answers_as_its_dequantised_weights(name, kinds, devices):
    cases = expected_cases(QUANTISED / name / "expected.json")
    with start(QUANTISED / name, tensor_parallel_size=devices) as llm:
        assert llm.plan.quantization == kinds
        assert_matches(answers(llm, cases), cases.values())


@needs_gpu_compiler
@MATRIX
@pytest.mark.parametrize(
    "name", ["qwen3-vl-moe+gptq", "qwen3.5-moe+fp8", "qwen3.5-moe+modelopt", "glm4v+fp8"]
)
def test_on_interpreted_triton_kernels(name):
    case = expected_cases(QUANTISED / name / "expected.json")["two_images"]
    with start(
        QUANTISED / name, kernels="triton", max_num_seqs=1, max_num_batched_tokens=256
    ) as llm:
        assert llm.plan.kernels["scaled_product"] == "triton"
        params = SamplingParams(max_tokens=3, temperature=0, logprobs=0)
        assert_matches([llm.chat(case["messages"], params)], [case], tokens=3)


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=MATRIX)])
@SLOW
def test_an_fp8_kv_cache_uses_the_checkpoints_scales_also_after_a_prefix_hit(devices):
    cases = expected_cases(WITH_KV_SCALES / "expected-fp8-kv.json")
    unrounded = expected_cases(WITH_KV_SCALES / "expected.json")
    assert all(cases[name]["token_ids"] != unrounded[name]["token_ids"] for name in cases)
    with start(WITH_KV_SCALES, kv_cache_dtype="fp8", tensor_parallel_size=devices) as llm:
        assert_matches(answers(llm, cases), cases.values())
        again = llm.chat(cases["two_images"]["messages"], GREEDY)
    assert again.cached_tokens >= 128
    assert_matches([again], [cases["two_images"]])


@SLOW
def test_a_converted_checkpoint_answers_as_its_source_does_with_the_same_flag(tmp_path):
    source = DATA / "tiny-qwen3-vl-moe"  # whose experts are 40 wide, and so are padded
    assert jaxmm_in_process("convert", source, tmp_path / "out", "-q", "fp8").returncode == 0
    assert json.loads((tmp_path / "out/jaxmm.json").read_text())["format_version"] == 2
    case = expected_cases(source / "expected.json")["two_images"]
    settings = {**SMALL, **GIVEN_POOL, "max_model_len": 320}
    with LLM(source, quantization="fp8", **settings) as llm:
        direct = llm.chat(case["messages"], GREEDY)
        first = llm.chat(case["messages"], SamplingParams(max_tokens=1, logprobs=5))
    with LLM(tmp_path / "out", tensor_parallel_size=2, **settings) as llm:
        assert llm.plan.quantization == "fp8"
        converted = llm.chat(case["messages"], GREEDY)
    assert converted.token_ids == direct.token_ids
    np.testing.assert_allclose(logprobs(converted), logprobs(direct), atol=1e-4)
    # The model is random, so rounding may change which token is likeliest.
    likeliest = {entry.token_id: entry.logprob for entry in first.logprobs[0].top}
    assert 1e-3 < abs(likeliest[case["token_ids"][0]] - case["logprobs"][0]) < 0.3


@MATRIX
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("glm4v", "fp8"),
        ("glm-ocr", "int4"),
        ("paddleocr-vl", "int4"),
        ("ministral3", "int4"),
        ("lighton-ocr", "fp8"),
    ],
)
def test_each_document_family_is_quantised_as_it_loads_or_is_converted(tmp_path, family, kind):
    source = DATA / f"tiny-{family}"
    assert jaxmm_in_process("convert", source, tmp_path / "out", "-q", kind).returncode == 0
    case = expected_cases(source / "expected.json")["two_images"]
    replies = []
    for folder in (source, tmp_path / "out"):
        with LLM(folder, quantization=kind, max_model_len=320, **SMALL, **GIVEN_POOL) as llm:
            assert llm.plan.quantization == kind
            replies.append(llm.chat(case["messages"], replace(GREEDY, logprobs=20)))
    assert_same(*replies)
    likeliest = {entry.token_id: entry.logprob for entry in replies[0].logprobs[0].top}
    assert 0 < abs(likeliest[case["token_ids"][0]] - case["logprobs"][0]) < ROUNDING[kind]


@pytest.mark.parametrize("name", ["qwen3-vl-moe+gptq", "qwen3.5-moe+modelopt"])
@MATRIX
def test_dummy_weights_give_finite_answers(name):
    with start(QUANTISED / name, load_format="dummy") as llm:
        assert np.isfinite(logprobs(llm.chat(user("Hello"), GREEDY))).all()


def test_a_count_of_devices_that_would_cut_a_group_is_refused():
    # Its 128 inputs of o_proj are two groups.
    with pytest.raises(SettingsError, match=r"4 would cut a group .* It can be 1, 2\.$"):
        plan(QUANTISED / "internvl-odd+gptq-v2", tensor_parallel_size=4)


@SLOW
def test_a_model_that_does_not_fit_is_offered_lower_precision_but_never_given_it(tmp_path):
    def enlarge(config):
        config["text_config"].update(intermediate_size=400_000)

    folder = tiny_copy(tmp_path, enlarge)
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "max_image_tokens": 16}
    whole = plan(folder, **limits)
    memory = whole.total_bytes - whole.kv_cache_bytes - whole.weights_bytes // 10
    refused = plan(folder, memory=memory, **limits)
    assert not refused.fits and refused.quantization is None
    offered = next(each for each in refused.suggestions if each.startswith("--quantization"))
    assert plan(folder, memory=memory, quantization=offered.split()[1], **limits).fits
