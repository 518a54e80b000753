"""A case's expected result, and how far another lies from it. This runs in the child."""

import math
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.stages import Compiled

from jaxmm import compat
from jaxmm.ops.backends import REFERENCES
from jaxmm.ops.samples import Sample
from jaxmm.runtime.compiler_options import compiler_options
from jaxmm.tuning.card_lock import using_the_card
from jaxmm.tuning.cases import Case


class NoVerdict(Exception):
    """The reference or the comparison did not work, so nothing is known of a candidate."""


class Reference:
    """A sample on the device, and what XLA's version of an operation makes of it in float32.

    Results are compared on the device, and one that computes nothing would report an error of
    zero. So each comparison also counts the rows that it could judge, which the host knows.
    """

    def __init__(self, op: str, sample: Sample) -> None:
        expect = _compile(partial(_expect, op, sample), sample.args)
        with using_the_card():
            args = jax.device_put(sample.args)
            self._expected, self._usable_rows = jax.block_until_ready(expect(args))
        self.sample = sample._replace(args=args)
        self._rows = sum(math.prod(part.shape[:-1]) for part in self._expected)
        # A candidate's results have the types of the reference's for the narrow arguments.
        results = jax.eval_shape(partial(REFERENCES[op], **sample.options), *args)
        self.result_types = jax.tree.leaves(results)
        self.result_bytes: int = sum(x.size * x.dtype.itemsize for x in self.result_types)
        self._compare = _compile(partial(_compare, sample), self._expected, self.result_types)
        self._pool = None if sample.in_place is None else args[sample.in_place]
        self._blank = _compile(partial(_blank, self.result_types), self._pool)

    def blank_results(self) -> list[Array]:
        """Memory for one call's results: NaN, and last a copy of the pool, if it updates one.

        Memory from the allocator may still hold the last candidate's answer, with which a kernel
        that writes nothing would pass.
        """
        return self._blank(self._pool)

    def require_sound(self) -> None:
        """Raises `NoVerdict` if a row of the expected result is zeros or NaN."""
        self._require_all(self._usable_rows)

    def error_of(self, results: list[Array]) -> float:
        """The largest error in any row, relative to that row's size. NaN counts as infinite."""
        error, judged_rows = self._compare(self._expected, results)
        self._require_all(judged_rows)
        return float(error)

    def _require_all(self, rows: Array) -> None:
        if int(rows) != self._rows:
            raise NoVerdict("the device gave zeros or NaN for rows of the expected result")


@lru_cache(maxsize=2)  # a site has at most two timed cases, which its candidates take in turn
def reference_for(case: Case) -> Reference:
    compat.start_jax()
    return Reference(case.site.op, case.sample())


def _compile(function: Any, *args: Any) -> Compiled:
    """Compile without autotuning, which is most of a compilation. Nothing here is timed."""
    options = None
    if jax.default_backend() == "gpu":
        options = compiler_options() | {"xla_gpu_autotune_level": 0}
    return jax.jit(function).lower(*args).compile(options)


def _expect(op: str, sample: Sample, args: tuple[Any, ...]) -> tuple[list[Array], Array]:
    results = REFERENCES[op](*jax.tree.map(_widened, args), **sample.options)
    expected = [part.astype(jnp.float32) for part in sample.defined(results)]
    return expected, _count_usable(_row_sizes(expected))


def _widened(x: Array) -> Array:
    is_index_or_bits = x.dtype in (jnp.int32, jnp.uint8, jnp.uint16, jnp.uint32)
    return x if is_index_or_bits else x.astype(jnp.float32)


def _blank(types: list[Any], pool: Array | None) -> list[Array]:
    results = [jnp.full(x.shape, jnp.nan).astype(x.dtype) for x in types]
    if pool is not None:
        results[-1] = jnp.copy(pool)
    return results


def _compare(sample: Sample, expected: list[Array], results: list[Array]) -> tuple[Array, Array]:
    pairs = zip(sample.defined(results), expected, strict=True)
    sizes = _row_sizes(expected)
    differences = [got.astype(jnp.float32) - wanted for got, wanted in pairs]
    errors = _row_sizes(differences) / sizes
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max(), _count_usable(sizes)


def _row_sizes(parts: list[Array]) -> Array:
    return jnp.concat([jnp.linalg.norm(part, axis=-1).ravel() for part in parts])


def _count_usable(sizes: Array) -> Array:
    """How many rows have a size to which an error can be relative."""
    return jnp.count_nonzero(jnp.isfinite(sizes) & (sizes > 0))
