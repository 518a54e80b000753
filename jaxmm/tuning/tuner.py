"""Gives each site the fastest candidate that is correct on this card."""

import logging
import statistics
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from jaxmm.common.units import MIB
from jaxmm.errors import KernelError
from jaxmm.ops.backends import XLA, Choice, has_kernels, is_last_resort
from jaxmm.ops.kernel import Site
from jaxmm.ops.selection import Selection
from jaxmm.tuning.cases import Case, cases_for
from jaxmm.tuning.child import TrialProcess
from jaxmm.tuning.in_process import InProcess
from jaxmm.tuning.judge import Judge, Outcomes, Trial, Unchecked
from jaxmm.tuning.side_by_side import run_side_by_side
from jaxmm.tuning.store import Store, TrialOutcome
from jaxmm.tuning.trial import prepare, run_trial

logger = logging.getLogger("jaxmm")

_XLA_TEMP_BYTES = 256 * MIB  # any more would come out of the KV cache


class Tuned(NamedTuple):
    """What the trials decided, and the notes on them for the plan."""

    choices: dict[Site, Choice]
    notes: list[str]
    graph_loops: bool = True


def tune(
    sites: list[Site],
    selection: Selection,
    store: Store,
    graph_trial: Trial | None = None,
    *,
    suspected: Sequence[Case] = (),
    children: int = 1,
) -> Tuned:
    """Chooses for each site that has kernels.

    If XLA is to sample, `graph_trial` decides whether its loops may go inside its CUDA graph.
    A kernel must pass the `suspected` cases of its site, as well as the usual ones.
    Several `children` first try the sites side by side. One alone then tries what they left. With
    none, trials run in this process.
    """
    sites = [site for site in sites if has_kernels(site)]

    def try_sites(timed_at: Site, judge: Judge) -> None:
        """Those that share one ranking."""
        for site in sites:
            if _timed_at(site, sites) == timed_at:
                with suppress(KernelError):  # the second pass raises it, if it stands
                    _Tuner(judge, selection, store, suspected).choose(site, timed_at)
                outcomes.step_done(site)

    with (
        Outcomes(store, steps=len(sites) + 1) as outcomes,
        TrialProcess() if children else InProcess() as alone,
    ):
        if children > 1:
            timed = [site for site in sites if _timed_at(site, sites) == site]
            timed.sort(key=lambda site: -len(selection.candidates(site)))
            jobs = [partial(try_sites, site) for site in timed]
            run_side_by_side(jobs, outcomes, children, gpu=selection.gpu)
        tuner = _Tuner(Judge(outcomes, alone, gpu=selection.gpu), selection, store, suspected)
        choices = {}
        for site in sites:
            choices[site] = tuner.choose(site, _timed_at(site, sites))
            outcomes.step_done(site)
        xla_samples = all(choice == XLA for site, choice in choices.items() if site.op == "sample")
        graph_loops = True
        if graph_trial and xla_samples:
            graph_loops = tuner.allows_graph_loops(graph_trial)
        outcomes.step_done("the sampler's graph")

    for problem in tuner.problems:
        logger.warning(problem)
    notes = []
    if sites and tuner.checked_all_sites:
        notes.append("The kernels were checked and timed on this card.")
    return Tuned(choices, notes + tuner.problems, graph_loops)


def trial_of(case: Case, choice: Choice, selection: Selection) -> Trial:
    return Trial(
        str(choice),
        f"{case.sizes} of {case.site}",
        partial(prepare, case),
        partial(run_trial, case, choice, selection.chip),
    )


def _timed_at(site: Site, sites: list[Site]) -> Site:
    """A norm with no residual is mostly a first layer's, and is not worth its own search."""
    with_residual = site._replace(residual=True)
    return with_residual if with_residual in sites else site


def describe(site: Site, choice: Choice) -> str:
    tiles = ", ".join(f"{size} {name}" for name, size in choice.tiles.sizes.items())
    return f"{choice.backend} {_name(site)}" + (f" ({tiles})" if tiles else "")


def _name(site: Site) -> str:
    name = f"{site.op} at width {site.width}"
    if site.weights:
        name = f"{site.weights.kind} {name}"
    if site.few_rows:
        return f"{name} with few rows"
    return name if site.residual else f"{name} with no residual"


