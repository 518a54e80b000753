"""A block's shared memory, with checks of bounds, of races and of what has been written.

Each byte remembers its last write, and each agent's last read, as times on the clocks of clocks.py.
An access gives an agent and an address for each row of its data.
"""

from functools import cached_property

import numpy as np

from tests.emulator.clocks import FENCED, ORDERED
from tests.emulator.faults import Race, UnwrittenRead
from tests.emulator.global_memory import in_rows, row_numbers

START = 1024  # a card keeps the first kilobyte for itself
_NEVER = np.iinfo(np.int32).max


def swizzled(addresses, swizzle_bytes):
    """TMA's and wgmma's swizzle: the 128-byte line's number permutes the 16-byte pieces in it."""
    return addresses ^ ((addresses >> 7 & (swizzle_bytes // 16 - 1)) << 4)


class SharedMemory:
    def __init__(self, size, clocks):
        self.size = size
        self.clocks = clocks
        self.bytes = np.zeros(size, np.uint8)
        self.written = np.zeros(size, bool)
        self.writer = np.zeros(size, np.uint8)
        self.write_time = np.zeros(size, np.int32)
        self.latest_read = np.zeros(clocks.capacity, np.int32)  # of any byte, by agent

    @cached_property
    def read_time(self):
        return np.zeros((self.clocks.capacity, self.size), np.int32)

    def load(self, agents, addresses, width, *, plane=ORDERED, used=slice(None)):
        data, written = self.copy_out(agents, addresses, width, plane=plane, used=used)
        if not written[:, used].all():
            address = addresses[np.argmin(written[:, used].all(axis=1))]
            raise UnwrittenRead(f"nothing wrote shared memory at {address - START:,}")
        return data

    def copy_out(self, agents, addresses, width, *, plane=ORDERED, used=slice(None)):
        """The data, and which bytes of it were written. Only the `used` columns can race."""
        rows = self._rows(addresses, width)
        unordered = self._unordered_writes(agents, rows, width, plane)
        if unordered[:, used].any():
            self._report_write(agents, "reads", rows, unordered)
        times = self.clocks.now[agents]
        self.latest_read[agents] = times
        by_row = self.read_time[:, : self.size // width * width].reshape(
            -1, self.size // width, width
        )
        by_row[agents, rows, used] = times[:, None]
        data = in_rows(self.bytes, width).take(rows, axis=0)
        return data, in_rows(self.written, width).take(rows, axis=0)

    def store(self, agents, addresses, data, *, plane=ORDERED, written=True):
        """`written` is false for the bytes that a copy brings from unwritten global memory."""
        width = data.shape[1]
        rows = self._rows(addresses, width)
        memory = in_rows(self.bytes, width)
        unordered = self._unordered_writes(agents, rows, width, plane)
        if unordered.any():
            # Triton lets several warps store the same value, and then their order cannot matter.
            unordered &= memory[rows] != data
            if unordered.any():
                self._report_write(agents, "overwrites", rows, unordered)
        self._check_reads(agents, rows, width)
        memory[rows] = data
        if not _equal_but_for_rounding(memory.take(rows, axis=0), data):
            raise Race("threads store different values to one address of shared memory")
        in_rows(self.written, width)[rows] = written
        in_rows(self.writer, width)[rows] = agents[:, None]
        in_rows(self.write_time, width)[rows] = self.clocks.now[agents][:, None]

    def reserve(self, agent, address, width):
        """Gives bytes to an mbarrier. Any other access to them is then a race."""
        rows = self._rows(np.array([address]), width)
        in_rows(self.writer, width)[rows] = agent
        in_rows(self.write_time, width)[rows] = _NEVER

    def _rows(self, addresses, width):
        return row_numbers(addresses - START, width, self.size, "shared memory")

    def _unordered_writes(self, agents, rows, width, plane):
        """For each byte, whether its last write may not have happened for the accessing agent."""
        writers = in_rows(self.writer, width).take(rows, axis=0)
        times = in_rows(self.write_time, width).take(rows, axis=0)
        # One flat index is far quicker than three.
        starts = (2 * agents + plane) * self.clocks.capacity
        return times > self.clocks.known.take(starts[:, None] + writers)

    def _check_reads(self, agents, rows, width):
        known = self.clocks.known[agents, ORDERED]
        for reader in np.flatnonzero(self.latest_read > known.min(axis=0)):
            times = in_rows(self.read_time[reader], width).take(rows, axis=0)
            unordered = times > known[:, reader, None]
            if unordered.any():
                agent, offset = _first(agents, rows, unordered)
                raise Race(
                    f"{self.clocks.names[agent]} overwrites shared memory at {offset:,}, which "
                    f"{self.clocks.names[reader]} may still be reading"
                )

    def _report_write(self, agents, verb, rows, unordered):
        agent, offset = _first(agents, rows, unordered)
        writer = self.writer[offset]
        access = f"{self.clocks.names[agent]} {verb} shared memory at {offset:,}"
        if self.write_time[offset] == _NEVER:
            raise Race(f"{access}, which holds an mbarrier")
        known = self.clocks.known[agent, :, writer]
        if known[FENCED] < self.write_time[offset] <= known[ORDERED]:
            raise Race(
                f"{access} with no fence.proxy.async after {self.clocks.names[writer]} wrote"
            )
        raise Race(f"{access}, which {self.clocks.names[writer]} may still be writing")


def _first(agents, rows, chosen):
    """The agent and the offset of the first chosen byte."""
    row, column = np.argwhere(chosen)[0]
    return agents[row], rows[row] * chosen.shape[1] + column


def _equal_but_for_rounding(stored, data):
    """Triton lets all the lanes of a reduction store its sum. Each fuses its own product into the
    first addition, so their float32 sums can differ in the last bits, and any one may stay.
    """
    if np.array_equal(stored, data):
        return True
    if data.shape[1] % 4:
        return False
    stored, data = (np.ascontiguousarray(x).view(np.float32) for x in (stored, data))
    return bool(np.abs(stored - data).max() <= 2**-22 * np.abs(data).max())
