"""Vector clocks, which say whether one access to memory is ordered before another.

An *agent* is whatever accesses memory: a warp, or a stream of asynchronous operations. Each has a
time, and each knows a time of every other, up to which that agent's accesses have happened for it.

| Agent                               | Its time moves on at | Warps learn that time from |
|-------------------------------------|----------------------|----------------------------|
| a warp                              | each arrival         | the barrier                |
| a warp's cp.async, or its TMA store | commit_group         | wait_group                 |
| a warpgroup's wgmma                 | commit_group         | wait_group                 |
| the TMA loads of one mbarrier       | the end of a phase   | try_wait                   |

The emulator moves an asynchronous operation's data when it is issued. Its agent's time is known
only after the wait, so an access that runs ahead of the wait is a race in whatever order warps run.

TMA and wgmma work in the "async proxy", where a warp's stores are visible only after a
`fence.proxy.async`. So knowledge has a second plane, which holds what has been fenced.
"""

import numpy as np

ORDERED = 0
FENCED = 1
_MOST_MBARRIERS = 64


class Clocks:
    def __init__(self, warps):
        """Agents are numbered, and a warp's number is its index in the block."""
        self.capacity = 4 * warps + _MOST_MBARRIERS
        self.names = [f"warp {warp}" for warp in range(warps)]
        self.now = np.ones(self.capacity, np.int32)
        self.known = np.zeros((self.capacity, 2, self.capacity), np.int32)  # who, plane, of whom
        self._warps = warps
        self._numbers = {}
        self.known[range(warps), ORDERED, range(warps)] = 1

    def agent(self, name):
        """The number of a stream of asynchronous operations."""
        if name not in self._numbers:
            self._numbers[name] = len(self.names)
            self.names.append(name)
        return self._numbers[name]

    def nothing(self):
        """The knowledge of a barrier at which nobody has arrived."""
        return np.zeros((2, self.capacity), np.int32)

    def release(self, warps):
        """What the warps know, for others to acquire. Their later accesses are not in it."""
        knowledge = self.known[warps].max(axis=0)
        self._tick(warps)
        return knowledge

    def acquire(self, warps, knowledge):
        self.known[warps] = np.maximum(self.known[warps], knowledge)

    def fence(self, warps):
        self.known[warps, FENCED] = self.known[warps, ORDERED]
        self._tick(warps)

    def issue(self, agent, warps):
        """An asynchronous operation comes after whatever all the warps that issue it know."""
        self.known[agent] = self.known[warps].min(axis=0)

    def commit(self, agent):
        self.now[agent] += 1

    def wait(self, warps, agent, pending):
        """Completes all but the last `pending` committed groups. Returns the last one's time."""
        time = int(self.now[agent]) - 1 - pending
        self.known[warps, :, agent] = np.maximum(self.known[warps, :, agent], time)
        return time

    def awaited(self):
        """For each agent, the latest of its times that any warp knows."""
        return self.known[: self._warps, ORDERED].max(axis=0)

    def _tick(self, warps):
        for warp in warps:
            self.now[warp] += 1
            self.known[warp, ORDERED, warp] += 1
