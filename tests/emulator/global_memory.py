"""A launch's buffers in global memory, with checks of bounds and of what has been written.

A result starts as a marker. Between launches it is an ordinary array, so the next launch knows its
unwritten elements by that marker. For floats it is a signalling NaN, which no arithmetic gives.
"""

import numpy as np

from tests.emulator.faults import OutOfBounds, UnwrittenRead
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


class GlobalMemory:
    """An access gives an address for each thread, and its data has a row of bytes for each."""

    def __init__(self, buffers):
        self.buffers = buffers

    @staticmethod
    def address_of(index):
        return (index + 1) * _SPACING

    def load(self, addresses, width, used=slice(None)):
        data, written = self.copy_out(addresses, width)
        if written is not None and not written[:, used].all():
            address = int(addresses[np.argmin(written[:, used].all(axis=1))])
            index, offset = divmod(address - _SPACING, _SPACING)
            raise UnwrittenRead(
                f"nothing wrote the bytes at {offset:,} of {self.buffers[index].name}"
            )
        return data

    def copy_out(self, addresses, width):
        """The data, and which bytes of it were written. That is None if all of the buffer was."""
        buffer, rows = self._locate(addresses, width)
        data = in_rows(buffer.bytes, width).take(rows, axis=0)
        if buffer.written is None:
            return data, None
        return data, in_rows(buffer.written, width).take(rows, axis=0)

    def store(self, addresses, data):
        width = data.shape[1]
        buffer, rows = self._locate(addresses, width)
        if not buffer.writable:
            raise OutOfBounds(f"the kernel writes to {buffer.name}, which is only an input")
        in_rows(buffer.bytes, width)[rows] = data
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
