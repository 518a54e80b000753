"""Finds the keys that each row of queries sees, and makes a task of each tile of rows.

Grid: one block per tile. queries.py gives the order of the rows. A row that sees no key gets an
undefined result, and a tile with only such rows gets no steps.

Barriers: none. The first block alone writes what is not a tile's.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from jax import Array

from jaxmm.common.units import cdiv
from jaxmm.ops.kernel import Launch
from jaxmm.ops.layout import PagedBatch, Segments
from jaxmm.pallas.mosaic import tiling
from jaxmm.pallas.mosaic.lists import tables
from jaxmm.pallas.mosaic.tasks import Task

_SLAB = tl.constexpr(tiling.ROW_ALIGNMENT)
_NEVER = tl.constexpr(2**30)


class QueryTiles(NamedTuple):
    starts: Array  # int32[tiles, consumers, 64]: the first key that each row sees
    ends: Array
    tasks: Array  # int32[tiles, fields of Task]: for head 0, over just the keys that its rows see


class ChunkTiles(NamedTuple):
    tiles: QueryTiles  # a task names the first request that has a token in the tile
    requests: Array  # int32[tiles]: how many have
    key_starts: Array  # int32[requests]: on the long axis; only the entries of chunks are written
    key_ends: Array


def of_segments(segments: Segments, launch: Launch) -> QueryTiles:
    rows = len(segments.starts)
    count = cdiv(rows, launch.tiles.rows)
    inputs = [segments.starts, segments.ends, tables.loaded(rows)]
    shapes = _shapes(count, launch)
    built = tables.build(_tile_segments, launch, (count,), inputs, shapes, **_constants(launch))
    return QueryTiles(*built)


def of_chunks(
    batch: PagedBatch, slabs: int, group: int, launch: Launch, window: int = 0
) -> ChunkTiles:
    """Each KV head has so many slabs of queries. Decodes and padding see no keys."""
    requests = len(batch.kv_lengths)
    count = cdiv(slabs * tiling.ROW_ALIGNMENT, launch.tiles.rows)
    starts, ends, tasks, in_tile, key_starts, key_ends = tables.build(
        _tile_chunks,
        launch,
        (count,),
        [
            batch.query_starts,
            batch.kv_lengths,
            batch.num_decodes,
            batch.ahead,
            tables.loaded(requests),
        ],
        [*_shapes(count, launch), (count,), (requests,), (requests,)],
        GROUP=group,
        WINDOW=window,
        **_constants(launch),
    )
    return ChunkTiles(QueryTiles(starts, ends, tasks), in_tile, key_starts, key_ends)


def _shapes(count: int, launch: Launch) -> list[tuple[int, ...]]:
    bounds = count, launch.tiles.rows // tiling.WGMMA_ROWS, tiling.WGMMA_ROWS
    return [bounds, bounds, (count, tables.FIELDS)]


def _constants(launch: Launch) -> dict[str, Any]:
    rows = launch.tiles.rows
    return {"ROWS": rows, "PADDED": triton.next_power_of_2(rows), "COLUMNS": launch.tiles.columns}


@triton.jit
def _tile_segments(
    segment_starts_ptr: tl.tensor,
    segment_ends_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, PADDED)
    real = (tl.arange(0, PADDED) < ROWS) & (row < tl.load(rows_ptr))
    starts = tl.load(segment_starts_ptr + row, real, other=0)
    ends = tl.load(segment_ends_ptr + row, real, other=0)
    _store_tile(starts_ptr, ends_ptr, tasks_ptr, starts, ends, 0, ROWS, COLUMNS, _SLAB)


@triton.jit
def _tile_chunks(
    query_starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    decodes_ptr: tl.tensor,
    ahead_ptr: tl.tensor,  # None if no token sees later ones
    requests_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    in_tile_ptr: tl.tensor,
    key_starts_ptr: tl.tensor,
    key_ends_ptr: tl.tensor,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    row = tile * ROWS + tl.arange(0, PADDED)
    token = row // (_SLAB * GROUP) * _SLAB + row % _SLAB
    token = tl.where(tl.arange(0, PADDED) < ROWS, token, _NEVER)
    starts = tl.zeros([PADDED], tl.int32)
    ends = tl.zeros([PADDED], tl.int32)
    owners = tl.full([PADDED], -1, tl.int32)

    tokens = tl.load(query_starts_ptr + tl.load(requests_ptr))
    request = tl.load(decodes_ptr)
    first_token = tl.load(query_starts_ptr + request)
    key_start = 0
    while first_token < tokens:
        end_token = tl.load(query_starts_ptr + request + 1)
        length = tl.load(lengths_ptr + request)
        is_own = (first_token <= token) & (token < end_token)
        later_tokens = end_token - 1 - token
        starts = tl.where(is_own, key_start, starts)
        ends = tl.where(is_own, key_start + length - later_tokens, ends)
        owners = tl.where(is_own, request, owners)
        tl.store(key_starts_ptr + request, key_start, tile == 0)
        tl.store(key_ends_ptr + request, key_start + length, tile == 0)
        key_start += tables.in_whole_tiles(length, COLUMNS)
        first_token = end_token
        request += 1

    if WINDOW > 0:
        starts = tl.maximum(starts, ends - WINDOW)
    if ahead_ptr is not None:
        ends += tl.load(ahead_ptr + token, owners >= 0, other=0)

    first_request = tl.min(tl.where(owners >= 0, owners, _NEVER))
    tl.store(in_tile_ptr + tile, tl.maximum(tl.max(owners) - first_request + 1, 0))
    # A tile of keys must not reach into the next request's, so a window's is rounded down.
    ALIGN: tl.constexpr = COLUMNS if WINDOW > 0 else _SLAB
    _store_tile(starts_ptr, ends_ptr, tasks_ptr, starts, ends, first_request, ROWS, COLUMNS, ALIGN)


@triton.jit
def _store_tile(
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    request: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,  # the task's first key is a multiple of this
) -> None:
    tile = tl.program_id(0)
    row = tl.arange(0, starts.shape[0])
    tl.store(starts_ptr + tile * ROWS + row, starts, row < ROWS)
    tl.store(ends_ptr + tile * ROWS + row, ends, row < ROWS)

    live = starts < ends
    first_key = tl.min(tl.where(live, starts, _NEVER)) // ALIGN * ALIGN
    end_key = tl.max(tl.where(live, ends, 0))
    steps = tl.cdiv(tl.maximum(end_key - first_key, 0), COLUMNS)
    shared_start = tl.max(tl.where(live, starts, 0))
    shared_end = tl.min(tl.where(live, ends, _NEVER))
    head = tl.zeros_like(tile)
    task = Task(tile, head, request, first_key, steps, shared_start, shared_end)
    tables.store_tasks(tasks_ptr, tile, task, True)
