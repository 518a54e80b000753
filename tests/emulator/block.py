"""Runs a launch: its blocks one after another, and each block's warpgroups in turn.

A warpgroup runs as far ahead of the others as its barriers allow, which is the order most likely to
overrun a ring of buffers. Races are found by the clocks, whatever the order.
"""

from collections import defaultdict
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from tests.emulator import shared_memory
from tests.emulator.clocks import Clocks
from tests.emulator.faults import Deadlock, Fault, UnknownInstruction
from tests.emulator.global_memory import GlobalMemory
from tests.emulator.instructions import barriers, tma
from tests.emulator.program import load_program
from tests.emulator.warpgroup import WARP, WARPGROUP, Warpgroup

_PARAMETER_SPACING = 2**16  # between the addresses of parameters


class Launch(NamedTuple):
    """All that the driver would be given, but for the buffers."""

    ptx: str
    grid: tuple  # x, y and z
    threads: int
    shared_bytes: int
    parameters: tuple  # each is an address, or a tuple of TensorMaps that is passed by value


def run(launch, buffers):
    """Returns the parsed kernel once it has run. Buffer `i` is at `GlobalMemory.address_of(i)`."""
    if launch.threads % min(launch.threads, WARPGROUP) or launch.threads % WARP:
        raise UnknownInstruction(f"a block of {launch.threads} threads is not modelled")
    program = load_program(launch.ptx, min(launch.threads, WARPGROUP))
    parameters = Parameters(program.kernel, launch.parameters)
    memory = GlobalMemory(buffers)
    with np.errstate(all="ignore"):
        for z, y, x in product(*map(range, reversed(launch.grid))):
            try:
                Block(launch, program, parameters, memory, (x, y, z)).run()
            except Fault as fault:
                raise type(fault)(f"{program.kernel.name}, block {x, y, z}: {fault}") from None
    return program.kernel


class Parameters:
    def __init__(self, kernel, values):
        self.values = dict(zip(kernel.parameters, values, strict=True))
        self.addresses = {name: i * _PARAMETER_SPACING for i, name in enumerate(self.values, 1)}
        self.tensor_maps = {
            self.addresses[name] + i * tma.TENSOR_MAP_BYTES: tensor_map
            for name, value in self.values.items()
            if isinstance(value, tuple)
            for i, tensor_map in enumerate(value)
        }


class Block:
    def __init__(self, launch, program, parameters, memory, index):
        self.launch = launch
        self.program = program
        self.parameters = parameters
        self.global_memory = memory
        self.index = index
        self.number = 1 + int(np.ravel_multi_index(index, launch.grid))
        size = min(launch.threads, WARPGROUP)
        self.warpgroups = [Warpgroup(self, i, size) for i in range(launch.threads // size)]
        self.barriers = defaultdict(barriers.Barrier)  # by number
        self.mbarriers = {}  # by address
        self.register_limits = {}  # by warpgroup, after setmaxnreg
        self.latest_copies = {}  # the time of each TMA agent's last copy

    # Most blocks of a small launch have no work, and exit before they need these two.
    @cached_property
    def clocks(self):
        return Clocks(self.launch.threads // WARP)

    @cached_property
    def shared_memory(self):
        return shared_memory.SharedMemory(self.launch.shared_bytes, self.clocks)

    def named_value(self, name, thread_ids):
        """A special register's value or a symbol's address. None for any other name."""
        register, _, axis = name.partition(".")
        if axis:
            values = {
                "%tid": (thread_ids, 0, 0),
                "%ntid": (self.launch.threads, 1, 1),
                "%ctaid": self.index,
                "%nctaid": self.launch.grid,
            }
            return values[register]["xyz".index(axis)]
        if name == "%laneid":
            return thread_ids % WARP
        if name in self.program.kernel.shared_names:
            return shared_memory.START
        return self.parameters.addresses.get(name)

    def live_threads(self):
        """Those of the warps that have not wholly exited."""
        exited = np.concatenate([warpgroup.exited for warpgroup in self.warpgroups])
        return WARP * np.count_nonzero(~exited.reshape(-1, WARP).all(axis=1))

    def run(self):
        idle_rounds = 0
        while running := [warpgroup for warpgroup in self.warpgroups if warpgroup.paths]:
            progress = [warpgroup.run(self.program.steps) for warpgroup in running]
            # In an idle round a warp may still have arrived at a barrier, and so freed others.
            idle_rounds = 0 if any(progress) else idle_rounds + 1
            if idle_rounds == 2:
                raise Deadlock(f"every thread is waiting: {'; '.join(self._waits())}")
        tma.check_finished(self)

    def _waits(self):
        for warpgroup in self.warpgroups:
            for path in warpgroup.paths:
                warps = sorted(set(warpgroup.warp_ids[path.threads].tolist()))
                yield f"warps {warps} at {self.program.steps[path.position].place}"
