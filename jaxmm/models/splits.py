"""How an array is divided among the devices of tensor parallelism.

A model and a converted checkpoint hold whole arrays, and know nothing of the count of devices.
Programs see one device's part.
"""

from dataclasses import dataclass

import numpy as np

from jaxmm.common.units import cdiv

ALIGNED = 8  # rows that are not a multiple of 16 bytes keep cuBLAS off its fastest kernels


@dataclass(frozen=True)
class Split:
    """Equal runs of one axis, each a whole number of `unit`. Zeros fill what the last ones lack."""

    axis: int
    unit: int = 1

    def shape(self, whole: tuple[int, ...], devices: int) -> tuple[int, ...]:
        size = whole[self.axis]
        if devices > 1:
            size = cdiv(size, devices * self.unit) * self.unit
        return (*whole[: self.axis], size, *whole[self.axis + 1 :])

    def part(self, whole: np.ndarray, device: int, devices: int) -> np.ndarray:
        shape = self.shape(whole.shape, devices)
        size = shape[self.axis]
        index = [slice(None)] * whole.ndim
        index[self.axis] = slice(device * size, (device + 1) * size)
        return padded_to(whole[tuple(index)], shape)


@dataclass(frozen=True)
class TokenSplit(Split):
    """For an output layer. It is padded on one device too, or XLA would pad a copy every step."""

    axis: int = 0
    unit: int = ALIGNED

    def shape(self, whole: tuple[int, ...], devices: int) -> tuple[int, ...]:
        size = cdiv(whole[self.axis], devices * self.unit) * self.unit
        return (*whole[: self.axis], size, *whole[self.axis + 1 :])


@dataclass(frozen=True)
class HeadSplit(Split):
    """For `[kv_heads, members, ...]` from `axis` on: each KV head's queries, key and value.

    With more devices than KV heads, those that share one each take its key and value, and some of
    its queries.
    """

    axis: int = 0
    kv_members: int = 2  # fewer if it has no value of its own, or no key either

    def shape(self, whole: tuple[int, ...], devices: int) -> tuple[int, ...]:
        kv_heads, members, *rest = whole[self.axis :]
        devices_per_head = cdiv(devices, kv_heads)
        queries = (members - self.kv_members) // devices_per_head
        return (*whole[: self.axis], cdiv(kv_heads, devices), queries + self.kv_members, *rest)

    def part(self, whole: np.ndarray, device: int, devices: int) -> np.ndarray:
        kv_heads = whole.shape[self.axis]
        if devices <= kv_heads:
            return np.split(whole, devices, self.axis)[device]
        head, rank = divmod(device, devices // kv_heads)
        queries = self.shape(whole.shape, devices)[self.axis + 1] - self.kv_members
        own_queries = list(range(rank * queries, (rank + 1) * queries))
        key_and_value = list(range(-self.kv_members, 0))
        return whole.take([head], self.axis).take(own_queries + key_and_value, self.axis + 1)


def padded_to(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """With zeros at the end of each axis."""
    lacking = [(0, wanted - found) for wanted, found in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else np.pad(array, lacking)


def part_shape(split: Split | None, whole: tuple[int, ...], devices: int) -> tuple[int, ...]:
    """The shape of one device's part. With no split, that is the whole array."""
    return split.shape(whole, devices) if split else whole
