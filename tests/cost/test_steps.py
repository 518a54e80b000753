"""The modelled steps of published models, against arithmetic on their configs."""

import json

import pytest

from jaxmm.cost.rates import FITTED, rates_of
from jaxmm.memory.cards import CARDS
from tests.support import SHARED, TINY, jaxmm, jaxmm_in_process, needs_gpu_compiler, needs_shared

CONTEXT = 1000
VOCAB = 151_936
HEAD = 128
# The decoders of Qwen3-VL-8B and 30B-A3B.
DENSE = {
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
}
SPARSE = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
# And of Qwen3.5-35B-A3B.
HYBRID = {
    "hidden_size": 2048,
    "head_dim": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "num_hidden_layers": 40,
    "layer_types": 10 * [*3 * ["linear_attention"], "full_attention"],
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


def write_config(folder, model_type, sizes):
    text = {"num_attention_heads": 32, "head_dim": HEAD, "vocab_size": VOCAB, **sizes}
    vision = {"out_hidden_size": sizes["hidden_size"]}
    config = {"model_type": model_type, "text_config": text, "vision_config": vision}
    (folder / "config.json").write_text(json.dumps(config))


def needed_bytes(sizes, requests):
    """The matrices and the KV that a decode step must read, in 16 bits."""
    hidden, kv_heads = sizes["hidden_size"], sizes["num_key_value_heads"]
    attention = 2 * (32 + kv_heads) * HEAD * hidden
    if experts := sizes.get("num_experts"):
        unused = (1 - sizes["num_experts_per_tok"] / experts) ** requests
        mlp = (
            experts * hidden + experts * (1 - unused) * 3 * sizes["moe_intermediate_size"] * hidden
        )
    else:
        mlp = 3 * sizes["intermediate_size"] * hidden
    kv = requests * CONTEXT * 2 * kv_heads * HEAD
    return 2 * (sizes["num_hidden_layers"] * (attention + mlp + kv) + VOCAB * hidden)


@needs_gpu_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "sizes"), [("qwen3_vl", DENSE), ("qwen3_vl_moe", SPARSE)], ids=["8b", "30b-a3b"]
)
def test_a_decode_step_moves_little_beyond_its_weights_and_kv(tmp_path, model_type, sizes):
    write_config(tmp_path, model_type, sizes)
    most = {1: 1.05, 32: 1.05, 256: 1.10}
    done = jaxmm_in_process(
        "bench", "step", tmp_path, *(f"--decode={count}" for count in most), "--json"
    )
    report = json.loads(done.stdout)
    assert report["modelled"]
    for (requests, ratio), step in zip(most.items(), report["steps"], strict=True):
        needed = needed_bytes(sizes, requests)
        print(requests, step["bytes"] / needed)
        assert step["needed_bytes"] == pytest.approx(needed, rel=0.03)
        assert 0.97 * needed < step["bytes"] <= ratio * needed
        assert step["floor_seconds"] < step["modelled_seconds"]
    assert report["steps"][0]["launches"] <= (600 if sizes is SPARSE else 390)
    assert sizes is DENSE or report["steps"][0]["modelled_seconds"] <= 5.5e-3


@needs_gpu_compiler
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "least", "most"), [("fp8", 0.5, 0.58), ("int4", 0.25, 0.36)])
def test_quantised_weights_spare_a_lone_decode_most_of_its_bytes(tmp_path, kind, least, most):
    write_config(tmp_path, "qwen3_vl", DENSE)
    done = jaxmm_in_process("bench", "step", tmp_path, "-q", kind, "--decode=1", "--json")
    (step,) = json.loads(done.stdout)["steps"]
    print(kind, step["bytes"], step["modelled_seconds"])
    assert least < step["bytes"] / needed_bytes(DENSE, 1) <= most
    assert step["launches"] <= 470


@needs_gpu_compiler
@pytest.mark.slow
def test_a_lone_decode_of_a_hybrid_model_with_experts_takes_few_launches(tmp_path):
    write_config(tmp_path, "qwen3_5_moe", HYBRID)
    done = jaxmm_in_process("bench", "step", tmp_path, "--decode=1", "--decode=32", "--json")
    lone, batch = json.loads(done.stdout)["steps"]
    assert lone["launches"] <= 620
    assert lone["bytes"] <= 1.05 * lone["needed_bytes"]
    assert batch["bytes"] <= 1.05 * batch["needed_bytes"]


@needs_gpu_compiler
@needs_shared
@pytest.mark.matrix
@pytest.mark.parametrize(("size", "launches"), [("E4B", 640), ("26B-A4B", 570), ("31B", 660)])
def test_a_lone_decode_of_gemma_4_takes_few_launches(size, launches):
    model = SHARED / f"model-configs/gemma-4-{size}-it"
    done = jaxmm_in_process("bench", "step", model, "--decode=1", "--json")
    (lone,) = json.loads(done.stdout)["steps"]
    print(size, lone["launches"], lone["bytes"], lone["needed_bytes"])
    assert lone["launches"] <= launches
    assert lone["needed_bytes"] <= lone["bytes"] <= 1.05 * lone["needed_bytes"]


@needs_gpu_compiler
@needs_shared
@pytest.mark.matrix
def test_a_prefill_with_heads_of_512_is_charged_for_its_repeated_scores():
    model = SHARED / "model-configs/gemma-4-E4B-it"
    done = jaxmm_in_process("bench", "step", model, "--prefill=512", "--json")
    (step,) = json.loads(done.stdout)["steps"]
    attention = step["parts"]["attention"]
    pairs, heads = 512 * 513 // 2, 8  # the window is 512, so it hides nothing
    sliding = 35 * 2 * (256 + 256)
    full = 7 * 2 * (2 * 512 + 512)  # two blocks each take all the scores
    assert attention["flops"] == pytest.approx(pairs * heads * (sliding + full))


@needs_gpu_compiler
@pytest.mark.slow
def test_the_table_labels_its_times_as_modelled():
    done = jaxmm("bench", "step", TINY, "--gpu=l4", "--prefill=20", "--cached=64", "--patches=16")
    assert done.stdout.count("modelled for l4") == done.stdout.count("physical floor") == 2
    assert "none is measured" in done.stdout


@needs_gpu_compiler
def test_a_step_beyond_the_limits_is_refused_by_name():
    done = jaxmm_in_process("bench", "step", TINY, "--decode=9", "--max-num-seqs=8")
    assert done.returncode == 2 and "--max-num-seqs" in done.stderr


def test_the_forecast_is_slower_than_vllm_where_we_run_other_kernels():
    h100, b200 = rates_of(CARDS["h100"]), rates_of(CARDS["b200"])
    assert h100.collective_us > FITTED["h100"].collective_us
    assert h100._replace(collective_us=FITTED["h100"].collective_us) == FITTED["h100"]
    assert b200.attention_tflops < FITTED["b200"].attention_tflops
    assert b200.vit_tflops < FITTED["b200"].vit_tflops


@pytest.mark.parametrize("card", CARDS)
def test_every_card_has_rates_within_its_nominal_bandwidth(card):
    assert 0.6 < rates_of(CARDS[card]).memory_gb_s / CARDS[card].bandwidth_gb_s < 1
