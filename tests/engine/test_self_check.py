"""The start-up check, which is meant for a GPU, on the CPU. Its kernels are planted here."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxmm import LLM, KernelError, SamplingParams
from jaxmm.engine import startup
from jaxmm.engine.self_check.probe import Probe
from jaxmm.errors import DeviceFaultError
from jaxmm.memory.cards import CARDS
from jaxmm.ops import backends
from jaxmm.ops.backends import REFERENCES, XLA, Choice
from jaxmm.ops.selection import Selection
from jaxmm.runtime import model_programs
from jaxmm.runtime.program_store import ProgramStore
from jaxmm.runtime.sites import sites_of
from jaxmm.tuning import in_process, model_trials, trial, tuner
from tests.support import DATA, GIVEN_POOL, QUANTISED, TINY, expected_cases

pytestmark = pytest.mark.slow

FIRST, SECOND = Choice("pallas"), Choice("triton")
LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 80, "max_model_len": 1024}


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """Plays a card. `kernels[op]` is the first of two candidates there, and XLA's the second."""
    planted = {}
    monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path))

    def trials_for(blueprint, settings):
        selection = Selection(settings.kernels, CARDS["h100"].chip, gpu=False)
        return model_trials.ModelTrials(blueprint, selection, "card", most_children=1)

    def bind(op, choice, chip, interpret=False, usual=backends.bind):
        return planted[op] if choice == FIRST else usual(op, XLA, chip, interpret)

    def candidates(self, site):
        return [FIRST, SECOND] if site.op in planted else [XLA]

    def planted_sites(blueprint):
        return [site for site in sites_of(blueprint) if site.op in planted]

    times = {FIRST: 1.0, SECOND: 2.0}

    def run_trial(case, choice, chip):
        return trial.run_trial(case, choice, chip)._replace(seconds=times[choice])

    monkeypatch.setattr(startup, "trials_for", trials_for)
    monkeypatch.setattr(backends, "bind", bind)
    monkeypatch.setattr(Selection, "candidates", candidates)
    monkeypatch.setattr(model_programs, "kernels_of", lambda backend: {})
    monkeypatch.setattr(model_trials, "sites_of", planted_sites)
    monkeypatch.setattr(model_trials, "sampler_trial", lambda vocab: None)
    monkeypatch.setattr(tuner, "TrialProcess", in_process.InProcess)  # which sees these patches
    monkeypatch.setattr(tuner, "run_trial", run_trial)
    return planted


def spoilt(op, rows, spoil):
    """XLA's version of an operation, but for calls with so many rows."""

    def kernel(x, *args, **options):
        result = REFERENCES[op](x, *args, **options)
        return spoil(result) if len(x) == rows else result

    return kernel


@pytest.fixture
def unstored(monkeypatch):
    """A program that holds a callback cannot be stored."""
    monkeypatch.setattr(ProgramStore, "write", lambda *_: None)


def crash(x):
    def fail(_):
        raise RuntimeError("an illegal memory access")

    return jax.pure_callback(fail, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def start(folder=TINY, dtype="float32", **options):
    return LLM(folder, dtype=dtype, **LIMITS | options)


def answers_rightly(llm):
    case = expected_cases(TINY / "expected.json")["two_images"]
    params = SamplingParams(max_tokens=len(case["token_ids"]), temperature=0, ignore_eos=True)
    reply = llm.chat(case["messages"], params, mm_processor_kwargs=case["mm_processor_kwargs"])
    return reply.token_ids == case["token_ids"]


def test_a_kernel_that_is_wrong_in_one_bucket_gives_way_and_stays_dropped(kernels, caplog):
    kernels["prefill_attention"] = spoilt("prefill_attention", 80, lambda x: 1.1 * x)
    kernels["gated_silu"] = REFERENCES["gated_silu"]
    for start_number in range(2):
        caplog.clear()
        with start(**GIVEN_POOL) as llm:
            assert llm.plan.kernels["prefill_attention"] == "triton"
            assert llm.plan.kernels["gated_silu"] == "pallas"
            notes = " ".join(llm.plan.notes)
            assert "pallas prefill_attention at width" in notes and "all programs agreed" in notes
            assert answers_rightly(llm)
        assert ("differ by" in caplog.text and "mixed_80" in caplog.text) == (start_number == 0)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("op", "rows", "spoil"),
    [
        ("gated_silu", 32, lambda x: 1.1 * x),  # the bucket that the others are compared with
        ("decode_attention", 2, lambda x: x.at[-1].set(jnp.nan)),
        ("vit_attention", 320, lambda x: x.at[-16:].set(0)),
        ("gated_silu", 80, crash),
    ],
    ids=["the first bucket", "NaN in a last row", "the end of a vision bucket", "a crash"],
)
def test_other_faults_are_caught(kernels, unstored, op, rows, spoil):
    kernels[op] = spoilt(op, rows, spoil)
    with start() as llm:
        assert llm.plan.kernels[op] == "triton" and answers_rightly(llm)


