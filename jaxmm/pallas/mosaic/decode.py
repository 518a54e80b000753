"""Attention for decodes, over their pages.

Grid: lanes x KV heads persistent blocks, at most one per SM. The decodes' keys, end to end, are cut
into equal shares, one per lane, so every block reads the same number of bytes whatever the lengths.
A task is the part of one request that lies in one lane, `columns` keys at a time. All the query
heads of a KV head are rows of one 64-row tile, so each page is read once. A window only masks the
start of a request's first page, since the caller has dropped the pages before it.

There is one consumer, with the helpers and the barriers of pipeline.py. Each task writes a partial
result, and merge.py combines each request's.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.common.units import PAGE, cdiv
from jaxmm.ops.kernel import Chip, Launch, Load, Site, Tiles
from jaxmm.ops.layout import Fp8Pages, PagedBatch
from jaxmm.ops.work import bytes_before_window
from jaxmm.pallas.mosaic import tiling
from jaxmm.pallas.mosaic.lists.lanes import most_parts, split
from jaxmm.pallas.mosaic.merge import Partials, merge
from jaxmm.pallas.mosaic.pages import PagedKeys
from jaxmm.pallas.mosaic.pipeline import attend
from jaxmm.pallas.mosaic.queries import slab_rows
from jaxmm.pallas.mosaic.softmax import Softmax, rows_of
from jaxmm.pallas.mosaic.tasks import Buffer, Ref, Task
from jaxmm.pallas.mosaic.tiling import ROW_ALIGNMENT, WGMMA_ROWS


class _GroupQueries(NamedTuple):
    """The query heads of one KV head, which fill the top rows of a tile.

    The other rows may hold anything, since rows never mix and those are never stored.
    """

    q: Buffer  # [requests or more, kv_heads, group, head_dim]

    @property
    def copies(self) -> int:
        return 1

    @property
    def height(self) -> int:
        return cdiv(self.q.shape[2], ROW_ALIGNMENT) * ROW_ALIGNMENT

    def load(self, task: Task, consumer: int, slot: Ref, barrier: Ref) -> None:
        group = self.q.at[task.request, task.head, tiling.overhanging(self.height, task.head)]
        plgpu.copy_gmem_to_smem(group, slot.at[: self.height], barrier)

    def bounds(self, task: Task, consumer: Array) -> tuple[Array, Array]:
        return rows_of(task.shared_start, jnp.int32), rows_of(task.shared_end, jnp.int32)

    def store(
        self, task: Task, consumer: Array, slot: Ref, softmax: Softmax, out: Partials
    ) -> None:
        plgpu.copy_smem_to_gmem(slot.at[: self.height], out.results.at[task.tile, task.head])
        out.log_totals[task.tile, task.head] = softmax.log_total


class _GroupPlaces(NamedTuple):
    slabs: int  # of a group

    def of(self, slab: Array, kv_head: Array) -> tuple[Array, Array, pl.Slice]:
        """TMA drops the rows that lie past the group's end."""
        return lax.div(slab, self.slabs), kv_head, slab_rows(lax.rem(slab, self.slabs))


@partial(jax.jit, static_argnames=("scale", "window", "launch"))
def decode_attention(
    q: Array,
    pages: Array | Fp8Pages,
    batch: PagedBatch,
    into: Array | None = None,
    *,
    scale: float,
    window: int = 0,
    launch: Launch,
) -> Array:
    _, kv_heads, _, width = q.shape
    requests = len(batch.kv_lengths)
    lanes = max(tiling.sms_of(launch) // kv_heads, 1)
    work = split(batch, lanes, kv_heads, launch, window)

    queries = _GroupQueries(q)
    shape = most_parts(lanes, requests), kv_heads
    partials = attend(
        work.schedule,
        queries,
        PagedKeys.of(pages, batch, work.key_starts, work.key_ends, launch.tiles.columns),
        name="decode_attention",
        blocks=lanes * kv_heads,
        out_type=Partials(
            jax.ShapeDtypeStruct((*shape, queries.height, width), q.dtype),
            jax.ShapeDtypeStruct((*shape, WGMMA_ROWS), jnp.float32),
        ),
        scale=scale,
        launch=launch,
    )
    places = _GroupPlaces(queries.height // ROW_ALIGNMENT)
    out = jax.ShapeDtypeStruct(q.shape, q.dtype) if into is None else into
    return merge(partials, work.parts, batch.num_decodes * places.slabs, out, places, launch)


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    # TMA can overhang an axis of under 8 rows, but not a longer one. The merge takes 32 columns.
    aligned = site.group <= ROW_ALIGNMENT or site.group % ROW_ALIGNMENT == 0
    if not aligned or site.group > WGMMA_ROWS or site.width % 32:
        return []
    return tiling.fit(site, chip, [(64, 128), (64, 64)])


def extra_bytes(site: Site, tiles: Tiles, chip: Chip, rows: float, load: Load) -> float:
    """The rest of each request's first and last pages, and the parts, written and read."""
    if not load.decodes:
        return 0
    unused_keys = sum(-length % PAGE for length in load.decodes)
    parts = chip.sms // site.heads + len(load.decodes)
    part_rows = cdiv(site.group, ROW_ALIGNMENT) * ROW_ALIGNMENT
    key_bytes = 1 if site.fp8_kv else 2
    extra = 2 * (unused_keys * key_bytes + parts * part_rows * 2) * site.heads * site.width
    return extra + bytes_before_window(site, load, PAGE)
