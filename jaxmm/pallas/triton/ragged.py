"""Gives each block a tile of one of several runs of rows, whose lengths only the device knows."""

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array


@triton.jit
def find_tile(tile: tl.tensor, starts: tl.tensor, ends: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The tile's run, its first row and its run's end. Past the last tile, both rows are equal."""
    counts = (ends - starts + ROWS - 1) // ROWS
    before = tl.cumsum(counts, 0) - counts
    is_own = (before <= tile) & (tile < before + counts)
    run = tl.sum(tl.where(is_own, tl.arange(0, starts.shape[0]), 0), 0)
    first = tl.sum(tl.where(is_own, starts + (tile - before) * ROWS, 0), 0)
    return run, first, tl.sum(tl.where(is_own, ends, 0), 0)


def most_tiles(rows: int, runs: int, tile_rows: int) -> int:
    """The most tiles that the runs can need. Each run with any rows wastes less than one tile."""
    return (rows + min(rows, runs) * (tile_rows - 1)) // tile_rows


def number_items(counts: Array, size: int) -> tuple[Array, Array, Array]:
    """Gives owner r `counts[r]` of `size` items.

    Returns each item's owner, its number within that owner, and whether it is in use.
    """
    ends = jnp.cumsum(counts)
    items = jnp.arange(size, dtype=jnp.int32)
    owners = jnp.sum(ends[:-1] <= items[:, None], axis=1, dtype=jnp.int32)
    return owners, items - (ends - counts)[owners], items < ends[-1]
