"""The warp-specialised attention pipeline that all three kernels run.

Grid: one block per entry of the schedule, at most one per SM. A block stays for all its tasks, so
one task's loads overlap the end of the last. It has one producer warpgroup, which only copies, and
one consumer warpgroup for each 64 queries of a tile.

Tiles: `rows` queries by `columns` keys. Queries have a ring of their own, and a consumer's results
leave through the slot that its queries came in. Keys and values share a ring of `stages` slots, in
the order of their use: K0, K1, V0, K2, V1, ..., and the last V.

Barriers, besides each ring's `full` and `empty` (see ring.py):

| Barrier | Completes when                             | Awaited by   |
|---------|--------------------------------------------|--------------|
| landed  | a tile of values with stale rows is loaded | the producer |
| turn[c] | the consumer before c has issued its wgmma | consumer c   |

No deadlock: every warpgroup reads the same tasks and so counts the same items and turns. The
producer fills slots in the order in which consumers wait for them, and a consumer holds at most one
slot while it waits for the next. A block with no tasks waits on nothing.

No copy is in flight at exit: consumers wait for every item that is loaded, and for their stores.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from jaxmm import compat
from jaxmm.pallas.kernel import Launch
from jaxmm.pallas.mosaic.ring import Ring
from jaxmm.pallas.mosaic.softmax import MATRIX, Softmax, mask, per_row
from jaxmm.pallas.mosaic.tasks import Ref, Schedule, Task
from jaxmm.pallas.mosaic.tiling import REGISTERS, WGMMA_ROWS, query_slots, swizzle_columns

KEYS, VALUES = 0, 1


class KeyTile(NamedTuple):
    """Where a tile of keys and its values lie."""

    address: Any  # only `Keys` reads this
    live: Array  # rows from here on may hold NaN


class Keys(Protocol):
    """A kernel's source of keys and values: a pytree of buffers."""

    @property
    def copies(self) -> int:
        """How many copies `load` issues."""

    def locate(self, task: Task, key: Array, previous: KeyTile | None) -> KeyTile:
        """The tile that starts at `key`. `previous` is the task's tile before it."""

    def load(self, task: Task, tile: KeyTile, part: int, slot: Ref, barrier: Ref) -> None:
        """Start to copy the tile's `KEYS` or `VALUES`."""


class Queries(Protocol):
    """A kernel's source of queries, and the way out for their results: a pytree of buffers."""

    @property
    def q(self) -> Any:
        """Gives the type and, as its last axis, the head size."""

    @property
    def copies(self) -> int:
        """How many copies `load` issues."""

    def load(self, task: Task, consumer: int, slot: Ref, barrier: Ref) -> None:
        """Start to copy a consumer's 64 queries."""

    def bounds(self, task: Task, consumer: Array) -> tuple[Array, Array]:
        """For each of those queries, the first key that it sees and the first that it does not."""

    def store(self, task: Task, consumer: Array, slot: Ref, softmax: Softmax, out: Any) -> None:
        """Start to copy their results from `slot`."""


def kernel_options(launch: Launch) -> dict[str, Any]:
    # No reduction here crosses warps, so none needs shared memory.
    params = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0)
    interpret = compat.mosaic_interpreter() if launch.interpret else None
    return {"compiler_params": params, "interpret": interpret}


