"""What is tried, blamed and remembered. The child is scripted here; test_tuner.py has real ones."""

import threading
import time
from types import SimpleNamespace

import pytest

from jaxmm import KernelError, SettingsError
from jaxmm.engine import setup
from jaxmm.isolation.children import ChildCrashedError, ChildError, ChildSilentError
from jaxmm.memory.cards import CARDS
from jaxmm.ops.backends import XLA, Choice
from jaxmm.ops.kernel import Site, Tiles
from jaxmm.options.settings import Settings
from jaxmm.runtime.sites import SiteCall
from jaxmm.tuning import model_trials, tuner
from jaxmm.tuning.cases import case_like
from jaxmm.tuning.child import TrialProcess
from jaxmm.tuning.in_process import InProcess
from jaxmm.tuning.marks import Mark, RunMarks
from jaxmm.tuning.sampler_trial import check_sampler, sampler_trial
from jaxmm.tuning.store import Store
from jaxmm.tuning.trial import TrialTiming, on_gpu
from tests.support import TINY

CHIP = CARDS["h100"].chip
GELU = Site("gelu", "bfloat16", 64)
NORM = Site("rms_norm", "bfloat16", 64)
EXPERTS = Site("grouped_product", "bfloat16", 64, 8, 2, outputs=64, few_rows=True)
SLOW = Choice("triton", Tiles(rows=2))
QUICK = Choice("triton", Tiles(rows=1))
HOUR = 3600


class Script:
    """Answers for a child. Each hook returns an error to raise, or None."""

    def __init__(self):
        self.tried = []  # (case, choice), or "sampler"
        self.prepared = []
        self.start = lambda: None
        self.reference = lambda case: None
        self.candidate = lambda case, choice: None
        self.sampler = lambda: None

    def set_up(self, function):
        if function is on_gpu:
            return self._answer(self.start(), True)
        self.prepared.append(function.args[0])
        return self._answer(self.reference(function.args[0]), None)

    def call(self, function):
        if function.func is check_sampler:
            self.tried.append("sampler")
            return self._answer(self.sampler(), TrialTiming(1.0))
        case, choice, _ = function.args
        self.tried.append((case, choice))
        return self._answer(self.candidate(case, choice), TrialTiming(choice.tiles.rows or 3.0))

    def choices_tried(self):
        """Since it was last asked."""
        choices = [choice for _, choice in self.tried]
        self.tried.clear()
        return choices

    def _answer(self, error, result):
        if error:
            raise error
        return result


@pytest.fixture(autouse=True)
def child(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path))
    script = Script()
    monkeypatch.setattr(TrialProcess, "call", lambda _, function: script.call(function))
    monkeypatch.setattr(TrialProcess, "set_up", lambda _, function: script.set_up(function))
    return script


def tune(*sites, setting="auto", graph_trial=None, **options):
    candidates = [SLOW, QUICK, XLA] if setting == "auto" else [SLOW, QUICK]
    selection = SimpleNamespace(
        setting=setting, gpu=True, chip=CHIP, candidates=lambda _: candidates
    )
    return tuner.tune(list(sites), selection, Store("card"), graph_trial, **options)


def quick_hangs(case, choice):
    return ChildSilentError("it did not finish") if choice == QUICK else None


def test_a_kernel_that_timed_out_once_is_used_when_the_next_start_finds_it_correct(child):
    child.candidate = quick_hangs
    tuned = tune(GELU)
    assert tuned.choices == {GELU: SLOW} and "The next start tries it again" in tuned.notes[1]
    child.candidate = lambda case, choice: None
    assert tune(GELU).choices == {GELU: QUICK}
    assert child.choices_tried() == [SLOW, QUICK, XLA, QUICK]


def test_a_kernel_that_always_hangs_rests_longer_each_time(child, monkeypatch):
    child.candidate = quick_hangs
    began = time.time()

    def retried_after(hours):
        monkeypatch.setattr(time, "time", lambda: began + hours * HOUR)
        assert tune(GELU).choices == {GELU: SLOW}
        return QUICK in child.choices_tried()

    starts = 0, 0, 0.5, 1.5, 20, 26, 150, 200, 300
    assert [hours for hours in starts if retried_after(hours)] == [0, 0, 1.5, 26, 200]
    monkeypatch.setenv("JAXMM_TRIAL_SECONDS", "300")
    assert retried_after(300)


