"""`jaxmm serve` from its first start to a mixed load, with our kernels in its programs."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from jaxmm.memory.target import ALLOCATOR_BYTES
from tests.lora_adapters import write_adapters
from tests.pooling_checkpoints import checkpoint
from tests.support import DATA, data_url, encoded, flags_of, noise, serving, tiny_copy, user

pytestmark = pytest.mark.slow

MODEL = DATA / "tiny-qwen3-vl"
LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "max_image_tokens": 32}
STEP_NODES = 60  # the decoder's graphs have more, and the others fewer


def mixed_load(url, count):
    """Text and images, with penalties, biases, formats and shared prefixes. Returns the usages."""

    def ask(seed):
        rng = random.Random(seed)
        sides = [(rng.randint(30, 300), rng.randint(30, 300)) for _ in range(rng.randrange(3))]
        images = [{"url": data_url(encoded(noise(*side, seed)))} for side in sides]
        body = {
            "messages": user("x" * rng.choice([1, 90, 200]), *images, "What?"),
            "max_tokens": rng.randint(2, 30),
            "ignore_eos": True,
            "temperature": rng.choice([0, 1]),
            "frequency_penalty": rng.choice([0, 0.5]),
            "min_tokens": rng.choice([0, 2]),
        }
        response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=120)
        assert response.status_code == 200, response.text
        assert response.json()["usage"]["completion_tokens"] == body["max_tokens"]
        return response.json()["usage"]

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(ask, range(count)))


def test_a_server_starts_twice_and_then_leaves_its_graphs_alone(cards, tmp_path):
    card = cards(cache=tmp_path / "cache", step_microseconds=1000, step_nodes=STEP_NODES)
    environment = card.environment() | {"JAX_LOG_COMPILES": "1"}
    with serving(tmp_path / "first", MODEL, *flags_of(LIMITS), env=environment) as first:
        assert "Finished XLA compilation" in first.log.read_text()
        assert "JAXMM_TRIALS" in first.log.read_text()
        mixed_load(first.url, 2)
    assert card.counts().timings == 0

    with serving(tmp_path / "second", MODEL, *flags_of(LIMITS), env=environment) as server:
        ready = card.counts()
        usages = mixed_load(server.url, 80)
        load = card.counts().since(ready)
        assert "XLA compilation" not in server.log.read_text()
    assert any(usage["prompt_tokens_details"]["image_tokens"] for usage in usages)
    assert any(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    print(load)
    assert load.graph_builds == load.captures == load.modules == 0
    assert load.steps > 200
    assert load.node_updates <= 10 * load.steps

    kernels = library_load(card, MODEL, LIMITS)["kernels"]
    assert set(kernels.values()) == {"pallas", "triton"}


LIBRARY_LOAD = """
import json, sys, jax
from jaxmm import LLM, LoRARequest, SamplingParams
from tests.standin import map_state, read_counts
from tests.support import noise, user

with LLM(sys.argv[1], **json.loads(sys.argv[2])) as llm:
    ready = read_counts(map_state())
    live = sum(shard.data.nbytes for x in jax.live_arrays() for shard in x.addressable_shards[:1])
    sides = json.loads(sys.argv[3])
    asks = [user("x" * 7 * i, noise(sides[i % len(sides)], sides[0], i)) for i in range(24)]
    if llm.plan.task == "embed":
        llm.embed(asks)
    else:
        names = [None, *json.loads(sys.argv[2]).get("lora_modules", ())]
        adapters = [name and LoRARequest(name) for name in names * 24][:24]
        params = SamplingParams(max_tokens=20, top_k=5, ignore_eos=True)
        llm.chat(asks, params, lora_request=adapters)
    load = read_counts(map_state()).since(ready)._asdict()
    peak = max(device.memory_stats()["peak_bytes_in_use"] for device in jax.devices())
    sizes = {"live": live, "resident": llm.plan.resident_bytes, "planned": llm.plan.peak_bytes}
    others = {"peak": peak, "kernels": llm.plan.kernels, "drafts": llm.stats.drafts}
    print(json.dumps(load | sizes | others))