class _Tuner:
    """Ranks a site's candidates on its timed cases, then takes the first that passes them all."""

    def __init__(
        self, judge: Judge, selection: Selection, store: Store, suspected: Sequence[Case]
    ) -> None:
        self._suspected = suspected
        self._judge = judge
        self._selection = selection
        self._store = store
        self._dropped: list[str] = []
        self._unchecked: dict[Site, str] = {}  # why some of a site's trials could not run
        self.checked_all_sites = True

    @property
    def problems(self) -> list[str]:
        """One line for each thing dropped, and one for each reason why trials could not run."""
        problems = list(dict.fromkeys(self._dropped))
        for cause in dict.fromkeys(self._unchecked.values()):
            ops = dict.fromkeys(site.op for site, why in self._unchecked.items() if why == cause)
            problems.append(
                f"Some kernels for {', '.join(ops)} could not be checked, and are not used: "
                f"{cause}. XLA serves where none has passed. The next start tries again, as does "
                "`jaxmm profile` on this model, best while the GPU is free."
            )
        return problems

    def choose(self, site: Site, timed_at: Site) -> Choice:
        for choice in self._ranking(timed_at):
            if self._results(site, choice, timed_only=False) and self._is_cleared(site, choice):
                return choice
        self.checked_all_sites = False
        problem = f"No kernel for {_name(site)} has passed its trials."
        if self._selection.setting != "auto":
            reasons = " ".join([problem, *self.problems])
            raise KernelError(f"--kernels {self._selection.setting} cannot be used. {reasons}")
        if site not in self._unchecked:
            self._dropped.append(f"{problem} XLA's version runs all the same, as the last resort.")
        return XLA

    def allows_graph_loops(self, trial: Trial) -> bool:
        try:
            outcome = self._judge.outcome(trial)
        except Unchecked as cause:
            why = f"could not be checked: {cause}. The next start tries again."
        else:
            if not outcome.failure:
                return True
            why = f"failed its trial: {self._failure(outcome)}"
        self._dropped.append(
            f"The sampler's loops run outside its CUDA graph, as the graph with them {why}"
        )
        return False

    def _ranking(self, site: Site) -> list[Choice]:
        """The candidates that passed the timed cases, the fastest first, and then the others."""
        candidates = self._selection.candidates(site)
        defaults: dict[str, Choice] = {}  # each back end's first candidate
        for choice in candidates:
            defaults.setdefault(choice.backend, choice)
        seconds = {}
        for choice in candidates:
            if choice == XLA and is_last_resort(site):
                continue
            optional = choice != defaults[choice.backend]
            results = self._results(site, choice, timed_only=True, optional=optional)
            too_large = choice == XLA and any(r.temp_bytes > _XLA_TEMP_BYTES for r in results)
            if results and not too_large:
                seconds[choice] = statistics.geometric_mean(result.seconds for result in results)
        ranked = sorted(seconds, key=lambda choice: seconds[choice])
        return ranked + [choice for choice in candidates if choice not in seconds]

    def _results(
        self, site: Site, choice: Choice, *, timed_only: bool, optional: bool = False
    ) -> list[TrialOutcome]:
        """A candidate's outcome in each case, or an empty list unless it passed them all."""
        results = []
        for case in cases_for(site, tiny=not self._selection.gpu):
            if timed_only and not case.timed:
                continue
            trial = trial_of(case, choice, self._selection)
            try:
                outcome = self._judge.outcome(trial, optional=optional)
            except Unchecked as cause:
                self._unchecked.setdefault(site, str(cause))
                return []
            if outcome.failure:
                self._dropped.append(
                    f"{describe(site, choice)} was dropped: {self._failure(outcome)}"
                )
            if outcome.failure or outcome.skipped:
                return []
            results.append(outcome)
        return results

    def _is_cleared(self, site: Site, choice: Choice) -> bool:
        """A candidate that fails a suspected case stays dropped, even once it is not suspected."""
        key = f"{choice} at a program's sizes of {site}"
        for case in self._suspected:
            if case.site != site or choice == XLA or self._store.read(key):
                continue
            with suppress(Unchecked):  # suspicion alone is no reason to drop it
                outcome = self._judge.outcome(trial_of(case, choice, self._selection))
                if outcome.failure:
                    self._store.write(key, TrialOutcome(failure=outcome.failure))
        if failed := self._store.read(key):
            self._dropped.append(f"{describe(site, choice)} was dropped: {self._failure(failed)}")
        return not failed

    def _failure(self, outcome: TrialOutcome) -> str:
        if outcome.time_out is None:
            return f"{outcome.failure}. Delete {self._store.folder} to try it again."
        if outcome.time_out.in_a_row == 1:
            return f"{outcome.failure}. The next start tries it again."
        return (
            f"{outcome.failure}, {outcome.time_out.in_a_row} times in a row. A later start tries "
            "it again, or the next if JAXMM_TRIAL_SECONDS is raised."
        )
