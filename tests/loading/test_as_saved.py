"""Folders as people's tools really leave them."""

import json
import shutil
from fnmatch import fnmatch
from unittest.mock import MagicMock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import LLM, ModelError, SettingsError
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.engine.setup import open_model
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.model_files import files
from jaxmm.options.settings import Settings
from tests.loading.test_converted import assert_same_weights
from tests.models.test_families import GREEDY, assert_matches, rewrite_tensors
from tests.support import DATA, GIVEN_POOL, SMALL, TINY, build, expected_cases, tiny_copy

TEXT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role + ': ' + turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def shard(folder, count, name="model-{:05}-of-{:05}.safetensors"):
    tensors = load_file(TINY / "model.safetensors")
    places = {key: name.format(1 + number % count, count) for number, key in enumerate(tensors)}
    for file in set(places.values()):
        save_file({k: v for k, v in tensors.items() if places[k] == file}, folder / file)
    return {"weight_map": places}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository's folder. Files reach its snapshot only as they are asked for."""
    repository = tiny_copy(tmp_path / "repository")
    snapshot = tmp_path / "a1b2c3"
    snapshot.mkdir()

    def download(name, revision, allow_patterns, tqdm_class):
        assert revision in (None, "v2", snapshot.name)
        for file in repository.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
        (snapshot / f"asked-for-{revision}").touch()
        return snapshot

    monkeypatch.setattr(files, "snapshot_download", download)
    return repository


def test_only_weights_that_are_missing_get_a_progress_bar(hub, monkeypatch):
    download = MagicMock(wraps=files.snapshot_download)
    monkeypatch.setattr(files, "snapshot_download", download)
    for bars in (1, 0):
        download.reset_mock()
        files.Files("someone/model", None, []).fetch_weights()
        assert [call.kwargs["tqdm_class"] for call in download.call_args_list].count(None) == bars


@pytest.mark.parametrize("where", ["folder", "hub"])
@pytest.mark.parametrize("fault", ["no index", "stale index", "stale index and shard", "own names"])
def test_shards_and_indexes(hub, where, fault):
    name = "layers-{}.safetensors" if fault == "own names" else "model-{:05}-of-{:05}.safetensors"
    index = shard(hub, 3, name)
    if fault != "no index":
        (hub / "model.safetensors.index.json").write_text(json.dumps(index))
    if fault.startswith("stale"):
        for file in sorted(hub.glob("model-*"))[fault.endswith("shard") :]:
            file.unlink()
    else:
        (hub / "model.safetensors").unlink()
    assert_same_weights(hub if where == "folder" else "org/model", TINY)


def test_shards_of_two_saves_are_refused(tmp_path):
    (tiny_copy(tmp_path) / "model.safetensors").unlink()
    shard(tmp_path, 2)
    shard(tmp_path, 3)
    with pytest.raises(ModelError, match="shards of several saves"):
        LLM(tmp_path)


def test_a_revision_is_asked_of_the_hub_and_refused_for_a_folder(hub):
    assert (open_model("org/model", Settings(revision="v2")).folder.path / "asked-for-v2").exists()
    with pytest.raises(SettingsError, match="--revision is for a model on the hub"):
        open_model(hub, Settings(revision="v2"))


@pytest.mark.parametrize(
    "renames",
    [
        {r"^model\.visual\.": "model.language_model.visual."},
        {r"^model\.language_model\.": "model.language_model.language_model.language_model."},
    ],
)
def test_misplaced_prefixes(tmp_path, renames):
    source = DATA / "tiny-qwen3.5"
    rewrite_tensors(tiny_copy(tmp_path, source=source), renames)
    assert (
        load_file(tmp_path / "model.safetensors").keys()
        != load_file(source / "model.safetensors").keys()
    )
    assert_same_weights(tmp_path, source)


def falsely_tied(folder):
    """transformers unties it, and so gives the answers of its source."""
    source = DATA / "checkpoints/llama"
    shutil.rmtree(folder)
    tiny_copy(folder, lambda config: config.update(tie_word_embeddings=True), source)
    return source


def test_a_trained_head_unties_a_tied_config_and_a_copy_does_not(hub, caplog):
    assert_same_weights(hub, falsely_tied(hub))
    assert "weights differ" in caplog.text
    tensors = load_file(hub / "model.safetensors")
    tensors["lm_head.weight"] = np.copy(tensors["model.embed_tokens.weight"])
    save_file(tensors, hub / "model.safetensors")
    assert open_model(hub, Settings()).model.decoder.is_tied


@pytest.mark.slow
def test_a_trained_head_that_only_the_download_shows(hub):
    case = json.loads((falsely_tied(hub) / "expected.json").read_text())["text"]
    with LLM("org/model", **SMALL, **GIVEN_POOL) as llm:
        assert_matches([llm.chat(case["messages"], GREEDY)], [case])


def builder_of(folder, template=None):
    blueprint = open_model(folder, Settings())
    tokenizer = Tokenizer.load(blueprint.folder, blueprint.processors, template)
    return PromptBuilder(tokenizer, blueprint.processors, 999, 100, {})


def test_a_text_template_gets_the_images_written_into_its_strings(tmp_path, caplog):
    (tiny_copy(tmp_path, source=DATA / "tiny-qwen2.5-vl") / "chat_template.jinja").write_text(
        TEXT_TEMPLATE
    )
    case = expected_cases(tmp_path / "expected.json")["two_images"]
    assert build(builder_of(tmp_path), case["messages"]).token_ids == case["prompt_ids"]
    assert "knows no images" in caplog.text


@pytest.mark.parametrize("template", ["{{ 1 / 0 }}", "{% if", "{{ messages[0].role }}"])
def test_a_template_that_cannot_chat_is_refused_at_the_start_with_the_cure(tmp_path, template):
    (tiny_copy(tmp_path) / "chat_template.jinja").write_text(template)
    with pytest.raises(ModelError, match=r"cannot write a plain chat.*with chat_template"):
        LLM(tmp_path)
    case = expected_cases(TINY / "expected.json")["text"]
    good = (TINY / "chat_template.jinja").read_text()
    (tmp_path / "good.jinja").write_text(good, "utf-8-sig")
    for given in (good, tmp_path / "good.jinja"):
        assert build(builder_of(tmp_path, given), case["messages"]).token_ids == case["prompt_ids"]


def test_end_tokens_come_from_the_config_if_need_be(tmp_path):
    tiny_copy(tmp_path, lambda config: config["text_config"].update(eos_token_id=[7, 9]))
    assert open_model(tmp_path, Settings()).folder.generation_config["eos_token_id"] == 256
    (tmp_path / "generation_config.json").unlink()
    assert open_model(tmp_path, Settings()).folder.generation_config == {"eos_token_id": [7, 9]}
