"""Barriers in shared memory, which count arrivals and the bytes of TMA loads."""

import numpy as np

from tests.emulator.clocks import ORDERED
from tests.emulator.faults import Race, UnknownInstruction, UnwrittenRead
from tests.emulator.instructions.memory import SHARED
from tests.emulator.shared_memory import START


class MBarrier:
    """A phase ends when it has had all its arrivals, and all the bytes that they announced.

    A wait sees only the phase's parity. So it is a race if the wait could come two phases early,
    when it would pass too soon, or a phase late, when it could last for ever.
    """

    def __init__(self, clocks, address, count):
        self.clocks = clocks
        self.name = f"the mbarrier at {address - START:,}"
        self.agent = clocks.agent(f"a TMA load on {self.name}")
        self.count = count
        self.phase = 0
        self.missing_arrivals = count
        self.missing_bytes = 0
        self.gathered = clocks.nothing()  # from all arrivals so far
        self.completed = clocks.nothing()  # from those of the phases that have ended
        self.waits = {}  # the time at which each warp saw the last phase end

    def arrive(self, warps, count):
        if count > self.missing_arrivals:
            raise Race(f"{self.name} gets {count} arrivals, but lacks {self.missing_arrivals}")
        self.gathered = np.maximum(self.gathered, self.clocks.release(warps))
        self.missing_arrivals -= count
        self._try_to_end_phase()

    def deliver(self, byte_count):
        self.missing_bytes -= byte_count
        self._try_to_end_phase()

    def see_last_phase(self, warps):
        phase_before = self.clocks.now[self.agent] - 2
        if self.phase > 1 and self.clocks.known[warps, ORDERED, self.agent].min() < phase_before:
            raise Race(f"this wait could pass on an earlier phase of {self.name}")
        self.clocks.acquire(warps, self.completed)
        self.waits |= zip(warps.tolist(), self.clocks.now[warps].tolist(), strict=True)

    def _try_to_end_phase(self):
        if self.missing_arrivals or self.missing_bytes:
            return
        for warp, time in self.waits.items():
            if self.gathered[ORDERED, warp] < time:
                raise Race(f"{self.name} may end another phase before warp {warp} sees the last")
        self.waits = {}
        self.completed = self.gathered.copy()
        self.completed[:, self.agent] = self.clocks.now[self.agent]
        self.clocks.commit(self.agent)
        self.phase += 1
        self.missing_arrivals = self.count


def find(block, address):
    if address not in block.mbarriers:
        raise UnwrittenRead(f"no mbarrier was initialised at {address - START:,}")
    return block.mbarriers[address]


def _addresses(op, operand):
    op.require(*SHARED)
    op.require("b64")
    return op.address(operand, shared=True)


def _by_barrier(warpgroup, addresses):
    """Each mbarrier that is named, with a mask of the active threads that name it."""
    for address in set(addresses.tolist()):
        yield find(warpgroup.block, address), addresses == address


def _warps_of(warpgroup, chosen):
    return np.array(sorted(set(warpgroup.of_active(warpgroup.warp_ids)[chosen].tolist())))


def _initialise(op):
    address, count = op.operands(2)
    addresses, counts = _addresses(op, address), op.source(count, "u32")

    def execute(warpgroup):
        block = warpgroup.block
        pairs = addresses(warpgroup).tolist(), warpgroup.of_active(counts(warpgroup)).tolist()
        for address, count in zip(*pairs, strict=True):
            block.mbarriers[address] = MBarrier(block.clocks, address, count)
            block.shared_memory.reserve(block.mbarriers[address].agent, address, 8)

    return execute


def _arrive(op):
    """With `.expect_tx`, the last operand is a count of bytes, and each thread arrives once."""
    announces_bytes = op.take("expect_tx")
    op.take("release")
    op.take("cta")
    state, address, *count = op.operands(2, 3)
    if state != "_":
        raise UnknownInstruction("an arrival that returns the barrier's state is not modelled")
    addresses, counts = _addresses(op, address), op.source(count[0] if count else "1", "u32")

    def execute(warpgroup):
        for barrier, chosen in _by_barrier(warpgroup, addresses(warpgroup)):
            total = int(warpgroup.of_active(counts(warpgroup))[chosen].sum())
            if announces_bytes:
                barrier.missing_bytes += total
                total = np.count_nonzero(chosen)
            barrier.arrive(_warps_of(warpgroup, chosen), total)

    return execute


def _try_wait(op):
    """A card gives up after a while, and the kernel tries again. Here the thread just waits."""
    op.take("acquire")
    op.take("cta")
    target, address, parity, *_time_limit = op.operands(3, 4)
    addresses, parities = _addresses(op, address), op.source(parity, "u32")

    def execute(warpgroup):
        awaited = warpgroup.of_active(parities(warpgroup)) & 1
        waiting = np.zeros(len(awaited), bool)
        for barrier, chosen in _by_barrier(warpgroup, addresses(warpgroup)):
            waiting |= chosen & (awaited == barrier.phase % 2)
            if (passing := chosen & ~waiting).any():
                barrier.see_last_phase(_warps_of(warpgroup, passing))
        waiting = warpgroup.spread(waiting)
        warpgroup.set(target, ~waiting)
        return waiting

    return execute


FAMILIES = {
    "mbarrier.init": _initialise,
    "mbarrier.arrive": _arrive,
    "mbarrier.try_wait.parity": _try_wait,
}
