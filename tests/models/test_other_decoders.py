"""Language models, InternVL's other decoders and --language-model-only, against transformers."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import LLM, RawPrompt, RequestError, plan
from jaxmm.engine.setup import open_model
from jaxmm.options.settings import Settings
from tests.loading.test_converted import assert_same_weights
from tests.models.test_families import GREEDY, assert_matches, check_engine
from tests.support import (
    DATA,
    GIVEN_POOL,
    HOUSE,
    SMALL,
    expected_cases,
    start_tight,
    tight,
    tiny_copy,
    user,
)

CHECKPOINTS = DATA / "checkpoints"
MATRIX = pytest.mark.matrix
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def check_text(folder, expected="expected.json", **settings):
    case = json.loads((folder / expected).read_text())["text"]
    with LLM(folder, **SMALL, **GIVEN_POOL, **settings) as llm:
        assert llm.tokenize(case["messages"]) == case["prompt_ids"]
        assert_matches([llm.chat(case["messages"], GREEDY)], [case])
        assert not any(program.name.startswith("vi") for program in llm.plan.programs)
        return llm.plan


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("qwen3_moe", marks=pytest.mark.slow),
        *(
            pytest.param(kind, marks=MATRIX)
            for kind in ("llama", "phi3", "qwen2", "qwen3", "qwen3_5_text", "qwen3_5_moe_text")
        ),
    ],
)
def test_a_language_model(kind):
    assert check_text(CHECKPOINTS / kind).max_image_tokens == 0


@pytest.mark.slow
def test_yarn_is_switched_on_by_an_override():
    check_text(CHECKPOINTS / "qwen3", "expected-yarn.json", hf_overrides={"rope_scaling": YARN})


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
        {"rope_parameters": YARN},
        {"text_config": {"rope_parameters": YARN}},
    ],
)
@pytest.mark.parametrize("folder", [CHECKPOINTS / "qwen3", DATA / "tiny-qwen3-vl"])
def test_an_override_reaches_the_decoder_at_any_level_and_stretches_the_context(folder, overrides):
    plain = open_model(folder, Settings()).model.decoder.spec
    spec = open_model(folder, Settings(hf_overrides=overrides)).model.decoder.spec
    assert (plain.context, spec.context) == (1024, 2048)
    assert spec.rotary.magnitude == pytest.approx(1 + 0.1 * np.log(4))
    assert spec.rotary.axes == plain.rotary.axes
    assert spec.rotary.tables[0][0] == plain.rotary.tables[0][0]
    assert spec.rotary.tables[0][-1] < plain.rotary.tables[0][-1] / 3


def test_an_override_of_nothing_is_reported(caplog):
    open_model(CHECKPOINTS / "qwen3", Settings(hf_overrides={"rope_scalling": YARN}))
    assert "'rope_scalling', which config.json does not have" in caplog.text


@MATRIX
def test_smollm2_with_its_real_weights(smolvlm):
    case = json.loads((DATA / "smollm2.json").read_text())["text"]
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **SMALL) as llm:
        assert llm.tokenize(case["messages"]) == case["prompt_ids"]
        assert_matches([llm.chat(case["messages"], GREEDY)], [case])


@MATRIX
def test_a_base_model_without_a_template_takes_raw_prompts(tmp_path):
    (tiny_copy(tmp_path, source=CHECKPOINTS / "qwen2") / "chat_template.jinja").unlink()
    case = json.loads((tmp_path / "expected.json").read_text())["text"]
    with start_tight(tmp_path) as llm:
        assert_matches([llm.chat(RawPrompt(case["prompt_ids"]), GREEDY)], [case])
        with pytest.raises(RequestError, match="with chat_template"):
            llm.chat(case["messages"])


@pytest.mark.parametrize(
    "family",
    ["qwen3-vl"]
    + [
        pytest.param(f, marks=MATRIX) for f in ("idefics3", "phi3-vision", "qwen2-vl", "qwen3-omni")
    ],
)
@pytest.mark.slow
def test_language_model_only_answers_text_alike_and_holds_only_the_decoder(family):
    folder = DATA / f"tiny-{family}"
    alone = check_text(folder, language_model_only=True)
    whole = plan(folder, **tight(folder))
    assert alone.weights_bytes < whole.weights_bytes
    assert alone.image_cache_bytes < whole.image_cache_bytes / 1000


@MATRIX
def test_language_model_only_says_why_it_refuses_an_image():
    refused = pytest.raises(RequestError, match="is an image, but language_model_only is set")
    with start_tight(CHECKPOINTS / "internvl-llama", language_model_only=True) as llm, refused:
        llm.chat(user(HOUSE))


@MATRIX
@pytest.mark.parametrize("decoder", ["llama", "phi3"])
def test_internvl_with_another_decoder(decoder):
    folder = CHECKPOINTS / f"internvl-{decoder}"
    check_engine(folder, expected_cases(folder / "expected.json"))


def test_internlm2s_layout_loads_as_the_llama_that_it_equals(tmp_path):
    """Its wqkv is `[KV head, that head's queries and then k and v, head size]`."""
    source = CHECKPOINTS / "internvl-llama"
    tiny_copy(
        tmp_path, lambda c: c["text_config"].update(model_type="internlm2", bias=False), source
    )
    names = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
    }
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if "self_attn.q_proj" in name]:
        q, k, v = (tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv")
        heads = np.concatenate([x.reshape(2, -1, 16, 64) for x in (q, k, v)], axis=1)
        tensors[name.replace("self_attn.q_proj", "attention.wqkv")] = heads.reshape(-1, 64)
    renamed = {re.sub("|".join(names), lambda m: names[m[0]], k): v for k, v in tensors.items()}
    assert "language_model.output.weight" in renamed
    save_file(renamed, tmp_path / "model.safetensors")
    assert_same_weights(tmp_path, source)
