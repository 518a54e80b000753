"""LoRA adapters that requests choose, against PEFT's answers with nothing merged."""

import json
import logging
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import LLM, LoRARequest, ModelError, RequestError, SettingsError
from jaxmm.engine.adapters import Adapters
from jaxmm.engine.setup import open_model
from jaxmm.llm import adapters_of
from jaxmm.options.settings import Settings
from tests.loading.test_adapter import edited
from tests.lora_adapters import write_adapter, write_adapters
from tests.models.test_families import FAMILIES, GREEDY, assert_matches
from tests.pooling_checkpoints import INPUTS, checkpoint
from tests.support import (
    DATA,
    GIVEN_POOL,
    QUANTISED,
    SMALL,
    expected_cases,
    jaxmm_in_process,
    logprobs,
    start_tight,
)

DENSE = DATA / "tiny-qwen3-vl"
CASES = expected_cases(DENSE / "expected.json")
IMAGES = CASES["two_images"]["messages"]
LAYER = "model.language_model.layers.0.mlp.up_proj"


def check_eight_through_three_slots(llm, folder, answers):
    cases = expected_cases(folder / "expected.json")
    asked = [(name, case) for case in ("text", "two_images") for name in [*answers, None]]
    asked = [each for pair in zip(asked[:9], asked[9:], strict=True) for each in pair] + asked[:9]
    replies = llm.chat(
        [cases[case]["messages"] for _, case in asked],
        GREEDY,
        lora_request=[name and LoRARequest(name) for name, _ in asked],
    )
    assert_matches(replies, [answers.get(name, cases)[case] for name, case in asked])
    assert llm.stats.preemptions > 0
    for name, has_hit in (("all", False), ("all", True), ("usual", False)):
        reply = llm.chat(cases["two_images"]["messages"], GREEDY, lora_request=LoRARequest(name))
        assert_matches([reply], [answers[name]["two_images"]])
        assert (reply.cached_tokens >= 128) == has_hit


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    paths, answers = write_adapters(tmp_path_factory.mktemp("adapters"), "qwen3-vl")
    with start_tight(DENSE, lora_modules=paths, max_loras=3) as llm:
        yield llm, paths, answers


