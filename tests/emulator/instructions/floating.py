"""Floating-point arithmetic, in float32, in the 16-bit types and in pairs of those.

An approximate instruction such as `ex2.approx` gives the rounded exact value. A card's result may
differ from that in its last bits, and so may the bits of a NaN.
"""

from functools import partial

import numpy as np

from tests.emulator.faults import UnknownInstruction
from tests.emulator.scalars import DTYPES, flushed, rounded

TYPES = ("f32", "f16", "bf16", "f16x2", "bf16x2")
_ROUNDINGS = ("rn", "rz", "rm", "rp")


def _elementwise(op, function, count, *, rounding="rn", in_float64=False):
    type = op.require(*TYPES)
    element = DTYPES[type.removesuffix("x2")]
    flushes = op.take("ftz")
    if flushes and type != "f32":
        raise UnknownInstruction(f"the modifier .ftz is unknown for .{type}")
    in_float64 = in_float64 or type != "f32" or rounding != "rn"

    def widened(*values):
        return rounded(function(*[x.astype(np.float64) for x in values]), element, rounding)

    compute = widened if in_float64 else function
    if flushes:
        return op.computes(lambda *values: flushed(compute(*map(flushed, values))), *[type] * count)
    if type.endswith("x2"):

        def on_pairs(*words):
            return compute(*[word.view(element) for word in words]).view(np.uint32)

        return op.computes(on_pairs, *["b32"] * count)
    return op.computes(compute, *[type] * count)


def _exact(function, op):
    return _elementwise(op, function, function.nin)


def _arithmetic(function, op):
    return _elementwise(op, function, 2, rounding=op.take(*_ROUNDINGS) or "rn")


def _fused_multiply_add(op):
    """The product is exact in float64."""
    rounding = op.require(*_ROUNDINGS)
    return _elementwise(op, lambda a, b, c: a * b + c, 3, rounding=rounding, in_float64=True)


def _divide(op):
    if op.require("approx", "full", "rn") == "approx":  # it gives 0 for a divisor over 2**126
        return _elementwise(op, lambda a, b: a * flushed(1 / b), 2)
    return _elementwise(op, np.divide, 2)


def _function(function, op):
    op.require("approx", "rn")
    return _elementwise(op, function, 1)


def _extreme(ignoring_nan, keeping_nan, op):
    return _elementwise(op, keeping_nan if op.take("NaN") else ignoring_nan, 2)


def _copy_sign(op):
    return _elementwise(op, lambda sign, size: np.copysign(size, sign), 2)


FAMILIES = {
    "add": partial(_arithmetic, np.add),
    "sub": partial(_arithmetic, np.subtract),
    "mul": partial(_arithmetic, np.multiply),
    "fma": _fused_multiply_add,
    "div": _divide,
    "neg": partial(_exact, np.negative),
    "abs": partial(_exact, np.abs),
    "copysign": _copy_sign,
    "min": partial(_extreme, np.fmin, np.minimum),
    "max": partial(_extreme, np.fmax, np.maximum),
    "rcp": partial(_function, np.reciprocal),
    "sqrt": partial(_function, np.sqrt),
    "rsqrt": partial(_function, lambda x: 1 / np.sqrt(x)),
    "ex2": partial(_function, np.exp2),
    "lg2": partial(_function, np.log2),
    "tanh": partial(_function, np.tanh),
}
