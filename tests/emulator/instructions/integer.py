"""Integer arithmetic, logic and bit fields. NumPy's integers wrap, as PTX's do."""

from functools import partial

import numpy as np

from tests.emulator.scalars import BITS, DTYPES, INTEGERS, SIGNED


def _plain(function, types, op):
    return op.computes(function, *[op.require(*types)] * function.nin)


def _multiply(op):
    """`mul` and `mad`, which keep the low half of the product, its high half or all of it."""
    part = op.require("lo", "hi", "wide")
    type = op.require(*(("u16", "u32", "s16", "s32") if part == "wide" else INTEGERS))
    dtype = DTYPES[type]
    bits = 8 * dtype.itemsize
    double = f"{type[0]}{2 * bits}"

    def product(a, b):
        if part == "lo":
            return a * b
        whole = a.astype(DTYPES.get(double, object)) * b  # Python's integers have 128 bits
        return whole if part == "wide" else (whole >> bits).astype(dtype)

    if op.opcode == "mul":
        return op.computes(product, type, type)
    added = double if part == "wide" else type
    return op.computes(lambda a, b, c: product(a, b) + c, type, type, added)


def _divide(op):
    """It rounds towards zero."""
    type = op.require(*INTEGERS)
    return op.computes(lambda a, b: (a - np.fmod(a, b)) // b, type, type)


def _shift(op):
    """In PTX, as in NumPy, a shift by the type's width or more leaves zeros or the sign."""
    type = op.require(*BITS, *INTEGERS)
    shift = np.left_shift if op.opcode == "shl" else np.right_shift
    return op.computes(lambda a, n: shift(a, np.minimum(n, 64).astype(a.dtype)), type, "u32")


def _funnel_shift(op):
    left = op.require("l", "r") == "l"
    wraps = op.require("wrap", "clamp") == "wrap"
    op.require("b32")

    def shift(low, high, count):
        count = count & 31 if wraps else np.minimum(count, 32)
        both = _joined(low, high)
        return (both << count >> 32 if left else both >> count).astype(np.uint32)

    return op.computes(shift, "b32", "b32", "u32")


def _extract_field(op):
    type = op.require("u32", "s32", "u64", "s64")
    dtype = DTYPES[type]
    top = 8 * dtype.itemsize - 1

    def extract(a, start, length):
        start, length = (np.minimum(x & 255, 64).astype(dtype) for x in (start, length))
        mask = (1 << length) - 1
        field = a >> start & mask
        if type not in SIGNED:
            return field
        negative = (length > 0) & (a >> np.minimum(start + length - 1, top) & 1 == 1)
        return np.where(negative, field | ~mask, field)

    return op.computes(extract, type, "u32", "u32")


def _insert_field(op):
    type = op.require("b32", "b64")

    def insert(field, into, start, length):
        start, length = ((x & 255).astype(into.dtype) for x in (start, length))
        mask = ((1 << length) - 1) << start
        return into & ~mask | field << start & mask

    return op.computes(insert, type, type, "u32", "u32")


def _count_ones(op):
    return op.computes(lambda a: np.bitwise_count(a).astype(np.uint32), op.require("b32", "b64"))


def _count_leading_zeros(op):
    op.require("b32")
    return op.computes(lambda a: (32 - np.frexp(a.astype(np.float64))[1]).astype(np.uint32), "b32")


def _permute_bytes(op):
    """Each nibble of the selector picks one of eight bytes. Its top bit asks for the sign."""
    op.require("b32")
    nibbles = np.array([0, 4, 8, 12], np.uint32)

    def permute(low, high, selector):
        choices = selector[:, None] >> nibbles
        picked = (_joined(low, high)[:, None] >> 8 * (choices & 7)).astype(np.uint8)
        return np.where(choices & 8, (picked >> 7) * 255, picked).view(np.uint32).ravel()

    return op.computes(permute, "b32", "b32", "b32")


def _three_way_logic(op):
    """Bit `4a + 2b + c` of the table is the result for the bits a, b and c."""
    op.require("b32")
    table = op.number(op.operands(5)[4])
    rows = [row for row in range(8) if table >> row & 1]

    def look_up(a, b, c, _):
        result = np.zeros_like(a)
        for row in rows:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return op.computes(look_up, "b32", "b32", "b32", "b32")


def _joined(low, high):
    return high.astype(np.uint64) << 32 | low


FAMILIES = {
    "add": partial(_plain, np.add, INTEGERS),
    "sub": partial(_plain, np.subtract, INTEGERS),
    "min": partial(_plain, np.minimum, INTEGERS),
    "max": partial(_plain, np.maximum, INTEGERS),
    "rem": partial(_plain, np.fmod, INTEGERS),
    "neg": partial(_plain, np.negative, SIGNED),
    "abs": partial(_plain, np.abs, SIGNED),
    "and": partial(_plain, np.bitwise_and, (*BITS, "pred")),
    "or": partial(_plain, np.bitwise_or, (*BITS, "pred")),
    "xor": partial(_plain, np.bitwise_xor, (*BITS, "pred")),
    "not": partial(_plain, np.invert, (*BITS, "pred")),
    "mul": _multiply,
    "mad": _multiply,
    "div": _divide,
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "bfe": _extract_field,
    "bfi": _insert_field,
    "popc": _count_ones,
    "clz": _count_leading_zeros,
    "prmt": _permute_bytes,
    "lop3": _three_way_logic,
}
