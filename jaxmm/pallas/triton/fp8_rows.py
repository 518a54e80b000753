"""Rounds each row of a product's input to FP8, under a scale of its own.

The norm and the gated activations do this as they store a row. Any other input takes a launch here.

Grid: one block per row, which it holds whole. A scale for each row keeps NaN in padding, and one
token's outliers, from the other rows.

Barriers: none. Each result has one writer.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.ops import fp8
from jaxmm.ops.handover import Fp8Rows, Fp8Use, Input, plain
from jaxmm.ops.kernel import HELPER_SCOPE, Chip, Launch, Site, Tiles, WeightFormat
from jaxmm.ops.scaled import has_fp8_cores, has_fp8_inputs
from jaxmm.pallas.triton import narrow
from jaxmm.pallas.triton.call import call

_ELEMENTS_PER_WARP = 512
_MOST_WARPS = 16  # with more, a thread would have too few registers for a wide row


@triton.jit
def store(
    x: tl.tensor,  # float32[ROWS, COLUMNS], with zeros past the width
    pointers: tl.tuple,  # to the values, the codes and the scales, each of which may be None
    rows: tl.tensor,  # int64[ROWS, 1]
    is_real: tl.tensor,  # of each row
    WIDTH: tl.constexpr,
) -> None:
    """Stores whole rows in the forms that are wanted."""
    LARGEST: tl.constexpr = fp8.LARGEST
    LEAST: tl.constexpr = fp8.LEAST_LARGEST
    columns = tl.arange(0, x.shape[1])[None, :]
    at = rows * WIDTH + columns
    inside = is_real & (columns < WIDTH)
    if pointers[0] is not None:
        tl.store(pointers[0] + at, x, inside)
    if pointers[1] is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 1), LEAST)[:, None] / LARGEST
        tl.store(pointers[1] + at, narrow.to_fp8(x * (1 / scale)), inside)
        tl.store(pointers[2] + rows, scale, is_real)


@triton.jit
def _fp8_rows(
    x_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor, WIDTH: tl.constexpr
) -> None:
    row = (tl.program_id(0) + tl.arange(0, 1)[:, None]).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    x = tl.load(x_ptr + row * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    store(x, (None, codes_ptr, scales_ptr), row, row >= 0, WIDTH)


def whole_row_tiles(width: int) -> Tiles:
    warps = triton.next_power_of_2(width) // _ELEMENTS_PER_WARP
    return Tiles(warps=min(_MOST_WARPS, max(1, warps)), stages=1)


def output_types(
    shape: tuple[int, ...], dtype: Any, use: Fp8Use, chip: Chip
) -> list[ShapeDtypeStruct | None]:
    """For the pointers of `store`. A card with no FP8 products needs only the values."""
    values = ShapeDtypeStruct(shape, dtype)
    if not use or not has_fp8_cores(chip):
        return [values, None, None]
    rounded = ShapeDtypeStruct(shape, jnp.uint8), ShapeDtypeStruct(shape[:1], jnp.float32)
    return [values if use == "also" else None, *rounded]


def result(stored: list[Array], dtype: Any, use: Fp8Use) -> Input:
    """From what was stored for `output_types`."""
    match stored:
        case [values]:
            return Fp8Rows.of(values) if use else values
        case [codes, scales]:
            return Fp8Rows.of_codes(codes, scales, dtype)
    return Fp8Rows(*stored)


def as_multiplied(x: Input, format: WeightFormat, launch: Launch) -> list[Array | None]:
    """The codes of `x[rows, in]` and each row's scale, or its values and None."""
    if not has_fp8_inputs(format, x.dtype, launch.chip):
        return [plain(x), None]
    if isinstance(x, Fp8Rows):
        return [x.codes, x.scales]
    rows, width = x.shape
    outputs = output_types(x.shape, x.dtype, "only", launch.chip)[1:]
    launch = launch._replace(tiles=whole_row_tiles(width))
    with jax.named_scope(HELPER_SCOPE):
        return [*call(_fp8_rows, launch, (rows,), [x], outputs, WIDTH=width)]


def extra_bytes(site: Site, chip: Chip, rows: float) -> float:
    """For the cost model: the codes are written here, and read by the product."""
    is_fp8 = site.weights and has_fp8_inputs(site.weights, site.dtype, chip)
    return 2 * rows * site.width if is_fp8 and not site.fp8_input else 0
