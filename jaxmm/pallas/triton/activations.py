"""GELU with its bias, and gated SiLU and GELU.

Grid: one block per tile of `tiles.rows` by `tiles.columns` results, in the order of memory. A block
whose rows are all padding returns at once. To round to FP8, a block takes one whole row.

Barriers: none. Each result has one writer.
"""

from functools import partial
from typing import Any

import jax
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.common.units import cdiv
from jaxmm.ops.handover import Fp8Use, Input
from jaxmm.ops.kernel import Chip, Launch, Site, Tiles
from jaxmm.ops.scaled import has_fp8_cores
from jaxmm.pallas.triton import fp8_rows
from jaxmm.pallas.triton.call import call


@triton.jit
def _tile(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This block's first row, and its rows and columns."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    first = tl.program_id(0) // ACROSS * ROWS
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    return first, (first + tl.arange(0, ROWS)).to(tl.int64)[:, None], columns[None, :]


@triton.jit
def activated(x: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """`FORM` is one of GELU's, or silu."""
    if FORM == "erf":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif FORM == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi).
        gate = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    elif FORM == "quick":
        gate = tl.sigmoid(1.702 * x)
    else:
        gate = tl.sigmoid(x)
    return x * gate


@triton.jit
def _gelu(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    live_ptr: tl.tensor,
    out_ptr: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, rows, columns = _tile(WIDTH, ROWS, COLUMNS)
    live = tl.load(live_ptr)
    if first >= live:
        return
    inside = (rows < live) & (columns < WIDTH)
    x = tl.load(x_ptr + rows * WIDTH + columns, inside).to(tl.float32)
    x += tl.load(bias_ptr + columns, columns < WIDTH).to(tl.float32)
    out = activated(x, FORM)
    tl.store(out_ptr + rows * WIDTH + columns, out, inside)


@triton.jit
def _gated_at(
    gates: tl.tensor, inside: tl.tensor, FORM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    gate = tl.load(gates, inside, other=0.0).to(tl.float32)
    return activated(gate, FORM) * tl.load(gates + WIDTH, inside, other=0.0).to(tl.float32)


@triton.jit
def _gated(
    x_ptr: tl.tensor,
    live_ptr: tl.tensor,
    out_ptr: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, rows, columns = _tile(WIDTH, ROWS, COLUMNS)
    live = tl.load(live_ptr)
    if first >= live:
        return
    inside = (rows < live) & (columns < WIDTH)
    out = _gated_at(x_ptr + rows * (2 * WIDTH) + columns, inside, FORM, WIDTH)
    tl.store(out_ptr + rows * WIDTH + columns, out, inside)


@triton.jit
def _rounded_gated(
    x_ptr: tl.tensor,
    live_ptr: tl.tensor,
    out_ptr: tl.tensor,  # these three are for `fp8_rows.store`
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(live_ptr):
        return
    row = (tl.program_id(0) + tl.arange(0, 1)[:, None]).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    out = _gated_at(x_ptr + row * (2 * WIDTH) + columns, columns < WIDTH, FORM, WIDTH)
    fp8_rows.store(out, (out_ptr, codes_ptr, scales_ptr), row, row >= 0, WIDTH)


def _activate(kernel: Any, launch: Launch, inputs: list[Array], **constants: Any) -> Array:
    x = inputs[0]
    tiles = launch.tiles
    rows = x.shape[0]
    width = x.shape[-1]
    (out,) = call(
        kernel,
        launch,
        (cdiv(rows, tiles.rows) * cdiv(width, tiles.columns),),
        inputs,
        [ShapeDtypeStruct((rows, width), x.dtype)],
        WIDTH=width,
        ROWS=tiles.rows,
        COLUMNS=tiles.columns,
        **constants,
    )
    return out


@partial(jax.jit, static_argnames=("form", "launch"))
def gelu(x: Array, bias: Array, live: Array, *, form: str, launch: Launch) -> Array:
    return _activate(_gelu, launch, [x, bias, live], FORM=form)


@partial(jax.jit, static_argnames=("fp8_use", "launch"))
def gated_silu(x: Array, live: Array, *, fp8_use: Fp8Use = "", launch: Launch) -> Input:
    return _gate(x, live, "silu", fp8_use, launch)


@partial(jax.jit, static_argnames=("fp8_use", "launch"))
def gated_gelu(x: Array, live: Array, *, fp8_use: Fp8Use = "", launch: Launch) -> Input:
    return _gate(x, live, "tanh", fp8_use, launch)


def _gate(x: Array, live: Array, form: str, fp8_use: Fp8Use, launch: Launch) -> Input:
    rows, _, width = x.shape
    if fp8_use and has_fp8_cores(launch.chip):
        outputs = fp8_rows.output_types((rows, width), x.dtype, fp8_use, launch.chip)
        stored = call(_rounded_gated, launch, (rows,), [x, live], outputs, FORM=form, WIDTH=width)
    else:
        stored = [_activate(_gated, launch, [x, live], FORM=form)]
    return fp8_rows.result(stored, x.dtype, fp8_use)


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    if site.fp8_result and has_fp8_cores(chip):
        return [fp8_rows.whole_row_tiles(site.width)]
    # The default gives a thread two 16-byte loads per input, and wastes little of an odd width.
    return [Tiles(8, 256, 4, 1), Tiles(1, 1024, 4, 1), Tiles(4, 1024, 4, 1), Tiles(16, 256, 8, 1)]
