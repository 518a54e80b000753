"""A block's numbered barriers, the proxy fence, and the wait for registers."""

from collections import defaultdict

import numpy as np

from tests.emulator.faults import OutOfBounds
from tests.emulator.instructions.memory import SHARED
from tests.emulator.warpgroup import WARP, WARPGROUP

_BARRIERS = 16
_REGISTERS_OF_AN_SM = 65_536


class Barrier:
    def __init__(self):
        self.arrived = set()
        self.gathered = 0  # what those warps knew
        self.freed = set()  # the warps of the last round that have yet to leave
        self.completed = None  # what that round knew

    def try_to_pass(self, clocks, warps, threads):
        """Returns the warps that must wait. They try again, and do not arrive twice."""
        leaving = self._leave(clocks, warps)
        warps = warps - leaving
        if arriving := warps - self.arrived:
            self.gathered = np.maximum(self.gathered, clocks.release(list(arriving)))
            self.arrived |= arriving
        if WARP * len(self.arrived) >= threads:
            self.freed |= self.arrived
            self.completed = self.gathered
            self.arrived, self.gathered = set(), 0
        return warps - self._leave(clocks, warps)

    def _leave(self, clocks, warps):
        if leaving := warps & self.freed:
            clocks.acquire(list(leaving), self.completed)
            self.freed -= leaving
        return leaving


def _synchronise(op):
    """With no count, it waits for every warp that has not exited."""
    op.together = WARP
    number, *count = op.operands(1, 2)
    numbers = op.source(number, "u32")
    counts = op.source(count[0], "u32") if count else None

    def execute(warpgroup):
        block = warpgroup.block
        groups = defaultdict(set)  # the warps that name each barrier and count
        for warp in warpgroup.active_warps().tolist():
            thread = warp * WARP % WARPGROUP
            threads = int(counts(warpgroup)[thread]) if counts else None
            groups[int(numbers(warpgroup)[thread]), threads].add(warp)
        waiting = []
        for (number, threads), warps in groups.items():
            if number >= _BARRIERS:
                raise OutOfBounds(f"a block has no barrier {number}")
            threads = threads or block.live_threads()
            waiting += block.barriers[number].try_to_pass(block.clocks, warps, threads)
        return (warpgroup.warp_ids[:, None] == waiting).any(axis=1) if waiting else None

    return execute


def _fence_proxy(op):
    op.take(*SHARED)
    return lambda warpgroup: warpgroup.block.clocks.fence(warpgroup.active_warps())


def _fence_mbarrier_init(op):
    """It matters only to other blocks of a cluster."""
    return lambda warpgroup: None


def _set_register_limit(op):
    """An increase waits until other warpgroups have given up enough.

    The block is taken to start with as many registers as its threads can have.
    """
    op.require("inc", "dec")
    for modifier in ("sync", "aligned", "u32"):
        op.require(modifier)
    op.together = op.size
    limit = op.number(*op.operands(1))

    def execute(warpgroup):
        block = warpgroup.block
        at_launch = min(_REGISTERS_OF_AN_SM // block.launch.threads // 8 * 8, 256)
        limits = block.register_limits | {warpgroup.index: limit}
        if sum(limits.values()) > at_launch * len(limits):
            return np.ones(warpgroup.size, bool)
        block.register_limits = limits
        return None

    return execute


FAMILIES = {
    "bar.sync": _synchronise,
    "barrier.sync": _synchronise,
    "fence.proxy.async": _fence_proxy,
    "fence.mbarrier_init.release.cluster": _fence_mbarrier_init,
    "setmaxnreg": _set_register_limit,
}
