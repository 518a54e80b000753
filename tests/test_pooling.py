"""Embeddings and scores, against sentence-transformers in float32."""

import asyncio
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import LLM, AsyncLLM, ModelError, PoolingParams, RequestError, SettingsError
from jaxmm.engine.setup import open_model
from jaxmm.loading.checkpoint import open_weights
from jaxmm.loading.converted import write_converted
from jaxmm.model_files.folder import ModelFolder
from jaxmm.options.settings import Settings
from tests import clips
from tests.loading.test_converted import assert_same_weights
from tests.pooling_checkpoints import INPUTS, POOLING, QUERY, SENTENCES, VIDEO_SIZE, checkpoint
from tests.support import DATA, GIVEN_POOL, SMALL, jaxmm_in_process, user

EXPECTED = json.loads((POOLING / "expected.json").read_text())
PICTURE = {"type": "image", "image": INPUTS["image"]["image"]}
LIMITS = {**SMALL, **GIVEN_POOL}
AS_IN_VLLM = {
    "architectures": ["Qwen3VLForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


def inputs():
    return INPUTS | {"video": {"video": clips.reference_files()["clip.mov"]}}


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def preempting(llm, monkeypatch):
    """Nothing grows in such an engine, so this preempts each request once, in its third chunk."""
    scheduler = llm._engine._loop._stepper._scheduler
    schedule = scheduler.schedule
    seen = set()

    def schedule_with_preemption():
        for request in list(scheduler.running):
            if 64 <= request.computed < request.prompt_length and request not in seen:
                seen.add(request)
                scheduler._preempt(request)
        return schedule()

    monkeypatch.setattr(scheduler, "schedule", schedule_with_preemption)


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("mean", {}),
        pytest.param("last", {}, marks=pytest.mark.matrix),  # which the server's tests have too
        pytest.param("last", {"tensor_parallel_size": 2}, marks=pytest.mark.matrix),
    ],
)
@pytest.mark.slow
def test_embeddings_in_chunks_in_a_batch_after_a_hit_and_after_preemption(
    tmp_path, monkeypatch, mode, settings
):
    expected = EXPECTED[mode]
    given = inputs()
    text = given["text"]
    with LLM(checkpoint(tmp_path, mode), **LIMITS, **settings) as llm:
        assert {each.name.partition("_")[0] for each in llm.plan.programs} == {
            *("allocate", "vision", "video", "mixed", "pool", "map")
        }
        for salt in "first", "first", "preempted":
            if salt == "preempted":
                preempting(llm, monkeypatch)
            found = llm.embed(list(given.values()), cache_salt=salt, mm_processor_kwargs=VIDEO_SIZE)
            assert_close([each.outputs.embedding for each in found], [expected[k] for k in given])
        assert llm.stats.preemptions >= 3
        assert bool(llm.stats.cached_tokens) == (mode == "last")  # a mean needs every token
        assert_close(llm.embed(text, prompt_name="query")[0].embedding, expected["query"])
        assert_close(llm.embed(text, instruction="Find a page.")[0].embedding, expected["query"])
        assert_close(llm.embed(text, PoolingParams(dimensions=16))[0].embedding, expected["short"])
        assert_close(llm.embed(text, truncate_prompt_tokens=100)[0].embedding, expected["cut"])
        [cosine] = llm.score(text, given["image"])
        assert_close(cosine.score, np.dot(expected["query"], expected["image"]))
        assert llm.embed([]) == []
        with pytest.raises(RequestError, match="is an embedder, and writes no text"):
            llm.chat(user("Hello"))
        assert llm.stats.compilations_after_ready == llm.stats.generated_tokens == 0