"""


def library_load(card, model, settings, sides=(100, 200), collectives=0):
    """`collectives` is the most in one graph. XLA captures each of them again at every launch."""
    done = card.run("-c", LIBRARY_LOAD, model, json.dumps(settings), json.dumps(sides))
    assert done.returncode == 0, done.output[-4000:]
    assert "rematerialization" not in done.stderr
    load = json.loads(done.stdout)
    print(load)
    assert load["graph_builds"] == 0
    assert load["captures"] <= collectives * load["graph_launches"]
    assert load["live"] == load["resident"]
    assert load["peak"] <= load["planned"] + ALLOCATOR_BYTES
    return load


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["tiny-qwen3.5-moe", "tiny-internvl-300m"])
def test_other_families_leave_their_graphs_alone(cards, name):
    load = library_load(cards(step_microseconds=1000, step_nodes=STEP_NODES), DATA / name, LIMITS)
    assert load["node_updates"] <= 3 * load["graph_launches"]


@pytest.mark.matrix
@pytest.mark.parametrize(
    "settings",
    [
        {"speculative_config": {"method": "mtp"}},
        {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    ],
    ids=["drafts", "fp8"],
)
def test_drafts_and_lower_precision_leave_the_graphs_alone(cards, settings):
    card = cards(step_microseconds=1000, step_nodes=STEP_NODES)
    settings = LIMITS | settings | {"load_format": "dummy"}
    load = library_load(card, DATA / "tiny-qwen3.5", settings)
    assert load["node_updates"] <= 3 * load["graph_launches"]
    assert (load["drafts"] > 0) == ("speculative_config" in settings)


@pytest.mark.matrix
def test_an_embedder_stays_within_its_plan_and_leaves_its_graphs_alone(cards, tmp_path):
    load = library_load(cards(), checkpoint(tmp_path / "model", "mean"), LIMITS)
    assert 0 < load["node_updates"] <= 3 * load["graph_launches"]


@pytest.mark.matrix
def test_swapping_adapters_stays_within_the_plan_and_builds_no_graph(cards, tmp_path):
    paths, _ = write_adapters(tmp_path, "qwen3-vl")
    adapters = {"lora_modules": {name: str(path) for name, path in paths.items()}, "max_loras": 3}
    card = cards(step_microseconds=1000, step_nodes=STEP_NODES)
    load = library_load(card, MODEL, LIMITS | adapters)
    assert load["kernels"]["add_low_rank"] == "triton"
    assert load["modules"] == 0
    assert load["node_updates"] <= 3 * load["graph_launches"]


@pytest.mark.matrix
def test_a_sliding_window_stays_within_its_plan_and_leaves_its_graphs_alone(cards):
    window = {"hf_overrides": {"text_config": {"sliding_window": 70}}}
    load = library_load(cards(), DATA / "tiny-ministral3", LIMITS | window)
    assert load["node_updates"] <= 3 * load["graph_launches"]


@pytest.mark.parametrize("size", ["e2b", pytest.param("26b", marks=pytest.mark.matrix)])
def test_gemma_4_whose_layers_share_the_pool_stays_within_its_plan(cards, size):
    settings = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "max_image_tokens": 70}
    load = library_load(cards(), DATA / f"tiny-gemma4-{size}", settings)
    assert load["node_updates"] <= 3 * load["graph_launches"]


@pytest.mark.matrix
def test_two_cards_leave_their_graphs_alone_but_for_nccls_calls(cards):
    settings = {**LIMITS, "tensor_parallel_size": 2}
    load = library_load(cards(gpus=2), MODEL, settings, collectives=2 * 3 + 1)  # of three layers
    assert load["node_updates"] - load["captures"] <= 3 * load["graph_launches"]


@pytest.mark.matrix
def test_pixels_of_several_pieces_move_nothing(cards, tmp_path):
    def enlarge(config):
        config["vision_config"]["patch_size"] = 32
        config["text_config"]["max_position_embeddings"] = 8192

    model = tiny_copy(tmp_path / "model", enlarge, source=MODEL)
    (model / "preprocessor_config.json").write_text(
        json.dumps({"patch_size": 32, "merge_size": 2, "max_pixels": 3000**2})
    )
    settings = {"load_format": "dummy", "max_num_seqs": 4, "kernels": "triton"}
    card = cards(others_bytes=0, step_microseconds=20_000, step_nodes=30)
    load = library_load(card, model, settings, sides=(2900, 2900, 300, 1500))  # up to 25 MB
    assert load["node_updates"] <= 3 * load["graph_launches"]
