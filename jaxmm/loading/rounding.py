"""Quantises a plain matrix for --quantization, by rounding each weight to the nearest code."""

import jax.numpy as jnp
import numpy as np

from jaxmm.common.units import cdiv
from jaxmm.loading.coded import Coded, device_parts, joined
from jaxmm.models.splits import padded_to
from jaxmm.models.weights import MatrixType
from jaxmm.ops import fp8
from jaxmm.ops.kernel import WeightFormat

_ELEMENTS_AT_ONCE = 2**18  # so that the float32 copies stay in the processor's cache


def quantise(plain: np.ndarray, matrix: MatrixType) -> dict[str, np.ndarray]:
    """The parameters of a `QuantisedMatrix`, from the parameter that it replaces."""
    inputs = matrix.shape[-1]
    rows = padded_to(plain, matrix.shape).reshape(-1, inputs)
    to_codes = _to_fp8 if matrix.format.kind == "fp8" else _to_int4
    step = cdiv(_ELEMENTS_AT_ONCE, inputs)
    blocks = [
        to_codes(rows[first : first + step].astype(np.float32), matrix.format)
        for first in range(0, len(rows), step)
    ]
    return device_parts(joined(blocks, lambda *arrays: np.concatenate(arrays)), matrix)


def _to_fp8(rows: np.ndarray, format: WeightFormat) -> Coded:
    """Each row's largest weight becomes the largest code."""
    scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(fp8.LARGEST)
    codes = (rows / np.where(scales > 0, scales, 1)).astype(jnp.float8_e4m3fn)
    return Coded("", format, codes.view(np.uint8), scales)


def _to_int4(rows: np.ndarray, format: WeightFormat) -> Coded:
    """Each group's codes span its weights, and zero."""
    count, inputs = rows.shape
    groups = cdiv(inputs, format.group)
    by_group = padded_to(rows, (count, groups * format.group)).reshape(count, groups, -1)
    low = by_group.min(axis=-1, initial=0)
    high = by_group.max(axis=-1, initial=0)
    # The codes are chosen for the scale as a kernel rounds it.
    scales = ((high - low) / 15).astype(jnp.bfloat16)
    steps = np.where(scales > 0, scales.astype(np.float32), 1)
    zeros = np.rint(-low / steps).clip(0, 15)
    codes = (np.rint(by_group / steps[..., None]) + zeros[..., None]).clip(0, 15)
    codes = codes.astype(np.uint8).reshape(count, -1)[:, :inputs]
    return Coded("", format, codes, scales, zeros.astype(np.uint8))
