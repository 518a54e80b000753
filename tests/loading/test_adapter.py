"""LoRA adapters that PEFT saved, against PEFT's own answers with nothing merged."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import LLM, ModelError, SettingsError
from jaxmm.engine.setup import open_model
from jaxmm.loading.checkpoint import open_checkpoint, open_weights
from jaxmm.model_files import files
from jaxmm.models.weights import Tensor
from jaxmm.options.settings import Settings
from tests.loading.test_converted import assert_same_weights
from tests.models.test_families import GREEDY, assert_matches
from tests.support import (
    DATA,
    GIVEN_POOL,
    QUANTISED,
    SMALL,
    TINY,
    expected_cases,
    jaxmm_in_process,
    tiny_copy,
)

QWEN = DATA / "tiny-qwen3-vl-moe"
FOR_QWEN = DATA / "checkpoints/lora-qwen3-vl-moe"
FOR_TINY = DATA / "checkpoints/lora-idefics3"


def check(adapter, model, /, **settings):
    case = expected_cases(adapter / "expected.json")["one_image"]
    with LLM(model, **SMALL, **settings) as llm:
        reply = llm.chat(case["messages"], GREEDY, mm_processor_kwargs=case["mm_processor_kwargs"])
    assert_matches([reply], [case])
    assert llm.plan.adapter == str(adapter)
    assert any(str(adapter) in note for note in llm.plan.notes)


def edited(folder, source=FOR_QWEN, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((source / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.slow
def test_patterns_rank_stabilised_scaling_the_tower_and_saved_modules():
    check(FOR_QWEN, QWEN, adapter=FOR_QWEN, **GIVEN_POOL)


@pytest.mark.slow
def test_an_adapted_embedding_is_parted_from_the_output_layer_that_it_was_tied_to():
    check(FOR_TINY, TINY, adapter=FOR_TINY, **GIVEN_POOL)


@pytest.mark.matrix
@pytest.mark.parametrize("family", ["glm4v", "paddleocr-vl", "lighton-ocr"])
def test_tensors_that_are_renamed_or_reordered_as_they_load(family):
    adapter = DATA / f"checkpoints/lora-{family}"
    check(adapter, DATA / f"tiny-{family}", adapter=adapter, max_model_len=320, **GIVEN_POOL)


@pytest.mark.matrix
def test_smolvlm_with_its_real_weights_from_the_adapter_alone(smolvlm):
    adapter = DATA / "checkpoints/lora-smolvlm"
    check(adapter, adapter, max_image_tokens=64)


def test_beside_its_base_alone_and_converted_are_all_alike(tmp_path):
    beside = edited(tiny_copy(tmp_path / "beside"), FOR_TINY)
    alone = edited(tmp_path / "alone", FOR_TINY, base_model_name_or_path=str(TINY))
    with_config = edited(tmp_path / "config", FOR_TINY, base_model_name_or_path=str(TINY))
    done = jaxmm_in_process("convert", TINY, tmp_path / "converted", "--adapter", FOR_TINY)
    assert done.returncode == 0, done.stderr
    shutil.copy(beside / "config.json", with_config)
    for folder in (beside, alone):
        assert_same_weights(folder, tmp_path / "converted")
    converted = open_model(tmp_path / "converted", Settings())
    assert converted.folder.adapter_name == str(FOR_TINY)
    with pytest.raises(SettingsError, match="has been converted"):
        open_model(tmp_path / "converted", Settings(adapter=FOR_TINY))
    with pytest.raises(SettingsError, match="has an adapter of its own"):
        open_model(beside, Settings(adapter=FOR_QWEN))
    folder = open_model(with_config, Settings()).folder
    assert folder.fetch_weights() == [TINY / "model.safetensors"]
    assert folder.tokenizer_files.path == TINY
    assert folder.generation_config == open_model(TINY, Settings()).folder.generation_config


def test_the_hubs_merged_weights_give_way_to_the_base_and_a_folders_are_named(
    tmp_path, monkeypatch, caplog
):
    merged = edited(tiny_copy(tmp_path / "merged"), FOR_TINY, base_model_name_or_path=str(TINY))
    tensors = load_file(merged / "model.safetensors")
    save_file({name: 2 * x for name, x in tensors.items()}, merged / "model.safetensors")
    monkeypatch.setattr(files, "snapshot_download", lambda *_, **__: merged)
    monkeypatch.setattr(files, "list_repo_files", lambda *_, **__: [])
    alone = edited(tmp_path / "alone", FOR_TINY, base_model_name_or_path=str(TINY))
    assert_same_weights("org/merged", alone)
    assert "applied twice" not in caplog.text
    open_model(merged, Settings())
    assert "holds both weights and an adapter" in caplog.text


@pytest.mark.parametrize(
    ("family", "inside"),
    [("qwen3.5", "model.language_model."), ("idefics3", "model.text_model.")],
)
def test_an_adapter_that_was_trained_on_the_decoder_alone_is_merged(tmp_path, family, inside):
    model = DATA / f"tiny-{family}"
    name = f"{inside}layers.0.mlp.up_proj.weight"
    weight = load_file(model / "model.safetensors")[name].astype(np.float32)
    rng = np.random.default_rng(0)
    down, up = (
        rng.standard_normal(shape, np.float32) for shape in [(2, weight.shape[1]), (len(weight), 2)]
    )
    module = "base_model.model.model.layers.0.mlp.up_proj"
    factors = {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 4}')
    read = open_checkpoint(open_model(model, Settings(adapter=tmp_path)))
    np.testing.assert_allclose(read(Tensor(name, weight.shape)), weight + 2 * up @ down, atol=1e-5)


def test_an_adapters_own_template_and_image_settings_come_first(tmp_path):
    (edited(tmp_path) / "chat_template.jinja").write_text("Its own.")
    (tmp_path / "preprocessor_config.json").write_text('{"max_pixels": 4096}')
    folder = open_model(QWEN, Settings(adapter=tmp_path)).folder
    assert (folder.chat_template(), folder.image_settings) == ("Its own.", {"max_pixels": 4096})
    assert folder.tokenizer_files.path == QWEN


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"trainable_token_indices": [1]},
        {"novel_config": {"a": 1}},
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, change):
    with pytest.raises(ModelError, match=next(iter(change))):
        open_model(QWEN, Settings(adapter=edited(tmp_path, **change)))


def test_an_adapter_that_does_not_suit_its_model_is_named(tmp_path):
    def refused(model, adapter, message):
        with pytest.raises(ModelError, match=message):
            open_weights(open_model(model, Settings(adapter=adapter)))

    refused(TINY, FOR_QWEN, "which the model does not have")
    refused(QUANTISED / "qwen3-vl-moe+gptq", FOR_QWEN, "is quantised|another model")
    refused(edited(tmp_path, base_model_name_or_path="/content/base"), None, "with --adapter")
    file = tmp_path / "adapter_model.safetensors"
    tensors = load_file(file)
    name = next(name for name in tensors if "q_proj.lora_B" in name)
    save_file({**tensors, name: np.ones((3, tensors[name].shape[1]))}, file)
    refused(QWEN, tmp_path, "trained on another model")
    file.unlink()
    refused(QWEN, tmp_path, "but no adapter_model.safetensors")