def test_a_failed_reference_blames_no_candidate_and_spares_the_other_sites(child):
    child.reference = lambda case: ChildError("it crashed") if case.site == GELU else None
    tuned = tune(GELU, NORM)
    assert tuned.choices == {GELU: XLA, NORM: QUICK}
    (note,) = tuned.notes
    assert "gelu could not be checked" in note and "the reference failed: it crashed" in note
    assert [case.site for case in child.prepared].count(GELU) == 1
    with pytest.raises(KernelError, match="the reference failed"):
        tune(GELU, setting="triton")
    child.reference = lambda case: None
    assert tune(GELU, NORM).choices == {GELU: QUICK, NORM: QUICK}


def test_a_child_that_cannot_start_again_after_a_crash_blames_no_later_candidate(child):
    child.candidate = lambda case, choice: ChildError("it crashed") if choice == SLOW else None
    child.start = lambda: ChildError("no context") if child.tried else None
    tuned = tune(GELU)
    assert tuned.choices == {GELU: XLA} and "could not start: no context" in tuned.notes[-1]
    child.start = lambda: None
    assert tune(GELU).choices == {GELU: QUICK}
    assert child.choices_tried() == [SLOW, QUICK, XLA]


def test_only_the_fastest_runs_the_other_variants_and_gives_way_if_one_is_wrong(child):
    def wrong_in_a_variant(case, choice):
        return ChildError("it is wrong") if choice == QUICK and not case.timed else None

    assert tune(EXPERTS).choices == {EXPERTS: QUICK}
    assert child.choices_tried() == [SLOW] * 2 + [QUICK] * 3  # and XLA's loop is not needed

    child.candidate = wrong_in_a_variant
    other = EXPERTS._replace(outputs=128)
    tuned = tune(other)
    assert tuned.choices == {other: SLOW} and "it is wrong" in tuned.notes[1]
    assert child.choices_tried() == [SLOW] * 2 + [QUICK] * 3 + [SLOW]


def test_a_norm_with_no_residual_is_checked_with_its_twins_ranking(child):
    first = NORM._replace(residual=False)
    child.candidate = lambda case, choice: (
        ChildError("it is wrong") if (case.site, choice) == (first, QUICK) else None
    )
    assert tune(first, NORM).choices == {first: SLOW, NORM: QUICK}
    assert [choice for case, choice in child.tried if case.site == first] == [QUICK, SLOW]


def test_tiles_that_a_late_search_skipped_are_tried_only_if_the_default_fails(child, monkeypatch):
    monkeypatch.setenv("JAXMM_TUNE_SECONDS", "0")
    child.candidate = lambda case, choice: (
        ChildError("it is wrong") if (case.site, choice) == (NORM, SLOW) else None
    )
    assert tune(GELU, NORM, setting="triton").choices == {GELU: SLOW, NORM: QUICK}
    monkeypatch.delenv("JAXMM_TUNE_SECONDS")
    assert tune(GELU, NORM, setting="triton").choices == {GELU: SLOW, NORM: QUICK}
    assert child.choices_tried() == [SLOW, SLOW, QUICK]


def test_when_nothing_passes_the_plan_does_not_claim_that_it_did(child):
    child.candidate = lambda case, choice: ChildError("it is wrong")
    tuned = tune(GELU)
    assert tuned.choices == {GELU: XLA} and "as the last resort" in tuned.notes[-1]
    assert not any("checked and timed" in note for note in tuned.notes)


def test_the_samplers_loops_leave_its_graph_unless_their_trial_passes(child, caplog):
    child.start = lambda: ChildError("no context")
    tuned = tune(graph_trial=sampler_trial(100))
    assert not tuned.graph_loops and "could not be checked" in tuned.notes[0]
    child.start = lambda: None
    assert tune(graph_trial=sampler_trial(100)) == ({}, [], True)

    child.sampler = lambda: ChildError("it took a wrong token")
    for _ in range(2):
        tuned = tune(setting="triton", graph_trial=sampler_trial(200))
        assert not tuned.graph_loops and "it took a wrong token" in tuned.notes[0]
        assert caplog.messages[-1] == tuned.notes[0]
    assert child.tried == ["sampler"] * 2  # once for each vocabulary


