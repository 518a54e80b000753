"""TMA's copies of a box between a tensor in global memory and shared memory.

TMA skips what lies outside the sizes in its tensor map. It knows nothing of the real buffer, so an
element inside the map but outside the buffer is out of bounds.
"""

import math
from typing import NamedTuple

import numpy as np

from tests.emulator.clocks import FENCED
from tests.emulator.faults import OutOfBounds, Race, UnknownInstruction
from tests.emulator.instructions import mbarrier
from tests.emulator.instructions.memory import commit_group, wait_group
from tests.emulator.shared_memory import swizzled

TENSOR_MAP_BYTES = 128


class TensorMap(NamedTuple):
    """As given to `cuTensorMapEncodeTiled`, with the innermost axis first."""

    address: int
    item_bytes: int
    sizes: tuple
    strides: tuple  # in items
    box: tuple
    swizzle_bytes: int  # 16 for none

    def check(self):
        """The driver's limits. Mosaic ends the process if a map breaks one."""
        byte_strides = [stride * self.item_bytes for stride in self.strides[1:]]
        row_bytes = self.box[0] * self.item_bytes
        limits = {
            "up to 5 axes": len(self.sizes) <= 5,
            "an address aligned to 16 bytes": self.address % 16 == 0,
            "sizes of up to 2**32": max(self.sizes) <= 2**32,
            "a first stride of 1": self.strides[0] == 1,
            "strides that are multiples of 16 bytes": all(x % 16 == 0 for x in byte_strides),
            "strides under 2**40 bytes": all(x < 2**40 for x in byte_strides),
            "a box of up to 256 on each axis": max(self.box) <= 256,
            "a box whose rows are multiples of 16 bytes": row_bytes % 16 == 0,
        }
        for limit, kept in limits.items():
            if not kept:
                raise OutOfBounds(f"a tensor map needs {limit}, unlike {self}")
        if self.swizzle_bytes not in (16, row_bytes):
            raise UnknownInstruction(
                f"rows that differ from their swizzle are not modelled: {self}"
            )


class _Box(NamedTuple):
    """A copy, cut into pieces of `width` bytes."""

    width: int
    shared_addresses: np.ndarray
    inside: np.ndarray  # whether each piece lies in the tensor
    global_addresses: np.ndarray  # of those that do


def _cut_box(tensor_map, corner, shared_address):
    item_bytes = tensor_map.item_bytes
    if shared_address % 128 or corner[0] * item_bytes % 16:
        raise OutOfBounds("a box must be aligned to 128 bytes in shared memory, and 16 in global")
    width = math.gcd(16, tensor_map.sizes[0] * item_bytes)
    offsets = np.zeros((), np.int64)
    inside = np.ones((), bool)
    axes = zip(corner, tensor_map.box, tensor_map.sizes, tensor_map.strides, strict=True)
    for axis, (start, length, size, stride) in enumerate(axes):
        indices = np.arange(start, start + length, 1 if axis else width // item_bytes)
        offsets = np.add.outer(indices * stride * item_bytes, offsets)
        inside = np.logical_and.outer((indices >= 0) & (indices < size), inside)
    shared = swizzled(shared_address + width * np.arange(inside.size), tensor_map.swizzle_bytes)
    return _Box(width, shared, inside.ravel(), tensor_map.address + offsets[inside])


def _boxes(op, rank, tensor, shared):
    """A function from a warpgroup to each active thread's warp and box."""
    maps = op.address(tensor, shared=False)
    shared_addresses = op.address(shared, shared=True)
    coordinates = [op.source(name, "s32") for name in tensor.coordinates]

    def find(warpgroup):
        corners = np.array([warpgroup.of_active(each(warpgroup)) for each in coordinates]).T
        warps = warpgroup.of_active(warpgroup.warp_ids)
        columns = warps, maps(warpgroup), corners, shared_addresses(warpgroup)
        for warp, address, corner, start in zip(*[x.tolist() for x in columns], strict=True):
            tensor_map = warpgroup.block.parameters.tensor_maps.get(address)
            if tensor_map is None or not len(tensor_map.sizes) == len(corner) == rank:
                raise OutOfBounds(f"there is no tensor map of {rank} axes at {address:#x}")
            yield warp, _cut_box(tensor_map, corner, start)

    return find


def _copy(op):
    rank = int(op.require("1d", "2d", "3d", "4d", "5d")[0])
    op.take("tile")
    if op.require("global", "shared::cta", "shared::cluster") == "global":
        return _store(op, rank)
    return _load(op, rank)


def _load(op, rank):
    op.require("global")
    op.require("mbarrier::complete_tx::bytes")
    shared, tensor, barrier = op.operands(3)
    boxes = _boxes(op, rank, tensor, shared)
    barriers = op.address(barrier, shared=True)

    def execute(warpgroup):
        block = warpgroup.block
        for (warp, box), address in zip(boxes(warpgroup), barriers(warpgroup), strict=True):
            barrier = mbarrier.find(block, int(address))
            agents = _issue(block, barrier.agent, warp, box)
            data = np.zeros((len(box.inside), box.width), np.uint8)
            written = np.ones(data.shape, bool)
            if box.inside.any():
                data[box.inside], found = block.global_memory.copy_out(
                    block, agents[box.inside], box.global_addresses, box.width
                )
                if found is not None:
                    written[box.inside] = found
            block.shared_memory.store(
                agents, box.shared_addresses, data, plane=FENCED, written=written
            )
            barrier.deliver(data.size)

    return execute


def _storer(clocks, warp):
    return clocks.agent(f"a TMA store of warp {warp}")


def _store(op, rank):
    op.require("shared::cta")
    op.require("bulk_group")
    boxes = _boxes(op, rank, *op.operands(2))

    def execute(warpgroup):
        block = warpgroup.block
        for warp, box in boxes(warpgroup):
            if box.inside.any():
                agents = _issue(block, _storer(block.clocks, warp), warp, box)[box.inside]
                addresses = box.shared_addresses[box.inside]
                data = block.shared_memory.load(agents, addresses, box.width, plane=FENCED)
                block.global_memory.store(block, agents, box.global_addresses, data)

    return execute


def _issue(block, agent, warp, box):
    """Returns the agent of each piece."""
    block.clocks.issue(agent, [warp])
    block.latest_copies[agent] = block.clocks.now[agent]
    return np.full(len(box.inside), agent)


def _wait_for_stores(op):
    op.take("read")  # with it, their writes to global memory are taken to have ended too
    return wait_group(_storer, op)


def _prefetch(op):
    op.address(*op.operands(1), shared=False)
    return lambda warpgroup: None


def check_finished(block):
    """At a block's exit, after which the next block gets its shared memory."""
    for agent, time in block.latest_copies.items():
        if block.clocks.awaited()[agent] < time:
            raise Race(f"the block exits while {block.clocks.names[agent]} may still be running")


FAMILIES = {
    "cp.async.bulk.tensor": _copy,
    "cp.async.bulk.commit_group": lambda op: commit_group(_storer, op),
    "cp.async.bulk.wait_group": _wait_for_stores,
    "prefetch.tensormap": _prefetch,
}
