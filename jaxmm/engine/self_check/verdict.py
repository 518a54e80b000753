"""Decides what a crash or a disagreement in warm-up means for the start."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.common.progress import progress
from jaxmm.engine.self_check.media import fixed_crops
from jaxmm.engine.self_check.probe import TEXT, Probe, Route
from jaxmm.errors import KernelError, first_line
from jaxmm.models.families import Blueprint
from jaxmm.runtime.runner import Runner
from jaxmm.runtime.shortage import shortage
from jaxmm.tuning.cases import Case
from jaxmm.tuning.in_process import require_working_devices
from jaxmm.tuning.marks import Mark
from jaxmm.tuning.model_trials import ModelTrials

logger = logging.getLogger("jaxmm")

# Of a log-probability. In 16 bits it is 32 times the type's epsilon.
TOLERANCE = {"float32": 1e-3, "float16": 2**-5, "bfloat16": 2**-2}
# Where one rounding can change a token's experts or an FP8 code, and so move a value much further.
_ROUGH_TOLERANCE = 1.0
_BEYOND_ROUNDING = 4.0
_SUSPECTED_ROUTES = 3  # the worst; each costs a few seconds of trials for every kernel


class NewSuspects(Exception):
    """The kernels of some programs must be tried again before the start goes on."""

    def __init__(self, problem: str, cases: list[Case]) -> None:
        super().__init__(problem)
        self.cases = cases


class SelfCheck:
    def __init__(self, blueprint: Blueprint, tokenizer: Tokenizer, trials: ModelTrials) -> None:
        self._blueprint = blueprint
        self._text_ids = tokenizer.encode(TEXT, [])
        self._trials = trials
        may_reroute = blueprint.model.decoder.spec.has_experts and blueprint.dtype != np.float32
        self._is_rough = (
            may_reroute or "fp8" in blueprint.weight_kinds or blueprint.precision.fp8_kv
        )
        self._tolerance = _ROUGH_TOLERANCE if self._is_rough else TOLERANCE[blueprint.dtype.name]

    def warm_up(self, runner: Runner, image_kwargs: Mapping[str, Any], max_model_len: int) -> str:
        """Warms the runner up, checks it, and returns a note for the plan.

        The check comes second, so that it runs the CUDA graphs that will serve.
        """
        runner.warm_up(lambda name: self._watching(Mark([name], runner.buckets)))
        crops = fixed_crops(self._blueprint.processors, runner.buckets, image_kwargs)
        probe = Probe(runner, crops, self._text_ids, max_model_len)
        groups = probe.groups()
        differences: dict[tuple[Route, Route], float] = {}
        with progress("Checking the programs", sum(map(len, groups))) as advance:
            for group in groups:
                expected = None
                for route in group:
                    with self._watching(Mark(probe.programs(route), runner.buckets)):
                        values = probe.run(route)
                    expected = values if expected is None else expected
                    differences[group[0], route] = self._difference(values, expected)
                    advance(1)

        difference = max(differences.values())
        if difference <= self._tolerance:
            return f"In warm-up, all programs agreed on a test prompt to within {difference:.2g}."
        apart = [pair for pair, each in differences.items() if each > self._tolerance]
        apart.sort(key=lambda pair: -differences[pair])
        # Either route of a pair may be the one that is wrong.
        routes = [route for pair in apart[:_SUSPECTED_ROUTES] for route in pair]
        names = dict.fromkeys(name for route in routes for name in probe.programs(route))
        return self._judge(Mark(list(names), runner.buckets), difference)

    def _difference(self, values: np.ndarray, expected: np.ndarray) -> float:
        """The worst copy's. A tie spoils one token of a reply, and a wrong kernel most of them."""
        if not np.isfinite(values).all() or not np.isfinite(expected).all():
            return np.inf
        by_token = np.abs(values - expected).max(axis=2)
        return float((np.median(by_token, axis=1) if self._is_rough else by_token).max())

    def _judge(self, mark: Mark, difference: float) -> str:
        listed = ", ".join(mark.programs)
        if np.isfinite(difference):
            problem = (
                f"A test prompt's log-probabilities differ by {difference:.2g} among {listed}, "
                f"where {self._tolerance:.2g} is usual at most."
            )
        else:
            problem = f"A test prompt's logits are not finite, with {listed}."
        finding = self._finding(mark, problem)
        if difference > _BEYOND_ROUNDING:
            raise KernelError(f"{problem} {finding} {self._advice()}")
        note = f"{problem} {finding} Rounding can do this, so the start goes on."
        logger.warning(note)
        return note

    @contextmanager
    def _watching(self, mark: Mark) -> Iterator[None]:
        try:
            with self._trials.marks.running(mark):
                yield
        except Exception as error:
            if shortage(error):
                raise
            problem = f"Warm-up failed in {', '.join(mark.programs)}: {first_line(error):.300}"
            raise KernelError(
                f"{problem} {self._finding(mark, problem)} {self._advice()}"
            ) from error

    def _finding(self, mark: Mark, problem: str) -> str:
        """What trials say of these programs' kernels. It raises if some are yet to be tried."""
        doubtful = self._trials.not_passed(self._trials.cases_of(mark))
        if not doubtful:
            return "No kernel in use differs from XLA's reference at those sizes."
        if self._trials.has_tried(doubtful):
            ops = ", ".join(dict.fromkeys(case.site.op for case in doubtful))
            return f"The kernels for {ops} could not be tried at those sizes."
        require_working_devices(problem)
        raise NewSuspects(problem, doubtful)

    def _advice(self) -> str:
        cures = ["--kernels triton", "--kernels xla"]
        if self._blueprint.dtype == np.float16:
            cures.insert(0, "--dtype bfloat16")
        if self._blueprint.devices > 1:
            cures.append("JAXMM_GRAPH_COLLECTIVES=off")
        return (
            f"Check that the weights are whole, and try {' or '.join(cures)}. JAXMM_TRIALS=off "
            "skips this check."
        )
