"""A warpgroup's asynchronous products, on Hopper.

A product is computed when it is issued. Its result stays out of the registers until `wait_group`,
so a thread that touches them earlier is caught. Sums are kept in float32, as in mma.py.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tests.emulator.clocks import FENCED
from tests.emulator.faults import Race, UnknownInstruction
from tests.emulator.instructions import fragments
from tests.emulator.shared_memory import swizzled
from tests.emulator.warpgroup import WARPGROUP

_ROWS = 64
_SWIZZLE_BYTES = 16, 128, 64, 32  # by a descriptor's top two bits; 16 is no swizzle


class _Product(NamedTuple):
    group: int  # a time of the warpgroup's agent
    sums: np.ndarray  # float32[64, columns]


def _agent(warpgroup):
    return warpgroup.block.clocks.agent(f"a wgmma of warpgroup {warpgroup.index}")


@lru_cache(maxsize=4096)
def _piece_addresses(descriptor, rows, transposed):
    """Where an operand's pieces of 16 bytes lie, by the manual's canonical layouts.

    A plain operand has `[rows, 2]` pieces. A transposed one has `[16, rows / 8]`, each of which
    holds 8 rows at one depth.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = _SWIZZLE_BYTES[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise UnknownInstruction("a matrix descriptor with a base offset is not modelled")
    if not transposed:
        row, half = np.ogrid[:rows, :2]
        offsets = row // 8 * stride + row % 8 * swizzle + half * (leading if swizzle == 16 else 16)
    else:
        if swizzle == 16:
            leading, stride = stride, leading
        depth, piece = np.ogrid[:16, : rows // 8]
        across = 16 * piece // swizzle * leading + 16 * piece % swizzle
        offsets = depth // 8 * stride + depth % 8 * swizzle + across
    return swizzled(start + offsets.ravel(), swizzle)


def _shared_operand(op, name, rows, type, transposed, *, may_be_unwritten):
    """A function from a warpgroup to the operand, as `float32[rows, depth]`."""
    descriptors = op.source(name, "b64")

    def read(warpgroup):
        descriptor = descriptors(warpgroup)
        if (descriptor != descriptor[0]).any():
            raise UnknownInstruction("the threads of a warpgroup give different descriptors")
        addresses = _piece_addresses(int(descriptor[0]), rows, transposed)
        agents = np.full(len(addresses), _agent(warpgroup))
        memory = warpgroup.block.shared_memory
        if may_be_unwritten:
            data, written = memory.copy_out(agents, addresses, 16, plane=FENCED)
            data[~written] = 0xFF  # NaN in every type
        else:
            data = memory.load(agents, addresses, 16, plane=FENCED)
        values = fragments.as_floats(data, type)
        return values.reshape(-1, rows).T if transposed else values.reshape(rows, -1)

    return read


def _multiply(op):
    op.together = WARPGROUP
    op.require("f32")
    left_type, right_type = op.require(*fragments.DEPTHS), op.require(*fragments.DEPTHS)
    targets, left, right, accumulates, *numbers = op.operands(6, 7, 8)
    columns = 2 * len(targets)
    op.require(f"m64n{columns}k{fragments.DEPTHS[left_type]}")
    left_sign, right_sign, *transposes = map(op.number, numbers)
    left_transposed, right_transposed = [0, 0, *transposes][-2:]
    accumulates = op.source(accumulates, "pred")
    read_sums = fragments.reader(op, targets)
    read_right = _shared_operand(
        op, right, columns, right_type, right_transposed, may_be_unwritten=False
    )
    if isinstance(left, tuple):
        read_left = _register_operand(op, left, left_type)
    else:
        # A row of this operand reaches only its own row of the result, so a kernel may leave the
        # rows that it does not need unwritten. Their results are NaN.
        read_left = _shared_operand(
            op, left, _ROWS, left_type, left_transposed, may_be_unwritten=True
        )

    def execute(warpgroup):
        clocks, agent = warpgroup.block.clocks, _agent(warpgroup)
        if warpgroup.active is not None:
            raise UnknownInstruction("only a part of the warpgroup executes this product")
        clocks.issue(agent, warpgroup.active_warps())
        sums = read_left(warpgroup) @ read_right(warpgroup).T
        if left_sign != right_sign:
            sums = -sums
        if targets in warpgroup.running_products:
            _check_untouched(warpgroup, targets)
            if accumulates(warpgroup)[0]:
                sums += warpgroup.running_products[targets].sums
        else:
            if accumulates(warpgroup)[0]:
                sums += fragments.accumulator(read_sums(warpgroup)).reshape(_ROWS, columns)
            for name in targets:
                warpgroup.registers.pop(name, None)
        warpgroup.running_products[targets] = _Product(int(clocks.now[agent]), sums)

    return execute


def _register_operand(op, names, type):
    read_words = fragments.reader(op, names)

    def read(warpgroup):
        words = read_words(warpgroup)
        group = int(warpgroup.block.clocks.now[_agent(warpgroup)])
        warpgroup.product_inputs += [(group, name, warpgroup.registers[name]) for name in names]
        return fragments.left_matrix(words, type).reshape(_ROWS, -1)

    return read


def _check_untouched(warpgroup, accumulator):
    if not warpgroup.registers.keys().isdisjoint(accumulator):
        raise Race("an accumulator was overwritten while its wgmma may have been running")


def _fence(op):
    """ptxas places the real fence among the registers that it allocates, so this is not checked."""
    op.together = WARPGROUP
    return lambda warpgroup: None


def _commit(op):
    op.together = WARPGROUP
    return lambda warpgroup: warpgroup.block.clocks.commit(_agent(warpgroup))


def _wait(op):
    op.together = WARPGROUP
    pending = op.number(*op.operands(1))

    def execute(warpgroup):
        done = warpgroup.block.clocks.wait(warpgroup.active_warps(), _agent(warpgroup), pending)
        for _, name, values in warpgroup.product_inputs:
            if warpgroup.registers[name] is not values:
                raise Race(f"{name} was overwritten while a wgmma may have been reading it")
        warpgroup.product_inputs = [each for each in warpgroup.product_inputs if each[0] > done]
        for names, product in list(warpgroup.running_products.items()):
            if product.group <= done:
                _check_untouched(warpgroup, names)
                del warpgroup.running_products[names]
                columns = fragments.accumulator_registers(product.sums.reshape(4, 16, -1))
                warpgroup.registers.update(zip(names, columns, strict=True))

    return execute


FAMILIES = {
    "wgmma.mma_async.sync.aligned": _multiply,
    "wgmma.fence.sync.aligned": _fence,
    "wgmma.commit_group.sync.aligned": _commit,
    "wgmma.wait_group.sync.aligned": _wait,
}
