"""RMSNorm and LayerNorm, with the residual add.

RMSNorm can also sum `Terms`, take a branch's own norm first, and round to FP8.

Grid: one block per `tiles.rows` vectors, each held whole in registers, so that memory is read once.
A vector is a row, or one head of a row. A block whose vectors are all padding returns at once.

Barriers: none. Each vector belongs to one block.
"""

import math
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from jaxmm.common.units import cdiv
from jaxmm.ops.handover import MOST_RUNS, Addend, Fp8Use, Input, Normed, Terms
from jaxmm.ops.kernel import Chip, Launch, Site, Tiles
from jaxmm.pallas.triton import fp8_rows
from jaxmm.pallas.triton.call import call, like


@triton.jit
def _sum_of_terms(
    pointers: tl.tuple,  # to the arrays of `inputs`
    rows: tl.tensor,
    is_real: tl.tensor,
    MOST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The loop is unrolled, so that the terms' loads do not wait for each other."""
    count = tl.load(pointers[1])
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    total = tl.zeros([rows.shape[0], columns.shape[1]], tl.float32)
    for number in tl.static_range(MOST):
        at = rows * count + number
        inside = is_real & (columns < tl.where(number < count, WIDTH, 0))
        term = tl.load(pointers[0] + at * WIDTH + columns, inside, other=0.0).to(tl.float32)
        if pointers[2] is not None:
            term *= tl.load(pointers[2] + at, is_real, other=0.0)
        total += term
    if pointers[3] is not None:
        shared = tl.load(pointers[3] + rows * WIDTH + columns, is_real & (columns < WIDTH), 0.0)
        total += shared.to(tl.float32) * tl.load(pointers[4] + rows, is_real, other=0.0)
    return total


@triton.jit
def load_input(
    pointers: tl.tuple,  # to the arrays of `inputs`
    residual_ptr: tl.tensor,  # or None
    rows: tl.tensor,  # int64[ROWS, 1]
    is_real: tl.tensor,  # of each row
    EPS: tl.constexpr,
    MOST_TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Whole rows of `x + residual` in the model's type, with zeros past the width."""
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    inside = is_real & (columns < WIDTH)
    if MOST_TERMS == 0:
        x = tl.load(pointers[0] + rows * WIDTH + columns, inside, other=0.0)
    else:
        x = _sum_of_terms(pointers, rows, is_real, MOST_TERMS, WIDTH)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + rows * WIDTH + columns, inside, other=0.0)
        x = x.to(residual.dtype).to(tl.float32)
        if pointers[5] is not None:
            x = rms_scaled(x, pointers[5], EPS, WIDTH)
        x += residual.to(tl.float32)
        if pointers[6] is not None:
            x *= tl.load(pointers[6])
        x = x.to(residual.dtype)
    return x


@triton.jit
def rms_scaled(
    x: tl.tensor, weight_ptr: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, x.shape[1])[None, :]
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)[:, None]
    return x * tl.load(weight_ptr + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _norm(
    x_ptr: tl.tensor,  # these seven are from `inputs`
    count_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    shared_share_ptr: tl.tensor,
    branch_weight_ptr: tl.tensor,
    gain_ptr: tl.tensor,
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
) -> None:
    first = tl.program_id(0) * ROWS
    live = tl.load(live_ptr) * HEADS
    if first >= live:
        return
    rows = first + tl.arange(0, ROWS)[:, None]
    is_real = rows < live
    rows = rows.to(tl.int64)
    x = load_input(
        (x_ptr, count_ptr, shares_ptr, shared_ptr, shared_share_ptr, branch_weight_ptr, gain_ptr),
        residual_ptr, rows, is_real, EPS, MOST_TERMS, WIDTH,
    )  # fmt: skip
    columns = tl.arange(0, x.shape[1])[None, :]
    if sum_ptr is not None:
        tl.store(sum_ptr + rows * WIDTH + columns, x, is_real & (columns < WIDTH))
    x = x.to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(columns < WIDTH, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x = rms_scaled(x, weight_ptr, EPS, WIDTH)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + columns, columns < WIDTH).to(tl.float32)
    fp8_rows.store(x, (out_ptr, codes_ptr, scales_ptr), rows, is_real, WIDTH)


def inputs(x: Addend) -> list[Array | None]:
    """The values, the count of terms, and the other arrays of `Terms` and of `Normed`, or None."""
    if isinstance(x, Normed):
        return [*inputs(x.branch)[:5], x.weight, x.gain]
    if not isinstance(x, Terms):
        return [x, *[None] * 6]
    count = jnp.full(1, x.values.shape[1], jnp.int32)
    return [x.values, count, x.shares, x.shared, x.shared_share, None, None]


def most_terms(x: Addend) -> int:
    if isinstance(x, Normed):
        return most_terms(x.branch)
    if not isinstance(x, Terms):
        return 0
    return MOST_RUNS if x.shares is None else x.values.shape[1]


@partial(jax.jit, static_argnames=("eps", "fp8_use", "launch"))
def layer_norm(
    x: Addend,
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
    sum_type = None if residual is None else like(residual)
    results = call(
        _norm,
        launch,
        (cdiv(len(x) * heads, launch.tiles.rows),),
        [*inputs(x), residual, weight, bias, live],
        [sum_type, *fp8_rows.output_types(x.shape, x.dtype, fp8_use, launch.chip)],
        EPS=eps,
        MOST_TERMS=most_terms(x),
        HEADS=heads,
        WIDTH=x.shape[-1],
        ROWS=launch.tiles.rows,
    )
    summed, *stored = [cast(Array, x), *results] if residual is None else results
    return fp8_rows.result(stored, x.dtype, fp8_use), summed


@partial(jax.jit, static_argnames=("eps", "fp8_use", "launch"))
def rms_norm(
    x: Addend,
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
