"""Moves, comparisons and selections."""

import numpy as np

from tests.emulator.scalars import BITS, DTYPES, INTEGERS

_TYPES = (*BITS, *INTEGERS, "f32", "f64")
_ORDERS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
# With a NaN, a plain comparison is false and an unordered one, whose name ends in u, is true.
_FLOAT_ORDERS = _ORDERS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_LOGIC = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _move(op):
    type = op.require(*_TYPES, "pred")
    target, source = op.operands(2)
    if isinstance(source, tuple):
        return _pack(op, target, source, type)
    if isinstance(target, tuple):
        return _unpack(op, target, source, type)
    return op.computes(lambda x: x, type)


def _pack(op, target, parts, type):
    """The first part goes in the lowest bits."""
    dtype = DTYPES[type]
    sources = [op.source(part, f"b{8 * dtype.itemsize // len(parts)}") for part in parts]

    def execute(warpgroup):
        columns = np.array([source(warpgroup) for source in sources])
        warpgroup.set(target, columns.T.ravel().view(dtype))

    return execute


def _unpack(op, parts, whole, type):
    source = op.source(whole, type)
    dtype = DTYPES[f"b{8 * DTYPES[type].itemsize // len(parts)}"]

    def execute(warpgroup):
        columns = source(warpgroup).view(dtype).reshape(-1, len(parts)).T.copy()
        for part, column in zip(parts, columns, strict=True):
            warpgroup.set(part, column)

    return execute


def _compare(op):
    type = op.require(*_TYPES, "f16", "bf16")
    orders = _ORDERS if type in (*BITS, *INTEGERS) else _FLOAT_ORDERS
    compare = orders[op.require(*orders)]
    if logic := _LOGIC.get(op.take(*_LOGIC)):
        return op.computes(lambda a, b, c: logic(compare(a, b), c), type, type, "pred")
    return op.computes(compare, type, type)


def _select(op):
    type = op.require(*_TYPES)
    return op.computes(lambda a, b, first: np.where(first, a, b), type, type, "pred")


FAMILIES = {"mov": _move, "setp": _compare, "selp": _select}
