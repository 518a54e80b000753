"""Reading quantised checkpoints: their configs, their faults, and quantising on load."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects
from safetensors.numpy import save_file

from jaxmm import ModelError, SettingsError
from jaxmm.engine.setup import open_model
from jaxmm.loading.checkpoint import open_weights
from jaxmm.loading.converted import write_converted
from jaxmm.loading.stored import Stored, stored_tensors, transposed_experts
from jaxmm.model_files import files as files_module
from jaxmm.models.matrix import quantised_matrices
from jaxmm.options.settings import Settings
from jaxmm.runtime.resident import PoolSizes, byte_size, resident_shapes
from tests.ops import float64
from tests.support import DATA, QUANTISED, SHARED, TINY, needs_shared, tiny_copy

AWQ = QUANTISED / "qwen2-vl+awq"
FP8 = QUANTISED / "qwen3.5-moe+fp8"
FUSED = QUANTISED / "qwen3-vl-moe+fp8"
GPTQ = QUANTISED / "qwen3-vl-moe+gptq"
SYMMETRIC = QUANTISED / "internvl-odd+gptq-v2"
NVFP4 = QUANTISED / "internvl-odd+compressed-nvfp4"
LAYER = "model.language_model.layers.1"


def weights_of(folder, **settings):
    return list(open_weights(open_model(folder, Settings(**settings))))


def assert_same(arrays, others):
    for array, other in zip(arrays, others, strict=True):
        assert array.dtype == other.dtype and np.array_equal(array, other)


def with_tensors(tmp_path, source, edit):
    file = tiny_copy(tmp_path, source=source) / "model.safetensors"
    tensors = {stored.name: stored.read() for stored in stored_tensors([file])}
    edit(tensors)
    save_file({name: array.copy() for name, array in tensors.items()}, file)
    return tmp_path


def with_config(tmp_path, source, **changes):
    return tiny_copy(tmp_path, lambda c: c["quantization_config"].update(changes), source)


def first_is(value):
    def change(array):
        array.flat[0] = value
        return array

    return change


@pytest.mark.parametrize(
    ("source", "name", "change", "message"),
    [
        (FP8, "self_attn.k_proj.weight_scale_inv", None, "missing {}"),
        (FP8, "self_attn.k_proj.weight_scale_inv", np.transpose, "{} of shape"),
        (FP8, "self_attn.k_proj.weight_scale_inv", first_is(np.inf), "{} is damaged.*not finite"),
        (FP8, "self_attn.k_proj.weight_scale_inv", np.zeros_like, "{} is damaged.*zeros"),
        (FP8, "mlp.experts.2.up_proj.weight_scale_inv", np.negative, "{} is damaged.*negative"),
        (FP8, "mlp.experts.2.up_proj.weight", first_is(np.nan), "{} is damaged.*NaN"),
        (FP8, "mlp.experts.2.up_proj.weight", np.float32, "{} as F32.*must be alike"),
        (FP8, "self_attn.o_proj.weight", np.float32, "{} as F32.*layers to leave alone"),
        (FP8, "self_attn.o_proj.weight", lambda x: x.view(np.int8), "{} as I8"),
        (NVFP4, "mlp.up_proj.weight_global_scale", np.zeros_like, "{} is damaged"),
        (NVFP4, "mlp.up_proj.weight_scale", first_is(np.nan), "{} is damaged"),
        (NVFP4, "mlp.up_proj.weight_scale", np.float32, "{} as F32.*needs F8_E4M3"),
        (NVFP4, "self_attn.v_scale", np.zeros_like, "{} is damaged"),
        (GPTQ, "mlp.down_proj.qweight", None, "missing {}"),
        (GPTQ, "mlp.down_proj.g_idx", None, "missing {}"),
        (GPTQ, "mlp.down_proj.g_idx", np.zeros_like, "{} does not put 32 inputs in each"),
        (GPTQ, "mlp.up_proj.g_idx", np.flip, "gate_proj.* and .*up_proj.* group it differently"),
        (SYMMETRIC, "mlp.up_proj.g_idx", np.flip, "{} is out of order"),
        (SYMMETRIC, "mlp.up_proj.qzeros", first_is(0), "{} holds zero points other than 8"),
    ],
)
def test_a_damaged_or_inconsistent_tensor_is_named(tmp_path, source, name, change, message):
    def edit(tensors):
        array = tensors.pop(f"{LAYER}.{name}")
        if change:
            tensors[f"{LAYER}.{name}"] = change(array)

    with pytest.raises(ModelError, match=message.format(f".*{name}")):
        weights_of(with_tensors(tmp_path, source, edit))


def test_fused_experts_scales_must_be_transposed_with_them(tmp_path):
    name = "model.language_model.layers.0.mlp.experts.down_proj_scale_inv"
    folder = with_tensors(tmp_path, FUSED, lambda t: t.update({name: t[name].mT}))
    with pytest.raises(ModelError, match=f"{name} of shape"):
        weights_of(folder)


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("word", [0x77777777, 0x88888888])
def test_symmetric_gptq_loads_with_either_spelling_of_its_zero_point(tmp_path, layout, word):
    def respell(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name] = np.full(tensors[name].shape, word, np.uint32).view(np.int32)

    folder = with_tensors(tmp_path, SYMMETRIC, respell)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = layout
    (folder / "config.json").write_text(json.dumps(config))
    assert_same(weights_of(folder), weights_of(SYMMETRIC))


def test_a_dead_expert_is_no_damage(tmp_path):
    def kill(tensors):
        prefix = f"{LAYER}.mlp.experts.2.up_proj"
        signs = tensors[f"{prefix}.weight"].view(np.uint8) & 0x80
        tensors[f"{prefix}.weight"] = signs.view(jnp.float8_e4m3fn)
        tensors[f"{prefix}.weight_scale_inv"] *= 0

    assert len(weights_of(with_tensors(tmp_path, FP8, kill))) == len(weights_of(FP8))


def test_a_square_projection_of_experts_lies_as_the_other_one_does():
    wanted = {"a.experts.gate_up_proj": (2, 8, 8), "a.experts.down_proj": (2, 8, 4)}
    for down_shape, expected in ((2, 8, 4), set()), ((2, 4, 8), set(wanted)):
        shapes = {**wanted, "a.experts.down_proj": down_shape}
        found = {name: Stored(name, shape, "F32", None) for name, shape in shapes.items()}
        assert transposed_experts(found, wanted) == expected


def test_an_older_compressed_tensors_status_is_read(tmp_path):
    folder = with_config(tmp_path, NVFP4, quantization_status="frozen")
    assert_same(weights_of(folder), weights_of(NVFP4))


def test_autogptqs_biases_of_zeros_are_dropped_but_no_others(tmp_path):
    def with_bias(value):
        bias = {f"{LAYER}.mlp.down_proj.bias": np.full(64, value, np.float16)}
        return with_tensors(tmp_path, GPTQ, lambda tensors: tensors.update(bias))

    assert_same(weights_of(with_bias(0)), weights_of(GPTQ))
    with pytest.raises(ModelError, match=r"down_proj\.bias, which its config has no place for"):
        weights_of(with_bias(1))


def test_a_nested_config_with_no_list_of_layers_to_leave_alone(tmp_path):
    """As InternVL's AWQ checkpoints have it. Their tower is plain all the same."""

    def nest(config):
        del config["quantization_config"]["modules_to_not_convert"]
        config["text_config"]["quantization_config"] = config.pop("quantization_config")

    assert_same(weights_of(tiny_copy(tmp_path, nest, AWQ)), weights_of(AWQ))