def suspected(site):
    return case_like(SiteCall(site, rows=96, requests=0, has_into=False))


def test_a_suspected_case_drops_only_a_kernel_that_is_wrong_in_it(child):
    cases = [suspected(GELU), suspected(NORM)]
    child.candidate = lambda case, choice: (
        ChildError("it is wrong") if (case, choice) == (cases[0], QUICK) else None
    )
    assert tune(GELU, NORM).choices == {GELU: QUICK, NORM: QUICK}
    assert tune(GELU, NORM, suspected=cases).choices == {GELU: SLOW, NORM: QUICK}
    assert tune(GELU, NORM).choices == {GELU: SLOW, NORM: QUICK}


def test_a_suspected_case_that_cannot_be_run_drops_nothing(child):
    child.reference = lambda case: None if case.timed else ChildError("Out of memory")
    assert tune(GELU, suspected=[suspected(GELU)]).choices == {GELU: QUICK}


def test_a_kernel_that_hung_a_child_never_runs_in_this_process(child, monkeypatch):
    child.candidate = quick_hangs
    tune(GELU)
    monkeypatch.setattr(InProcess, "call", lambda *_: pytest.fail("it ran with no time limit"))
    assert tune(GELU, children=0).choices == {GELU: SLOW}


def test_only_the_mark_of_a_warm_up_that_never_ended_is_found_and_only_once(tmp_path):
    marks = RunMarks(tmp_path / "kernels", "a model")

    def found(among=marks):
        with among.left_behind() as left:
            return [mark.programs for mark in left]

    with marks.running(Mark(["ended"], None)):
        assert found() == []  # as another replica sees it
    with pytest.raises(KeyboardInterrupt), marks.running(Mark(["hung"], None)):
        raise KeyboardInterrupt
    assert found(RunMarks(tmp_path / "kernels", "another")) == []
    assert [found(), found()] == [[["hung"]], []]


def test_children_try_sites_at_the_same_time_and_nothing_twice(child):
    both_under_way = threading.Barrier(2, timeout=30)

    def meet(case, choice):
        both_under_way.wait()

    child.candidate = meet
    assert tune(GELU, NORM, children=2).choices == {GELU: QUICK, NORM: QUICK}
    assert len(child.tried) == len(set(child.tried)) == 6


@pytest.mark.parametrize(
    ("error", "choice"),
    [
        (ChildSilentError("it did not finish"), QUICK),
        (ChildCrashedError("it crashed with status -9"), QUICK),
        (ChildError("Out of memory"), QUICK),
        (ChildError("it is wrong"), SLOW),  # a race may well pass a second time
    ],
)
def test_a_failure_that_other_children_may_have_caused_is_tried_again_alone(child, error, choice):
    errors = iter([error])
    child.candidate = lambda case, tried: next(errors, None) if tried == QUICK else None
    assert tune(GELU, children=2).choices == {GELU: choice}


@pytest.fixture
def run_trials(monkeypatch):
    """The planner's trials on an attached card. Tracing for sites fails."""
    driver = SimpleNamespace(chip=lambda: CHIP, name=str, cuda_version=str, total_bytes=int)
    monkeypatch.setattr(setup, "attached_gpu", lambda: driver)
    monkeypatch.setattr(model_trials, "sites_of", lambda _: pytest.fail("it traced the model"))

    def run(**options):
        settings = Settings(**options)
        return setup.run_trials(
            setup.trials_for(setup.open_model(TINY, settings), settings), settings
        )

    return run


def test_with_trials_off_nothing_is_traced_tried_or_stored(
    child, run_trials, monkeypatch, tmp_path
):
    monkeypatch.setenv("JAXMM_TRIALS", "off")
    choices, (note,), graph_loops = run_trials()
    assert not choices and graph_loops and "JAXMM_TRIALS is off" in note
    assert not child.tried and not list(tmp_path.glob("kernels/*"))
    monkeypatch.setenv("JAXMM_TRIALS", "no")
    with pytest.raises(SettingsError, match="JAXMM_TRIALS is on or off"):
        run_trials()


def test_with_xlas_kernels_only_the_sampler_is_tried(child, run_trials):
    assert run_trials(kernels="xla") == ({}, [], True)
    assert child.tried == ["sampler"]
