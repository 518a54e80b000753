"""A trial passes what is right, and nothing else."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from jaxmm.common.units import MIB
from jaxmm.ops import backends, rowwise, sampler
from jaxmm.ops.kernel import Site
from jaxmm.ops.samples import USUAL_FORMATS
from jaxmm.tuning import sampler_trial, trial
from jaxmm.tuning.cases import cases_for
from jaxmm.tuning.reference import NoVerdict, Reference, reference_for
from jaxmm.tuning.trial import WrongResult, check_and_time
from tests.standin import Standin
from tests.support import TINY, needs_gpu_compiler

(GELU,) = cases_for(Site("gelu", "float32", 32), tiny=True)


def test_several_calls_a_launch_each_update_a_state_of_their_own(monkeypatch):
    monkeypatch.setattr(trial, "_calls_and_copies", lambda *_: (3, 1))  # as on a GPU
    (case,) = cases_for(Site("delta_decode", "float32", 16, outputs=16), tiny=True)
    assert check_and_time(case, backends.REFERENCES["delta_decode"]).error < 1e-6


@pytest.mark.parametrize("weight_mib", [4, 12, 48, 128, 600])
def test_a_products_weight_has_left_the_cache_before_it_is_read_again(monkeypatch, weight_mib):
    monkeypatch.setattr(trial, "on_gpu", lambda: True)
    calls, copies = trial._calls_and_copies(MIB, weight_mib * MIB, weight_mib * MIB)
    assert calls % copies == 0 and 2 * 128 <= copies * weight_mib <= 2048  # the largest L2


@pytest.mark.parametrize(
    ("op", "ignored"),
    [("decode", "window"), ("prefill", "window"), ("prefill", "images")],
)
@pytest.mark.slow
def test_attention_that_ignores_part_of_its_mask_fails_at_a_real_window(op, ignored):
    site = Site(f"{op}_attention", "bfloat16", 16, scale=1.0, window=1024)
    site = site._replace(looks_ahead=op == "prefill")

    def faulty(q, pages, batch, *into, scale, window):
        if ignored == "images":
            batch = batch._replace(ahead=None)
        window = 0 if ignored == "window" else window
        return backends.REFERENCES[site.op](q, pages, batch, *into, scale=scale, window=window)

    case = cases_for(site, tiny=False)[-1]
    check_and_time(case, backends.REFERENCES[site.op])
    with pytest.raises(WrongResult):
        check_and_time(case, faulty)


def test_each_copy_of_a_weight_has_memory_of_its_own(monkeypatch):
    monkeypatch.setattr(trial, "_calls_and_copies", lambda *_: (4, 2))
    site = Site("scaled_product", "float32", 128, outputs=32, weights=USUAL_FORMATS["int4"])
    (case,) = cases_for(site, tiny=True)
    launch = trial._Launch(reference_for(case), backends.REFERENCES[site.op], 1)
    places = [weight.codes.unsafe_buffer_pointer() for _, weight in launch._inputs[0]]
    assert places[0] == places[2] != places[1] == places[3]
    assert launch.check(1e-4) < 1e-4


def test_results_are_written_over_nan_and_never_over_an_earlier_answer():
    reference = reference_for(GELU)
    launch = trial._Launch(reference, rowwise.gelu, 0)
    (blank,) = reference.blank_results()
    assert jnp.isnan(blank).all()
    address = blank.unsafe_buffer_pointer()
    launch._buffers = [[blank]]
    jax.block_until_ready(launch())
    assert launch._buffers[0][0].unsafe_buffer_pointer() == address


@pytest.mark.parametrize("value", [0, float("nan")])
def test_a_reference_of_zeros_or_nan_gives_no_verdict(monkeypatch, value):
    monkeypatch.setitem(backends.REFERENCES, "gelu", lambda x, *_, form: jnp.full_like(x, value))
    reference = Reference("gelu", GELU.sample())
    with pytest.raises(NoVerdict):
        reference.require_sound()
    with pytest.raises(NoVerdict):
        reference.error_of([jnp.full_like(reference.sample.args[0], value)])


@pytest.mark.parametrize("vocab", [300, pytest.param(248_320, marks=pytest.mark.matrix)])
def test_the_sampler_passes_its_trial(vocab):
    assert sampler_trial.check_sampler(vocab).seconds > 0


@pytest.mark.parametrize(
    ("part", "broken", "complaint"),
    [
        ("_cut_off", lambda odds, *_, wanted: jnp.zeros((len(odds), 1)), "top_k rules out"),
        ("_draw", lambda logits, _: jnp.argmax(logits, axis=-1), "only the likeliest"),
        ("_adjusted", lambda logits, *_: logits, "a penalty and a ban rules out"),
        ("_likeliest", lambda logits, _, real=sampler._likeliest: real(logits, 1), "as likeliest"),
    ],
    ids=["no cut-off", "no draw", "no adjustment", "one turn"],
)
def test_a_sampler_that_skips_a_branch_or_a_loop_fails_its_trial(
    monkeypatch, part, broken, complaint
):
    real = sampler_trial._sample
    monkeypatch.setattr(sampler_trial, "_sample", lambda *args: real(*args))  # for a fresh trace
    monkeypatch.setattr(sampler, part, broken)
    with pytest.raises(WrongResult, match=complaint):
        sampler_trial.check_sampler(300)


def on_the_standin(folder, script):
    standin = Standin(folder)
    environment = standin.environment() | {"JAXMM_TRIALS": "on"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return standin.counts()


@needs_gpu_compiler
@pytest.mark.slow
def test_a_device_that_gives_only_zeros_passes_nothing_and_no_reference_is_autotuned(tmp_path):
    script = """
import os
import pytest
from jaxmm.memory.cards import CARDS
from jaxmm.ops import backends
from jaxmm.ops.kernel import Site
from jaxmm.tuning import cases, reference, trial
from tests.standin import map_state

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
assert trial.on_gpu()
site, chip = Site("vit_attention", "bfloat16", 64), CARDS["h100"].chip
(case,) = cases.cases_for(site, tiny=True)
with pytest.raises(reference.NoVerdict):
    trial.prepare(case)
assert map_state().timings == 0
with pytest.raises(reference.NoVerdict):
    trial.run_trial(case, backends.choices("triton", site, chip)[0], chip)
"""
    assert on_the_standin(tmp_path, script).contexts


@pytest.mark.matrix
@needs_gpu_compiler
def test_a_start_on_a_device_that_gives_only_zeros_trusts_no_kernel_and_no_graph(tmp_path):
    script = f"""
from jaxmm.options.settings import Settings
from jaxmm.ops.backends import XLA
from jaxmm.engine.setup import open_model, set_up_planner

settings = Settings(dtype="bfloat16", memory=4 << 30)
planner = set_up_planner(open_model({str(TINY)!r}, settings), settings)
selection = planner.programs.selection
assert set(selection.measured.values()) == {{XLA}} and not selection.graph_loops
notes = " ".join(planner._trial_notes)
assert "zeros or NaN" in notes and "failed its trial" in notes, notes
assert "dropped" not in notes and "checked and timed" not in notes, notes
"""
    on_the_standin(tmp_path, script)
