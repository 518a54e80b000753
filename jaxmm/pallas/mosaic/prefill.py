"""Attention for prefill chunks, over their pages.

Grid: one persistent block per SM. A task is `rows` (token, query head) pairs of one KV head,
against a run of one request's keys, `columns` at a time and the longest tasks first. Tiles of
decodes and padding get no task. The warpgroups and their barriers are those of pipeline.py. A
window and images change only the work lists: the range of keys of each row, and of each task.

A tile has several tasks if it holds tokens of several requests, or if tiles are too few to fill the
card and so share out their keys. Each such task writes a part, and merge.py combines those. It
leaves out a part in which a row saw no key, so one request's NaN never reaches another's rows.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.ops.kernel import Chip, Launch, Site, Tiles
from jaxmm.ops.layout import Fp8Pages, PagedBatch
from jaxmm.pallas.mosaic import tiling
from jaxmm.pallas.mosaic.lists.dealing import deal
from jaxmm.pallas.mosaic.lists.parts import cut
from jaxmm.pallas.mosaic.lists.tiles import of_chunks
from jaxmm.pallas.mosaic.merge import Partials, merge
from jaxmm.pallas.mosaic.pages import PagedKeys
from jaxmm.pallas.mosaic.pipeline import attend
from jaxmm.pallas.mosaic.queries import TiledQueries, pad_rows, slab_place
from jaxmm.pallas.mosaic.softmax import Softmax
from jaxmm.pallas.mosaic.tasks import Buffer, Ref, Task
from jaxmm.pallas.mosaic.tiling import ROW_ALIGNMENT, WGMMA_ROWS


class _Results(NamedTuple):
    whole: Buffer  # of the tiles that have one task
    partials: Partials


class _PartQueries(NamedTuple):
    """Queries for tasks whose `tile` is the number of a part."""

    tiled: TiledQueries
    tiles: Buffer  # int32[parts]: each one's real tile
    merged: Buffer  # int32[tiles, 2]: the first and the last part of each tile that has several

    @property
    def q(self) -> Buffer:
        return self.tiled.q

    @property
    def copies(self) -> int:
        return self.tiled.copies

    def load(self, task: Task, consumer: int, slot: Ref, barrier: Ref) -> None:
        self.tiled.load(self._of_tile(task), consumer, slot, barrier)

    def bounds(self, task: Task, consumer: Array) -> tuple[Array, Array]:
        return self.tiled.bounds(self._of_tile(task), consumer)

    def store(
        self, task: Task, consumer: Array, slot: Ref, softmax: Softmax, out: _Results
    ) -> None:
        # Without this, LLVM works out the addresses before the products, and registers spill.
        task = task._replace(tile=lax.optimization_barrier(task.tile))
        of_tile = self._of_tile(task)

        def store_part() -> None:
            rows = pl.ds(consumer * WGMMA_ROWS, WGMMA_ROWS)
            plgpu.copy_smem_to_gmem(slot, out.partials.results.at[task.tile, task.head, rows])
            out.partials.log_totals[task.tile, task.head, rows] = softmax.log_total

        def store_whole() -> None:
            self.tiled.store(of_tile, consumer, slot, softmax, out.whole)

        lax.cond(self.merged[of_tile.tile, 1] >= 0, store_part, store_whole)

    def _of_tile(self, task: Task) -> Task:
        return task._replace(tile=self.tiles[task.tile])


class _TilePlaces(NamedTuple):
    group: int

    def of(self, slab: Array, kv_head: Array) -> tuple[pl.Slice, Array]:
        return slab_place(slab, kv_head, self.group)


@partial(jax.jit, static_argnames=("scale", "window", "launch"))
def prefill_attention(
    q: Array,
    pages: Array | Fp8Pages,
    batch: PagedBatch,
    *,
    scale: float,
    window: int = 0,
    launch: Launch,
) -> Array:
    tokens, kv_heads, group, width = q.shape
    rows = launch.tiles.rows
    flat = pad_rows(q.reshape(tokens, kv_heads * group, width))
    blocks = tiling.sms_of(launch)
    chunks = of_chunks(batch, len(flat) // ROW_ALIGNMENT * group, group, launch, window)
    parts = cut(chunks, group, max(blocks // kv_heads, 1), launch, windowed=window > 0)
    queries = _PartQueries(TiledQueries.of(flat, chunks.tiles, group), parts.tiles, parts.merged)

    shape = len(parts.tasks), kv_heads, rows
    out_type = _Results(
        jax.ShapeDtypeStruct(flat.shape, q.dtype),
        Partials(
            jax.ShapeDtypeStruct((*shape, width), q.dtype), jax.ShapeDtypeStruct(shape, jnp.float32)
        ),
    )
    whole, partials = attend(
        deal(parts.tasks, parts.used, kv_heads, blocks, launch),
        queries,
        PagedKeys.of(pages, batch, chunks.key_starts, chunks.key_ends, launch.tiles.columns),
        name="prefill_attention",
        blocks=blocks,
        out_type=out_type,
        scale=scale,
        launch=launch,
    )
    out = merge(partials, queries.merged, queries.tiled.slabs, whole, _TilePlaces(group), launch)
    return out[:tokens].reshape(q.shape)


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    return tiling.compute_bound(site, chip) if site.width % 32 == 0 else []  # as the merge needs
