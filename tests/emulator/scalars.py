"""PTX's scalar types as NumPy's, and rounding between them."""

import ml_dtypes
import numpy as np

BITS = ("b16", "b32", "b64")
UNSIGNED = ("u16", "u32", "u64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = UNSIGNED + SIGNED
BYTES = ("b8", "u8", "s8")

DTYPES = {
    "pred": np.dtype(bool),
    **{f"b{8 * size}": np.dtype(f"u{size}") for size in (1, 2, 4, 8)},
    **{f"u{8 * size}": np.dtype(f"u{size}") for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
_UNSIGNED_OF_SIZE = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_SMALLEST_NORMAL = np.float32(2**-126)


def bits_of(values):
    return values.view(_UNSIGNED_OF_SIZE[values.itemsize])


def reinterpret(values, dtype):
    """The same bits as another type. A narrower type gets the low bits."""
    if values.itemsize == dtype.itemsize:
        return values.view(dtype)
    return bits_of(values).astype(_UNSIGNED_OF_SIZE[dtype.itemsize]).view(dtype)


def constant(text, dtype):
    """An immediate operand, as an array of one element. `0f` and `0d` start a float's bits."""
    is_float = text[:2].lower() in ("0f", "0d")
    number = int(text[2:], 16) if is_float else int(text.removesuffix("U"), 0)
    if dtype == DTYPES["pred"]:
        return np.array([number != 0])
    return reinterpret(np.array([number % 2**64], np.uint64), dtype)


def rounded(exact, dtype, mode):
    """Rounds to the nearest even value (rn), to zero (rz), down (rm) or up (rp)."""
    nearest = exact.astype(dtype)
    if mode == "rn":
        return nearest
    wide = nearest.astype(np.float64)
    if mode == "rz":
        overshot, towards = np.abs(wide) > np.abs(exact), 0
    elif mode == "rm":
        overshot, towards = wide > exact, -np.inf
    else:
        overshot, towards = wide < exact, np.inf
    return np.where(overshot, np.nextafter(nearest, np.array(towards, dtype)), nearest)


def flushed(values):
    """float32 values with each subnormal one made a zero of its sign, as by `.ftz`."""
    return values * (np.abs(values) >= _SMALLEST_NORMAL)
