"""Memory that runs short though the plan fits, at start-up and while serving."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxmm import LLM, EngineError, PlanError, SamplingParams
from jaxmm.memory.target import Target
from jaxmm.runtime.device_state import DeviceState
from jaxmm.runtime.shortage import shortage
from jaxmm.scheduler.wire import vision_layout
from tests.engine.faults import IN_POOL, OUTSIDE, failing_call
from tests.support import ROOT, SMALL, TINY, assert_same, flags_of, is_idle, noise, user, wait_until

GREEDY = SamplingParams(max_tokens=12, temperature=0, logprobs=0, ignore_eos=True)
SEEDED = replace(GREEDY, max_tokens=150, temperature=1, seed=3)
ONE_BUCKET = {**SMALL, "max_num_seqs": 1, "max_image_tokens": 16}
TILE = 64  # patches
WAYS = ["refused", "consumed", "later"]


@pytest.mark.parametrize(
    ("message", "where"),
    [
        (IN_POOL, "pool"),
        ("RESOURCE_EXHAUSTED: Out of memory allocating 4096 bytes.", "pool"),
        (OUTSIDE, "outside"),
        ("INTERNAL: failed to create cublas handle: CUBLAS_STATUS_ALLOC_FAILED", "outside"),
        (
            "RESOURCE_EXHAUSTED: Underlying backend ran out of memory trying to instantiate graph",
            "outside",
        ),
        ("INTERNAL: NCCL operation failed: Cuda failure 2 'out of memory'", "outside"),
        ("INTERNAL: BlasLt is unavailable", "outside"),
        ("INTERNAL: Failed to allocate 84934656 bytes for new constant", "outside"),
        ("INTERNAL: NCCL operation failed: 'Failed to CUDA calloc 6291456 bytes'", "outside"),
        ("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS", None),
    ],
)
def test_errors_are_told_apart(message, where):
    assert shortage(RuntimeError(message)) == where


def fail_above(monkeypatch, most_pages, name="allocate", **how):
    tried = []

    def fails(state, program, _):
        if program != name:
            return False
        pools, *_ = state.executables["allocate"].compiled.out_info
        tried.append(pools["caches"][0].shape[0])
        return tried[-1] > most_pages

    monkeypatch.setattr(DeviceState, "call", failing_call(fails, **how))
    return tried


@pytest.mark.slow
def test_a_start_retries_with_fewer_pages(monkeypatch, tiny_llm):
    tried = fail_above(monkeypatch, 110, "mixed_32", how="consumed")
    with LLM(TINY, **SMALL) as llm:
        assert tried == [128, 123, 107]
        assert (
            llm.plan.kv_cache_tokens == 107 * 64 and llm.plan.total_bytes <= llm.plan.budget_bytes
        )
        assert "lowered from 8,192 tokens" in llm.plan.notes[-1]
        monkeypatch.undo()
        assert_same(llm.chat(user("Hello"), GREEDY), tiny_llm.chat(user("Hello"), GREEDY))


@pytest.mark.slow
def test_retries_are_bounded_and_leave_nothing_behind(monkeypatch):
    tried, before = fail_above(monkeypatch, 0), len(jax.live_arrays())
    with pytest.raises(PlanError, match=r"Out of memory.*after 3 retries"):
        LLM(TINY, **SMALL)
    assert len(tried) == 4 and len(jax.live_arrays()) <= before


@pytest.mark.slow
def test_a_retry_never_lowers_an_explicit_limit(monkeypatch):
    tried = fail_above(monkeypatch, 28)
    with pytest.raises(PlanError, match=r"Out of memory.*does not fit.*max_model_len="):
        LLM(TINY, **ONE_BUCKET, max_model_len=2048)
    assert tried == [32]


@pytest.mark.slow
def test_outside_the_pool_the_library_says_what_to_set(monkeypatch):
    tried = fail_above(monkeypatch, 0, "mixed_32", message=OUTSIDE)
    with pytest.raises(PlanError, match=r"outside XLA's pool.*gpu_memory_utilization=0\.\d+"):
        LLM(TINY, **ONE_BUCKET)
    assert tried == [32]


@pytest.mark.parametrize(
    ("failures", "status"), [(1, 0), pytest.param(9, 1, marks=pytest.mark.matrix)]
)
@pytest.mark.slow
def test_outside_the_pool_a_command_starts_again_with_less(tmp_path, failures, status):
    script = tmp_path / "command.py"
    script.write_text(f"""
import os
from jaxmm.cli import main
from tests.engine import faults
if int(os.environ.get("JAXMM_RESTARTS", 0)) < {failures}:
    faults.DeviceState.call = faults.failing_call(lambda *_: True, message=faults.OUTSIDE)