@pytest.mark.slow
def test_eight_adapters_share_three_slots_and_nothing_compiles(dense, caplog):
    llm, _, answers = dense
    assert (llm.plan.max_loras, llm.plan.max_lora_rank) == (3, 16)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        check_eight_through_three_slots(llm, DENSE, answers)
    assert "ompil" not in caplog.text


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("folder", "devices"),
    [
        (DATA / "tiny-qwen3-vl-moe", 1),
        (DATA / "tiny-qwen3.5", 1),
        (QUANTISED / "qwen2-vl+awq", 1),
        (DENSE, 2),
        (DATA / "tiny-qwen3-vl-moe", 2),
        (QUANTISED / "qwen2-vl+awq", 2),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_experts_recurrent_layers_int4_and_two_devices(folder, devices, tmp_path):
    paths, answers = write_adapters(tmp_path, folder.name.removeprefix("tiny-"))
    with start_tight(folder, lora_modules=paths, max_loras=3, tensor_parallel_size=devices) as llm:
        check_eight_through_three_slots(llm, folder, answers)


@pytest.mark.matrix
def test_smolvlm_with_its_real_weights(smolvlm, tmp_path):
    paths, answers = write_adapters(tmp_path, "smolvlm")
    messages = CASES["one_image"]["messages"]
    with LLM(smolvlm, **SMALL, lora_modules=paths, max_image_tokens=64) as llm:
        replies = llm.chat(
            [messages] * 2,
            GREEDY,
            lora_request=[LoRARequest(name) for name in answers],
            mm_processor_kwargs={"size": {"longest_edge": 512}},
        )
    assert_matches(replies, [each["one_image"] for each in answers.values()])


def linear_layers(folder):
    """Every matrix of the checkpoint that is no table, router or expert."""
    others = "embed_tokens", "embedding", "pos_embed", "lm_head", "expert", "router", "mlp.gate."
    return {
        name.removesuffix(".weight"): tensor.shape
        for name, tensor in load_file(folder / "model.safetensors").items()
        if tensor.ndim == 2
        and name.endswith(".weight")
        and not any(word in name for word in (*others, "wte"))
    }


OTHER_FAMILIES = "idefics3", "qwen3-omni-audio", "gemma3", "gemma4-e2b", "gemma4-12b", "gemma4-26b"


@pytest.mark.matrix
@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES])
def test_every_family_answers_as_with_the_adapter_merged(family, tmp_path):
    folder = DATA / f"tiny-{family}"
    write_adapter(tmp_path, "all", linear_layers(folder))
    settings = {**GIVEN_POOL, "dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 72}
    settings["max_image_tokens"] = 72
    messages = CASES["one_image"]["messages"]
    short = replace(GREEDY, max_tokens=6)
    with LLM(folder, **settings, adapter=tmp_path) as llm:
        merged = llm.chat(messages, short)
    with LLM(folder, **settings, lora_modules={"a": tmp_path}) as llm:
        unmerged = llm.chat(messages, short, lora_request=LoRARequest("a"))
        assert logprobs(llm.chat(messages, short)) != pytest.approx(logprobs(merged), abs=1e-2)
    assert unmerged.token_ids == merged.token_ids
    np.testing.assert_allclose(logprobs(unmerged), logprobs(merged), atol=1e-3)


@pytest.mark.matrix
def test_an_embedder_takes_adapters(tmp_path):
    paths, _ = write_adapters(tmp_path, "qwen3-vl", ["all"])
    model = checkpoint(tmp_path / "embedder", "last")
    with LLM(model, **SMALL, **GIVEN_POOL, adapter=paths["all"]) as llm:
        [merged] = llm.embed([INPUTS["image_and_text"]])
    with LLM(model, **SMALL, **GIVEN_POOL, lora_modules=paths) as llm:
        unmerged, base = llm.embed(
            [INPUTS["image_and_text"]] * 2, lora_request=[LoRARequest("all"), None]
        )
    np.testing.assert_allclose(unmerged.embedding, merged.embedding, atol=1e-4)
    assert not np.allclose(base.embedding, merged.embedding, atol=1e-2)


@pytest.mark.matrix
def test_drafts_are_verified_under_each_requests_adapter(tmp_path):
    paths, answers = write_adapters(tmp_path, "qwen3-vl", ["all", "usual"])
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    with LLM(DENSE, **SMALL, **GIVEN_POOL, lora_modules=paths, speculative_config=drafts) as llm:
        requests = [LoRARequest(name) for name in paths]
        replies = llm.chat([CASES["text"]["messages"]] * 2, GREEDY, lora_request=requests)
        assert llm.stats.drafts > 0
    assert_matches(replies, [answers[name]["text"] for name in paths])


@pytest.mark.slow
def test_a_name_with_new_weights_shares_nothing_and_a_running_request_keeps_the_old(
    dense, tmp_path
):
    llm, paths, answers = dense
    request = LoRARequest("mine", 1, edited(tmp_path, paths["all"]))
    stream = llm.stream(IMAGES, GREEDY, lora_request=request)
    first = next(stream)
    edited(tmp_path, paths["patterns"])
    reply = llm.chat(IMAGES, GREEDY, lora_request=request)
    assert adapters_of(llm).unload("mine")
    assert_matches([reply], [answers["patterns"]["two_images"]])
    tokens = [token for piece in (first, *stream) for token in piece.token_ids]
    assert tokens == answers["all"]["two_images"]["token_ids"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (LoRARequest("other"), "No adapter is named 'other'. There are: all, "),
        (LoRARequest("other", 1, "/no/such/folder"), "/no/such/folder"),
        ("all", "is a LoRARequest"),
        ([None, None], "one for each prompt"),
    ],
)
def test_a_bad_lora_request_is_refused(dense, given, message):
    with pytest.raises(RequestError, match=message):
        dense[0].chat(IMAGES, GREEDY, lora_request=given)


def test_an_engine_without_slots_refuses_an_adapter(tiny_llm, tmp_path):
    with pytest.raises(RequestError, match="enable_lora"):
        tiny_llm.chat(CASES["text"]["messages"], lora_request=LoRARequest("a", 1, tmp_path))


def load(model, path, **settings):
    return Adapters(open_model(model, Settings(enable_lora=True, **settings))).load("a", path)


