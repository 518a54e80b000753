"""One start's trials of a model's kernels on the attached card.

A program that crashes or disagrees with the others makes suspects of its kernels. They are not
blamed for that. Each gets one more trial, at that program's sizes, against XLA's reference.
"""

from collections.abc import Iterable

from jaxmm.models.families import Blueprint
from jaxmm.ops.backends import XLA
from jaxmm.ops.selection import Selection
from jaxmm.runtime.program_store import describe_model
from jaxmm.runtime.sites import calls_of, sites_of
from jaxmm.tuning.cases import Case, case_like
from jaxmm.tuning.marks import Mark, RunMarks
from jaxmm.tuning.sampler_trial import sampler_trial
from jaxmm.tuning.store import Store
from jaxmm.tuning.tuner import Tuned, trial_of, tune


class ModelTrials:
    def __init__(
        self, blueprint: Blueprint, selection: Selection, card: str, most_children: int
    ) -> None:
        self._store = Store(card)
        self.marks = RunMarks(self._store.folder, f"{describe_model(blueprint)} on {card}")
        self._blueprint = blueprint
        self._selection = selection
        self._most_children = most_children
        self._suspected: list[Case] = []
        self._tried_in_process: set[Case] = set()
        self._tuned = Tuned({}, [])

    def run(self) -> Tuned:
        """In child processes, so before this one takes the card's memory."""
        with self.marks.left_behind() as marks:
            for mark in marks:
                self._suspected += self.cases_of(mark)
            return self._tune(self._most_children)

    def run_in_process(self, suspected: Iterable[Case]) -> Tuned:
        """For new suspects, once this process has the card's memory and no child can."""
        self._suspected += suspected
        self._tried_in_process.update(suspected)
        return self._tune(children=0)

    def cases_of(self, mark: Mark) -> list[Case]:
        """One for each distinct call in these programs."""
        calls = [calls_of(self._blueprint, mark.buckets, name) for name in mark.programs]
        return list(dict.fromkeys(case_like(call) for each in calls for call in each))

    def not_passed(self, cases: Iterable[Case]) -> list[Case]:
        """Those on which the kernel that is in use is not known to agree with XLA's reference."""
        found = []
        for case in cases:
            choice = self._tuned.choices.get(case.site, XLA)
            if choice != XLA and not self._store.read(trial_of(case, choice, self._selection).key):
                found.append(case)
        return found

    def has_tried(self, cases: Iterable[Case]) -> bool:
        """Whether another `run_in_process` would learn nothing of them."""
        return self._tried_in_process.issuperset(cases)

    def _tune(self, children: int) -> Tuned:
        self._tuned = tune(
            [] if self._selection.setting == "xla" else sites_of(self._blueprint),
            self._selection,
            self._store,
            sampler_trial(self._blueprint.model.decoder.spec.vocab),
            suspected=self._suspected,
            children=children,
        )
        return self._tuned
