"""How the tensor cores' matrices lie in a warp's registers.

One register of a warp's 32 lanes holds a tile of 8 rows by 16 bytes, with four lanes to a row.
`words` is always `uint32[registers, threads]`.
"""

import numpy as np

from tests.emulator.scalars import DTYPES
from tests.emulator.warpgroup import WARP

# The products of each type are 32 bytes deep.
DEPTHS = {"tf32": 8, "f16": 16, "bf16": 16, "e4m3": 32, "e5m2": 32}


def reader(op, names):
    """A function from a warpgroup to the registers' words."""
    sources = [op.source(name, "b32") for name in names]
    return lambda warpgroup: np.array([source(warpgroup) for source in sources])


def as_floats(data, type):
    """The elements in an array's bytes, as float32. TF32 ignores the last 13 bits."""
    if type == "tf32":
        return (data.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return data.view(DTYPES[type]).astype(np.float32)


def left_matrix(words, type):
    """`[warps, 16, depth]`. Its four tiles go down the rows first."""
    warps = words.shape[1] // WARP
    tiles = as_floats(words, type).reshape(2, 2, warps, 8, -1)
    return tiles.transpose(2, 1, 3, 0, 4).reshape(warps, 16, -1)


def right_matrix(words, type):
    """`[warps, depth, 8]`. A row of a tile is a part of a column."""
    warps = words.shape[1] // WARP
    tiles = as_floats(words, type).reshape(2, warps, 8, -1)
    return tiles.transpose(1, 0, 3, 2).reshape(warps, -1, 8)


def accumulator(words):
    """`[warps, 16, columns]`. Four registers hold 8 columns: two of row r, and two of row r + 8."""
    warps = words.shape[1] // WARP
    values = words.view(np.float32).reshape(-1, 2, 2, warps, 8, 4)
    return values.transpose(3, 1, 4, 0, 5, 2).reshape(warps, 16, -1)


def accumulator_registers(matrix):
    """The inverse of `accumulator`."""
    warps = len(matrix)
    values = matrix.reshape(warps, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    return np.ascontiguousarray(values).reshape(-1, warps * WARP)
