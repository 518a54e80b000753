"""Gemma's tiny checkpoints through the whole engine, against transformers in float32.

Their windows are 24 or 40 tokens, their images and frames have about 64, and the text has 260.
"""

import json
from dataclasses import replace

import pytest

from jaxmm import LLM, ModelError, RequestError, SamplingParams, SettingsError
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.engine.setup import open_model
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.families import FAMILIES
from jaxmm.options.settings import Settings
from jaxmm.runtime.resident import PoolSizes, byte_size, resident_shapes
from tests.engine.test_speculation import NGRAM, forcing, from_known
from tests.models.test_clips import FILES, asking, cases_of
from tests.models.test_families import GREEDY, assert_matches
from tests.models.test_other_decoders import CHECKPOINTS, check_text
from tests.models.test_quantised import ROUNDING
from tests.support import (
    DATA,
    GIVEN_POOL,
    QUANTISED,
    assert_same,
    build,
    expected_cases,
    jaxmm_in_process,
    needs_gpu_compiler,
    noise,
    tiny_copy,
    user,
)

MATRIX = pytest.mark.matrix
SLOW = pytest.mark.slow
MODELS = ["gemma3", *(f"gemma4-{size}" for size in ("e2b", "e4b", "12b", "26b", "31b"))]
CONTEXT = 384
CHUNK = 80  # which holds an image, but would end inside most
LIMITS = {"max_model_len": CONTEXT, "max_num_seqs": 4, "max_num_batched_tokens": CHUNK}
ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
COUNTS = json.loads((DATA / "gemma-token-counts.json").read_text())


def start(folder, **settings):
    return LLM(folder, **{"dtype": "float32"} | LIMITS | GIVEN_POOL | settings)


def start_tight(folder, devices):
    """Its pool holds one longest request, and no more."""
    blueprint = open_model(folder, Settings(dtype="float32", tensor_parallel_size=devices))
    pages = blueprint.paging.pages_for(CONTEXT, CHUNK)
    pool = byte_size(resident_shapes(blueprint, PoolSizes(pages, 0, 0, 0))["caches"])
    return start(folder, kv_cache_memory_bytes=pool, tensor_parallel_size=devices)


def check(llm, cases):
    assert_matches(llm.chat([case["messages"] for case in cases], GREEDY), cases)


def cached_tokens_the_second_time(llm, case):
    replies = [llm.chat(case["messages"], GREEDY) for _ in range(2)]
    assert_matches(replies, [case, case])
    return replies[1].cached_tokens


def preemptions_beside_older_requests(llm, case):
    """Each of those soon needs new pages. With one of their lengths, the pool is then full."""
    before = llm.stats.preemptions
    for pages in range(1, 6):
        older = user(str(pages) * (64 * pages - 32))
        _, reply = llm.chat([older, case["messages"]], GREEDY)
        assert_matches([reply], [case])
    return llm.stats.preemptions - before


def in_tiers(*slow):
    cases = [(model, devices) for model in MODELS for devices in (1, 2)] + [("gemma4-e4b", 4)]
    return [pytest.param(*case, marks=SLOW if case in slow else MATRIX) for case in cases]


@pytest.mark.parametrize(("model", "devices"), in_tiers(("gemma4-e2b", 1), ("gemma4-26b", 1)))
def test_chunked_batched_preempted_and_after_a_prefix_hit(model, devices):
    folder = DATA / f"tiny-{model}"
    cases = expected_cases(folder / "expected.json")
    if model != "gemma3":
        cases |= cases_of(folder / "clips.json")
    with start_tight(folder, devices) as llm:
        for case in cases.values():
            assert llm.tokenize(case["messages"]) == case["prompt_ids"]
        check(llm, list(cases.values()))
        assert preemptions_beside_older_requests(llm, cases["two_images"]) > 0
        for name in cases.keys() - {"one_image"}:
            assert cached_tokens_the_second_time(llm, cases[name]) >= 192
        # Its only whole page ends inside the image.
        is_causal = model in ("gemma4-e2b", "gemma4-e4b")
        assert cached_tokens_the_second_time(llm, cases["one_image"]) == (64 if is_causal else 0)


