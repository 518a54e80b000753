"""One tile of a product with a quantised weight, which the dense and the grouped kernels share.

A tile is one or more parts, each of `COLUMNS` outputs, by `ROWS` rows of the input. The weight is
the product's first operand: Hopper reads that one from the registers in which it was widened, and
needs 64 of its rows but only 8 of the other's. So one token wastes little, and no widened value is
ever written to memory.
"""

from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from jaxmm.ops.kernel import Chip, Site, Tiles, WeightFormat
from jaxmm.ops.scaled import ScaledWeight, has_fp8_inputs
from jaxmm.pallas.triton import narrow

_OTHER_SHARED_BYTES = 3072  # scales and barriers


@triton.jit
def multiply(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,  # None unless x holds FP8 codes
    weight: tl.tuple,  # pointers to the codes, the scales, and the gains or None
    x_rows: tl.tensor,  # int64[ROWS]
    weight_rows: tl.tuple,  # int32[COLUMNS] for each part
    first_step: tl.tensor,  # each takes DEPTH inputs
    STEPS: tl.constexpr,  # a constant, or ptxas would make each product wait for the last
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    SHARED_BY: tl.constexpr,
    INPUTS: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """`float32[COLUMNS, ROWS]` for each part."""
    codes_ptr, scales_ptr, gains_ptr = weight
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16  # holds any code
    # Cast as pointers, FP8 operands go from shared memory straight to the tensor cores.
    if x_scales_ptr is not None:
        x_ptr = x_ptr.to(tl.pointer_type(tl.float8e4nv))
        codes_ptr = codes_ptr.to(tl.pointer_type(tl.float8e4nv))
    elif KIND != "fp8":
        codes_ptr = codes_ptr.to(tl.pointer_type(tl.int32))
    ROW_ITEMS: tl.constexpr = INPUTS if KIND == "fp8" else INPUTS // 8
    TILE_ITEMS: tl.constexpr = DEPTH if KIND == "fp8" else DEPTH // 8
    SCALES_STRIDE: tl.constexpr = WEIGHT_ROWS // SHARED_BY
    xs = x_ptr + x_rows[:, None] * INPUTS
    codes = [codes_ptr + rows.to(tl.int64)[:, None] * ROW_ITEMS for rows in weight_rows]
    scales = [scales_ptr + rows[:, None] // SHARED_BY for rows in weight_rows]

    if KIND == "nvfp4":  # Triton pipelines no single bytes, so each turn loads those of the next
        next_scale = _load_groups(scales, first_step * DEPTH, SCALES_STRIDE, GROUP, INPUTS, DEPTH)

    totals = [tl.zeros([rows.shape[0], x_rows.shape[0]], tl.float32) for rows in weight_rows]
    for turn in tl.range(STEPS, loop_unroll_factor=UNROLL):
        step = first_step + turn
        at = step * DEPTH
        x = _load_step(xs, step, DEPTH, INPUTS)
        code = [_load_step(starts, step, TILE_ITEMS, ROW_ITEMS) for starts in codes]
        if KIND == "nvfp4":
            scale = next_scale
            next_scale = _load_groups(scales, at + DEPTH, SCALES_STRIDE, GROUP, INPUTS, DEPTH)
        else:
            scale = _load_groups(scales, at, SCALES_STRIDE, GROUP, INPUTS, DEPTH)

        added: tl.tuple = ()
        for part in tl.static_range(len(weight_rows)):
            if KIND == "fp8":
                added += (_add_fp8(totals[part], code[part], scale[part], x, GROUP),)
            elif KIND == "nvfp4":
                added += (_add_nvfp4(totals[part], code[part], scale[part], x, HALF),)
            else:
                added += (_add_int4(totals[part], code[part], scale[part], x, HALF),)
        totals = added

    results: tl.tuple = ()
    for part in tl.static_range(len(weight_rows)):
        total = totals[part]
        if KIND == "fp8" and GROUP == 0 and x_scales_ptr is None:
            total *= tl.load(scales[part])
        if gains_ptr is not None:
            total *= tl.load(gains_ptr + weight_rows[part])[:, None]
        if x_scales_ptr is not None:
            total *= tl.load(x_scales_ptr + x_rows)[None, :]
        results += (total,)
    return results


@triton.jit
def _load_step(
    starts: tl.tensor, step: tl.tensor, ITEMS: tl.constexpr, ROW_ITEMS: tl.constexpr
) -> tl.tensor:
    """One step's `ITEMS` of each row. Past a row's end, zeros."""
    items = tl.arange(0, ITEMS)[None, :]
    pointers = starts + items + step * ITEMS
    if ROW_ITEMS % ITEMS == 0:
        loaded = tl.load(pointers)
    else:
        loaded = tl.load(pointers, step * ITEMS + items < ROW_ITEMS, other=0.0)
    return loaded


@triton.jit
def _add_nvfp4(
    total: tl.tensor, code: tl.tensor, scale: tl.tensor, x: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    values = narrow.from_fp4(code, HALF).to(x.dtype)
    values *= _spread(narrow.from_fp8(scale, x.dtype), x.shape[1])  # which is exact in 16 bits
    return tl.dot(values, tl.trans(x), total, input_precision="ieee")


@triton.jit
def _add_fp8(
    total: tl.tensor, code: tl.tensor, scale: tl.tensor, x: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """A tile lies within one group, whose scale applies to its sums: float16 could not hold it."""
    values = narrow.from_fp8(code, x.dtype) if code.dtype == tl.uint8 else code
    # FP8 tensor cores sum in fewer bits than float32, so each tile's sum is added on its own. The
    # scale keeps Triton from folding that addition back into the product, as it does for sm_89.
    # With `max_num_imprecise_acc` in place of this, ptxas runs the products one by one.
    if GROUP > 0 or x.dtype == tl.float8e4nv:
        total += tl.dot(values, tl.trans(x), input_precision="ieee") * scale
    else:
        total = tl.dot(values, tl.trans(x), total, input_precision="ieee")
    return total


@triton.jit
def _add_int4(
    total: tl.tensor, code: tl.tensor, scale: tl.tensor, x: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    """With few rows there are fewer sums than weights, so one group's scale goes on the sums."""
    DEPTH: tl.constexpr = x.shape[1]
    bits = scale.to(tl.int32, bitcast=True)
    values = narrow.from_int4(code, _spread(bits & 15, DEPTH), HALF).to(x.dtype)
    scale = (bits & ~15).to(tl.float32, bitcast=True)
    if scale.shape[1] == 1 and x.shape[0] <= DEPTH // 4:
        total += tl.dot(values, tl.trans(x), input_precision="ieee") * scale
    else:
        values *= _spread(scale.to(x.dtype), DEPTH)
        total = tl.dot(values, tl.trans(x), total, input_precision="ieee")
    return total


@triton.jit
def _load_groups(
    firsts: tl.tuple,
    at: tl.tensor,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """Each part's `[COLUMNS, groups]`, from input `at` on. Past the end, the last group."""
    if GROUP == 0:
        offsets = 0
    else:
        groups = at // GROUP + tl.arange(0, (DEPTH + GROUP - 1) // GROUP)[None, :]
        offsets = tl.minimum(groups, (INPUTS - 1) // GROUP) * STRIDE
    return [tl.load(pointers + offsets) for pointers in firsts]


@triton.jit
def _spread(by_group: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """From `[COLUMNS, groups]` to what broadcasts against `[COLUMNS, DEPTH]`."""
    COLUMNS: tl.constexpr = by_group.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    if GROUPS > 1:
        repeated = tl.broadcast_to(by_group[:, :, None], [COLUMNS, GROUPS, DEPTH // GROUPS])
        spread = tl.reshape(repeated, [COLUMNS, DEPTH])
    else:
        spread = by_group
    return spread


def depth(format: WeightFormat, tiles: Tiles) -> int:
    """The inputs of one step."""
    if format.kind == "fp8" and format.group:
        return min(tiles.depth, format.group)
    return tiles.depth


def arrays(weight: ScaledWeight) -> list[Array | None]:
    return [weight.codes, weight.scales, weight.gains]


def constants(weight: ScaledWeight, tiles: Tiles) -> dict[str, Any]:
    """Those that describe the weight to `multiply`."""
    format = weight.format
    return {
        "KIND": format.kind,
        "GROUP": format.group,
        "SHARED_BY": format.shared_by,
        "INPUTS": weight.shape[-1],
        "DEPTH": depth(format, tiles),
        "UNROLL": tiles.unroll,
    }


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    """The default comes first, and compiles without spilling registers."""
    assert site.weights
    is_dense = site.op == "scaled_product"
    is_int4 = site.weights.kind == "int4"
    if site.dtype == "float32":  # no tensor cores, so registers hold the operands
        options = [_tiles(16, 64, 4, 2, 32)]
    elif site.few_rows:
        options = [_tiles(64, 64, 4, 4, 128), _tiles(64, 128, 8, 3, 128), _tiles(64, 64, 4, 4, 64)]
        if is_dense and is_int4:  # a turn's own instructions are spread over more codes
            wide = _tiles(64, 128, 4, 4, 128)
            fits = shared_bytes(site, wide, chip) <= chip.shared_memory_bytes
            options.insert(0, wide if fits else wide._replace(stages=3))
    elif has_fp8_inputs(site.weights, site.dtype, chip):
        options = [
            _tiles(128, 128, 8, 3, 128),
            _tiles(128, 64, 4, 3, 128),
            _tiles(64, 128, 4, 4, 128),
        ]
        if chip.capability in (100, 103):  # the first would spill
            del options[0]
        # Two blocks an SM. They have no registers to spare for a tile that overhangs the matrix.
        if chip.capability == 90 and is_dense and site.outputs % 128 == site.width % 128 == 0:
            options.insert(0, _tiles(128, 128, 4, 3, 128, parts=2))
    elif chip.has_async_products:
        options = [
            _tiles(128, 128, 8, 3, 64),
            _tiles(256, 128, 8, 3, 64),
            _tiles(128, 64, 4, 3, 64),
        ]
    else:
        options = [
            _tiles(128, 128, 8, 3, 64),
            _tiles(128, 128, 4, 3, 64),
            _tiles(128, 256, 8, 3, 64),
        ]
        # For a lone product Triton lays warps along the rows too, and each of those widens the same
        # weights. For a chain of products, as in an unrolled loop, it lays all along the outputs.
        if is_int4:
            spills = not is_dense and chip.capability == 80  # with Triton 3.6
            options.insert(1 if spills else 0, _tiles(128, 128, 4, 3, 32, unroll=2))
    return [t for t in options if shared_bytes(site, t, chip) <= chip.shared_memory_bytes]


def _tiles(rows: int, columns: int, warps: int, stages: int, depth: int, **others: int) -> Tiles:
    return Tiles(rows, columns, warps, stages, depth=depth, **others)


def shared_bytes(site: Site, tiles: Tiles, chip: Chip) -> int:
    """An upper bound on a block's shared memory, which the compile tests hold Triton to."""
    assert site.weights
    item_bytes = jnp.dtype(site.dtype).itemsize
    if has_fp8_inputs(site.weights, site.dtype, chip):
        item_bytes = 1
    code_bytes = 1 if site.weights.kind == "fp8" else 0.5
    step = depth(site.weights, tiles)
    stage = int((tiles.rows * item_bytes + tiles.columns * code_bytes) * step * tiles.unroll)
    stages = stage * tiles.stages
    widened = tiles.columns * step * item_bytes
    if site.dtype == "float32":  # with no tensor cores, the widened tile passes through it too
        stages += widened
    elif not chip.has_async_products:  # so it may in Triton 3.6, beside one stage fewer
        is_int4 = site.weights.kind == "int4"
        scales = 4 * tiles.columns * step // (site.weights.group or step) if is_int4 else 0
        stages = max(stages, (tiles.stages - 1) * (stage + scales) + widened)
    return stages + _OTHER_SHARED_BYTES
