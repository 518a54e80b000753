"""Tensor parallelism, beyond the answers that tests/models/test_families.py checks."""

import re
from collections import Counter

import httpx
import jax
import numpy as np
import pytest

from jaxmm import SettingsError, plan
from jaxmm.cost.hlo import launches_of
from jaxmm.engine.setup import open_model, set_up_planner
from jaxmm.options.settings import Settings
from jaxmm.runtime.limits import Limits
from tests.support import (
    DATA,
    data_url,
    expected_cases,
    flags_of,
    needs_gpu_compiler,
    serving,
    start_tight,
    tight,
    tiny_copy,
    user,
)

pytestmark = pytest.mark.slow

DENSE = DATA / "tiny-internvl-odd"


def test_each_device_holds_what_the_plan_says():
    before = {id(array) for array in jax.live_arrays()}
    with start_tight(DENSE, tensor_parallel_size=4) as llm:
        held = Counter()
        for array in [array for array in jax.live_arrays() if id(array) not in before]:
            shard_bytes = np.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
            held.update(dict.fromkeys(array.devices(), shard_bytes))
        assert list(held.values()) == [llm.plan.resident_bytes] * 4
    whole = sum(weight.size for weight in open_model(DENSE, Settings()).weights) * 4
    assert llm.plan.weights_bytes < 0.45 * whole


@pytest.mark.parametrize(
    ("family", "devices", "counts"), [("internvl-odd", 3, "1, 2, 4, 8"), ("qwen3.5", 2, "1")]
)
def test_an_impossible_count_names_the_possible_ones(family, devices, counts):
    with pytest.raises(SettingsError, match=f"It can be {counts}\\.$"):
        plan(DATA / f"tiny-{family}", tensor_parallel_size=devices)


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        ("internvl-odd", 2),
        *(
            pytest.param(*case, marks=pytest.mark.matrix)
            for case in (
                ("qwen3.5-moe", 4),
                ("qwen3-vl-moe", 2),
                ("qwen3-vl-moe", 4),
                ("qwen3.5-moe", 2),
                ("internvl-odd", 4),
            )
        ),
    ],
)
def test_through_the_server(tmp_path, family, devices):
    folder = DATA / f"tiny-{family}"
    case = expected_cases(folder / "expected.json")["two_images"]
    parts = case["messages"][0]["content"]
    messages = user(*(p.get("text") or {"url": data_url(p["image"].read_bytes())} for p in parts))
    body = {
        "messages": messages,
        "max_tokens": 32,
        "temperature": 0,
        "logprobs": True,
        "ignore_eos": True,
    }
    with serving(tmp_path / "log", folder, *flags_of(tight(folder, devices))) as server:
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).json()
        assert httpx.get(f"{server.url}/v1/plan").json()["tensor_parallel_size"] == devices
    logprobs = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    np.testing.assert_allclose(logprobs, case["logprobs"], atol=1e-3, rtol=0)


@needs_gpu_compiler
@pytest.mark.parametrize(
    ("family", "layers"),
    [("qwen3-vl", 3), pytest.param("qwen3.5-moe", 3, marks=pytest.mark.matrix)],
)
def test_a_step_reduces_twice_a_layer_and_gathers_nothing(family, layers):
    settings = Settings(tensor_parallel_size=2)
    model = set_up_planner(open_model(DATA / f"tiny-{family}", settings), settings, "h100").programs
    programs, resident = model.programs(Limits(1024, 16, 4, 128), pages=4096)
    mixed = [program for program in programs if program.name == "mixed_128"]
    [(_, compiled, memory)] = model.compiler.compile(mixed, resident)
    text = compiled.as_text()
    collectives = re.findall(r" (all-\w+|collective-permute|reduce-scatter)(?:-start)?\(", text)
    assert set(collectives) == {"all-reduce"}
    # The text also holds computations that nothing calls, so the count is of launches.
    launches = [launch for launch in launches_of(text) if launch.kind == "collective"]
    assert len(launches) == 2 * layers + 1  # and once for the embedding
    assert "mosaic" in text and "triton" in text and memory.temp_bytes < 2**26


@needs_gpu_compiler
@pytest.mark.matrix
def test_the_fewest_cards_that_fit_are_suggested(tmp_path):
    folder = tiny_copy(
        tmp_path, lambda c: c["text_config"].update(vocab_size=2**21, hidden_size=6144), DENSE
    )
    small = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "kernels": "xla"}
    refused = plan(folder, gpu="l4", **small)  # 48 GiB of weights, on cards of 22
    assert not refused.fits and refused.suggestions == ["--tensor-parallel-size 4"]
