"""What the builders share: tables of tasks, the long axis of keys, and their launch."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.ops.kernel import HELPER_SCOPE, Launch, Tiles
from jaxmm.pallas.mosaic.tasks import Task
from jaxmm.pallas.triton.call import call

FIELDS = len(Task._fields)
_FIELDS = tl.constexpr(FIELDS)


def build(
    kernel: Any,
    launch: Launch,
    grid: tuple[int, ...],
    inputs: Sequence[Array | None],
    shapes: Sequence[tuple[int, ...]],
    **constants: Any,
) -> list[Array]:
    """Launches a builder, whose results are int32 arrays of these shapes."""
    outputs = [ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
    launch = launch._replace(tiles=Tiles(warps=4, stages=1))
    with jax.named_scope(HELPER_SCOPE):
        return call(kernel, launch, grid, inputs, outputs, **constants)


def loaded(length: int) -> Array:
    """A length as int32[1]. Triton would compile a kernel again for other values of a scalar."""
    return jnp.array([length], jnp.int32)


@triton.jit
def load_tasks(table_ptr: tl.tensor, index: tl.tensor, real: tl.tensor) -> Task:
    """Those that are not real have no steps."""
    row = table_ptr + index * _FIELDS
    return Task(
        tl.load(row, real, other=0),
        tl.load(row + 1, real, other=0),
        tl.load(row + 2, real, other=0),
        tl.load(row + 3, real, other=0),
        tl.load(row + 4, real, other=0),
        tl.load(row + 5, real, other=0),
        tl.load(row + 6, real, other=0),
    )


@triton.jit
def store_tasks(table_ptr: tl.tensor, index: tl.tensor, tasks: Task, real: tl.tensor) -> None:
    for field in tl.static_range(_FIELDS):
        tl.store(table_ptr + index * _FIELDS + field, tasks[field], real)


@triton.jit
def in_whole_tiles(length: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """The room that a request takes on the long axis of pages.py."""
    return tl.cdiv(length, COLUMNS) * COLUMNS
