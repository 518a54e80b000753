"""How an array is divided among the devices of tensor parallelism.

A model and a converted checkpoint hold whole arrays, and know nothing of the count of devices.
Programs see one device's part.
"""

from dataclasses import dataclass

import numpy as np

from jaxmm.units import cdiv

ALIGNED = 8  # rows that are not a multiple of 16 bytes keep cuBLAS off its fastest kernels


@dataclass(frozen=True)
class Split:
    """Equal runs of one axis, each a whole number of `unit`. Zeros fill what the last ones lack."""

    axis: int
    unit: int = 1

    def shape(self, whole: tuple[int, ...], devices: int) -> tuple[int, ...]:
        size = whole[self.axis]
        part = cdiv(size, devices * self.unit) * self.unit if devices > 1 else size
        return (*whole[: self.axis], part, *whole[self.axis + 1 :])

    def part(self, whole: np.ndarray, device: int, devices: int) -> np.ndarray:
        shape = self.shape(whole.shape, devices)
        run = slice(device * shape[self.axis], (device + 1) * shape[self.axis])
        part = whole[(*[slice(None)] * self.axis, run)]
        lacking = [(0, wanted - size) for wanted, size in zip(shape, part.shape, strict=True)]
        return part if part.shape == shape else np.pad(part, lacking)


@dataclass(frozen=True)
class HeadSplit(Split):
    """For `[kv_heads, group + 2, ...]`: each KV head's queries, its key and its value.

    With more devices than KV heads, those that share one each take its key and value, and some of
    its queries.
    """

    axis: int = 0

    def shape(self, whole: tuple[int, ...], devices: int) -> tuple[int, ...]:
        kv_heads, members, *rest = whole
        return cdiv(kv_heads, devices), (members - 2) // cdiv(devices, kv_heads) + 2, *rest

    def part(self, whole: np.ndarray, device: int, devices: int) -> np.ndarray:
        if devices <= len(whole):
            return np.split(whole, devices)[device]
        head, place = divmod(device, devices // len(whole))
        queries = self.shape(whole.shape, devices)[1] - 2
        return whole[head, [*range(place * queries, (place + 1) * queries), -2, -1]][None]


def part_shape(split: Split | None, whole: tuple[int, ...], devices: int) -> tuple[int, ...]:
    """With no split, every device holds all of it."""
    return split.shape(whole, devices) if split else whole
