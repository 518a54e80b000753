"""Seeded weights for --load-format dummy, scaled so that activations stay finite."""

import math
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmm.loading.coded import with_zero_points
from jaxmm.models.weights import Tensor, Weight
from jaxmm.ops.scaled import INT4_MIDDLE

_POOL = 100_003  # a prime; repeating it is far quicker than gigabytes of fresh numbers
_FP8_ONE = 0x38
_CODE_SIZES = {"fp8": 1, "int4": 4.6, "nvfp4": 2.9}  # the root mean square of a random code


def dummy_tensor(dtype: Any, tensor: Tensor) -> np.ndarray:
    if len(tensor.shape) <= 1:
        return np.full(tensor.shape, 0 if tensor.name.endswith("bias") else 1, dtype)
    size = math.prod(tensor.shape)
    pool = _generator(tensor).standard_normal(min(size, _POOL)) * (tensor.shape[0] / size) ** 0.5
    return np.resize(pool.astype(dtype), tensor.shape)


def is_large_matrix(weight: Weight) -> bool:
    return len(weight.shape) > 1 and weight.size > 100 * _POOL


def dummy_matrix(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A plain parameter whose last axis is its inputs."""
    pool = np.random.default_rng(shape).standard_normal(_POOL) * shape[-1] ** -0.5
    return np.resize(pool.astype(dtype), shape)


def dummy_part(weight: Weight) -> np.ndarray:
    """One of the parameters of a quantised matrix."""
    matrix = weight.source.matrix
    assert matrix
    kind = matrix.format.kind
    rng = _generator(weight.source.tensors[0])
    pool: Any
    if weight.part == "codes" and kind == "fp8":
        pool = rng.standard_normal(_POOL).astype(jnp.float8_e4m3fn).view(np.uint8)
    elif weight.part == "codes":
        pool = rng.integers(2**16, size=_POOL)
    elif weight.part == "order":
        pool = np.arange(matrix.shape[-1])
    elif weight.part == "scales" and kind == "nvfp4":
        pool = _FP8_ONE
    else:
        pool = matrix.shape[-1] ** -0.5 / _CODE_SIZES[kind]
    pool = np.asarray(pool).astype(weight.dtype)
    if weight.part == "scales" and kind == "int4":
        pool = with_zero_points(pool, np.array(INT4_MIDDLE, np.uint8))
    return np.resize(pool, weight.shape) if pool.ndim else np.full(weight.shape, pool)


def _generator(tensor: Tensor) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(tensor.name.encode()))
