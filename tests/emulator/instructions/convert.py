"""`cvt`: conversions between integers, floats and pairs of narrow floats."""

import ml_dtypes
import numpy as np

from tests.emulator.faults import UnknownInstruction
from tests.emulator.scalars import DTYPES, INTEGERS, bits_of, flushed, rounded

_INTEGERS = (*INTEGERS, "u8", "s8")
_FLOATS = ("f16", "bf16", "f32", "f64")
_PAIRS = ("f16x2", "bf16x2", "e4m3x2", "e5m2x2")
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _convert(op):
    target = op.require(*_INTEGERS, *_FLOATS, *_PAIRS, "tf32")
    source = op.require(*_INTEGERS, *_FLOATS, *_PAIRS)
    if target == "tf32" and source == "f32":
        op.require("rna")  # a tie goes away from zero
        return op.computes(lambda bits: (bits + 0x1000) & 0xFFFFE000, "b32")
    if target in _PAIRS and source in ("f32", *_PAIRS):
        return _to_pair(op, target.removesuffix("x2"), source.removesuffix("x2"))
    if target in _INTEGERS and source not in _PAIRS:
        return _to_integer(op, target, source)
    if target in _FLOATS and source not in _PAIRS:
        return _to_float(op, target, source)
    raise UnknownInstruction(f"the conversion from .{source} to .{target} is unknown")


def _to_integer(op, target, source):
    dtype = DTYPES[target]
    register = np.dtype(f"{dtype.kind}{op.register_size(op.operands(2)[0])}")
    if source in _INTEGERS:
        return op.computes(lambda x: x.astype(dtype).astype(register, copy=False), source)
    to_whole = _TO_WHOLE[op.require(*_TO_WHOLE)]
    flushes = source == "f32" and op.take("ftz")
    limits = np.iinfo(dtype)

    def clamp(x):
        whole = to_whole((flushed(x) if flushes else x).astype(np.float64))
        inside = np.maximum(np.nan_to_num(whole), limits.min).astype(dtype)
        return np.where(whole >= limits.max, dtype.type(limits.max), inside).astype(register)

    return op.computes(clamp, source)


def _to_float(op, target, source):
    to_whole = op.take(*_TO_WHOLE)
    rounding = op.take("rn", "rz", "rm", "rp") or "rn"
    flushes = source == target == "f32" and op.take("ftz")
    saturates = op.take("sat")

    def convert(x):
        x = (flushed(x) if flushes else x).astype(np.float64)
        if to_whole:
            x = _TO_WHOLE[to_whole](x)
        if saturates:
            x = np.nan_to_num(x).clip(0, 1)
        return rounded(x, DTYPES[target], rounding)

    return op.computes(convert, source)


def _to_pair(op, target, source):
    """From two float32 values, of which the first goes in the high half, or from another pair."""
    element = DTYPES[target]
    word = np.dtype(f"u{2 * element.itemsize}")
    rounding = op.require("rn", "rz")
    largest = float(ml_dtypes.finfo(element).max) if op.take("satfinite") else None

    def narrowed(halves):
        halves = halves.astype(np.float32, copy=False)
        if largest:
            halves = halves.clip(-largest, largest)
        return rounded(halves, element, rounding)

    def from_floats(high, low):
        return bits_of(narrowed(high)).astype(word) << 8 * element.itemsize | bits_of(narrowed(low))

    if source == "f32":
        return op.computes(from_floats, "f32", "f32")
    half = DTYPES[source]
    return op.computes(lambda x: narrowed(x.view(half)).view(word), f"b{16 * half.itemsize}")


FAMILIES = {"cvt": _convert}
