"""The work lists that XLA makes from a batch, and that the blocks of a kernel read.

They depend on no layer's data, so XLA computes them once for all layers.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmm.units import cdiv

_MIN_BAND = 8

type Ref = Any  # Pallas has no public type that covers both a reference and its views
type Buffer = Any  # an array outside a kernel, and a reference to it inside


class Task(NamedTuple):
    """One tile of queries against a run of key tiles. Its fields are scalars, or lists of them."""

    tile: Array  # where the results go
    head: Array  # the KV head
    request: Array  # the owner of its keys, if they are paged
    first_key: Array
    steps: Array  # key tiles; at least 1 in any task that is scheduled
    # Every query sees the keys between these two, so a key tile within them needs no mask.
    shared_start: Array
    shared_end: Array

    def take(self, indices: Array) -> "Task":
        """Of lists, the entries at these indices."""
        return Task(*(field[indices] for field in self))


class Schedule(NamedTuple):
    """Block b does the tasks from `runs[b, 0]` up to `runs[b, 1]`, which may be none."""

    tasks: Buffer  # int32[tasks, fields of Task]
    runs: Buffer  # int32[blocks, 2]

    def task(self, index: Array) -> Task:
        return Task(*(self.tasks[index, field] for field in range(len(Task._fields))))


def tabulate(tasks: Task) -> Array:
    """The tasks as `int32[tasks, fields of Task]`."""
    return jnp.stack(jnp.broadcast_arrays(*tasks), axis=-1).reshape(-1, len(tasks))


def owners(starts: Array, positions: Array) -> Array:
    """For each position, the last index whose start is not past it."""
    return jnp.sum(starts <= positions[..., None], axis=-1, dtype=jnp.int32) - 1


def deal(tiles: Task, heads: int, blocks: int) -> Schedule:
    """Share out each tile that has steps, once per head, among the blocks.

    The longest go first, and the deal changes direction each round, which evens out a causal
    triangle. A band of tiles is dealt for one head before the next, so that tasks which run
    together find their keys in the L2 cache. Long tasks drift further apart, so get wider bands.
    """
    rounds = jnp.arange(cdiv(len(tiles.steps) * heads, blocks))
    block = jnp.arange(blocks)[:, None]
    place = rounds * blocks + jnp.where(rounds % 2, blocks - 1 - block, block)

    busy_tiles = jnp.sum(tiles.steps > 0, dtype=jnp.int32)
    band = jnp.maximum(_MIN_BAND, tiles.steps.max() // 4)
    first = place // (band * heads) * band
    offset = place % (band * heads)
    head, within = jnp.divmod(offset, jnp.clip(busy_tiles - first, 1, band))
    chosen = jnp.argsort(-tiles.steps)[first + within]
    tasks = tiles.take(chosen)._replace(head=head)

    starts = jnp.arange(blocks) * len(rounds)
    ends = starts + jnp.sum(place < busy_tiles * heads, axis=1)
    return Schedule(tabulate(tasks), jnp.stack([starts, ends], axis=1))
