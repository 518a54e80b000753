"""Runs up to 128 threads, with one NumPy array for each register.

Threads at the same instruction form a *path*, and execute it together. A branch or a wait that
divides them splits the path. The path at the earliest instruction runs first, and paths that meet
are joined. So the lanes of a warp can diverge, and so can the warps of a warpgroup.
"""

import weakref
from dataclasses import dataclass

import numpy as np

from tests.emulator.faults import Deadlock, Fault, Race
from tests.emulator.scalars import bits_of, reinterpret

WARP = 32
WARPGROUP = 128
_MOST_TURNS = 1_000_000  # of a warpgroup's loops; more are taken for a loop that never ends


@dataclass
class Path:
    position: int  # of its next step
    threads: np.ndarray  # a mask
    stalled: bool = False


class Registers(dict):
    """Arrays by name. None is ever changed in place, so a move need not copy."""

    def __init__(self, warpgroup):
        self.warpgroup = weakref.proxy(warpgroup)

    def __missing__(self, name):
        warpgroup = self.warpgroup
        if any(name in accumulator for accumulator in warpgroup.running_products):
            raise Race(f"{name} is the accumulator of a wgmma that may still be running")
        # LLVM leaves a register unwritten where its value cannot matter. These bits are NaN.
        value = warpgroup.block.named_value(name, warpgroup.thread_ids)
        self[name] = np.full(warpgroup.size, -1 if value is None else value, np.int64)
        return self[name]


class Warpgroup:
    def __init__(self, block, index, size):
        self.block = weakref.proxy(block)  # so that its memory is freed as soon as it has run
        self.index = index
        self.size = size
        self.thread_ids = index * WARPGROUP + np.arange(size)
        self.warp_ids = self.thread_ids // WARP  # of each thread
        self.registers = Registers(self)
        self.running_products = {}  # these two belong to instructions/wgmma.py
        self.product_inputs = []
        self.exited = np.zeros(size, bool)
        self.paths = [Path(0, ~self.exited)]
        self.active = None  # a mask of the threads that execute this step; None if all do
        self._turns = 0

    def of_active(self, values):
        return values if self.active is None else values[self.active]

    def active_warps(self):
        warps = self.warp_ids[::WARP]
        return warps if self.active is None else warps[self.active.reshape(-1, WARP).any(axis=1)]

    def set(self, name, values):
        """Writes a register in the active threads. There is a value for every thread."""
        if self.active is not None:
            old = bits_of(reinterpret(self.registers[name], values.dtype))
            values = np.where(self.active, bits_of(values), old).view(values.dtype)
        self.registers[name] = values

    def spread(self, rows):
        """Rows for the active threads, laid out with a row for every thread."""
        if self.active is None:
            return rows
        spread = np.zeros((self.size, *rows.shape[1:]), rows.dtype)
        spread[self.active] = rows
        return spread

    def run(self, steps):
        """Until each thread has exited or has to wait. Returns whether any got further."""
        progress = False
        for path in self.paths:
            path.stalled = False
        while ready := [path for path in self.paths if not path.stalled]:
            path = min(ready, key=lambda path: path.position)
            for other in [each for each in self.paths if each.position == path.position]:
                if other is not path:
                    path.threads = path.threads | other.threads
                    self._remove(other)
            progress |= self._run_path(path, steps)
        return progress

    def _run_path(self, path, steps):
        """Until it branches, waits or meets another path. Returns whether any thread moved."""
        start = path.position
        meetings = {other.position for other in self.paths if other is not path}
        threads = None if path.threads.all() else path.threads
        while path.position not in meetings:
            step = steps[path.position]
            try:
                self.active = threads if step.guard is None else self._guarded(step, threads)
                if step.execute is None:
                    self._jump(path, step.target)
                    return True
                waiting = self._execute(step, threads)
            except Fault as fault:
                raise type(fault)(f"{fault}, at {step.place}") from None
            if waiting is not None and waiting.any():
                return self._stall(path, waiting) or path.position != start
            path.position += 1
        return True

    def _guarded(self, step, threads):
        active = step.guard(self) if threads is None else step.guard(self) & threads
        return None if active.all() else active

    def _execute(self, step, threads):
        """Returns the threads that must try this step again later, if any must."""
        if self.active is None:
            return step.execute(self)
        early = None
        if step.together > 1 and threads is not None:
            gathered = (threads | self.exited).reshape(-1, step.together).all(axis=1)
            early = threads & ~gathered.repeat(step.together)
            self.active = self.active & ~early
        waiting = step.execute(self) if self.active.any() else None
        if waiting is None:
            return early
        return waiting & self.active if early is None else waiting & self.active | early

    def _stall(self, path, waiting):
        """Returns whether any of the path's threads go on."""
        going = path.threads & ~waiting
        path.threads = waiting
        path.stalled = True
        if going.any():
            self.paths.append(Path(path.position + 1, going))
        return going.any()

    def _jump(self, path, target):
        """Sends the active threads to the target. With none, they exit."""
        leaving = path.threads if self.active is None else self.active
        staying = path.threads & ~leaving
        self._remove(path)
        if staying.any():
            self.paths.append(Path(path.position + 1, staying))
        if target is None:
            self.exited = self.exited | leaving
        elif leaving.any():
            self.paths.append(Path(target, leaving))
            self._turns += target <= path.position
            if self._turns > _MOST_TURNS:
                raise Deadlock(f"a loop has not ended after {_MOST_TURNS:,} turns")

    def _remove(self, path):
        self.paths = [each for each in self.paths if each is not path]
