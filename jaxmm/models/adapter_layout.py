"""Where the factors of unmerged LoRA adapters lie on the device.

Every linear layer has an entry for each slot, since an adapter that is loaded later may change any
of them. Layers of one shape share a pool, so that a step is given few more arrays. A layer that
fuses several of the checkpoint's matrices has room for the rank of each.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmm.common.units import cdiv
from jaxmm.models.base import Model
from jaxmm.models.layers import Linear
from jaxmm.models.matrix import source_of
from jaxmm.models.splits import part_shape
from jaxmm.models.weights import Tensor
from jaxmm.ops.low_rank import Factors

_RANK_MULTIPLE = 16  # for tensor cores


class PoolShape(NamedTuple):
    """Of one entry, on one device."""

    rank: int
    inputs: int
    outputs: int

    @property
    def size(self) -> int:
        return self.rank * (self.inputs + self.outputs)


class AdaptedLayer(NamedTuple):
    linear: Linear
    is_in_decoder: bool
    pool: int
    first_entry: int


class AdapterLayout:
    def __init__(self, model: Model, slots: int, rank: int, devices: int) -> None:
        self.slots = slots
        self.rank = rank
        found = list(_adaptable(model))
        shapes = [_pool_shape(linear, rank, devices) for _, linear in found]
        self.pools = sorted(set(shapes), key=lambda shape: (shape.size, shape))
        self.entries = [0] * len(self.pools)
        self.layers: list[AdaptedLayer] = []
        for (path, linear), shape in zip(found, shapes, strict=True):
            pool = self.pools.index(shape)
            self.layers.append(AdaptedLayer(linear, path[0] == "decoder", pool, self.entries[pool]))
            self.entries[pool] += slots

    def attach(self, model: Model, pools: Sequence[tuple[Array, Array]]) -> None:
        """Gives the layers of a model that is being traced their factors."""
        for (_, linear), layer in zip(list(_adaptable(model)), self.layers, strict=True):
            first = jnp.full(1, layer.first_entry, jnp.int32)
            linear.factors = nnx.data(Factors(*pools[layer.pool], first))


def matrices_of(linear: Linear) -> list[Tensor]:
    """The checkpoint's matrices that it is made from. A convolution is none."""
    tensors = source_of(linear.weight).tensors
    return [each for each in tensors if len(each.shape) == 2 and each.name.endswith(".weight")]


def _adaptable(model: Model) -> Iterator[tuple[tuple[Any, ...], Linear]]:
    """No adapter is trained on a draft layer, which only guesses."""
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Linear) and "draft" not in path and matrices_of(module):
            yield path, module


def _pool_shape(linear: Linear, rank: int, devices: int) -> PoolShape:
    *outputs, inputs = part_shape(linear.weight.split, linear.weight.shape, devices)
    ranks = cdiv(len(matrices_of(linear)) * rank, _RANK_MULTIPLE) * _RANK_MULTIPLE
    return PoolShape(ranks, inputs, math.prod(outputs))