INT8 = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}}


@pytest.mark.parametrize(
    ("source", "changes", "named"),
    [
        (AWQ, {"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        (AWQ, {"version": "gemv"}, "version 'gemv'"),
        (AWQ, {"group_size": 48}, "groups of 48"),
        (GPTQ, {"bits": 8}, "bits 8"),
        (GPTQ, {"checkpoint_format": "marlin"}, "format 'marlin'"),
        (GPTQ, {"dynamic": {".*o_proj": {"bits": 3}}}, "bits 3"),
        (FP8, {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (NVFP4, {"config_groups": INT8}, "int8 weights"),
        (NVFP4, {"format": "mxfp4-pack-quantized"}, "mxfp4"),
        (NVFP4, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (NVFP4, {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (AWQ, {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
    ],
)
def test_another_format_is_refused_by_name_with_those_that_work(tmp_path, source, changes, named):
    with pytest.raises(ModelError, match=f"{named}.*It loads FP8.*int4.*NVFP4"):
        open_model(with_config(tmp_path, source, **changes), Settings())


@pytest.mark.parametrize(
    ("source", "changes"),
    [
        (FP8, {"weight_block_size": 128}),
        (FP8, {"modules_to_not_convert": ["(lm_head"]}),
        (GPTQ, {"dynamic": {"-:(": {}}}),
        (AWQ, {"modules_to_not_convert": [3]}),
        (AWQ, {"modules_to_not_convert": "visual"}),
        (NVFP4, {"config_groups": {"group_0": ["Linear"]}}),
    ],
)
def test_a_malformed_config_is_named(tmp_path, source, changes):
    with pytest.raises(ModelError, match=r"quantization config .* is not valid"):
        open_model(with_config(tmp_path, source, **changes), Settings())


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (AWQ, ["awq", "awq_marlin", "int4"]),
        (GPTQ, ["gptq_marlin", "moe_wna16"]),
        (FP8, ["fp8"]),
        (NVFP4, ["compressed-tensors", "nvfp4"]),
    ],
)
def test_names_that_match_the_checkpoint_change_nothing(source, names):
    plain = open_model(source, Settings()).names
    assert all(open_model(source, Settings(quantization=n)).names == plain for n in names)


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (AWQ, "gptq", r"stored as int4 \(awq\)"),
        (AWQ, "fp8", r"stored as int4 \(awq\)"),
        (FP8, "int4", "stored as fp8"),
        (TINY, "awq", "not quantised. --quantization fp8 or int4"),
        (TINY, "nvfp4", "not quantised"),
        (TINY, "bitsandbytes", "is fp8 or int4.*cannot be 'bitsandbytes'"),
    ],
)
def test_a_name_that_does_not_match_is_refused(source, name, message):
    with pytest.raises(SettingsError, match=message):
        open_model(source, Settings(quantization=name))


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_quantising_on_load_moves_no_weight_by_more_than_half_a_step(kind):
    source = DATA / "tiny-qwen3.5-moe"
    plain = open_model(source, Settings())
    originals = dict(zip(plain.names, open_weights(plain), strict=True))
    blueprint = open_model(source, Settings(quantization=kind))
    model = blueprint.with_weights(list(open_weights(blueprint)))
    matrices = dict(quantised_matrices(model))
    assert len(matrices) == 3 * 7 and all(path[:2] == ("decoder", "layers") for path in matrices)

    for path, matrix in matrices.items():
        rounded = float64.dequantised(matrix.weight())
        original = np.zeros_like(rounded)
        unpadded = originals["-".join(map(str, path))]
        original[tuple(map(slice, unpadded.shape))] = unpadded
        largest = np.abs(original).max(axis=-1, keepdims=True)
        if kind == "fp8":  # three bits of mantissa, and subnormal steps of 2 ** -9
            limit = np.maximum(np.abs(original) / 16, largest / 448 / 1024) * (1 + 1e-6)
        else:  # sixteen codes span a group, with a scale that has eight bits
            limit = largest / 15 * (1 + 30 / 256)
        assert np.all(np.abs(rounded - original) <= limit)


def converted(tmp_path, source, **settings):
    blueprint = open_model(source, Settings(**settings))
    write_converted(blueprint, open_weights(blueprint), tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("source", [GPTQ, QUANTISED / "qwen3.5-moe+modelopt"])
def test_converting_keeps_every_bit_of_a_stored_format(tmp_path, source):
    assert_same(weights_of(converted(tmp_path, source)), weights_of(source))


def test_a_plain_converted_checkpoint_is_quantised_as_its_source_is(tmp_path):
    out = converted(tmp_path, TINY)
    assert_same(weights_of(out, quantization="int4"), weights_of(TINY, quantization="int4"))


def test_a_checkpoint_converted_to_one_precision_refuses_another(tmp_path):
    out = converted(tmp_path, TINY, quantization="int4")
    assert_same(weights_of(out), weights_of(TINY, quantization="int4"))
    with pytest.raises(SettingsError, match="stored as int4"):
        open_model(out, Settings(quantization="fp8"))


def test_an_fp8_page_is_half_the_size():
    def page_bytes(**settings):
        blueprint = open_model(TINY, Settings(**settings))
        return byte_size(resident_shapes(blueprint, PoolSizes(1, 0, 0, 0))["caches"])

    assert page_bytes(kv_cache_dtype="fp8") * 2 == page_bytes()
    # A checkpoint that was calibrated for FP8 does not switch it on.
    caches = open_model(NVFP4, Settings()).caches
    assert {cache.dtype for cache in caches} == {jnp.dtype("bfloat16")}


def test_the_shards_that_the_index_names_are_downloaded(tmp_path, monkeypatch):
    hub = tiny_copy(tmp_path / "hub", source=QUANTISED / "qwen3.5-moe+modelopt")
    (hub / "model.safetensors").rename(hub / "layers-[0].safetensors")
    index = {"weight_map": {"any": "layers-[0].safetensors"}}
    (hub / "model.safetensors.index.json").write_text(json.dumps(index))
    (hub / "consolidated.safetensors").write_bytes(b"")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()

    def download(name, allow_patterns, **_):
        for file in filter_repo_objects(
            [f.name for f in hub.iterdir()], allow_patterns=allow_patterns
        ):
            (snapshot / file).write_bytes((hub / file).read_bytes())
        return snapshot

    monkeypatch.setattr(files_module, "snapshot_download", download)
    assert_same(weights_of("someone/model"), weights_of(QUANTISED / "qwen3.5-moe+modelopt"))
    assert not (snapshot / "consolidated.safetensors").exists()


@needs_shared
@pytest.mark.parametrize(
    ("model", "kinds", "plain"),
    [
        ("Qwen2-VL-2B-Instruct-AWQ", ["int4"], set()),
        ("Qwen3-VL-4B-Thinking-FP8", ["fp8"], {"head"}),
        ("Qwen3.6-27B-FP8", ["fp8"], {"head"}),
        ("Ministral-3-8B-Instruct-2512", ["fp8"], {"head"}),
        ("Qwen3.6-35B-A3B-NVFP4", ["fp8", "nvfp4"], set()),
        pytest.param("Qwen3-VL-30B-A3B-Instruct-FP8", ["fp8"], {"head"}, marks=pytest.mark.matrix),
        pytest.param("Qwen3.6-27B-W4A16", ["int4"], {"head"}, marks=pytest.mark.matrix),
        ("Qwen3.5-27B-GPTQ-Int4", ["int4"], {"head", "qkv", "gate", "z", "out"}),
        pytest.param("Gemma-4-31B-IT-NVFP4", ["nvfp4"], {"qkv", "out"}, marks=pytest.mark.matrix),
        pytest.param(
            "Gemma-4-26B-A4B-NVFP4",
            ["nvfp4"],
            {"qkv", "out", "gate_up", "down"},  # the last two are the dense MLP's
            marks=pytest.mark.matrix,
        ),
    ],
)
def test_a_published_config_leaves_the_right_matrices_plain(model, kinds, plain):
    blueprint = open_model(SHARED / "model-configs" / model, Settings())
    assert blueprint.weight_kinds == kinds
    matrices = {"head", "qkv", "gate", "z", "out", "gate_up", "down"}
    in_decoder = [name for name in blueprint.names if name.startswith("decoder")]
    assert {name.removesuffix("-weight").split("-")[-1] for name in in_decoder} & matrices == plain


@needs_shared
def test_mlx_is_refused_by_name():
    with pytest.raises(ModelError, match="quantised with MLX"):
        open_model(SHARED / "model-configs/Qwen3.8-27B-MLX-4bit", Settings())
