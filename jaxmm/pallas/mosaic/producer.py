"""The warpgroup that fills a block's rings. pipeline.py gives the order and the barriers."""

from functools import partial

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.pallas.mosaic.block import KEYS, VALUES, Block, KeyTile
from jaxmm.pallas.mosaic.softmax import MATRIX
from jaxmm.pallas.mosaic.tasks import Ref, Task
from jaxmm.pallas.mosaic.tiling import WGMMA_ROWS, swizzle_columns


def produce(block: Block) -> None:
    if block.consumers > 1:
        plgpu.barrier_arrive(block.turn.at[0])
    block.each_task(partial(_load_task, block))


def _load_task(block: Block, task: Task, q_item: Array, item: Array) -> None:
    keys = block.keys
    ring = block.loaded_ring
    # The first keys go ahead of the queries, whose slot is not free until an earlier task's results
    # have left. All that task's loads have been issued, so it will finish.
    first = keys.locate(task, task.first_key)
    keys.load(task, first, KEYS, *ring.claim(item))
    slot, full = block.q_ring.claim(q_item)
    for consumer in range(block.consumers):
        block.queries.load(task, consumer, slot.at[consumer], full)

    def step(i: Array, previous: KeyTile) -> KeyTile:
        tile = keys.locate(task, task.first_key + i * block.columns)
        keys.load(task, tile, KEYS, *ring.claim(item + 2 * i - 1))
        _load_values(block, task, previous, item + 2 * i)
        return tile

    last = lax.fori_loop(1, task.steps, step, first)
    _load_values(block, task, last, item + 2 * task.steps - 1)


def _load_values(block: Block, task: Task, tile: KeyTile, item: Array) -> None:
    slot, full = block.loaded_ring.claim(item)
    load = partial(block.keys.load, task, tile, VALUES, slot)

    def load_and_zero_stale_rows() -> None:
        # A weight of zero does not remove a NaN. The copies report to `landed`, so no consumer sees
        # the slot yet. Only this warpgroup uses that barrier, and it waits out each phase at once.
        load(block.landed)
        plgpu.barrier_wait(block.landed)
        zero_rows_from(slot, tile.live)
        # The fence puts these stores before wgmma's reads, and before TMA's next refill.
        plgpu.commit_smem()
        for _ in range(block.keys.copies):
            plgpu.barrier_arrive(full)

    if block.code_ring:  # the widener zeroes them
        load(full)
    else:
        lax.cond(tile.live < block.columns, load_and_zero_stale_rows, lambda: load(full))


def zero_rows_from(slot: Ref, live: Array) -> None:
    """Zero the slot's rows from `live` on, in pieces, since only consumers have many registers."""
    rows, width = slot.shape
    shape = WGMMA_ROWS, swizzle_columns(width)

    @pl.loop(lax.div(live, WGMMA_ROWS), rows // WGMMA_ROWS)
    def _(i: Array) -> None:
        row = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=MATRIX) + i * WGMMA_ROWS

        @pl.loop(0, width // shape[1])
        def _(j: Array) -> None:
            piece = slot.at[pl.ds(i * WGMMA_ROWS, WGMMA_ROWS), pl.ds(j * shape[1], shape[1])]
            piece[...] = jnp.where(row < live, plgpu.load(piece, layout=MATRIX), 0)
