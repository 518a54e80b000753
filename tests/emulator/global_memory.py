"""A launch's global memory, with checks of bounds, of races and of what has been written.

A result starts as a marker. Between launches it is an ordinary array, so the next launch knows its
unwritten elements by that marker. For floats it is a signalling NaN, which no arithmetic gives.
"""

import numpy as np

from tests.emulator.clocks import ORDERED
from tests.emulator.faults import OutOfBounds, Race, UnwrittenRead
from tests.emulator.scalars import bits_of

_SPACING = 2**48  # between buffers, so that no stray access lands in another
_MARKERS = {"bfloat16": 0xFF95, "float16": 0xFD55, "float32": 0xFF955555, "int32": 0x80555555}


def in_rows(flat, width):
    """A view of an array of bytes, or of one value for each byte, in rows of an access's width."""
    return flat[: len(flat) // width * width].reshape(-1, width)


def row_numbers(offsets, width, size, place):
    """The rows of `in_rows` that the accesses touch, in memory of `size` bytes."""
    lowest, highest = int(offsets.min()), int(offsets.max())
    if lowest < 0 or highest + width > size:
        offset = lowest if lowest < 0 else highest
        raise OutOfBounds(f"{width} bytes at {offset:,} lie outside {place}, of {size:,} bytes")
    if np.bitwise_or.reduce(offsets) % width:
        raise OutOfBounds(f"an access of {width} bytes to {place} is misaligned")
    return offsets // width


class Buffer:
    """It owns `array`, which a writable buffer's kernel changes in place."""

    def __init__(self, name, array, *, writable):
        self.name = f"{name} ({array.dtype.name}{list(array.shape)})"
        self.array = array
        self.writable = writable
        self.bytes = array.reshape(-1).view(np.uint8)
        self.written = None  # for each byte, unless all of them have been
        if array.dtype.name in _MARKERS:
            written = bits_of(array.reshape(-1)) != _MARKERS[array.dtype.name]
            if not written.all():
                self.written = written.repeat(array.itemsize)

    @classmethod
    def blank(cls, name, shape, dtype):
        dtype = np.dtype(dtype)
        marker = _MARKERS.get(dtype.name, 256**dtype.itemsize - 1)
        buffer = cls(name, np.full(shape, marker, f"u{dtype.itemsize}").view(dtype), writable=True)
        buffer.written = np.zeros(len(buffer.bytes), bool)
        return buffer


class _LastAccesses:
    """The last read, or the last write, of each byte of a buffer that the kernel may change."""

    def __init__(self, buffer, activity):
        self.buffer = buffer
        self.activity = activity
        size = len(buffer.bytes)
        self.block = np.zeros(size, np.int32)  # its number, or 0 for none
        self.agent = np.zeros(size, np.uint8)
        self.time = np.zeros(size, np.int32)

    def record(self, block, agents, rows, width):
        in_rows(self.block, width)[rows] = block.number
        in_rows(self.agent, width)[rows] = agents[:, None]
        in_rows(self.time, width)[rows] = block.clocks.now[agents][:, None]

    def check_ordered(self, block, agents, rows, width, matters=True):
        """Nothing orders one block after another."""
        blocks = in_rows(self.block, width).take(rows, axis=0)
        if not blocks.any():
            return
        others = in_rows(self.agent, width).take(rows, axis=0)
        times = in_rows(self.time, width).take(rows, axis=0)
        known = block.clocks.known[agents[:, None], ORDERED, others]
        unordered = np.where(blocks == block.number, times > known, blocks != 0) & matters
        if unordered.any():
            row, column = np.argwhere(unordered)[0]
            own = blocks[row, column] == block.number
            other = block.clocks.names[others[row, column]] if own else "another block"
            raise Race(
                f"{block.clocks.names[agents[row]]} touches {self.buffer.name} at "
                f"{rows[row] * width + column:,}, which {other} may still be {self.activity}"
            )


class GlobalMemory:
    """An access gives an agent of its block and an address for each row of its data."""

    def __init__(self, buffers):
        self.buffers = buffers
        writable = [buffer for buffer in buffers if buffer.writable]
        self.reads = {buffer: _LastAccesses(buffer, "reading") for buffer in writable}
        self.writes = {buffer: _LastAccesses(buffer, "writing") for buffer in writable}

    @staticmethod
    def address_of(index):
        return (index + 1) * _SPACING

    def load(self, block, agents, addresses, width, used=slice(None)):
        data, written = self.copy_out(block, agents, addresses, width)
        if written is not None and not written[:, used].all():
            address = int(addresses[np.argmin(written[:, used].all(axis=1))])
            index, offset = divmod(address - _SPACING, _SPACING)
            name = self.buffers[index].name
            raise UnwrittenRead(f"nothing wrote the bytes at {offset:,} of {name}")
        return data

    def copy_out(self, block, agents, addresses, width):
        """The data, and which bytes of it were written. That is None if all of the buffer was."""
        buffer, rows = self._locate(addresses, width)
        if buffer.writable:
            self.writes[buffer].check_ordered(block, agents, rows, width)
            self.reads[buffer].record(block, agents, rows, width)
        data = in_rows(buffer.bytes, width).take(rows, axis=0)
        if buffer.written is None:
            return data, None
        return data, in_rows(buffer.written, width).take(rows, axis=0)

    def store(self, block, agents, addresses, data):
        width = data.shape[1]
        buffer, rows = self._locate(addresses, width)
        if not buffer.writable:
            raise OutOfBounds(f"the kernel writes to {buffer.name}, which is only an input")
        memory = in_rows(buffer.bytes, width)
        changes = memory.take(rows, axis=0) != data  # the order of equal stores cannot matter
        self.writes[buffer].check_ordered(block, agents, rows, width, matters=changes)
        self.reads[buffer].check_ordered(block, agents, rows, width, matters=changes)
        self.writes[buffer].record(block, agents, rows, width)
        memory[rows] = data
        if not np.array_equal(memory.take(rows, axis=0), data):
            raise Race(f"threads store different values to one address of {buffer.name}")
        if buffer.written is not None:
            in_rows(buffer.written, width)[rows] = True

    def _locate(self, addresses, width):
        """The first thread's address chooses the buffer, and all the others must lie in it too."""
        index = round(int(addresses[0]) / _SPACING) - 1
        if not 0 <= index < len(self.buffers):
            raise OutOfBounds(f"the address {int(addresses[0]):#x} lies in no buffer")
        buffer = self.buffers[index]
        offsets = addresses - self.address_of(index)
        return buffer, row_numbers(offsets, width, len(buffer.bytes), buffer.name)