main()
""")
    flags = flags_of(ONE_BUCKET)
    flags += ["--memory=3GiB", "--kv-cache-memory-bytes=4MiB", "--max-tokens=2"]
    command = [sys.executable, script, "generate", *flags, "--", TINY, "Hello"]
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(ROOT)}
    )
    shares = [float(share) for share in re.findall(r"utilization=(0\.\d+)", done.stderr)]
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    assert done.stderr.count("Starting again") == min(failures, 3)
    assert len(shares) >= min(failures, 3) and shares == sorted(set(shares), reverse=True)
    assert ("of a budget of 2.25 GiB" in done.stderr) == (status == 0)


def test_warm_up_compares_the_allocators_peak_with_the_plan(monkeypatch, capfd, caplog):
    readings = iter(
        [{"peak_bytes_in_use": 50, "bytes_in_use": 7}, {"peak_bytes_in_use": 2**30 + 7}]
    )
    monkeypatch.setattr(Target, "allocator_stats", lambda _: next(readings))
    with LLM(TINY, **ONE_BUCKET) as llm:
        assert llm.plan.peak_measured_bytes == 2**30
    assert re.search(r"MiB planned, 1\.00 GiB measured", capfd.readouterr().err)
    assert "above the plan" in caplog.text


@pytest.fixture
def llm():
    with LLM(TINY, **SMALL) as llm:
        yield llm
        wait_until(lambda: is_idle(llm) or llm.stats.error)
        assert llm.stats.compilations_after_ready == 0


def fail_vision(monkeypatch, how, fails):
    """Returns the real patches of each vision call that is tried."""
    tried = []

    def vision_fails(_, name, inputs):
        if not name.startswith("vision"):
            return False
        pixels, buffer = inputs
        layout = vision_layout(len(pixels), rows=0, has_adapters=False)
        tried.append(int(layout.split(buffer)["crops"].max()))
        return fails(tried[-1], pixels)

    monkeypatch.setattr(DeviceState, "call", failing_call(vision_fails, how))
    return tried


@pytest.mark.parametrize("how", WAYS)
def test_a_vision_batch_is_halved_and_the_bound_is_kept(tiny_llm, llm, monkeypatch, how):
    first, second = (user(noise(300, 300, seed)) for seed in (1, 2))
    expected = tiny_llm.chat([user("Go"), first, second], [SEEDED, GREEDY, GREEDY])
    assert llm.stats.vision_batch_patches == 2 * TILE  # nothing ramps up
    vision = llm._engine._loop._stepper._runner.vision
    vision.batch_patches = 10**6  # the half is of what was tried, not of this

    tried = fail_vision(monkeypatch, how, lambda patches, _: patches > TILE)
    replies = [*llm.chat([user("Go"), first], [SEEDED, GREEDY]), llm.chat(second, GREEDY)]
    for reply, alone in zip(replies, expected, strict=True):
        assert_same(reply, alone)
    assert tried == [2 * TILE] + [TILE] * 34
    assert (llm.stats.vision_batch_patches, llm.stats.rebuilds) == (TILE, how != "refused")


@pytest.mark.parametrize("how", WAYS)
def test_only_a_request_whose_image_fails_alone_is_failed(tiny_llm, llm, monkeypatch, how):
    good = user({"url": noise(64, 64), "detail": "low"})
    bad = user({"url": noise(64, 64).point(lambda _: 77), "detail": "low"}, "x" * 80)
    expected = tiny_llm.chat([user("Go"), good, bad], [SEEDED, GREEDY, GREEDY])

    fail_vision(monkeypatch, how, lambda _, pixels: np.all(pixels == 77, axis=1).any())
    beside = llm.stream(user("Go"), SEEDED)
    first = next(beside)
    with pytest.raises(EngineError, match="image alone"):
        llm.chat(bad, GREEDY)
    assert_same(llm.chat(good, GREEDY), expected[1])
    assert [piece.token_ids[0] for piece in (first, *beside)] == expected[0].token_ids

    monkeypatch.undo()  # neither cache may have kept what the failed request computed
    assert_same(llm.chat(bad, GREEDY), expected[2])


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("stage", ["mixed", "decode", "sample"])
@pytest.mark.slow
def test_lost_state_is_rebuilt_and_every_request_recomputed(tiny_llm, llm, monkeypatch, how, stage):
    asks = [user("Go"), user(noise(64, 64), "a" * 90), user("b" * 200), user("c"), user("d")]
    expected = tiny_llm.chat(asks, SEEDED)
    turns = iter(range(10**6))

    def fails(_, name, __):
        return name.startswith(stage) and next(turns) in (3, 4, 20)

    monkeypatch.setattr(DeviceState, "call", failing_call(fails, how))
    for reply, alone in zip(llm.chat(asks, SEEDED), expected, strict=True):
        assert_same(reply, alone)
    assert llm.stats.rebuilds == 3


@pytest.mark.parametrize("failing", [("mixed",), ("mixed", "allocate")])
def test_a_step_that_keeps_failing_stops_the_engine(llm, monkeypatch, failing):
    monkeypatch.setattr(
        DeviceState, "call", failing_call(lambda _, name, __: name.startswith(failing))
    )
    with pytest.raises(EngineError, match="Out of memory"):
        llm.chat(user("Go"), GREEDY)
    assert "Out of memory" in llm.stats.error
