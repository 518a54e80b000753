"""Loads, stores and `cp.async`.

An address with no state space is generic. The compilers use those only for global memory and for
tensor maps, so the emulator refuses to convert a shared address into one.
"""

import numpy as np

from tests.emulator.faults import UnknownInstruction
from tests.emulator.scalars import BITS, BYTES, DTYPES, INTEGERS

SHARED = ("shared", "shared::cta")
_TYPES = (*BYTES, *BITS, *INTEGERS, "f32", "f64")
_CACHE_HINTS = ("nc", "ca", "cg", "cs", "L1::evict_first", "L1::evict_last", "L1::no_allocate")


def _vector(op, operand):
    """The registers of a load or a store."""
    names = operand if isinstance(operand, tuple) else (operand,)
    if len(names) > 1:
        op.require(f"v{len(names)}")
    return names


def _space(op):
    """Whether the access is to shared memory."""
    op.take(*_CACHE_HINTS)
    return op.take("global", *SHARED) in SHARED


def _load(op):
    if op.take("param", "param::entry"):
        return _load_parameter(op)
    shared = _space(op)
    dtype = DTYPES[op.require(*_TYPES)]
    targets, address = op.operands(2)
    targets = _vector(op, targets)
    addresses = op.address(address, shared=shared)
    width = len(targets) * dtype.itemsize
    register = np.dtype(f"{dtype.kind}{op.register_size(targets[0])}")
    mask = op.instruction.used_bytes
    used = (
        slice(None) if mask is None else slice((mask & -mask).bit_length() - 1, mask.bit_length())
    )

    def execute(warpgroup):
        block = warpgroup.block
        warps = warpgroup.of_active(warpgroup.warp_ids)
        if shared:
            data = block.shared_memory.load(warps, addresses(warpgroup), width, used=used)
        else:
            data = block.global_memory.load(block, warps, addresses(warpgroup), width, used)
        columns = warpgroup.spread(data).view(dtype).T.astype(register, order="C")
        for target, column in zip(targets, columns, strict=True):
            warpgroup.set(target, column)

    return execute


def _load_parameter(op):
    dtype = DTYPES[op.require("b64", "u64")]
    target, address = op.operands(2)
    if address.offset or address.base not in op.kernel.parameters:
        raise UnknownInstruction("only a whole parameter can be loaded, by its name")

    def execute(warpgroup):
        value = warpgroup.block.parameters.values[address.base]
        warpgroup.set(target, np.full(warpgroup.size, value, dtype))

    return execute


def _store(op):
    shared = _space(op)
    type = op.require(*_TYPES)
    address, values = op.operands(2)
    addresses = op.address(address, shared=shared)
    sources = [op.source(name, type) for name in _vector(op, values)]

    def execute(warpgroup):
        columns = np.array([source(warpgroup) for source in sources])
        data = np.ascontiguousarray(warpgroup.of_active(columns.T)).view(np.uint8)
        block = warpgroup.block
        warps = warpgroup.of_active(warpgroup.warp_ids)
        if shared:
            block.shared_memory.store(warps, addresses(warpgroup), data)
        else:
            block.global_memory.store(block, warps, addresses(warpgroup), data)

    return execute


def _convert_address(op):
    op.take("to")
    op.require("global", "param")
    return op.computes(lambda address: address, op.require("u64"))


def _copier(clocks, warp):
    return clocks.agent(f"a cp.async of warp {warp}")


def _copy_async(op):
    """A thread whose source size is 0 reads nothing, and writes zeros."""
    op.require("ca", "cg")
    op.require(*SHARED)
    op.require("global")
    target, source, size, *source_size = op.operands(3, 4)
    targets = op.address(target, shared=True)
    sources = op.address(source, shared=False)
    width = op.number(size)
    source_sizes = op.source(source_size[0] if source_size else size, "u32")

    def execute(warpgroup):
        block = warpgroup.block
        warps = warpgroup.of_active(warpgroup.warp_ids)
        sizes = warpgroup.of_active(source_sizes(warpgroup))
        reading = sizes == width
        if sizes[~reading].any():
            raise UnknownInstruction("a copy of only a part of its source is not modelled")
        data = np.zeros((len(sizes), width), np.uint8)
        written = np.ones(data.shape, bool)
        if reading.any():
            data[reading], found = block.global_memory.copy_out(
                block, warps[reading], sources(warpgroup)[reading], width
            )
            if found is not None:
                written[reading] = found
        agent_of_warp = np.zeros(block.clocks.capacity, np.int64)
        for warp in warpgroup.active_warps():
            agent_of_warp[warp] = _copier(block.clocks, warp)
            block.clocks.issue(agent_of_warp[warp], [warp])
        block.shared_memory.store(agent_of_warp[warps], targets(warpgroup), data, written=written)

    return execute


def commit_group(agent_of, op):
    """For copies of which each warp has its own groups. `agent_of` takes the clocks and a warp."""
    op.operands(0)

    def execute(warpgroup):
        clocks = warpgroup.block.clocks
        for warp in warpgroup.active_warps():
            clocks.commit(agent_of(clocks, warp))

    return execute


def wait_group(agent_of, op):
    pending = op.number(*op.operands(1))

    def execute(warpgroup):
        clocks = warpgroup.block.clocks
        for warp in warpgroup.active_warps():
            clocks.wait(warp, agent_of(clocks, warp), pending)

    return execute


FAMILIES = {
    "ld": _load,
    "st": _store,
    "cvta": _convert_address,
    "cp.async": _copy_async,
    "cp.async.commit_group": lambda op: commit_group(_copier, op),
    "cp.async.wait_group": lambda op: wait_group(_copier, op),
}
