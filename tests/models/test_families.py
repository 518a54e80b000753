"""Each family's tiny checkpoint through the whole engine, against transformers in float32."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import ModelError, SamplingParams
from jaxmm.engine.setup import open_model
from jaxmm.loading.checkpoint import open_checkpoint, open_weights
from jaxmm.options.settings import Settings
from tests.support import DATA, expected_cases, needs_gpu_compiler, start_tight, tiny_copy

FAMILIES = ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "internvl-300m", "internvl-6b", "phi3-vision"]
FAMILIES += ["qwen3-vl-moe", "qwen3-omni", "qwen3.5", "qwen3.5-moe"]
FAMILIES += ["glm4v", "glm-ocr", "paddleocr-vl", "ministral3", "lighton-ocr"]
GREEDY = SamplingParams(max_tokens=32, temperature=0, logprobs=0, ignore_eos=True)


def assert_matches(replies, cases, tokens=GREEDY.max_tokens):
    assert replies
    for reply, case in zip(replies, cases, strict=True):
        assert len(reply.token_ids) == tokens
        assert reply.token_ids == case["token_ids"][:tokens]
        logprobs = [entry.logprob for entry in reply.logprobs]
        np.testing.assert_allclose(logprobs, case["logprobs"][:tokens], atol=1e-3, rtol=0)


def check_engine(folder, cases, **settings):
    with start_tight(folder, **settings) as llm:
        for case in cases.values():
            assert llm.tokenize(case["messages"]) == case["prompt_ids"]
        assert_matches(llm.chat([c["messages"] for c in cases.values()], GREEDY), cases.values())
        pair = cases["text"], cases["two_images"]
        assert_matches(llm.chat([case["messages"] for case in pair], GREEDY), pair)
        assert llm.stats.preemptions > 0
        again = llm.chat(cases["two_images"]["messages"], GREEDY)
        assert again.cached_tokens >= 128
        assert_matches([again], [cases["two_images"]])


def in_tiers(quick, matrix):
    """Every family, of which those not named here are in the slow tier."""
    marks = dict.fromkeys(FAMILIES, pytest.mark.slow)
    marks |= dict.fromkeys(quick, ()) | dict.fromkeys(matrix, pytest.mark.matrix)
    return [pytest.param(family, marks=mark) for family, mark in marks.items()]


@pytest.mark.parametrize(
    "family", in_tiers(quick=["qwen3.5-moe"], matrix=["qwen3.5", "qwen3-vl-moe", "qwen3-omni"])
)
def test_chunked_batched_preempted_and_after_a_prefix_hit(family):
    folder = DATA / f"tiny-{family}"
    check_engine(folder, expected_cases(folder / "expected.json"))


@needs_gpu_compiler
@pytest.mark.matrix
@pytest.mark.parametrize("family", FAMILIES)
def test_on_interpreted_triton_kernels_which_check_their_bounds(family):
    folder = DATA / f"tiny-{family}"
    case = expected_cases(folder / "expected.json")["two_images"]
    with start_tight(folder, kernels="triton", max_num_seqs=1, max_num_batched_tokens=256) as llm:
        params = SamplingParams(max_tokens=3, temperature=0, logprobs=0)
        assert_matches([llm.chat(case["messages"], params)], [case], tokens=3)


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        pytest.param(
            "internvl-odd", 2, marks=pytest.mark.matrix
        ),  # KV heads are divided, and the tower's 5 heads padded
        ("internvl-odd", 4),  # KV heads are shared
        ("qwen3-vl-moe", 2),
        pytest.param("qwen3.5-moe", 4, marks=pytest.mark.matrix),
        pytest.param("qwen3-vl-moe", 4, marks=pytest.mark.matrix),
        pytest.param("qwen3.5-moe", 2, marks=pytest.mark.matrix),
        pytest.param("qwen2.5-vl", 2, marks=pytest.mark.matrix),
        pytest.param("phi3-vision", 2, marks=pytest.mark.matrix),
        pytest.param("glm4v", 2, marks=pytest.mark.matrix),
        pytest.param("glm-ocr", 4, marks=pytest.mark.matrix),
        pytest.param("paddleocr-vl", 2, marks=pytest.mark.matrix),
        pytest.param("ministral3", 2, marks=pytest.mark.matrix),
        pytest.param("lighton-ocr", 2, marks=pytest.mark.matrix),
    ],
)
@pytest.mark.slow
def test_divided_among_devices(family, devices):
    folder = DATA / f"tiny-{family}"
    check_engine(folder, expected_cases(folder / "expected.json"), tensor_parallel_size=devices)


@pytest.mark.parametrize("layout", ["as used", "transposed", "apart"])
def test_experts_load_alike_from_every_layout(tmp_path, layout):
    source = DATA / "tiny-qwen3-vl-moe"
    tensors = load_file(tiny_copy(tmp_path, source=source) / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        stem, _, kind = name.rpartition(".")
        fused = tensors.pop(name)
        used = fused if fused.shape[1] == (64 if kind == "down_proj" else 80) else fused.mT
        if layout == "apart":
            parts = kind.split("_")[:-1]
            for expert, matrix in enumerate(used):
                for part, rows in zip(parts, np.split(matrix, len(parts)), strict=True):
                    tensors[f"{stem}.{expert}.{part}_proj.weight"] = rows.copy()
        else:
            tensors[name] = (used.mT if layout == "transposed" else used).copy()
    save_file(tensors, tmp_path / "model.safetensors")
    loaded = (open_weights(open_model(folder, Settings())) for folder in (source, tmp_path))
    for old, new in zip(*loaded, strict=True):
        np.testing.assert_array_equal(old, new)


def rewrite_tensors(folder, renames):
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    for name in [name for name in tensors if ".attn.q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = np.concatenate(parts)
    save_file(tensors, folder / "model.safetensors")


def to_original_internvl(config):
    vision = config["vision_config"]
    text = config["text_config"]
    vision.update(image_size=48, patch_size=8, qkv_bias=vision.pop("attention_bias"))
    vision["qk_normalization"] = vision.pop("use_qk_norm")
    config.clear()
    config.update(
        model_type="internvl_chat", vision_config=vision, llm_config=text, ps_version="v2"
    )
    config.update(dynamic_image_size=True, max_dynamic_patch=6, use_thumbnail=True)


@pytest.mark.slow
@pytest.mark.parametrize("tower", ["300m", pytest.param("6b", marks=pytest.mark.matrix)])
def test_internvl_in_its_original_format(tmp_path, tower):
    folder = tiny_copy(tmp_path, to_original_internvl, DATA / f"tiny-internvl-{tower}")
    (folder / "preprocessor_config.json").unlink()
    renames = {
        "^vision_tower": "vision_model",
        r"encoder\.layer\.": "encoder.layers.",
        "cls_token": "class_embedding",
        "patch_embeddings.projection": "patch_embedding",
        "position_embeddings": "position_embedding",
        r"\.attention\.": ".attn.",
        "projection_layer": "proj",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "lambda_": "ls",
        "multi_modal_projector.layer_norm": "mlp1.0",
        "multi_modal_projector.linear_1": "mlp1.1",
        "multi_modal_projector.linear_2": "mlp1.3",
    }
    rewrite_tensors(folder, renames)
    check_engine(folder, expected_cases(folder / "expected.json"))


NEWER_LLAVA_NAMES = {
    "^(vision_tower|multi_modal)": r"model.\1",
    "^language_model.model": "model.language_model",
    "^language_model.lm_head": "lm_head",
}


@pytest.mark.parametrize(
    ("family", "renames"),
    [
        (
            "paddleocr-vl",
            {
                r"^model": "model.language_model",
                "^visual": "model.visual",
                "^mlp_AR": "model.projector",
            },
        ),
        ("ministral3", NEWER_LLAVA_NAMES),
        ("qwen2.5-vl", {r"^model\.": "model.language_model.", "^visual": "model.visual"}),
        ("internvl-6b", NEWER_LLAVA_NAMES),
    ],
)
def test_newer_tensor_names_load_alike(tmp_path, family, renames):
    source = DATA / f"tiny-{family}"
    rewrite_tensors(tiny_copy(tmp_path, source=source), renames)
    stored = [load_file(folder / "model.safetensors").keys() for folder in (source, tmp_path)]
    assert stored[0] & stored[1] <= {"lm_head.weight"}
    blueprints = [open_model(folder, Settings()) for folder in (source, tmp_path)]
    old, new = map(open_checkpoint, blueprints)
    for weight in blueprints[0].weights:
        for tensor in weight.source.tensors:
            np.testing.assert_array_equal(old(tensor), new(tensor))


@pytest.mark.parametrize("family", ["qwen2.5-vl", "glm4v"])
def test_a_flat_config_means_the_same_as_a_nested_one(tmp_path, family):
    def flatten(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        config.update({key: value for key, value in text.items() if key != "model_type"})
        config["rope_theta"] = rope["rope_theta"]
        kind = "default" if family == "glm4v" else "mrope"
        config["rope_scaling"] = {"type": kind, "mrope_section": rope["mrope_section"]}
        if "partial_rotary_factor" in rope:
            config["partial_rotary_factor"] = rope["partial_rotary_factor"]

    source = DATA / f"tiny-{family}"
    nested, flat = (
        open_model(f, Settings()) for f in (source, tiny_copy(tmp_path, flatten, source))
    )
    assert flat.model.decoder.spec == nested.model.decoder.spec
    assert flat.tensors == nested.tensors


@pytest.mark.matrix
def test_mistral_small_has_a_plain_decoder_and_is_not_tied_by_default(tmp_path):
    def as_mistral_small(config):
        del config["tie_word_embeddings"]
        del config["text_config"]["rope_parameters"]
        config["text_config"].update(model_type="mistral", rope_theta=100.0, sliding_window=None)

    folder = tiny_copy(tmp_path, as_mistral_small, DATA / "tiny-ministral3")
    check_engine(folder, expected_cases(folder / "expected-mistral.json"))


@pytest.mark.parametrize(
    ("family", "stated"),
    [
        ("glm4v", {"model_type": "glm46v"}),
        ("lighton-ocr", {"model_type": "lighton_ocr", "architectures": None}),
    ],
)
def test_another_model_type_names_the_same_model(tmp_path, family, stated):
    source = DATA / f"tiny-{family}"
    folder = tiny_copy(tmp_path, lambda config: config.update(stated), source)
    old, new = (open_model(each, Settings()) for each in (source, folder))
    assert (new.model.decoder.spec, new.tensors) == (old.model.decoder.spec, old.tensors)
    assert type(new.processors.image) is type(old.processors.image)


def test_internvl_takes_a_llama_decoder(tmp_path):
    source = DATA / "tiny-internvl-300m"
    folder = tiny_copy(tmp_path, lambda c: c["text_config"].update(model_type="llama"), source)
    llama, qwen2 = (open_model(f, Settings()).tensors.keys() for f in (folder, source))
    assert llama == {name for name in qwen2 if not re.search(r"self_attn.*\.bias", name)}


@pytest.mark.parametrize(
    ("family", "path", "value", "message"),
    [
        ("qwen2-vl", "text_config.use_sliding_window", True, "use_sliding_window"),
        ("qwen2-vl", "text_config.rope_parameters.mrope_section", [1, 2, 3], "mrope_section"),
        ("qwen2.5-vl", "vision_config.hidden_act", "gelu", "hidden_act"),
        ("qwen3-vl", "text_config.quantization_config", {"bits": 8}, "quantization_config"),
        ("internvl-6b", "text_config.model_type", "gpt_oss", "gpt_oss"),
        ("internvl-6b", "vision_feature_layer", -4, "vision_feature_layer"),
        ("internvl-6b", "vision_config.use_mean_pooling", False, "use_mean_pooling"),
        ("phi3-vision", "embd_layer", {"hd_transform_order": "glb_sub"}, "hd_transform_order"),
        ("glm4v", "model_type", "glm4v_moe", "glm4v_moe"),
        ("glm4v", "vision_config.hidden_act", "gelu", "hidden_act"),
        ("glm-ocr", "vision_config.temporal_patch_size", 1, "temporal_patch_size"),
        ("glm-ocr", "text_config.attention_bias", True, "attention_bias"),
        ("paddleocr-vl", "use_bias", True, "use_bias"),
        ("ministral3", "vision_feature_layer", -2, "vision_feature_layer"),
        ("ministral3", "vision_config.hidden_act", "gelu", "hidden_act"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(
    tmp_path, family, path, value, message
):
    config = json.loads((DATA / f"tiny-{family}/config.json").read_text())
    *parents, key = path.split(".")
    place = config
    for parent in parents:
        place = place[parent]
    place[key] = value
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=message):
        open_model(tmp_path, Settings())
