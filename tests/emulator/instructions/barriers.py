"""A block's numbered barriers, the proxy fence, and the wait for registers."""

import numpy as np

from tests.emulator.faults import Deadlock
from tests.emulator.instructions.memory import SHARED
from tests.emulator.warpgroup import WARP

_BARRIERS = 16
_REGISTERS_OF_AN_SM = 65_536


class Barrier:
    def __init__(self):
        self.arrived = {}  # what each warp knew when it arrived
        self.released = {}  # what each warp will know when it leaves

    def try_to_complete(self, threads):
        if WARP * len(self.arrived) >= threads:
            knowledge = np.maximum.reduce(list(self.arrived.values()))
            self.released |= dict.fromkeys(self.arrived, knowledge)
            self.arrived = {}


def _synchronise(op):
    """With no count, it waits for every warp that has not exited."""
    op.together = WARP
    number, *count = op.operands(1, 2)
    numbers = op.source(number, "u32")
    counts = op.source(count[0], "u32") if count else None

    def execute(warpgroup):
        block = warpgroup.block
        threads = counts(warpgroup)[::WARP] if counts else [block.live_threads()] * 4
        chosen = numbers(warpgroup)[::WARP].tolist()
        warps = warpgroup.active_warps().tolist()
        for warp in warps:
            if chosen[warp % 4] >= _BARRIERS:
                raise Deadlock(f"a block has no barrier {chosen[warp % 4]}")
            barrier = block.barriers[chosen[warp % 4]]
            if warp not in barrier.arrived and warp not in barrier.released:
                barrier.arrived[warp] = block.clocks.release([warp])
            if warp in barrier.arrived:
                barrier.try_to_complete(threads[warp % 4])
        waiting = np.zeros(warpgroup.size // WARP, bool)
        for warp in warps:
            released = block.barriers[chosen[warp % 4]].released
            if warp in released:
                block.clocks.acquire(warp, released.pop(warp))
            else:
                waiting[warp % 4] = True
        return waiting.repeat(WARP)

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
