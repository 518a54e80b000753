"""RMSNorm and LayerNorm, with the residual add. RMSNorm can also sum `Terms`, and round to FP8.

Grid: one block per `tiles.rows` vectors, each held whole in registers, so that memory is read once.
A vector is a row, or one head of a row. A block whose vectors are all padding returns at once.

Barriers: none. Each vector belongs to one block.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from jaxmm.ops.handover import MOST_RUNS, Fp8Use, Input, Output, Terms, plain
from jaxmm.ops.kernel import Chip, Launch, Site, Tiles
from jaxmm.pallas.triton import fp8_rows
from jaxmm.pallas.triton.call import call, like
from jaxmm.units import cdiv


@triton.jit
def _sum_of_terms(
    values_ptr: tl.tensor,
    shares_ptr: tl.tensor,  # or None
    count: tl.tensor,
    rows: tl.tensor,
    is_real: tl.tensor,
    MOST: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The loop is unrolled, so that the terms' loads do not wait for each other."""
    columns = tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([rows.shape[0], COLUMNS], tl.float32)
    for number in tl.static_range(MOST):
        at = rows * count + number
        inside = is_real & (columns < tl.where(number < count, WIDTH, 0))
        term = tl.load(values_ptr + at * WIDTH + columns, inside, other=0.0).to(tl.float32)
        if shares_ptr is not None:
            term *= tl.load(shares_ptr + at, is_real, other=0.0)
        total += term
    return total


@triton.jit
def _norm(
    x_ptr: tl.tensor,
    shares_ptr: tl.tensor,  # None unless x is terms that have them
    terms_ptr: tl.tensor,  # their count, or None if x is summed
    residual_ptr: tl.tensor,  # or None
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # None for RMSNorm
    live_ptr: tl.tensor,
    sum_ptr: tl.tensor,  # None with no residual
    out_ptr: tl.tensor,  # these three are for `fp8_rows.store`
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    EPS: tl.constexpr,
    MOST_TERMS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * ROWS
    live = tl.load(live_ptr) * HEADS
    if first >= live:
        return
    rows = first + tl.arange(0, ROWS)[:, None]
    is_real = rows < live
    rows = rows.to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = is_real & (columns < WIDTH)
    at = rows * WIDTH + columns

    if terms_ptr is None:
        x = tl.load(x_ptr + at, inside, other=0.0)
    else:
        count = tl.load(terms_ptr)
        x = _sum_of_terms(x_ptr, shares_ptr, count, rows, is_real, MOST_TERMS, WIDTH, COLUMNS)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + at, inside, other=0.0)
        x = (x.to(residual.dtype).to(tl.float32) + residual.to(tl.float32)).to(residual.dtype)
        tl.store(sum_ptr + at, x, inside)
    x = x.to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(columns < WIDTH, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)[:, None]
    x *= tl.load(weight_ptr + columns, columns < WIDTH, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + columns, columns < WIDTH).to(tl.float32)
    fp8_rows.store(x, (out_ptr, codes_ptr, scales_ptr), rows, is_real, WIDTH)


@partial(jax.jit, static_argnames=("eps", "fp8_use", "launch"))
def layer_norm(
    x: Output,
    residual: Array | None,
    weight: Array,
    bias: Array | None,
    live: Array,
    *,
    eps: float,
    fp8_use: Fp8Use = "",
    launch: Launch,
) -> tuple[Input, Array]:
    """LayerNorm, or RMSNorm if `bias` is None: the kernel then does not centre either."""
    heads = math.prod(x.shape[1:-1])
    width = x.shape[-1]
    terms: list[Array | None]
    if isinstance(x, Terms):
        count = x.values.shape[1]
        terms = [x.values, x.shares, jnp.full(1, count, jnp.int32)]
        most_terms = MOST_RUNS if x.shares is None else count
    else:
        terms = [x, None, None]
        most_terms = 0
    sum_type = None if residual is None else like(residual)
    results = call(
        _norm,
        launch,
        (cdiv(len(x) * heads, launch.tiles.rows),),
        [*terms, residual, weight, bias, live],
        [sum_type, *fp8_rows.output_types(x.shape, x.dtype, fp8_use, launch.chip)],
        EPS=eps,
        MOST_TERMS=most_terms,
        HEADS=heads,
        WIDTH=width,
        ROWS=launch.tiles.rows,
        COLUMNS=triton.next_power_of_2(width),
    )
    summed, *stored = [plain(x), *results] if residual is None else results
    return fp8_rows.result(stored, x.dtype, fp8_use), summed


@partial(jax.jit, static_argnames=("eps", "fp8_use", "launch"))
def rms_norm(
    x: Output,
    residual: Array | None,
    weight: Array,
    live: Array,
    *,
    eps: float,
    fp8_use: Fp8Use = "",
    launch: Launch,
) -> tuple[Input, Array]:
    return layer_norm(x, residual, weight, None, live, eps=eps, fp8_use=fp8_use, launch=launch)


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    columns = triton.next_power_of_2(site.width)

    def tiling(per_block: int, per_thread: int) -> Tiles:
        rows = max(1, per_block // columns)
        warps = min(32, rows * columns // (32 * per_thread))
        return Tiles(rows=rows, warps=warps, stages=1)

    sizes = [(2048, 16), (1024, 8), (4096, 32), (1024, 32)]  # elements per block and per thread
    return list(dict.fromkeys(tiling(*size) for size in sizes))
