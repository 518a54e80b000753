"""Stretches a tower's learned square of positions over a crop of any shape."""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_SHARPNESS = -0.75  # of PyTorch's cubic convolution


class Interpolation(NamedTuple):
    taps: range  # the entries that it reads along an axis, from the one at or before the point
    share: Callable[[Array], Array]  # of an entry at this distance


def _cubic_share(distance: Array) -> Array:
    near = 1 + distance**2 * ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3))
    far = _SHARPNESS * (distance - 1) * (distance - 2) ** 2
    return jnp.where(distance <= 1, near, far)


BILINEAR = Interpolation(range(2), lambda distance: 1 - distance)
BICUBIC = Interpolation(range(-1, 3), _cubic_share)


def stretched(
    table: Array, places: Array, how: Interpolation, *, align_corners: bool = False
) -> Array:
    """Each patch's row, from `table[side * side, width]`. Past its edges, the table repeats them.

    The table's edges meet the crop's, or with `align_corners` the centres of their corners do.
    """
    side = math.isqrt(len(table))
    place, extent = places[:, :2], places[:, 2:]
    if align_corners:
        point = place * (side - 1) / jnp.maximum(extent - 1, 1)
    else:
        point = (place + 0.5) * side / jnp.maximum(extent, 1) - 0.5
    total = jnp.zeros(())
    for offset in product(how.taps, repeat=2):
        tap = jnp.floor(point) + jnp.array(offset)
        row, column = jnp.clip(tap, 0, side - 1).astype(jnp.int32).T
        share = jnp.prod(how.share(jnp.abs(point - tap)), axis=1, keepdims=True)
        total += share * jnp.take(table, row * side + column, axis=0, mode="clip")
    return total.astype(table.dtype)
