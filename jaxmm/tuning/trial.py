"""Checks one candidate against the reference, and times it. This runs in the child."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmm import compat
from jaxmm.common.units import GIB
from jaxmm.ops import backends
from jaxmm.ops.backends import Choice
from jaxmm.ops.kernel import Chip, Load
from jaxmm.ops.work import stored_bytes
from jaxmm.runtime.compiler_options import compiler_options
from jaxmm.runtime.resident import byte_size
from jaxmm.tuning.card_lock import alone_on_the_card, using_the_card
from jaxmm.tuning.cases import PAST_THE_CACHE, Case
from jaxmm.tuning.reference import Reference, reference_for

# The largest error in any row, relative to that row's size: a few roundings of the type.
TOLERANCE = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
_FP8_TOLERANCE = 2**-4  # one rounding: a value close to a tie may take either code
_CALLS_PER_LAUNCH = 8  # like a model's layers, which hides the host's share of a launch
_BYTES_PER_LAUNCH = GIB  # of results and pools
_MOST_CALLS = 64
_MOST_WEIGHT_BYTES = 2 * GIB  # in all the copies of a product's weight
_SECONDS_PER_ROUND = 0.03
_ROUNDS = 5


class WrongResult(Exception):
    """A candidate's result differs from what is expected."""


class TrialTiming(NamedTuple):
    seconds: float  # for one call
    error: float = 0.0
    temp_bytes: int = 0


def device_name() -> tuple[str, str]:
    """The first device's platform and model. This starts JAX."""
    compat.start_jax()
    return jax.devices()[0].platform, jax.devices()[0].device_kind


def on_gpu() -> bool:
    return device_name()[0] == "gpu"


def prepare(case: Case) -> None:
    """Does all of a trial that is not the candidate's work, which `run_trial` then finds done."""
    reference_for(case).require_sound()


def run_trial(case: Case, choice: Choice, chip: Chip) -> TrialTiming:
    function = backends.bind(case.site.op, choice, chip, interpret=not on_gpu())
    return check_and_time(case, function)


def check_and_time(case: Case, function: Callable[..., Any]) -> TrialTiming:
    launch = _Launch(reference_for(case), function, _weight_bytes_read(case))
    tolerance = TOLERANCE[case.site.dtype]
    if case.site.fp8_result or (case.site.op == "rotary_kv_write" and case.site.fp8_kv):
        tolerance = _FP8_TOLERANCE
    error = launch.check(tolerance)
    with alone_on_the_card():
        seconds = seconds_for(launch) / launch.count
    if on_gpu():  # by now it runs as a CUDA graph, as it will in a server
        error = max(error, launch.check(tolerance))
    return TrialTiming(seconds, error, launch.temp_bytes)


def seconds_for(
    launch: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready
) -> float:
    """The median round's time for a launch. In a round, one is queued behind the running one."""

    def round_of(count: int) -> float:
        start = time.perf_counter()
        previous = None
        for _ in range(count):
            current = launch()
            if previous is not None:
                wait(previous)
            previous = current
        wait(previous)
        return (time.perf_counter() - start) / count

    once = round_of(1)
    if not on_gpu():
        return once
    count = math.ceil(_SECONDS_PER_ROUND / round_of(1))
    return statistics.median(round_of(count) for _ in range(_ROUNDS))


def _weight_bytes_read(case: Case) -> float:
    """By one call of a product, and 0 for any other operation."""
    if not case.site.op.endswith("product"):
        return 0
    return stored_bytes(case.site, reference_for(case).sample.rows.stop, Load())


def _calls_and_copies(result_bytes: int, read_bytes: float, weight_bytes: int) -> tuple[int, int]:
    """How many calls a launch has, and how many copies of a product's weight they take in turn.

    A model reads each weight once a step, so a trial must not find it in the card's L2 cache.
    """
    if not on_gpu():
        return 1, 1
    copies = 1
    if read_bytes:
        wanted = math.ceil(PAST_THE_CACHE / read_bytes)
        copies = max(1, min(wanted, _MOST_CALLS, _MOST_WEIGHT_BYTES // weight_bytes))
    calls = min(max(_CALLS_PER_LAUNCH, copies), max(1, _BYTES_PER_LAUNCH // result_bytes))
    copies = min(copies, calls)
    return calls - calls % copies, copies


class _Launch:
    """Several calls in one program. Like a layer, each has its own results and its own pool."""

    def __init__(
        self, reference: Reference, function: Callable[..., Any], read_bytes: float
    ) -> None:
        sample = reference.sample
        first, second, *others = sample.args

        def calls(pairs: list[tuple[Any, Any]], rest: list[Any], buffers: list[list[Array]]) -> Any:
            results = []
            # The first argument is one array under several names, so XLA cannot merge the calls.
            for pair, own in zip(pairs, buffers, strict=True):
                args = [*pair, *rest]
                if sample.in_place is not None:
                    args[sample.in_place] = own[-1]
                results.append(jax.tree.leaves(function(*args, **sample.options)))
            return results, jnp.zeros(())

        self.count, copies = _calls_and_copies(
            reference.result_bytes, read_bytes, byte_size(second)
        )
        with using_the_card():
            seconds = [
                second,
                *(jax.device_put(second, may_alias=False) for _ in range(copies - 1)),
            ]
        self._reference = reference
        self._inputs = [(first, seconds[call % copies]) for call in range(self.count)], others
        self._buffers: list[list[Array]] = []
        # The buffers are donated, so the results are written over them.
        jitted = jax.jit(calls, donate_argnums=2, keep_unused=True)
        lowered = jitted.lower(*self._inputs, [reference.result_types] * self.count)
        self._compiled = lowered.compile(compiler_options() if on_gpu() else None)
        analysis: Any = self._compiled.memory_analysis()
        self.temp_bytes: int = analysis.temp_size_in_bytes

    def __call__(self) -> Array:
        """Returns something to wait for, since the next launch takes the results' memory."""
        self._buffers, finished = self._compiled(*self._inputs, self._buffers)
        return finished

    def check(self, tolerance: float) -> float:
        """Launches afresh, and returns the worst call's error, as a race may hit only one."""
        self._buffers.clear()
        with using_the_card():
            self._buffers = [self._reference.blank_results() for _ in range(self.count)]
            self()
            error = max(self._reference.error_of(results) for results in self._buffers)
        if error >= tolerance:
            raise WrongResult(f"its result is wrong, with a relative error of {error:.2g}")
        return error
