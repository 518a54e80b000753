import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import LLM, ModelError
from jaxmm.loading.checkpoint import open_weights
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.families import Blueprint
from jaxmm.options.settings import Settings
from tests.support import TINY, tiny_copy

NAME = "model.text_model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(NAME), f"missing {NAME}"),
        (lambda t: t.update({"lm_head.weight": np.ones(1)}), r"lm_head.weight of shape \(1,\)"),
        (lambda t: t.update({"model.spare": np.ones(1)}), "holds model.spare"),
        (
            lambda t: t.update({NAME: np.ones((64, 128))}),
            rf"{NAME} of shape \(64, 128\).*\(128, 64\)",
        ),
        (lambda t: t.update({NAME: np.ones((128, 64), np.int8)}), f"{NAME} as I8"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, edit, message):
    tensors = load_file(tiny_copy(tmp_path) / "model.safetensors")
    edit(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda c: c.update(model_type="llava", architectures=["Llava"]),
            "Llava.*'llava'.*Qwen2.5-VL.*SmolVLM",
        ),
        (lambda c: c.update(quantization_config={"bits": 4}), "quantization_config"),
        (lambda c: c["text_config"].update(attention_bias=True), "attention_bias"),
        (lambda c: c["text_config"]["rope_parameters"].update(rope_type="spiral"), "spiral"),
        (lambda c: c["text_config"].update(output_gate_type="sigmoid"), "output_gate_type"),
        (lambda c: c["vision_config"].update(hidden_act="relu"), "relu"),
    ],
)
def test_an_unsupported_config_is_named(tmp_path, edit, message):
    with pytest.raises(ModelError, match=message):
        LLM(tiny_copy(tmp_path, edit))


@pytest.mark.parametrize(
    ("file", "keep", "message"),
    [
        ("model.safetensors", 5000, "model.safetensors is damaged"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("config.json", 50, "Cannot read config.json"),
        ("config.json", None, "has no config.json"),
        ("tokenizer.json", 50, "Cannot load the tokenizer"),
        ("chat_template.jinja", None, "no chat template"),
    ],
)
def test_a_damaged_or_absent_file_is_named(tmp_path, file, keep, message):
    path = tiny_copy(tmp_path) / file
    path.write_bytes(path.read_bytes()[:keep]) if keep else path.unlink()
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


def test_shards_load_like_one_file(tmp_path):
    tensors = load_file(tiny_copy(tmp_path) / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    shard_of = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({n: t for n, t in tensors.items() if shard_of[n] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))

    def load(path):
        blueprint = Blueprint(ModelFolder(path), Settings(dtype="float32"))
        return open_weights(blueprint)

    for sharded, whole in zip(load(tmp_path), load(TINY), strict=True):
        np.testing.assert_array_equal(sharded, whole)
