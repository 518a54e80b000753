"""Keeps a program's buffers at the same addresses in every step, so that its CUDA graph stands.

XLA rewrites each graph node whose buffer has moved, and captures such a cuBLAS call again. Resident
arrays never move. Three things would:

- Uploads, which are new arrays in each step. A program first copies them among its temporaries,
  so only that copy's node is rewritten.
- Results, which are new too. XLA lends a result's buffer to any value that fits and has died by
  the time it is written. So a result is either one byte, or is alive from the program's start.
- The temporaries, which are one buffer that XLA's allocator places at each launch, in the smallest
  free run that fits. So the pool is given holes of `HOLE_BYTES`. Uploads and results are no larger,
  and fall into those. Temporaries are made larger, and always find the rest of the pool untouched.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Shape
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmm.common.units import MIB, cdiv

HOLE_BYTES = 8 * MIB
FENCE_BYTES = 1
# The allocator gives a whole hole to a piece of over half its size. Pixels and banned tokens may
# each end in such a piece, in each of the two steps in flight.
_SPARE_HOLES = 4


def count_holes(in_flight_bytes: int) -> int:
    return cdiv(in_flight_bytes, HOLE_BYTES) + _SPARE_HOLES


@contextmanager
def leaving_holes(count: int, mesh: Mesh) -> Iterator[list[Array]]:
    """Make the resident arrays inside this. It yields the fences that keep the holes apart."""
    everywhere = NamedSharding(mesh, PartitionSpec())
    fillers = []
    fences = []
    try:
        for _ in range(count):
            fillers.append(jax.device_put(np.zeros(HOLE_BYTES, np.uint8), everywhere))
            fences.append(jax.device_put(np.zeros(FENCE_BYTES, np.uint8), everywhere))
        jax.block_until_ready(fillers)
        yield fences
    finally:
        for filler in fillers:
            filler.delete()


def split_upload(array: np.ndarray) -> list[np.ndarray]:
    """Views of whole rows, each of which fits a hole."""
    rows = _rows_in_a_hole(array)
    return [array[start : start + rows] for start in range(0, len(array), rows)]


def piece_shapes(whole: Shape) -> list[Shape]:
    """The shapes that `split_upload` gives."""
    rows = _rows_in_a_hole(whole)
    length = whole.shape[0]
    lengths = [min(rows, length - start) for start in range(0, length, rows)]
    return [Shape((count, *whole.shape[1:]), whole.dtype) for count in lengths]


def taking_pieces(function: Callable[..., Any], uploads: int) -> Callable[..., Any]:
    """Wraps a program's function, whose last `uploads` arguments then arrive in pieces."""

    def wrapped(*arguments: Any) -> Any:
        first_upload = len(arguments) - uploads
        return function(*arguments[:first_upload], *map(_settle, arguments[first_upload:]))

    return wrapped


def receipt(upload: Array) -> Array:
    """The result of a program that has none. Waiting for it shows whether the program failed."""
    return upload[0] == 0


def reserve_result[T](shape: Shape, first_values: T, fill: int = 0) -> tuple[Array, T]:
    """A buffer for the result, which exists before anything is computed from `first_values`.

    It has a spare row, or XLA would replace it instead of writing into it.
    """
    rows, *others = shape.shape
    result = jnp.full((rows + 1, *others), fill, shape.dtype)
    return lax.optimization_barrier((result, first_values))


def _rows_in_a_hole(array: np.ndarray | Shape) -> int:
    row_bytes = array.size // array.shape[0] * array.dtype.itemsize
    return HOLE_BYTES // row_bytes


def _settle(pieces: list[Array]) -> Array:
    """An upload's copy among the temporaries, which this also makes too large for a hole."""
    whole = jnp.concat(pieces)
    # The ballast is allocated, but never written, and its value is never used. XLA would drop it,
    # and the copy too, if it could see through the barrier that the condition is false.
    ballast = lax.empty((HOLE_BYTES // whole.dtype.itemsize + 1,), whole.dtype)
    never = lax.optimization_barrier(jnp.zeros((), bool))
    return lax.optimization_barrier(jnp.where(never, ballast[0], whole))
