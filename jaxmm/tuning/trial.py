"""Checks one candidate against the reference, and times it. This runs in the child."""

import math
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmm import compat
from jaxmm.memory.cards import compiler_options
from jaxmm.ops import backends
from jaxmm.ops.backends import Choice
from jaxmm.ops.samples import Sample
from jaxmm.pallas.kernel import Chip
from jaxmm.tuning.cases import Case
from jaxmm.units import MIB

# The largest error in any row, relative to that row's size: a few roundings of the type.
TOLERANCE = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
_CALLS_A_LAUNCH = 8  # as a model's layers are launched together, which hides the host's share
_BYTES_A_LAUNCH = 512 * MIB  # of inputs, which bounds the memory that the results take
_SECONDS_A_ROUND = 0.03
_ROUNDS = 5


class WrongResult(Exception):
    pass


class Timing(NamedTuple):
    seconds: float  # for one call
    error: float = 0.0
    temp_bytes: int = 0


def device_name() -> tuple[str, str]:
    compat.start_jax()
    return jax.devices()[0].platform, jax.devices()[0].device_kind


def on_gpu() -> bool:
    return device_name()[0] == "gpu"


def run_trial(case: Case, choice: Choice, chip: Chip) -> Timing:
    function = backends.bind(case.site.op, choice, chip, interpret=not on_gpu())
    return check_and_time(case, function)


def check_and_time(case: Case, function: Callable[..., Any]) -> Timing:
    sample, expected = prepared(case)
    launch = _Launch(sample, partial(function, **sample.options))
    # Every call of the launch is checked, since a race may spoil only some.
    errors = [_row_error(expected, sample.defined((result, launch.pool))) for result in launch()]
    error = float(max(errors))
    if error >= TOLERANCE[case.site.dtype]:
        raise WrongResult(f"its result is wrong, with a relative error of {error:.2g}")
    return Timing(seconds_for(launch) / len(errors), error, launch.temp_bytes)


def seconds_for(
    launch: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready
) -> float:
    """The median round's time for a launch. In a round, one is queued behind the running one."""

    def round_of(count: int) -> float:
        start, previous = time.perf_counter(), None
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
    count = math.ceil(_SECONDS_A_ROUND / round_of(1))
    return sorted(round_of(count) for _ in range(_ROUNDS))[_ROUNDS // 2]


@lru_cache(maxsize=2)
def prepared(case: Case) -> tuple[Sample, list[jax.Array]]:
    """The sample on the device, and what the XLA reference makes of it in float32."""
    compat.start_jax()
    sample = case.sample()
    sample = sample._replace(args=jax.device_put(sample.args))
    wide = jax.tree.map(lambda x: x if x.dtype == jnp.int32 else x.astype(jnp.float32), sample.args)
    return sample, sample.defined(backends.REFERENCES[case.site.op](*wide, **sample.options))


class _Launch:
    """Several calls in one program. A pool that they update passes from each to the next."""

    def __init__(self, sample: Sample, function: Callable[..., Any]) -> None:
        (first, *self._rest), at = sample.args, sample.in_place

        def calls(firsts: list[jax.Array], pool: jax.Array | None, rest: list[Any]) -> Any:
            results = []
            for x in firsts:  # one array under several names, so XLA cannot merge the calls
                args = [x, *rest]
                if at is None:
                    result = function(*args)
                else:
                    result, pool = function(*args[:at], pool, *args[at + 1 :])
                results.append(result)
            return results, pool

        count = min(_CALLS_A_LAUNCH, max(1, _BYTES_A_LAUNCH // first.nbytes)) if on_gpu() else 1
        self._firsts = [first] * count
        self.pool = None if at is None else jnp.copy(sample.args[at])
        lowered = jax.jit(calls, donate_argnums=1).lower(self._firsts, self.pool, self._rest)
        self._compiled = lowered.compile(compiler_options() if on_gpu() else None)
        analysis: Any = self._compiled.memory_analysis()
        self.temp_bytes: int = analysis.temp_size_in_bytes

    def __call__(self) -> list[Any]:
        results, self.pool = self._compiled(self._firsts, self.pool, self._rest)
        return results


@jax.jit
def _row_error(expected: list[jax.Array], got: list[jax.Array]) -> jax.Array:
    errors = (
        jnp.linalg.norm(a.astype(jnp.float32) - b, axis=-1) / jnp.linalg.norm(b, axis=-1)
        for a, b in zip(got, expected, strict=True)
    )
    return jnp.array([jnp.where(jnp.isnan(e), jnp.inf, e).max() for e in errors]).max()
