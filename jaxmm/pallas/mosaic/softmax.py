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
    """Broadcast one value for each row to the shape of `like`."""
    return lax.broadcast_in_dim(x, like.shape, [0])


def rows_of(value: Array | float, dtype: DTypeLike) -> Array:
    """The same value for each of a consumer's 64 rows."""
    return plgpu.layout_cast(jnp.full((WGMMA_ROWS,), value, dtype), ROW)


def mask(scores: Array, starts: Array, ends: Array) -> Array:
    """Keep each row's columns from its start up to its end. A select also removes NaN."""
    column = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
    # Bits 1 and 2 of a column come from the thread, and the rest are constants. Split so, the
    # comparisons take immediates, and no column number is held in a register across the loop.
    thread_bits = column & 6
    fixed_bits = column & ~6
    from_start = fixed_bits >= per_row(starts, scores) - thread_bits
    before_end = fixed_bits < per_row(ends, scores) - thread_bits
    return jnp.where(from_start & before_end, scores, -jnp.inf)


class Softmax(NamedTuple):
    """Each row's largest scaled score and sum of weights so far, in base 2."""

    row_max: Array
    total: Array

    @staticmethod
    def empty() -> "Softmax":
        return Softmax(rows_of(LOWEST, jnp.float32), rows_of(0, jnp.float32))

    def fold(self, scores: Array, scale: Array | float) -> tuple["Softmax", Array, Array]:
        """The new state, the weights of these scores, and the factor for all earlier weights.

        `scale` is positive and includes log2(e), so a weight costs one multiply-add and one exp2.
        """
        row_max = jnp.maximum(self.row_max, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - per_row(row_max, scores))
        decay = jnp.exp2(self.row_max - row_max)
        return Softmax(row_max, self.total * decay + weights.sum(axis=1)), weights, decay

    @property
    def log_total(self) -> Array:
        """In base 2. It is minus infinity for a row that has seen no key."""
        return self.row_max + jnp.log2(self.total)

    def normalise(self, out: Array, value_scale: Array | float) -> Array:
        return out * per_row(value_scale / self.total, out)
