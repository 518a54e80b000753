"""The experts' grouped matrix product.

Grid: tiles of one expert's pairs, by tiles of `tiles.columns` outputs, with the outputs innermost
so that neighbouring blocks share their rows in the cache. A block gathers its rows of the input and
scatters its results, so nothing is copied into sorted order. An expert with no pairs gets no block,
and its weights are never read. Tiles have at most `tiles.rows` pairs, and fewer in a small batch.

In a gated product a tile's rows of the weight alternate between the gate and the up matrix, so each
block has both factors of half as many results.

Barriers: none. Each pair lies in one tile, so each result has one writer.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.common.units import cdiv
from jaxmm.ops.handover import Input, plain
from jaxmm.ops.kernel import Chip, Launch, Load, Site, Tiles
from jaxmm.ops.layout import Routes
from jaxmm.ops.scaled import ScaledWeight
from jaxmm.pallas.triton import fp8_rows, scaled_tile
from jaxmm.pallas.triton.activations import activated
from jaxmm.pallas.triton.call import call
from jaxmm.pallas.triton.ragged import find_tile, most_tiles

_DEPTH_BYTES = 128  # of a row, in each iteration of the loop
_MIN_ROWS = 16
_FOR_MANY_PAIRS = [
    Tiles(128, 128, 8, 3),
    Tiles(64, 128, 4, 3),
    Tiles(64, 64, 4, 4),
    Tiles(128, 256, 8, 3),
]
# Reading the weights bounds these. Narrow tiles spread one token's experts over the whole card, and
# deep pipelines keep more bytes in flight.
_FOR_FEW_PAIRS = [
    Tiles(32, 64, 4, 5),
    Tiles(32, 32, 2, 6),
    Tiles(32, 128, 4, 4),
    Tiles(32, 128, 8, 3),
]


@triton.jit
def _own_tile(
    order_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATE: tl.constexpr,  # the gate's activation, or None
) -> tl.tuple:
    """This block's count of pairs, its pairs, its first column, and its rows among all experts'.

    Pairs and rows past the edge repeat the last, which spares the loop its masks.
    """
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    ends = tl.load(ends_ptr + experts, experts < EXPERTS, other=0)
    starts = tl.load(ends_ptr + experts - 1, (experts > 0) & (experts < EXPERTS), other=0)
    expert, first, end = find_tile(tl.program_id(0) // ACROSS, starts, ends, ROWS)
    places = tl.minimum(first + tl.arange(0, ROWS), tl.maximum(end - 1, 0))
    pairs = tl.load(order_ptr + places).to(tl.int64)
    first_column = tl.program_id(0) % ACROSS * COLUMNS
    rows = tl.minimum(first_column + tl.arange(0, COLUMNS), OUTPUTS - 1)
    if GATE is not None:
        rows = rows % 2 * (OUTPUTS // 2) + rows // 2
    return end - first, pairs, first_column, expert * OUTPUTS + rows


@triton.jit
def _store(
    out_ptr: tl.tensor,
    total: tl.tensor,  # float32[ROWS, COLUMNS]
    pairs: tl.tensor,
    count: tl.tensor,
    first_column: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    FACTORS: tl.constexpr = 2 if GATE is not None else 1
    if GATE is not None:
        gate, up = tl.split(tl.reshape(total, [total.shape[0], total.shape[1] // 2, 2]))
        out = activated(gate, GATE) * up
    else:
        out = total
    columns = first_column // FACTORS + tl.arange(0, out.shape[1])[None, :]
    inside = (tl.arange(0, out.shape[0]) < count)[:, None] & (columns < OUTPUTS // FACTORS)
    tl.store(out_ptr + pairs[:, None] * (OUTPUTS // FACTORS) + columns, out, inside)


@triton.jit
def _grouped_product(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    order_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    count, pairs, first_column, weight_rows = _own_tile(
        order_ptr, ends_ptr, EXPERTS, OUTPUTS, ROWS, COLUMNS, GATE
    )
    if count <= 0:
        return
    depths = tl.arange(0, DEPTH)[None, :]
    xs = x_ptr + pairs[:, None] // PAIRS_PER_ROW * INPUTS + depths
    weights = weights_ptr + weight_rows.to(tl.int64)[:, None] * INPUTS + depths

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            x = tl.load(xs + at)
            weight = tl.load(weights + at)
        else:
            x = tl.load(xs + at, at + depths < INPUTS, other=0.0)
            weight = tl.load(weights + at, at + depths < INPUTS, other=0.0)
        total = tl.dot(x, tl.trans(weight), total, input_precision="ieee")
    _store(out_ptr, total, pairs, count, first_column, OUTPUTS, GATE)


@triton.jit
def _scaled_grouped_product(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    order_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    SHARED_BY: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    count, pairs, first_column, weight_rows = _own_tile(
        order_ptr, ends_ptr, EXPERTS, OUTPUTS, ROWS, COLUMNS, GATE
    )
    if count <= 0:
        return
    (total,) = scaled_tile.multiply(
        x_ptr, x_scales_ptr, (codes_ptr, scales_ptr, gains_ptr),
        pairs // PAIRS_PER_ROW, (weight_rows,), 0, (INPUTS + DEPTH - 1) // DEPTH,
        KIND, GROUP, SHARED_BY, INPUTS, EXPERTS * OUTPUTS, DEPTH, UNROLL,
    )  # fmt: skip
    _store(out_ptr, tl.trans(total), pairs, count, first_column, OUTPUTS, GATE)


@partial(jax.jit, static_argnames=("gated", "gelu_gate", "launch"))
def grouped_product(
    x: Input,
    weights: Array | ScaledWeight,
    routes: Routes,
    *,
    gated: bool = False,
    gelu_gate: bool = False,
    launch: Launch,
) -> Array:
    pairs = len(routes.order)
    experts, *outputs, inputs = weights.shape
    tiles = launch.tiles
    pairs_per_expert = triton.next_power_of_2(cdiv(pairs, experts))
    rows = min(tiles.rows, max(_MIN_ROWS, 2 * pairs_per_expert))
    if isinstance(weights, ScaledWeight):
        kernel = _scaled_grouped_product
        operands = fp8_rows.as_multiplied(x, weights.format, launch) + scaled_tile.arrays(weights)
        constants = scaled_tile.constants(weights, tiles)
    else:
        kernel = _grouped_product
        operands = [plain(x), weights]
        constants = {"INPUTS": inputs, "DEPTH": _DEPTH_BYTES // x.dtype.itemsize}
    (out,) = call(
        kernel,
        launch,
        (most_tiles(pairs, experts, rows) * cdiv(math.prod(outputs), tiles.columns),),
        [*operands, routes.order, routes.ends],
        [ShapeDtypeStruct((pairs, *(outputs[1:] if gated else outputs)), x.dtype)],
        EXPERTS=experts,
        PAIRS_PER_ROW=pairs // len(x),
        OUTPUTS=math.prod(outputs),
        ROWS=rows,
        COLUMNS=tiles.columns,
        GATE=("tanh" if gelu_gate else "silu") if gated else None,
        **constants,
    )
    return out


def extra_bytes(site: Site, tiles: Tiles, chip: Chip, rows: float, load: Load) -> float:
    return fp8_rows.extra_bytes(site, chip, rows / site.group)


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    if site.weights:
        return scaled_tile.tilings(site, chip)
    if jnp.dtype(site.dtype).itemsize > 2:  # no tensor cores, so registers hold the operands
        return [Tiles(32, 64, 4, 2)]
    options = _FOR_FEW_PAIRS if site.few_rows else _FOR_MANY_PAIRS
    return [
        tiles
        for tiles in options
        if (tiles.rows + tiles.columns) * _DEPTH_BYTES * tiles.stages < chip.shared_memory_bytes
    ]
