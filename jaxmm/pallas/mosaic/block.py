"""What the warpgroups of a block share, and what a kernel must supply to fill it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from jaxmm.pallas.mosaic.ring import Ring
from jaxmm.pallas.mosaic.softmax import Softmax
from jaxmm.pallas.mosaic.tasks import Buffer, Ref, Schedule, Task

KEYS = 0
VALUES = 1


class KeyTile(NamedTuple):
    """Where a tile of keys and its values lie."""

    address: Any  # only `Keys` reads this
    live: Array  # rows from here on may hold NaN


class Keys(Protocol):
    """A kernel's source of keys and values: a pytree of buffers."""

    @property
    def copies(self) -> int:
        """How many copies `load` issues."""

    @property
    def scales(self) -> Buffer | None:
        """If it holds FP8 codes, float32[2]: the factor of keys, and that of values."""

    def last_start(self) -> Array | None:
        """A tile that would start later slides back to here. None if no tile has to."""

    def locate(self, task: Task, key: Array) -> KeyTile:
        """The tile that starts at `key`."""

    def load(self, task: Task, tile: KeyTile, part: int, slot: Ref, barrier: Ref) -> None:
        """Start to copy the tile's `KEYS` or `VALUES`."""


class Queries(Protocol):
    """A kernel's source of queries, and the way out for their results: a pytree of buffers."""

    @property
    def q(self) -> Buffer:
        """Gives the type and, as its last axis, the head size."""

    @property
    def copies(self) -> int:
        """How many copies `load` issues."""

    def load(self, task: Task, consumer: int, slot: Ref, barrier: Ref) -> None:
        """Start to copy a consumer's 64 queries."""

    def bounds(self, task: Task, consumer: Array) -> tuple[Array, Array]:
        """For each of those queries, the first key that it sees and the end of them."""

    def store(self, task: Task, consumer: Array, slot: Ref, softmax: Softmax, out: Any) -> None:
        """Start to copy their results from `slot`."""


class Block(NamedTuple):
    """A block's view of the kernel's arguments, and its shared memory."""

    schedule: Schedule
    queries: Queries
    keys: Keys
    out: Any
    q_ring: Ring  # [slots, consumers, 64, head_dim]
    kv_ring: Ring  # [stages, columns, head_dim]
    turn: Ref  # a barrier; pipeline.py describes it and the next
    landed: Ref = None  # only over 16-bit keys
    code_ring: Ring | None = None  # only over FP8 keys: [code_stages, columns, head_dim]

    @property
    def consumers(self) -> int:
        return self.q_ring.slots.shape[1]

    @property
    def columns(self) -> int:
        return self.kv_ring.slots.shape[1]

    @property
    def loaded_ring(self) -> Ring:
        """Where the producer copies keys and values."""
        return self.code_ring or self.kv_ring

    def each_task(self, run: Callable[[Task, Array, Array], None]) -> None:
        """Call `run` with each task, its item in the query ring, and its first in the KV ring."""
        block = lax.axis_index("block")
        start = self.schedule.runs[block, 0]
        end = self.schedule.runs[block, 1]

        def one_task(index: Array, item: Array) -> Array:
            task = self.schedule.task(index)
            run(task, index - start, item)
            return item + 2 * task.steps

        lax.fori_loop(start, end, one_task, jnp.int32(0))
