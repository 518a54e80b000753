"""All of one model's trials on the attached card."""

from jaxmm.models.families import Blueprint
from jaxmm.ops.selection import Selection
from jaxmm.runtime.sites import sites_of
from jaxmm.tuning.child import Child
from jaxmm.tuning.in_process import InProcess
from jaxmm.tuning.sampler_trial import sampler_trial
from jaxmm.tuning.suspects import Suspects
from jaxmm.tuning.tuner import Tuned, tune


class ModelTrials:
    def __init__(
        self, blueprint: Blueprint, selection: Selection, card: str, most_children: int
    ) -> None:
        self.suspects = Suspects(blueprint, card)
        self._blueprint = blueprint
        self._selection = selection
        self._card = card
        self._most_children = most_children

    def run(self) -> Tuned:
        """In child processes, so before this one takes the card's memory."""
        return self._tune(Child(), self._most_children)

    def run_in_process(self) -> Tuned:
        """For new suspects, once this process has the card's memory and no child can."""
        return self._tune(InProcess(), children=1)

    def _tune(self, child: Child, children: int) -> Tuned:
        has_kernels = self._selection.setting != "xla"
        return tune(
            sites_of(self._blueprint) if has_kernels else [],
            self._selection,
            self._card,
            sampler_trial(self._blueprint.model.decoder.spec.vocab),
            suspected=self.suspects.cases() if has_kernels else [],
            child=child,
            children=children,
        )
