"""The matrix product with a plain weight. `scaled.py` has the one with a quantised weight.

Unlike the other references, these have no `jax.jit` of their own. XLA must see a plain product
together with its neighbours, to fuse them and to hand the product to cuBLAS.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmm.compat import ONE_ROW_COPIES_WEIGHTS

_CPU_WIDEN_FROM_ROWS = 512
_CPU_SLICE_COUNTS = range(24, 7, -1)  # more compile slowly, and fewer leave too much to sum
_CPU_VECTOR_ITEMS = 16

# `x[rows, in]`, `matrix[out, in]` and the result's type -> `[rows, out]`, in that type or wider.
type _Multiply = Callable[[Array, Array, DTypeLike], Array]


def product(x: Array, weight: Array, *, dtype: DTypeLike | None = None) -> Array:
    """`x[rows, in]` times `weight[*out, in]`, as `[rows, *out]` in `dtype` or else that of `x`."""
    dtype = dtype or x.dtype
    # For one row of float16, every version of XLA would first widen the whole weight.
    is_widened = _one_row_copies_weights(x) or (len(x) == 1 and x.dtype == jnp.float16)
    if dtype == jnp.float32 and is_widened:
        return product(_with_second_row(x), weight, dtype=dtype)[:1]
    return _product_with(_dot, x, weight, dtype)


def product_on_cpu(x: Array, weight: Array, *, dtype: DTypeLike | None = None) -> Array:
    """The same as `product`, arranged for XLA's CPU back end."""
    if len(x) == 1 and x.dtype != jnp.float32 and _slice_count(x.shape[1]):
        return _product_with(_one_row_on_cpu, x, weight, dtype or x.dtype)
    if _one_row_copies_weights(x):
        return product_on_cpu(_with_second_row(x), weight, dtype=dtype)[:1]
    return _product_with(_dot_on_cpu, x, weight, dtype or x.dtype)


def _one_row_copies_weights(x: Array) -> bool:
    return ONE_ROW_COPIES_WEIGHTS and len(x) == 1 and x.dtype != jnp.float32


def _with_second_row(x: Array) -> Array:
    return jnp.pad(x, ((0, 1), (0, 0)))


def _product_with(multiply: _Multiply, x: Array, weight: Array, dtype: DTypeLike) -> Array:
    result = multiply(x, weight.reshape(-1, weight.shape[-1]), dtype)
    return result.astype(dtype).reshape(len(x), *weight.shape[:-1])


def _dot(a: Array, b: Array, dtype: DTypeLike) -> Array:
    precision = "highest" if a.dtype == jnp.float32 else None  # never TF32
    return lax.dot_general(a, b, (([1], [1]), ([], [])), precision, dtype)


def _dot_on_cpu(x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    """XLA's quick 16-bit product gives only float32, and repacks its second operand."""
    if len(x) >= _CPU_WIDEN_FROM_ROWS:  # then float32 is a fifth quicker, which repays converting
        x, matrix = lax.optimization_barrier((x, matrix))  # one matrix at a time, as it is needed
        x, matrix = lax.optimization_barrier((x.astype(jnp.float32), matrix.astype(jnp.float32)))
    if 1 < len(x) < min(len(matrix), _CPU_WIDEN_FROM_ROWS):
        return _dot(matrix, x, jnp.float32).T
    return _dot(x, matrix, jnp.float32)


def _slice_count(width: int) -> int | None:
    """Into how many slices of whole vectors a row can be cut, if a useful number."""
    return next((n for n in _CPU_SLICE_COUNTS if width % (n * _CPU_VECTOR_ITEMS) == 0), None)


def _one_row_on_cpu(x: Array, matrix: Array, dtype: DTypeLike) -> Array:
    """XLA's product spends most of its time transposing the matrix. This reads it once, as stored.

    The slices' products add up in one vectorised loop. A plain sum over a row would not be one, as
    XLA may not reorder it. The barriers keep it from being rewritten into either.
    """
    count = _slice_count(x.shape[1]) or 1
    row = lax.optimization_barrier(x.astype(jnp.float32))
    slices = zip(jnp.split(matrix, count, axis=1), jnp.split(row, count, axis=1), strict=True)
    sums = sum(weights.astype(jnp.float32) * inputs for weights, inputs in slices)
    return jnp.sum(lax.optimization_barrier(sums), axis=1)[None]