@pytest.mark.slow
def test_a_text_embedder_keeps_its_instruction_and_some_text_when_it_cuts(tmp_path):
    config = checkpoint(tmp_path, "last") / "sentence_bert_config.json"
    modalities = json.loads(config.read_text())["modality_config"]
    config.write_text(json.dumps({"modality_config": {"text": modalities["text"]}}))
    instruction = "Find the page that answers this: "
    with LLM(config.parent, **LIMITS, language_model_only=True) as llm:
        [short] = llm.embed("red", instruction=instruction)
        length = short.prompt_tokens
        [cut] = llm.embed("red house", instruction=instruction, truncate_prompt_tokens=length)
        assert list(cut.prompt_token_ids) == list(short.prompt_token_ids)
        with pytest.raises(RequestError, match="cannot be cut"):
            llm.embed("red house", instruction=instruction, truncate_prompt_tokens=length - 3)


async def check_cuts(llm):
    """A token is a letter here. The longest text gives way, wherever it stands."""
    for document in "abc", {"content": [{"type": "text", "text": "abc"}, PICTURE]}:
        [short] = await llm.score("q" * 9, document)
        [cut] = await llm.score("q" * 90, document, truncate_prompt_tokens=short.prompt_tokens)
        assert list(cut.prompt_token_ids) == list(short.prompt_token_ids)


@pytest.mark.slow
def test_scores_share_their_query(tmp_path, monkeypatch):
    expected = EXPECTED["reranker"]
    given = inputs()

    async def check(llm):
        for salt in "plain", "preempted":
            found = await llm.score(
                QUERY, list(given.values()), cache_salt=salt, mm_processor_kwargs=VIDEO_SIZE
            )
            assert_close([each.outputs.score for each in found], [expected[k] for k in given])
            assert [each.cached_tokens for each in found] == [0, 128, 256, 128]  # an image too
            preempting(llm, monkeypatch)
        assert llm.stats.preemptions
        [by_image] = await llm.score(given["image"], given["text"], use_activation=False)
        assert_close(1 / (1 + np.exp(-by_image.score)), expected["image_query"])
        await check_cuts(llm)
        with pytest.raises(RequestError, match="is a reranker"):
            await llm.embed("Hello")
        with pytest.raises(RequestError, match="2 queries for 3 documents"):
            await llm.score(["a", "b"], ["a", "b", "c"])

    with AsyncLLM(checkpoint(tmp_path, "reranker"), **LIMITS) as llm:
        asyncio.run(check(llm))


# It takes each message's content as a string, as the template that vLLM publishes does.
PAIR_TEMPLATE = (
    "system: Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<end>user: <Instruct>: Given a '
    "search query, retrieve relevant candidates that answer the query.<Query>:"
    "{{ messages | selectattr('role', 'eq', 'query') | map(attribute='content') | first }}\n"
    "<Document>:"
    "{{ messages | selectattr('role', 'eq', 'document') | map(attribute='content') | first }}"
    "<end>assistant:"
)


@pytest.mark.matrix
@pytest.mark.parametrize("template", [None, PAIR_TEMPLATE], ids=["qwens", "given"])
def test_vllms_flags_make_a_reranker_with_no_files(template, caplog):
    settings = {"runner": "pooling", "hf_overrides": AS_IN_VLLM, "chat_template": template}
    with LLM(DATA / "tiny-qwen3-vl", **LIMITS, **settings) as llm:
        assert_close(
            llm.score(QUERY, INPUTS["image_and_text"])[0].score, EXPECTED["qwens_reranker"]
        )
    assert "hf-overrides" not in caplog.text


@pytest.mark.matrix
@pytest.mark.parametrize("mode", ["last", "mean"])
def test_smollm2_with_its_real_weights(smolvlm, tmp_path, monkeypatch, mode):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if mode == "mean":
        folder = ModelFolder(model)
        folder.fetch_tokenizer(), folder.fetch_weights()
        model = shutil.copytree(folder.path, tmp_path / "model")
        shutil.copytree(POOLING / "smollm2-mean", model, dirs_exist_ok=True)
    with LLM(model, runner="pooling", max_model_len=320, **SMALL, **GIVEN_POOL) as llm:
        for _ in range(2):
            assert_close([e.embedding for e in llm.embed(SENTENCES)], EXPECTED[f"smollm2-{mode}"])
            preempting(llm, monkeypatch)
        assert llm.stats.preemptions