@MATRIX
@pytest.mark.parametrize("kind", ["gemma3_text", "gemma4_text", "gemma4_unified_text"])
def test_a_checkpoint_for_text_alone(kind):
    assert check_text(CHECKPOINTS / kind).max_image_tokens == 0


@MATRIX
def test_drafts_pass_through_layers_that_share_kv():
    folder = DATA / "tiny-gemma4-e2b"
    case = expected_cases(folder / "expected.json")["text"]
    guesses = from_known([case["prompt_ids"] + case["token_ids"]], error_rate=0.3)
    with start(folder, language_model_only=True, speculative_config=NGRAM) as llm:
        with forcing(llm, guesses):
            check(llm, [case])
        assert 0 < llm.stats.accepted_tokens < llm.stats.draft_tokens


@needs_gpu_compiler
@MATRIX
@pytest.mark.parametrize("model", MODELS)
def test_on_interpreted_triton_kernels_which_check_their_bounds(model):
    folder = DATA / f"tiny-{model}"
    case = expected_cases(folder / "expected.json")["one_image"]
    with start(folder, kernels="triton", max_num_seqs=1) as llm:
        assert set(llm.plan.kernels.values()) == {"triton"}
        reply = llm.chat(case["messages"], replace(ONE_TOKEN, max_tokens=3))
    assert_matches([reply], [case], tokens=3)


@MATRIX
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("size", "kind"), [("26b", "nvfp4"), ("e2b", "fp8")])
def test_a_stored_format_answers_as_its_dequantised_weights(size, kind, devices):
    folder = QUANTISED / f"gemma4-{size}+modelopt"
    with start(folder, tensor_parallel_size=devices) as llm:
        assert llm.plan.quantization == kind
        check(llm, list(expected_cases(folder / "expected.json").values()))


@MATRIX
def test_a_layer_that_shares_an_fp8_cache_takes_its_owners_scales():
    folder = QUANTISED / "gemma4-e2b+modelopt"
    with start(folder, kv_cache_dtype="fp8") as llm:
        check(llm, list(expected_cases(folder / "expected-fp8-kv.json").values()))


@MATRIX
@pytest.mark.parametrize(
    ("model", "kind"),
    [("gemma3", "fp8"), ("gemma4-e4b", "fp8"), ("gemma4-26b", "fp8"), ("gemma4-12b", "int4")],
)
def test_it_is_quantised_as_it_loads_or_is_converted(tmp_path, model, kind):
    source = DATA / f"tiny-{model}"
    assert jaxmm_in_process("convert", source, tmp_path / "out", "-q", kind).returncode == 0
    case = expected_cases(source / "expected.json")["two_images"]
    replies = []
    for folder in (source, tmp_path / "out"):
        with start(folder, quantization=kind) as llm:
            assert llm.plan.quantization == kind
            replies.append(llm.chat(case["messages"], replace(GREEDY, logprobs=20)))
    assert_same(*replies)
    likeliest = {entry.token_id: entry.logprob for entry in replies[0].logprobs[0].top}
    assert 0 < abs(likeliest[case["token_ids"][0]] - case["logprobs"][0]) < ROUNDING[kind]


@MATRIX
@pytest.mark.parametrize("model", ["gemma3", "gemma4-e2b", "gemma4-12b"])
def test_an_adapter_of_the_decoder_and_the_encoder_answers_as_in_peft(model):
    adapter = CHECKPOINTS / f"lora-{model}"
    with start(DATA / f"tiny-{model}", adapter=adapter) as llm:
        check(llm, [expected_cases(adapter / "expected.json")["one_image"]])


def builder_for(folder, **config):
    """For a model type's default config, whose sizes are the published ones."""
    (folder / "config.json").write_text(json.dumps(config))
    processors = FAMILIES[config["model_type"]].processors(ModelFolder(folder))
    return PromptBuilder(Tokenizer.of_bytes(processors), processors, 8192, 1120, {})


