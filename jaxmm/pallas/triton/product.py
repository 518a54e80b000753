"""The product with a quantised weight.

Grid: tiles of `tiles.columns` outputs by up to `tiles.rows` rows, and then runs of the inputs.
Tiles go down a band of rows before they go across, so that the blocks running at one time share
both operands in the cache. A block whose rows are all padding returns at once.

With few rows there are too few tiles to keep the card's memory busy. The inputs are then cut into
runs, each of which gives a partial sum in float32, and those are added in a fixed order: by
the next norm, or else by XLA.

A block takes its outputs in `tiles.parts` parts. FP8 tensor cores need a second set of sums, for
one step's product, and with two parts that set is half as large. One warpgroup then holds a whole
tile, and Hopper runs two blocks on an SM: one scales its sums while the other multiplies.

Barriers: none. Each result and each partial sum has one writer.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxmm.common.units import cdiv
from jaxmm.ops.handover import MOST_RUNS, Input, Output, Terms
from jaxmm.ops.kernel import Chip, Launch, Load, Site, Tiles, WeightFormat
from jaxmm.ops.scaled import FEW_ROWS, ScaledWeight
from jaxmm.pallas.triton import fp8_rows, scaled_tile
from jaxmm.pallas.triton.call import call

_MIN_ROWS = 16
_BAND_TILES = tl.constexpr(8)
_BLOCKS_PER_SM = 2  # with fewer than this, the inputs are cut
_MIN_RUN = 512  # inputs; a shorter run would not repay its pipeline's start


@triton.jit
def _scaled_product(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    live_ptr: tl.tensor,
    out_ptr: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    SHARED_BY: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
    RUNS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    band_start = tl.program_id(0) // (_BAND_TILES * ACROSS) * _BAND_TILES
    band_tiles = tl.minimum(_BAND_TILES, tl.num_programs(0) // ACROSS - band_start)
    in_band = tl.program_id(0) % (_BAND_TILES * ACROSS)
    first = (band_start + in_band % band_tiles) * ROWS
    live = tl.load(live_ptr)
    if first >= live:
        return
    rows = first + tl.arange(0, ROWS)
    WIDTH: tl.constexpr = COLUMNS // PARTS
    parts: tl.tuple = ()
    for part in tl.static_range(PARTS):
        parts += (in_band // band_tiles * COLUMNS + part * WIDTH + tl.arange(0, WIDTH),)
    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH // RUNS

    # Rows and columns past the edge repeat the last, which spares the loop its masks.
    weight_rows = parts
    if PARTS == 1 or OUTPUTS % COLUMNS != 0:  # two parts would spill with this
        weight_rows = [tl.minimum(columns, OUTPUTS - 1) for columns in parts]
    totals = scaled_tile.multiply(
        x_ptr, x_scales_ptr, (codes_ptr, scales_ptr, gains_ptr),
        tl.minimum(rows, live - 1).to(tl.int64), weight_rows,
        tl.program_id(1) * STEPS, STEPS,
        KIND, GROUP, SHARED_BY, INPUTS, OUTPUTS, DEPTH, UNROLL,
    )  # fmt: skip
    starts = (rows.to(tl.int64) * RUNS + tl.program_id(1)) * OUTPUTS
    for part in tl.static_range(PARTS):
        columns = parts[part][:, None]
        inside = (columns < OUTPUTS) & (rows < live)[None, :]
        tl.store(out_ptr + starts[None, :] + columns, totals[part], inside)


def _grid(
    rows: int, inputs: int, outputs: int, format: WeightFormat, tiles: Tiles, chip: Chip
) -> tuple[int, int, int]:
    """A tile's rows, the count of tiles, and the count of runs, which are of equal length."""
    if rows > FEW_ROWS:
        return tiles.rows, cdiv(rows, tiles.rows) * cdiv(outputs, tiles.columns), 1
    height = min(tiles.rows, max(_MIN_ROWS, triton.next_power_of_2(rows)))
    count = cdiv(rows, height) * cdiv(outputs, tiles.columns)
    most = min(_BLOCKS_PER_SM * chip.sms // count, inputs // _MIN_RUN, MOST_RUNS)
    steps = cdiv(inputs, scaled_tile.depth(format, tiles))
    return height, count, max((n for n in range(1, most + 1) if steps % n == 0), default=1)


@partial(jax.jit, static_argnames=("dtype", "as_terms", "launch"))
def scaled_product(
    x: Input,
    weight: ScaledWeight,
    live: Array,
    *,
    dtype: DTypeLike | None = None,
    as_terms: bool = False,
    launch: Launch,
) -> Output:
    rows, inputs = x.shape
    outputs = math.prod(weight.shape[:-1])
    dtype = dtype or x.dtype
    height, count, runs = _grid(rows, inputs, outputs, weight.format, launch.tiles, launch.chip)
    (out,) = call(
        _scaled_product,
        launch,
        (count, runs),
        [*fp8_rows.as_multiplied(x, weight.format, launch), *scaled_tile.arrays(weight), live],
        [ShapeDtypeStruct((rows, runs, outputs), dtype if runs == 1 else jnp.float32)],
        OUTPUTS=outputs,
        ROWS=height,
        COLUMNS=launch.tiles.columns,
        RUNS=runs,
        PARTS=launch.tiles.parts,
        **scaled_tile.constants(weight, launch.tiles),
    )
    if as_terms:
        return Terms(jnp.dtype(dtype), out)
    if runs > 1:
        out = jnp.sum(out, axis=1).astype(dtype)
    return out.reshape(rows, *weight.shape[:-1])


def extra_bytes(site: Site, tiles: Tiles, chip: Chip, rows: float, load: Load) -> float:
    """Rounding the input to FP8, and partial sums. XLA's own sum counts its reading of them."""
    assert site.weights
    *_, runs = _grid(math.ceil(rows), site.width, site.outputs, site.weights, tiles, chip)
    passes = 2 if site.as_terms else 1
    partial_sums = passes * rows * runs * site.outputs * 4 if runs > 1 else 0
    return fp8_rows.extra_bytes(site, chip, rows) + partial_sums