def test_a_model_that_generates_neither_embeds_nor_scores(tiny_llm):
    with pytest.raises(RequestError, match=r"generates text.*runner"):
        tiny_llm.embed("Hello")
    with pytest.raises(RequestError, match="generates text"):
        tiny_llm.score("Hello", "Hi")


@pytest.mark.parametrize(("name", "rows"), [("last", 0), ("reranker", 2)])
def test_only_the_scored_rows_of_the_output_layer_are_loaded(tmp_path, name, rows):
    folder = checkpoint(tmp_path, name)
    chat, pooled = (open_model(folder, Settings(runner=each)) for each in ("generate", "auto"))
    sizes = [sum(weight.size for weight in each.weights) for each in (chat, pooled)]
    assert sizes[0] - sizes[1] == (261 - rows) * 64


def test_a_checkpoint_of_the_inner_model_loads_alike_and_converts(tmp_path):
    whole = checkpoint(tmp_path / "whole", "mean")
    inner = checkpoint(tmp_path / "inner", "mean")
    tensors = load_file(inner / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(
        {k.removeprefix("model."): v for k, v in tensors.items()}, inner / "model.safetensors"
    )
    assert_same_weights(inner, whole)
    blueprint = open_model(inner, Settings())
    write_converted(blueprint, open_weights(blueprint), tmp_path / "converted")
    assert open_model(tmp_path / "converted", Settings()).pooling == blueprint.pooling


def edited(folder, file, edit):
    content = json.loads((folder / file).read_text())
    edit(content)
    (folder / file).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("name", "file", "edit", "message"),
    [
        (
            "last",
            "modules.json",
            lambda c: c[2].update(type="sentence_transformers.models.Dense"),
            "Dense",
        ),
        ("last", "modules.json", lambda c: c[1].update(type="custom_st.Pooling"), "custom_st"),
        ("last", "modules.json", lambda c: c.append(3), "does not list modules"),
        ("last", "1_Pooling/config.json", lambda c: c.update(pooling_mode="cls"), "'cls'"),
        ("last", "1_Pooling/config.json", lambda c: c.update(pooling_mode=["mean", "max"]), "max"),
        ("last", "sentence_bert_config.json", lambda c: c.update(do_lower_case=True), "do_lower"),
        ("reranker", "1_LogitScore/config.json", lambda c: c.update(true_token_id=999), "999"),
        (
            "reranker",
            "config_sentence_transformers.json",
            lambda c: c.update(activation_fn="torch.nn.Tanh"),
            "Tanh",
        ),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, file, edit, message):
    with pytest.raises(ModelError, match=message):
        open_model(edited(checkpoint(tmp_path, name), file, edit), Settings())


def test_older_files_get_qwens_template_and_instruction(tmp_path):
    folder = checkpoint(tmp_path, "last")
    for name in "sentence_bert_config.json", "config_sentence_transformers.json":
        (folder / name).unlink()
    flags = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    pooling = open_model(folder, Settings()).pooling
    assert pooling.uses_template and pooling.opens_reply and not pooling.takes_mean
    assert pooling.default_instruction == "Represent the user's input."


def test_settings_that_need_text_are_refused(tmp_path):
    folder = checkpoint(tmp_path / "model", "last")
    with pytest.raises(SettingsError, match="no --speculative-config"):
        open_model(folder, Settings(speculative_config={"method": "ngram"}))
    done = jaxmm_in_process(
        "batch", folder, INPUTS["image"]["image"], tmp_path / "out", "--max-tokens=5"
    )
    assert done.returncode and "writes no text for --max-tokens" in done.stderr