def attend(
    name: str,
    schedule: Schedule,
    queries: Queries,
    keys: Keys,
    out_type: Any,
    scale: float,
    launch: Launch,
) -> Any:
    """Run the schedule's tasks. Whatever they do not store is undefined."""
    rows, columns, _, stages = launch.tiles
    consumers = rows // WGMMA_ROWS
    dtype, width = queries.q.dtype, queries.q.shape[-1]
    query_shape = query_slots(rows, width), consumers, WGMMA_ROWS, width

    def body(schedule: Schedule, queries: Queries, keys: Keys, out: Any, **scratch: Any) -> None:
        block = _Block(schedule, queries, keys, out, scale * math.log2(math.e), **scratch)
        role = lax.axis_index("warpgroup")
        lax.cond(role == consumers, block.produce, lambda: block.consume(role))

    (result,) = plgpu.kernel(
        body,
        out_type=(out_type,),
        scratch_types={
            "q_ring": Ring.scratch(query_shape, dtype, queries.copies * consumers, consumers),
            "kv_ring": Ring.scratch((stages, columns, width), dtype, keys.copies, consumers),
            "landed": plgpu.Barrier(num_arrivals=keys.copies),
            "turn": plgpu.Barrier(num_barriers=consumers),
        },
        grid=(len(schedule.starts),),
        grid_names=("block",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        kernel_name=name,
        **kernel_options(launch),
    )(schedule, queries, keys)
    return result


@dataclass(frozen=True)
class _Block:
    """One block's references, and the programs of its warpgroups."""

    schedule: Schedule
    queries: Queries
    keys: Keys
    out: Any
    scale: float
    q_ring: Ring
    kv_ring: Ring
    landed: Ref
    turn: Ref

    @property
    def consumers(self) -> int:
        return self.q_ring.slots.shape[1]

    @property
    def columns(self) -> int:
        return self.kv_ring.slots.shape[1]

    def produce(self) -> None:
        if self.consumers > 1:
            plgpu.set_max_registers(REGISTERS[self.consumers][0], action="decrease")
            plgpu.barrier_arrive(self.turn.at[0])
        self._each_task(self._load_task)

    def consume(self, consumer: Array) -> None:
        if self.consumers > 1:
            plgpu.set_max_registers(REGISTERS[self.consumers][1], action="increase")
        self._each_task(lambda *task: self._attend_task(consumer, *task))
        plgpu.wait_smem_to_gmem(0)

    def _each_task(self, run: Any) -> None:
        """Call `run` with each task, its item in the query ring, and its first in the other."""
        block = lax.axis_index("block")
        start = self.schedule.starts[block]

        def one(index: Array, item: Array) -> Array:
            task = self.schedule.task(index)
            run(task, index - start, item)
            return item + 2 * task.steps

        lax.fori_loop(start, self.schedule.ends[block], one, jnp.int32(0))

    def _load_task(self, task: Task, q_item: Array, item: Array) -> None:
        # The first keys go ahead of the queries, whose slot may not be free until the last task's
        # results have left. That task's loads have all been issued, so it will finish.
        first = self.keys.locate(task, task.first_key, None)
        self.keys.load(task, first, KEYS, *self.kv_ring.claim(item))
        slot, full = self.q_ring.claim(q_item)
        for consumer in range(self.consumers):
            self.queries.load(task, consumer, slot.at[consumer], full)

        def step(i: Array, previous: KeyTile) -> KeyTile:
            tile = self.keys.locate(task, task.first_key + i * self.columns, previous)
            self.keys.load(task, tile, KEYS, *self.kv_ring.claim(item + 2 * i - 1))
            self._load_values(task, previous, item + 2 * i)
            return tile

        last = lax.fori_loop(1, task.steps, step, first)
        self._load_values(task, last, item + 2 * task.steps - 1)

    def _load_values(self, task: Task, tile: KeyTile, item: Array) -> None:
        slot, full = self.kv_ring.claim(item)

        def load_and_clean() -> None:
            # A weight of zero does not remove a NaN. The copies report to `landed`, which only this
            # warpgroup uses, one phase at a time, so no consumer can see the slot yet.
            self.keys.load(task, tile, VALUES, slot, self.landed)
            plgpu.barrier_wait(self.landed)
            _zero_rows_from(slot, tile.live)
            # The fence puts these stores before wgmma's reads, and before TMA's next refill.
            plgpu.commit_smem()
            for _ in range(self.keys.copies):
                plgpu.barrier_arrive(full)

        lax.cond(
            tile.live < self.columns,
            load_and_clean,
            lambda: self.keys.load(task, tile, VALUES, slot, full),
        )

    def _attend_task(self, consumer: Array, task: Task, q_item: Array, item: Array) -> None:
        starts, ends = self.queries.bounds(task, consumer)
        q = self.q_ring.wait(q_item).at[consumer]
        tile_shape = WGMMA_ROWS, self.columns

        def fold(softmax: Softmax, scores: Array, i: Array | int) -> tuple[Softmax, Array, Array]:
            key = task.first_key + i * self.columns
            boundary = (key < task.shared_start) | (key + self.columns > task.shared_end)
            scores = lax.cond(
                boundary, lambda: mask(scores, starts - key, ends - key), lambda: scores
            )
            return softmax.fold(scores, self.scale)

        def step(i: Array, carry: tuple[Array, Array, Softmax]) -> tuple[Array, Array, Softmax]:
            """Tile i's scores and softmax, while the tensor cores add in tile i - 1's values."""
            out, weights, softmax = carry
            keys_item, values_item = item + 2 * i - 1, item + 2 * i
            keys, values = self.kv_ring.at(keys_item), self.kv_ring.wait(values_item)
            self._await_turn(consumer)

            def overlap(refs: tuple[Ref, Ref, Any]) -> None:
                out_ref, scores_ref, folded_refs = refs
                plgpu.wgmma(scores_ref, q, keys.transpose((1, 0)))
                plgpu.wgmma(out_ref, weights, values)
                self._pass_turn(consumer)
                # Products finish in order, so with one still running the scores are complete.
                scores = plgpu.wgmma_accumulator_load(scores_ref, wait_n=1)
                self.kv_ring.release(keys_item)
                folded = lax.optimization_barrier(fold(softmax, scores, i))
                jax.tree.map(lambda ref, x: ref.set(x), folded_refs, folded)
                # The next keys, or the last values. This wait is a branch, which is why it is here:
                # in straight code ptxas waits for the second product first, and nothing overlaps.
                self.kv_ring.wait(values_item + 1)

            # run_state waits for both products. It returns only its state, hence the placeholders.
            placeholders = softmax, _zeros(tile_shape), softmax.top
            out, _, (softmax, weights, decay) = pl.run_state(overlap)(
                (plgpu.ACC.init(out), plgpu.ACC.init(_zeros(tile_shape)), placeholders)
            )
            self.kv_ring.release(values_item)
            return out * per_row(decay, out), weights.astype(q.dtype), softmax

        scores = _add_product(_zeros(tile_shape), q, self.kv_ring.wait(item).transpose((1, 0)))
        self.kv_ring.release(item)
        softmax, weights, _ = fold(Softmax.empty(), scores, 0)
        self.kv_ring.wait(item + 1)
        carry = _zeros(q.shape), weights.astype(q.dtype), softmax
        out, weights, softmax = lax.fori_loop(1, task.steps, step, carry)

        last = item + 2 * task.steps - 1
        out = _add_product(out, weights, self.kv_ring.at(last))
        self.kv_ring.release(last)

        # Every product that read these queries has finished, and no other consumer reads them.
        q[...] = softmax.normalise(out).astype(q.dtype)
        plgpu.commit_smem()
        self.queries.store(task, consumer, q, softmax, self.out)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self.q_ring.release(q_item)

    # One token goes round the consumers, so that one's products run during another's softmax. The
    # producer hands it out. With one token, no turn[c] can complete twice before c has waited.
    def _await_turn(self, consumer: Array) -> None:
        if self.consumers > 1:
            plgpu.barrier_wait(self.turn.at[consumer])

    def _pass_turn(self, consumer: Array) -> None:
        if self.consumers > 1:
            plgpu.barrier_arrive(self.turn.at[lax.rem(consumer + 1, self.consumers)])


def _zeros(shape: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX)


def _add_product(out: Array, a: Array | Ref, b: Ref) -> Array:
    """`out + a @ b`, once it has finished."""
    return pl.run_state(lambda ref: plgpu.wgmma(ref, a, b))(plgpu.ACC.init(out))


def _zero_rows_from(slot: Ref, live: Array) -> None:
    """In pieces, since the producer has few registers."""
    rows, width = slot.shape
    shape = WGMMA_ROWS, swizzle_columns(width)

    @pl.loop(lax.div(live, WGMMA_ROWS), rows // WGMMA_ROWS)
    def _(i: Array) -> None:
        row = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=MATRIX) + i * WGMMA_ROWS

        @pl.loop(0, width // shape[1])
        def _(j: Array) -> None:
            piece = slot.at[pl.ds(i * WGMMA_ROWS, WGMMA_ROWS), pl.ds(j * shape[1], shape[1])]
            piece[...] = jnp.where(row < live, plgpu.load(piece, layout=MATRIX), 0)