@pytest.fixture
def gemma4(tmp_path):
    return builder_for(tmp_path, model_type="gemma4", vision_config={}, audio_config={})


def test_token_counts_equal_the_references_on_1000_sizes_and_on_thin_images(gemma4):
    processor = gemma4.processors.image
    sizes = json.loads((DATA / "token-counts.json").read_text())["sizes"]
    sizes += [size for *size, _ in COUNTS["gemma4 thin"]]
    counts = [processor.layout(*size, processor.sizing(None, None)).embeddings for size in sizes]
    assert counts == COUNTS["gemma4"] + [count for *_, count in COUNTS["gemma4 thin"]]
    assert max(counts) == processor.largest(processor.sizing(None, None)).embeddings == 280


@pytest.mark.parametrize(
    ("part", "kwargs", "side"),
    [
        ({}, {}, 16),
        ({}, {"max_soft_tokens": 1120}, 33),
        ({"detail": "low"}, {}, 8),
        ({"max_image_tokens": 279}, {}, 11),  # of the budget below
        ({"max_pixels": 600 * 48 * 48}, {"max_soft_tokens": 1120}, 23),
    ],
)
def test_a_square_image_is_the_largest_square_within_its_budget(gemma4, part, kwargs, side):
    messages = user(noise(50, 50))
    messages[0]["content"][0] |= part
    [image] = build(gemma4, messages, mm_processor_kwargs=kwargs).images
    assert len(image.indices) == side**2


def test_a_video_is_32_small_frames_and_a_short_context_drops_some(gemma4):
    frames = [noise(48, 48, seed) for seed in range(40)]
    messages = asking("video", frames, num_frames=32)
    assert [len(unit.indices) for unit in build(gemma4, messages).images] == [64] * 32
    short = replace(gemma4, max_model_len=1000)
    thinned = [len(unit.indices) for unit in build(short, asking("video", frames)).images]
    assert 8 <= len(thinned) <= 1000 // 64 and set(thinned) == {64}


def test_what_a_request_cannot_have_is_refused_by_name(gemma4, tmp_path):
    with pytest.raises(RequestError, match="one of 70, 140, 280, 560, 1120, not 100"):
        build(gemma4, user(noise(9, 9)), mm_processor_kwargs={"max_soft_tokens": 100})
    with pytest.raises(RequestError, match="does not implement Gemma 4's audio encoder"):
        build(gemma4, asking("audio", FILES["short.wav"]))
    vision = {"image_size": 896, "patch_size": 14}
    gemma3 = builder_for(tmp_path, model_type="gemma3", vision_config=vision)
    with pytest.raises(RequestError, match="does not implement do_pan_and_scan"):
        build(gemma3, user(noise(9, 9)), mm_processor_kwargs={"do_pan_and_scan": True})


def test_the_separate_draft_model_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4_assistant"}))
    with pytest.raises(ModelError, match="Gemma 4's separate draft model"):
        open_model(tmp_path, Settings())
    with pytest.raises(SettingsError, match="no separate draft model, such as Gemma 4's"):
        Settings(speculative_config={"method": "mtp", "model": "google/gemma-4-31B-it-assistant"})


def test_gemma_3_never_runs_in_float16(tmp_path):
    source = CHECKPOINTS / "gemma3_text"
    folder = tiny_copy(tmp_path, lambda config: config.update(dtype="float16"), source)
    assert open_model(folder, Settings()).dtype == "bfloat16"
    with pytest.raises(SettingsError, match="overflow --dtype float16"):
        open_model(folder, Settings(dtype="float16"))


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "hidden_activation", "silu"),
        ("gemma4_text", "num_kv_shared_layers", 3),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, kind, key, value):
    folder = tiny_copy(tmp_path, lambda config: config.update({key: value}), CHECKPOINTS / kind)
    with pytest.raises(ModelError, match=key):
        open_model(folder, Settings())
