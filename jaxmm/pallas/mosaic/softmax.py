"""The running softmax of one consumer, over scores `[64, keys]` in wgmma's register layout."""

from typing import NamedTuple

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmm.pallas.mosaic.tiling import WGMMA_ROWS

MATRIX = plgpu.Layout.WGMMA
ROW = plgpu.Layout.WGMMA.reduce(1)
LOWEST = -1e30  # finite, so that a row with no key yet subtracts to 0 and not to NaN


def per_row(x: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(x, like.shape, [0])


def rows_of(value: Array | float, dtype: DTypeLike) -> Array:
    return plgpu.layout_cast(jnp.full((WGMMA_ROWS,), value, dtype), ROW)


def mask(scores: Array, starts: Array, ends: Array) -> Array:
    """Keep each row's columns from its start up to its end. A select also removes NaN."""
    column = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
    # Bits 1 and 2 of a column come from the thread, and the rest are constants. Split so, the
    # comparisons take immediates, and no column number is held in a register across the loop.
    own, fixed = column & 6, column & ~6
    visible = (fixed >= per_row(starts, scores) - own) & (fixed < per_row(ends, scores) - own)
    return jnp.where(visible, scores, -jnp.inf)


class Softmax(NamedTuple):
    """Each row's largest scaled score and sum of weights so far, in base 2."""

    top: Array
    total: Array

    @staticmethod
    def empty() -> "Softmax":
        return Softmax(rows_of(LOWEST, jnp.float32), rows_of(0, jnp.float32))

    def fold(self, scores: Array, scale: float) -> tuple["Softmax", Array, Array]:
        """The new state, the weights of these scores, and the factor for all earlier weights.

        `scale` is positive and includes log2(e), so a weight costs one multiply-add and one exp2.
        """
        top = jnp.maximum(self.top, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - per_row(top, scores))
        decay = jnp.exp2(self.top - top)
        return Softmax(top, self.total * decay + weights.sum(axis=1)), weights, decay

    def normalise(self, out: Array) -> Array:
        return out * per_row(1 / self.total, out)