@pytest.mark.parametrize(
    ("module", "shape", "message"),
    [
        ("lm_head", (261, 64), "lm_head, which is not a plain linear layer.*--adapter"),
        ("model.language_model.embed_tokens", (261, 64), "embed_tokens.*--adapter"),
        ("model.language_model.layers.0.mlp.gate", (4, 64), "mlp.gate, which.*--adapter"),
        ("model.language_model.layers.0.mlp.experts.0.up_proj", (8, 64), "experts.*--adapter"),
        ("model.visual.patch_embed.proj", (32, 96), "patch_embed.proj.*--adapter"),
        ("model.language_model.layers.9.self_attn.q_proj", (8, 64), "model does not have"),
        ("model.language_model.layers.0.self_attn.q_proj", (7, 64), "trained on another model"),
    ],
)
def test_what_cannot_be_served_unmerged_is_refused_by_name(tmp_path, module, shape, message):
    with pytest.raises(ModelError, match=message):
        load(DATA / "tiny-qwen3-vl-moe", write_adapter(tmp_path, "all", {module: shape}))


def test_saved_modules_variants_high_ranks_and_infinities_are_refused(tmp_path):
    with pytest.raises(ModelError, match=r"replaces lm_head\.weight.*--adapter"):
        load(DATA / "tiny-qwen3-vl-moe", DATA / "checkpoints/lora-qwen3-vl-moe")
    good = write_adapter(tmp_path / "good", "all", {LAYER: (96, 64)})
    with pytest.raises(ModelError, match="use_dora"):
        load(DENSE, edited(tmp_path / "dora", good, use_dora=True))
    with pytest.raises(ModelError, match="rank of 8, and --max-lora-rank is 4"):
        load(DENSE, good, max_lora_rank=4)
    file = good / "adapter_model.safetensors"
    save_file({name: 1e6 * x for name, x in load_file(file).items()}, file)
    with pytest.raises(ModelError, match="not finite in float16"):
        load(DENSE, good, dtype="float16")


def test_an_adapter_may_be_of_the_inner_model_as_sentence_transformers_trains_it(tmp_path):
    whole, inner = (
        load(DENSE, write_adapter(tmp_path / name, "all", {name: (96, 64)}))
        for name in (LAYER, LAYER.removeprefix("model."))
    )
    np.testing.assert_equal(inner.factors, whole.factors)


def test_a_tower_that_is_off_needs_no_factors(tmp_path):
    paths, _ = write_adapters(tmp_path, "qwen3-vl", ["all", "encoders"])
    assert load(DENSE, paths["all"]).changes_encoders
    assert not load(DENSE, paths["all"], language_model_only=True).changes_encoders
    with pytest.raises(ModelError, match="only parts of the model that are not in use"):
        load(DENSE, paths["encoders"], language_model_only=True)


def test_lora_modules_are_read_as_vllm_writes_them():
    given = ["a=x/y=z", '{"name": "b", "path": "p", "base_model_name": "m"}']
    assert Settings(lora_modules=given).lora_modules == {"a": "x/y=z", "b": "p"}
    for bad in (["a"], ["=x"], ["a=x", "a=y"], ["{"], 3):
        with pytest.raises(SettingsError, match=r"lora.modules"):
            Settings(lora_modules=bad)


@pytest.mark.slow
def test_the_plan_counts_the_slots(dense):
    llm = dense[0]
    # Three slots of float32. Each matrix has a rank of 16, and a fused layer's rows have all of it.
    least = 3 * 4 * 16 * sum(sum(shape) for shape in linear_layers(DENSE).values())
    assert least <= llm.plan.adapters_bytes <= 2 * least
    assert llm.plan.to_dict()["adapters_bytes"] == llm.plan.adapters_bytes


@pytest.mark.matrix
def test_a_batchs_lines_choose_their_adapters(tmp_path):
    paths, answers = write_adapters(tmp_path, "qwen3-vl", ["all", "usual"])
    body = {"messages": CASES["text"]["messages"], "temperature": 0, "max_tokens": 1}
    lines = [
        {"custom_id": name, "body": {**body, "model": name, "logprobs": True}}
        for name in ("all", "usual", str(DENSE), "other")
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    modules = [f"{name}={path}" for name, path in paths.items()]
    files = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    flags = "--dtype=float32", "--max-num-seqs=2", "--max-num-batched-tokens=32"
    jaxmm_in_process("batch", DENSE, *files, *flags, "--lora-modules", *modules)
    results = {
        each["custom_id"]: each["response"]
        for each in map(json.loads, files[1].read_text().splitlines())
    }
    assert results.pop("other")["status_code"] == 404
    for name, response in results.items():
        [token] = response["body"]["choices"][0]["logprobs"]["content"]
        expected = answers.get(name, CASES)["text"]["logprobs"][0]
        assert token["logprob"] == pytest.approx(expected, abs=1e-3)
