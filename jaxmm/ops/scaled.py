"""Quantised weights: their three layouts, and the contract and XLA reference of their product.

Codes are held as integers, which no compiler pass tries to widen and which every card can load.

| Kind  | A code        | A scale                                     | An element            |
|-------|---------------|---------------------------------------------|-----------------------|
| fp8   | float8_e4m3fn | float32                                     | code * scale          |
| int4  | 0 to 15       | float32, whose last 4 bits are a zero point | (code - zero) * scale |
| nvfp4 | float4_e2m1fn | an FP8 code                                 | code * scale * gain   |

A 16-bit scale leaves those bits free. With both in one word, a kernel's pipeline can copy them.

An FP8 code is a uint8. Each run of 32 four-bit codes is eight uint16, of which number i holds
inputs i, 8 + i, 16 + i and 24 + i, from its lowest bits. A thread of a tensor-core product finds
the codes that it needs in one 32-bit word, in pairs that one mask extracts.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmm.common.units import cdiv
from jaxmm.ops import fp8
from jaxmm.ops.handover import Input, Output, Terms, plain
from jaxmm.ops.kernel import Chip, WeightFormat

E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
INT4_MIDDLE = 8  # the zero point of symmetric codes
RUN = 32  # the inputs of every quantised matrix are a multiple of this
FEW_ROWS = 256  # up to here reading the weight bounds a product, which has a site of its own
# At a time.
_DEQUANTISED_ROWS = 512
_DEQUANTISED_ELEMENTS = 2**23
_FP8_CAPABILITY = 89
_LEAST_FP8_DEPTH = 32  # of a tensor-core product


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledWeight:
    """A matrix `[*out, in]`. Groups come first in its scales, so that a tile's are adjacent."""

    format: WeightFormat = field(metadata={"static": True})
    codes: Any  # uint8[*out, in], or uint16[*out, in / 4]
    scales: Any  # [groups, *out], with the last axis divided by `format.shared_by`
    gains: Any = None  # float32[*out]

    @property
    def shape(self) -> tuple[int, ...]:
        *outputs, items = self.codes.shape
        return (*outputs, items * self.format.codes_per_item)


def part_types(format: WeightFormat, shape: tuple[int, ...]) -> dict[str, jax.ShapeDtypeStruct]:
    """The arrays of a `ScaledWeight` of this shape."""
    *outputs, inputs = shape
    groups = cdiv(inputs, format.group) if format.group else 1
    scales_shape = (groups, *outputs[:-1], outputs[-1] // format.shared_by)
    scales_dtype = jnp.uint8 if format.kind == "nvfp4" else jnp.float32
    codes_dtype = jnp.uint8 if format.kind == "fp8" else jnp.uint16
    types = {
        "codes": jax.ShapeDtypeStruct((*outputs, inputs // format.codes_per_item), codes_dtype),
        "scales": jax.ShapeDtypeStruct(scales_shape, scales_dtype),
    }
    if format.kind == "nvfp4":
        types["gains"] = jax.ShapeDtypeStruct(tuple(outputs), jnp.float32)
    return types


def may_take_fp8(format: WeightFormat, dtype: Any) -> bool:
    """Whether a kernel would multiply on FP8 tensor cores, on a card that has them."""
    is_deep_enough = format.group == 0 or format.group >= _LEAST_FP8_DEPTH
    return format.fp8_inputs and is_deep_enough and jnp.dtype(dtype).itemsize == 2


def has_fp8_cores(chip: Chip) -> bool:
    return chip.capability >= _FP8_CAPABILITY


def has_fp8_inputs(format: WeightFormat, dtype: Any, chip: Chip) -> bool:
    """Whether a kernel multiplies on FP8 tensor cores."""
    return may_take_fp8(format, dtype) and has_fp8_cores(chip)


@partial(jax.jit, static_argnames=("dtype", "as_terms"))
def scaled_product(
    x: Input,
    weight: ScaledWeight,
    live: Array,
    *,
    dtype: DTypeLike | None = None,
    as_terms: bool = False,
) -> Output:
    """`x[rows, in]` times `weight[*out, in]`, as `[rows, *out]` in `dtype` or else that of `x`.

    Rows from `live` on are padding: they may hold NaN, and their results are undefined. Here `x`
    keeps its type. Where `has_fp8_inputs` holds, a kernel multiplies its `Fp8Rows`.

    With `as_terms`, the result is `Terms`, of which a back end may give up to `MOST_RUNS`.
    """
    outputs = weight.shape[:-1]
    result = times_rows(plain(x), weight, first=jnp.int32(0), count=math.prod(outputs))
    result = result.astype(dtype or x.dtype)
    return Terms(result.dtype, result[:, None]) if as_terms else result.reshape(len(x), *outputs)


def times_rows(x: Array, weight: ScaledWeight, first: Array, count: int) -> Array:
    """`x` times `count` of the weight's rows, in float32. A block of them is widened at a time."""
    block_rows = min(count, _DEQUANTISED_ROWS, cdiv(_DEQUANTISED_ELEMENTS, weight.shape[-1]))

    def one_block(index: Array, result: Array) -> Array:
        # The last block slides back to stay inside the rows, over outputs already computed.
        at = jnp.minimum(index * block_rows, count - block_rows)
        block = _dequantised(weight, first + at, block_rows)
        columns = lax.dot_general(x.astype(jnp.float32), block, (([1], [1]), ([], [])), "highest")
        return lax.dynamic_update_slice_in_dim(result, columns, at, axis=1)

    zeros = jnp.zeros((len(x), count), jnp.float32)
    return lax.fori_loop(0, cdiv(count, block_rows), one_block, zeros)


def _dequantised(weight: ScaledWeight, first: Array, count: int) -> Array:
    """`float32[count, in]`, of the rows from `first` with all the output axes taken as one."""
    format = weight.format
    inputs = weight.shape[-1]
    rows = first + jnp.arange(count)
    codes = lax.dynamic_slice_in_dim(weight.codes.reshape(-1, weight.codes.shape[-1]), first, count)

    def by_group(part: Array, shared_by: int = 1) -> Array:
        """From `[groups, *out]` to `[count, groups, 1]`."""
        taken = jnp.take(part.reshape(len(part), -1), rows // shared_by, axis=1, mode="clip")
        return taken.T[:, :, None]

    scales = by_group(weight.scales, format.shared_by)
    groups = len(weight.scales)
    if format.kind != "fp8":
        shifts = jnp.arange(0, 16, 4, dtype=jnp.uint16)[:, None]
        codes = ((codes.reshape(count, -1, 1, RUN // 4) >> shifts) & 15).reshape(count, inputs)
    lacking = groups * format.group - inputs if format.group else 0  # from the last group
    codes = jnp.pad(codes, ((0, 0), (0, lacking))).reshape(count, groups, -1)

    if format.kind == "fp8":
        elements = fp8.widen(codes) * scales
    elif format.kind == "int4":
        bits = lax.bitcast_convert_type(scales, jnp.int32)
        elements = (codes - (bits & 15)) * lax.bitcast_convert_type(bits & ~15, jnp.float32)
    else:
        gains = by_group(weight.gains[None])
        elements = jnp.take(jnp.array(E2M1_VALUES), codes, mode="clip") * fp8.widen(scales) * gains
    return elements.reshape(count, -1)[:, :inputs]
