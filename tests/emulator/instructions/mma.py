"""A warp's matrix instructions: `mma`, `ldmatrix` and `stmatrix`.

Sums are kept in float32. A card adds in another order, and keeps fewer bits for FP8.
"""

import numpy as np

from tests.emulator.instructions import fragments
from tests.emulator.instructions.memory import SHARED
from tests.emulator.warpgroup import WARP


def _multiply(op):
    op.together = WARP
    left_type, right_type = op.require(*fragments.DEPTHS), op.require(*fragments.DEPTHS)
    for modifier in (f"m16n8k{fragments.DEPTHS[left_type]}", "row", "col", "f32", "f32"):
        op.require(modifier)
    targets, *operands = op.operands(4)
    left, right, added = (fragments.reader(op, names) for names in operands)

    def execute(warpgroup):
        a = fragments.left_matrix(left(warpgroup), left_type)
        b = fragments.right_matrix(right(warpgroup), right_type)
        result = a @ b + fragments.accumulator(added(warpgroup))
        for target, values in zip(targets, fragments.accumulator_registers(result), strict=True):
            warpgroup.set(target, values)

    return execute


class _Tiles:
    """The 8 x 8 tiles of 16-bit values that `ldmatrix` and `stmatrix` move, one for each register.

    Lanes 0 to 7 give the addresses of the first tile's rows, and each next eight another tile's.
    """

    def __init__(self, op, names, address):
        op.together = WARP
        self.names = names if isinstance(names, tuple) else (names,)
        for modifier in ("m8n8", f"x{len(self.names)}", "b16"):
            op.require(modifier)
        op.require(*SHARED)
        self.transposed = op.take("trans")
        self._addresses = op.address(address, shared=True)

    def rows(self, warpgroup):
        """The agent and the address of each row."""
        warps = warpgroup.of_active(warpgroup.warp_ids)
        count = 8 * len(self.names)
        return [x.reshape(-1, WARP)[:, :count].ravel() for x in (warps, self._addresses(warpgroup))]

    def oriented(self, data):
        """`uint16[warps, tiles, 8, 8]`, transposed if the instruction asks for that."""
        tiles = data.view(np.uint16).reshape(-1, len(self.names), 8, 8)
        return np.ascontiguousarray(tiles.swapaxes(2, 3)) if self.transposed else tiles


def _load_matrices(op):
    tiles = _Tiles(op, *op.operands(2))

    def execute(warpgroup):
        data = warpgroup.block.shared_memory.load(*tiles.rows(warpgroup), 16)
        words = tiles.oriented(data).view(np.uint32)
        for index, name in enumerate(tiles.names):
            warpgroup.set(name, warpgroup.spread(words[:, index].ravel()))

    return execute


def _store_matrices(op):
    address, names = op.operands(2)
    tiles = _Tiles(op, names, address)
    read = fragments.reader(op, tiles.names)

    def execute(warpgroup):
        words = warpgroup.of_active(read(warpgroup).T).reshape(-1, WARP, len(tiles.names))
        data = tiles.oriented(np.ascontiguousarray(words.swapaxes(1, 2)))
        rows = data.view(np.uint8).reshape(-1, 16)
        warpgroup.block.shared_memory.store(*tiles.rows(warpgroup), rows)

    return execute


FAMILIES = {
    "mma.sync.aligned": _multiply,
    "ldmatrix.sync.aligned": _load_matrices,
    "stmatrix.sync.aligned": _store_matrices,
}
