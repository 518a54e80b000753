"""LoRA adapters' two products, for rows that each have their own adapter.

Rows are not sorted. A tile of `tiles.rows` rows takes in turn each slot that one of them has, and
masks the others. So only the adapters in use are read, and a prompt's tile has usually one.

Grid of `_narrow`: tiles of rows, by slots and tiles of the rank, by runs of the inputs.
Grid of `_widen`: tiles of rows, by tiles of `tiles.columns` outputs. It adds in place.

Barriers: none. A row has one slot, so each sum has one writer. `_widen` is a later launch.
"""

from functools import partial

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.common.units import cdiv
from jaxmm.ops.kernel import HELPER_SCOPE, Chip, Launch, Load, Site, Tiles
from jaxmm.ops.low_rank import FEW_ADAPTED_ROWS, Factors
from jaxmm.pallas.triton.call import call

_FEW_ROWS_TILE = 16
_MOST_RUNS = 8
_LEAST_RUN = 512  # inputs
_DEPTH = 64


@triton.jit
def _narrow(
    x_ptr: tl.tensor,
    down_ptr: tl.tensor,
    first_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    rows_ptr: tl.tensor,  # how many there are
    sums_ptr: tl.tensor,  # float32[rows, RUNS, RANK]
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    RUNS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    RUN: tl.constexpr = (INPUTS + RUNS * DEPTH - 1) // (RUNS * DEPTH) * DEPTH
    slot = tl.program_id(1) // (RANK // RANKS)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_own = tl.load(slots_ptr + rows, rows < tl.load(rows_ptr), other=-1) == slot
    if tl.max(is_own.to(tl.int32), 0) == 0:
        return
    ranks = tl.program_id(1) % (RANK // RANKS) * RANKS + tl.arange(0, RANKS)
    entry = (tl.load(first_ptr) + slot).to(tl.int64)
    xs = x_ptr + rows.to(tl.int64)[:, None] * INPUTS
    downs = down_ptr + (entry * RANK + ranks[:, None]) * INPUTS

    total = tl.zeros([ROWS, RANKS], tl.float32)
    for at in range(0, RUN, DEPTH):
        inputs = tl.program_id(2) * RUN + at + tl.arange(0, DEPTH)[None, :]
        x = tl.load(xs + inputs, is_own[:, None] & (inputs < INPUTS), other=0.0)
        down = tl.load(downs + inputs, inputs < INPUTS, other=0.0)
        total = tl.dot(x, tl.trans(down), total, input_precision="ieee")
    places = (rows[:, None] * RUNS + tl.program_id(2)) * RANK + ranks[None, :]
    tl.store(sums_ptr + places, total, is_own[:, None])


@triton.jit
def _widen(
    y_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    up_ptr: tl.tensor,
    first_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    RUNS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    slots = tl.load(slots_ptr + rows, rows < tl.load(rows_ptr), other=-1)
    slot = tl.max(slots, 0)
    if slot < 0:
        return
    first = tl.load(first_ptr)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    up_rows = tl.minimum(columns, OUTPUTS - 1)  # repeating the last spares a mask

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    while slot >= 0:
        ups = up_ptr + ((first + slot).to(tl.int64) * OUTPUTS + up_rows[:, None]) * RANK
        for at in range(0, RANK, RANKS):
            ranks = at + tl.arange(0, RANKS)[None, :]
            narrow = tl.zeros([ROWS, RANKS], tl.float32)
            for run in tl.static_range(RUNS):
                places = (rows[:, None] * RUNS + run) * RANK + ranks
                narrow += tl.load(sums_ptr + places, (slots == slot)[:, None], other=0.0)
            up = tl.load(ups + ranks)
            total = tl.dot(narrow.to(up.dtype), tl.trans(up), total, input_precision="ieee")
        slot = tl.max(tl.where(slots < slot, slots, -1), 0)
    ys = y_ptr + rows.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
    inside = (slots >= 0)[:, None] & (columns[None, :] < OUTPUTS)
    tl.store(ys, tl.load(ys, inside) + total, inside)


@partial(jax.jit, static_argnames=("count", "launch"))
def add_low_rank(
    y: Array, factors: Factors, x: Array, slots: Array, *, count: int, launch: Launch
) -> Array:
    rows, outputs = y.shape
    _, rank, inputs = factors.down.shape
    runs = _runs(rows, inputs)
    height = _FEW_ROWS_TILE if rows <= FEW_ADAPTED_ROWS else launch.tiles.rows
    ranks = next(size for size in (64, 32, 16) if rank % size == 0)
    sizes = {"RANK": rank, "RUNS": runs, "ROWS": height, "RANKS": ranks}
    places = factors.first, slots, jnp.full(1, rows, jnp.int32)
    with jax.named_scope(HELPER_SCOPE):
        (sums,) = call(
            _narrow,
            launch,
            (cdiv(rows, height), count * rank // ranks, runs),
            [x, factors.down, *places],
            [ShapeDtypeStruct((rows, runs, rank), jnp.float32)],
            INPUTS=inputs,
            DEPTH=_DEPTH,
            **sizes,
        )
    (y,) = call(
        _widen,
        launch,
        (cdiv(rows, height), cdiv(outputs, launch.tiles.columns)),
        [y, sums, factors.up, *places],
        [],
        in_place=0,
        OUTPUTS=outputs,
        COLUMNS=launch.tiles.columns,
        **sizes,
    )
    return y


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    if chip.capability < 80:
        return []
    if site.dtype == "float32":
        return [Tiles(16, 32, 4, 2)]
    return [Tiles(32, 128, 4, 3), Tiles(64, 64, 4, 3)]


def extra_bytes(site: Site, tiles: Tiles, chip: Chip, rows: float, load: Load) -> float:
    """The runs' sums are written, and read again."""
    return 2 * rows * _runs(rows, site.width) * site.group * 4


def _runs(rows: float, inputs: int) -> int:
    return min(_MOST_RUNS, cdiv(inputs, _LEAST_RUN)) if rows <= FEW_ADAPTED_ROWS else 1