@pytest.mark.matrix
def test_a_crash_that_ruins_the_device_is_settled_at_the_next_start(kernels, unstored, monkeypatch):
    kernels["gated_silu"] = spoilt("gated_silu", 32, crash)
    with monkeypatch.context() as patch:
        ruined = SimpleNamespace(local_devices=jax.local_devices, device_put=None)
        patch.setattr(in_process, "jax", ruined)
        with pytest.raises(DeviceFaultError, match=r"mixed_32.*The next start tries"):
            start(max_num_batched_tokens=32)
    with start(max_num_batched_tokens=32) as llm:
        assert llm.plan.kernels["gated_silu"] == "triton"


@pytest.mark.matrix
@pytest.mark.parametrize("shift", [0.5, jnp.nan])
def test_a_disagreement_that_no_kernel_causes_drops_none(kernels, monkeypatch, shift):
    kernels["gated_silu"] = REFERENCES["gated_silu"]

    def run(self, route, usual=Probe.run):
        return usual(self, route) + (shift if route.decode.name == "decode_2" else 0)

    monkeypatch.setattr(Probe, "run", run)
    few_programs = partial(start, max_num_batched_tokens=32)
    if jnp.isnan(shift):
        with pytest.raises(KernelError, match=r"not finite.*No kernel in use differs"):
            few_programs()
        return
    with few_programs() as llm:
        assert llm.plan.kernels["gated_silu"] == "pallas"
        assert any("differ by 0.5" in note for note in llm.plan.notes)


@pytest.mark.matrix
def test_a_kernel_that_could_not_be_tried_is_not_said_to_have_passed(kernels, monkeypatch):
    kernels["prefill_attention"] = spoilt("prefill_attention", 80, lambda x: 1.1 * x)

    def prepare(case):
        if case.sizes[-1] == 80:
            raise MemoryError("Out of memory")

    monkeypatch.setattr(tuner, "prepare", prepare)
    with start() as llm:
        assert any("prefill_attention could not be tried" in note for note in llm.plan.notes)


CHECKPOINTS = [*sorted(DATA.glob("tiny-*")), *sorted(QUANTISED.iterdir())]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("folder", "options"),
    [
        pytest.param(
            DATA / "tiny-qwen3.5",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            id="drafts",
        ),
        pytest.param(TINY, {"max_model_len": 64, "max_image_tokens": 16}, id="one page"),
        pytest.param(
            DATA / "tiny-qwen3.5",
            {
                "speculative_config": {"method": "mtp"},
                "load_format": "dummy",
                "language_model_only": True,
            },
            id="a draft layer",
        ),
        pytest.param(TINY, {"kv_cache_dtype": "fp8"}, id="FP8 KV"),
        pytest.param(TINY, {"runner": "pooling"}, id="an embedder"),
        pytest.param(
            DATA / "checkpoints/phi3", {"hf_overrides": {"sliding_window": 9}}, id="a window"
        ),
        pytest.param(TINY, {"tensor_parallel_size": 2}, id="two devices"),
        *(pytest.param(each, {}, id=each.name) for each in CHECKPOINTS),
    ],
)
def test_healthy_programs_agree_and_all_are_on_a_route(kernels, monkeypatch, folder, options):
    called, listed, compiled = set(), set(), set()

    def run(self, route, usual=Probe.run):
        state = self._runner._state
        compiled.update(p.name for p in state.programs.values() if "weights" in p.reads)
        with monkeypatch.context() as patch:
            call = state.call
            patch.setattr(state, "call", lambda name, *xs: called.add(name) or call(name, *xs))
            listed.update(self.programs(route))
            return usual(self, route)

    monkeypatch.setattr(Probe, "run", run)
    with start(folder, "bfloat16", **options) as llm:
        assert any("all programs agreed" in note for note in llm.plan.notes)
        assert llm.stats.prompt_tokens == 0
    assert called and called == listed == compiled


def test_the_check_is_skipped_on_the_cpu(tiny_llm):
    assert not any("test prompt" in note for note in tiny_llm.plan.notes)
