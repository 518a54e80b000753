"""Causal attention for prefill chunks, over their pages.

Grid: one persistent block per SM. A task is `rows` (token, query head) pairs of one KV head,
against a run of one request's keys, `columns` at a time and the longest tasks first. Tiles of
decodes and padding get no task. The warpgroups and their barriers are those of pipeline.py.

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
from jaxmm.ops.layout import PagedBatch, Segments
from jaxmm.pallas.mosaic import tiling
from jaxmm.pallas.mosaic.merge import Partials, merge
from jaxmm.pallas.mosaic.pages import PagedKeys
from jaxmm.pallas.mosaic.pipeline import attend
from jaxmm.pallas.mosaic.queries import TiledQueries, pad_rows, slab_place
from jaxmm.pallas.mosaic.softmax import Softmax
from jaxmm.pallas.mosaic.tasks import Buffer, Ref, Task, deal, owners
from jaxmm.pallas.mosaic.tiling import ROW_ALIGNMENT, WGMMA_ROWS
from jaxmm.pallas.shares import number_items, part_counts
from jaxmm.units import cdiv

_MIN_PART_KEYS = 256  # a shorter part would not repay its prologue and its share of the merge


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


def _visible(tokens: int, batch: PagedBatch, keys: PagedKeys) -> Segments:
    """Each token's keys on the long axis. Decodes and padding get an empty range."""
    token = jnp.arange(tokens)
    request = owners(batch.query_starts[:-1], token)
    later_tokens = batch.query_starts[request + 1] - 1 - token
    starts = keys.starts[request]
    return Segments(starts, jnp.where(later_tokens >= 0, keys.ends[request] - later_tokens, starts))


def _by_request(tiles: Task, keys: PagedKeys, group: int, shape: Tiles) -> Task:
    """A task for each tile and each request that has a token in it. Those come first, in order."""
    first_request = owners(keys.starts, tiles.first_key)
    last_request = owners(keys.starts, tiles.shared_start)
    counts = jnp.where(tiles.steps > 0, last_request - first_request + 1, 0)
    # Where one request follows another, each tile that holds both tokens gets one more task.
    slabs = shape.rows // ROW_ALIGNMENT
    tiles_of_a_token = 1 if slabs % group == 0 else cdiv(group - 1, slabs) + 1
    most = len(counts) + (len(keys.ends) - 1) * tiles_of_a_token

    tile, number, used = number_items(counts, most)
    request = jnp.where(used, first_request[tile] + number, 0)
    first_key = keys.starts[request]
    end = jnp.minimum(keys.ends[request], (tiles.first_key + tiles.steps * shape.columns)[tile])
    steps = jnp.where(used, pl.cdiv(jnp.maximum(end - first_key, 0), shape.columns), 0)
    return tiles.take(tile)._replace(request=request, first_key=first_key, steps=steps)


def _in_parts(runs: Task, lanes: int, columns: int) -> Task:
    """The same work, with long runs cut up if there are too few for the lanes."""
    counts = part_counts(runs.steps, lanes, cdiv(_MIN_PART_KEYS, columns))
    run, number, used = number_items(counts, len(counts) + lanes - 1)
    whole = runs.take(run)
    first_step = number * whole.steps // jnp.maximum(counts[run], 1)
    end_step = (number + 1) * whole.steps // jnp.maximum(counts[run], 1)
    return whole._replace(
        first_key=whole.first_key + first_step * columns,
        steps=jnp.where(used, end_step - first_step, 0),
    )


def cut_work(
    q: Array, batch: PagedBatch, keys: PagedKeys, group: int, lanes: int, shape: Tiles
) -> tuple[_PartQueries, Task]:
    """The queries of `q[tokens, query heads, head_dim]`, and the tasks of one KV head."""
    tiled = TiledQueries.cut(q, _visible(len(q), batch, keys), group, shape)
    tiles = tiled.tasks(shape.columns)
    parts = _in_parts(_by_request(tiles, keys, group, shape), lanes, shape.columns)
    counts = jnp.sum((parts.tile == tiles.tile[:, None]) & (parts.steps > 0), axis=1)
    ends = jnp.cumsum(counts)
    merged = jnp.stack([ends - counts, jnp.where(counts > 1, ends - 1, -1)], axis=1)
    queries = _PartQueries(tiled, parts.tile, merged)
    return queries, parts._replace(tile=jnp.arange(len(parts.tile)))


@partial(jax.jit, static_argnames=("scale", "launch"))
def prefill_attention(
    q: Array, pages: Array, batch: PagedBatch, *, scale: float, launch: Launch
) -> Array:
    tokens, kv_heads, group, width = q.shape
    rows = launch.tiles.rows
    is_chunk = jnp.arange(len(batch.kv_lengths)) >= batch.num_decodes
    keys = PagedKeys.line_up(pages, batch, is_chunk, launch.tiles.columns)
    flat = pad_rows(q.reshape(tokens, kv_heads * group, width))
    blocks = tiling.sms_of(launch)
    lanes = max(blocks // kv_heads, 1)
    queries, tasks = cut_work(flat, batch, keys, group, lanes, launch.tiles)

    shape = len(tasks.tile), kv_heads, rows
    out_type = _Results(
        jax.ShapeDtypeStruct(flat.shape, q.dtype),
        Partials(
            jax.ShapeDtypeStruct((*shape, width), q.dtype), jax.ShapeDtypeStruct(shape, jnp.float32)
        ),
    )
    whole, partials = attend(
        deal(tasks, kv_heads, blocks),
        queries,
        keys,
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
