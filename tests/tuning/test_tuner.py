import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from jaxmm import KernelError
from jaxmm.isolation.children import ChildError
from jaxmm.memory.cards import CARDS
from jaxmm.ops.backends import XLA, Choice
from jaxmm.ops.kernel import Site, Tiles
from jaxmm.tuning import tuner
from jaxmm.tuning.card_lock import LOCK_VARIABLE, alone_on_the_card, using_the_card
from jaxmm.tuning.cases import cases_for
from jaxmm.tuning.child import TrialProcess
from jaxmm.tuning.store import Store
from tests.support import TINY
from tests.tuning import faults
from tests.tuning.faults import CRASH, FULL, HANG, NAN, QUICK, RAISE, SLOW, WRONG

pytestmark = pytest.mark.slow

SITE = Site("gelu", "float32", 32)
UNWATCHED_CALL = TrialProcess.call


def triton(fault):
    return Choice("triton", Tiles(rows=fault))


def tune(*kinds, setting="auto", site=SITE, card="card", gpu=False, children=1):
    candidates = [*map(triton, kinds), *([XLA] if setting == "auto" else [])]
    selection = SimpleNamespace(
        setting=setting, gpu=gpu, chip=CARDS["h100"].chip, candidates=lambda _: candidates
    )
    return tuner.tune([site], selection, Store(card), children=children)


@pytest.fixture(autouse=True)
def tried(monkeypatch, tmp_path):
    """The faults that have reached a child. Only the hang gets a short time limit."""
    monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "run_trial", faults.run_trial)
    seen, call = [], TrialProcess.call

    def watched(self, function):
        fault = function.args[1].tiles.rows
        seen.extend([fault] if fault else [])
        with monkeypatch.context() as patch:
            patch.setattr(self, "seconds", 1 if fault == HANG else 90)
            return call(self, function)

    monkeypatch.setattr(TrialProcess, "call", watched)
    return seen


def test_wrong_crashing_and_hanging_candidates_are_dropped_with_a_warning(tried, caplog):
    kinds = SLOW, HANG, WRONG, NAN, CRASH, RAISE, QUICK
    tuned = tune(*kinds)
    assert tuned.choices == {SITE: triton(QUICK)}
    causes = ["did not finish", "error of 0.001", "error of inf", "crashed", "no such instruction"]
    for cause, note, record in zip(causes, tuned.notes[1:], caplog.records, strict=True):
        assert cause in note and "triton gelu" in note and record.message == note

    assert tune(*kinds).choices == tuned.choices
    assert tried == [*kinds, HANG]  # the second start tried only what had timed out


def test_a_child_that_dies_beside_others_is_blamed_only_when_it_dies_alone(tried):
    tuned = tune(SLOW, CRASH, QUICK, children=2)
    assert tuned.choices == {SITE: triton(QUICK)} and "crashed" in tuned.notes[1]
    assert tried == [SLOW, CRASH, CRASH, QUICK]


def test_a_timing_waits_until_no_other_child_uses_the_card(monkeypatch, tmp_path):
    monkeypatch.setenv(LOCK_VARIABLE, str(tmp_path / "lock"))

    def timing():
        with alone_on_the_card():
            return "timed"

    with ThreadPoolExecutor(1) as other:
        with using_the_card(), using_the_card():
            waiting = other.submit(timing)
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
        assert waiting.result() == "timed"


def test_the_reference_and_the_childs_start_are_outside_a_candidates_time(monkeypatch):
    monkeypatch.setenv("JAXMM_TRIAL_SECONDS", "0.01")
    with TrialProcess() as child:
        child.set_up(partial(time.sleep, 0.1))
        with pytest.raises(ChildError, match=r"within 0\.01 s"):
            UNWATCHED_CALL(child, partial(time.sleep, 0.1))


def test_the_choice_is_kept_by_card_and_shape_and_rebuilt_if_damaged(tried, tmp_path):
    assert tune(SLOW).choices == {SITE: XLA}
    tune(SLOW)
    assert len(tried) == 1
    tune(SLOW, card="another")
    assert len(tried) == 2
    # At this width XLA is quicker too, but needs too much memory.
    wide = SITE._replace(width=64)
    assert tune(SLOW, site=wide).choices == {wide: triton(SLOW)}
    for file in tmp_path.glob("kernels/*"):
        file.write_text('{"outcomes": [{')
    assert tune(SLOW).choices == {SITE: XLA} and len(tried) == 4


def test_a_back_end_asked_for_by_name_fails_loudly_and_a_full_card_is_not_remembered(tried):
    for _ in range(2):
        with pytest.raises(KernelError, match=r"--kernels triton cannot be used.*Out of memory"):
            tune(FULL, setting="triton")
    assert tried == [FULL, FULL]


def test_past_the_time_limit_only_default_tiles_are_tried(tried, monkeypatch):
    monkeypatch.setenv("JAXMM_TUNE_SECONDS", "0")
    assert tune(SLOW, QUICK, setting="triton").choices == {SITE: triton(SLOW)}
    assert tried == [SLOW]


def test_when_no_child_can_use_the_card_only_kernels_checked_before_are_used(tried, monkeypatch):
    monkeypatch.setattr(tuner, "cases_for", lambda site, tiny: cases_for(site, tiny=True))
    tuned = tune(QUICK, gpu=True)  # and the child finds only a CPU
    assert tuned.choices == {SITE: XLA} and "could not be checked" in tuned.notes[0]
    tune(QUICK, setting="triton")
    assert tune(QUICK, gpu=True).choices == {SITE: triton(QUICK)}


def test_a_start_tunes_before_jax_takes_the_card_and_compiles_what_was_chosen():
    pytest.importorskip("jax_triton")
    script = f"""
from types import SimpleNamespace
import jaxmm
from jaxmm import compat
from jaxmm.options.settings import Settings
from jaxmm.memory import cards, target
from jaxmm.ops.backends import XLA, has_kernels
from jaxmm.engine import setup
from jaxmm.tuning import model_trials

started = []

def tune(sites, selection, card, graph_trial, **options):
    assert len({{site.op for site in sites if has_kernels(site)}}) == 9
    started.append(compat.jax_has_started())
    choices = {{s: selection.candidates(s)[0] if s.op == "gelu" else XLA for s in sites}}
    return setup.Tuned(choices, ["tuned"], graph_loops=False)

chip = cards.CARDS["l4"].chip
driver = SimpleNamespace(chip=lambda: chip, name=str, cuda_version=str, total_bytes=int)
setup.attached_gpu = lambda: driver
setup.find_target = lambda settings, gpu: target.find_target(settings, "l4")
model_trials.tune = tune
plan = jaxmm.plan({str(TINY)!r}, max_num_seqs=1, max_num_batched_tokens=4)
assert [op for op, backend in plan.kernels.items() if backend != "xla"] == ["gelu"]
assert "tuned" in plan.notes and started == [False]
settings = Settings()
made = setup.set_up_planner(setup.open_model({str(TINY)!r}, settings), settings)
assert made.programs.selection.graph_loops is False
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
