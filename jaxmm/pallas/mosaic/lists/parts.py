"""Cuts the tiles of a prefill into parts: by request, and along the keys if tiles are too few.

A run is one tile against the keys of one request. Each run gets a share of the lanes by its length,
and at least one part, so runs that fill the card by themselves stay whole.

Grid: one block, since a tile's parts are numbered on from those of the tile before. No barriers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from jax import Array

from jaxmm.common.units import cdiv
from jaxmm.ops.kernel import Launch
from jaxmm.pallas.mosaic.lists import tables
from jaxmm.pallas.mosaic.lists.tiles import ChunkTiles
from jaxmm.pallas.mosaic.tasks import Task
from jaxmm.pallas.mosaic.tiling import ROW_ALIGNMENT

_MIN_PART_KEYS = 256  # a shorter part would not repay its prologue and its share of the merge
_TILES = tl.constexpr(128)  # in each turn of a loop


class Parts(NamedTuple):
    tasks: Array  # int32[parts, fields of Task]: each has its own number as its `tile`
    used: Array  # int32[1]: the others are not written
    tiles: Array  # int32[parts]: each one's real tile
    merged: Array  # int32[tiles, 2]: each one's first part, and its last, or -1 if it has only one


def cut(
    chunks: ChunkTiles, group: int, lanes: int, launch: Launch, windowed: bool = False
) -> Parts:
    tiles = len(chunks.requests)
    # Where one request follows another, each tile that holds both tokens gets one more run. A
    # token's heads lie in `group` consecutive slabs, which can straddle tiles.
    slabs = launch.tiles.rows // ROW_ALIGNMENT
    tiles_of_a_token = 1 if slabs % group == 0 else cdiv(group - 1, slabs) + 1
    most_runs = tiles + (len(chunks.key_starts) - 1) * tiles_of_a_token
    most = most_runs + lanes - 1
    keys = chunks.key_starts, chunks.key_ends
    built = tables.build(
        _cut_parts,
        launch,
        (1,),
        [chunks.tiles.tasks, chunks.requests, tables.loaded(tiles), *keys],
        [(most, tables.FIELDS), (1,), (most,), (tiles, 2)],
        LANES=lanes,
        COLUMNS=launch.tiles.columns,
        LEAST_STEPS=cdiv(_MIN_PART_KEYS, launch.tiles.columns),
        WINDOWED=windowed,
    )
    return Parts(*built)


@triton.jit
def _cut_parts(
    whole_ptr: tl.tensor,
    in_tile_ptr: tl.tensor,
    tile_count_ptr: tl.tensor,
    key_starts_ptr: tl.tensor,
    key_ends_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    count_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    merged_ptr: tl.tensor,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    LEAST_STEPS: tl.constexpr,
    WINDOWED: tl.constexpr,
) -> None:
    tiles = tl.load(tile_count_ptr)
    total_steps = 0
    for first in range(0, tiles, _TILES):
        tile = first + tl.arange(0, _TILES)
        total_steps += tl.sum(tables.load_tasks(whole_ptr, tile, tile < tiles).steps)

    numbered = 0
    for first in range(0, tiles, _TILES):
        tile = first + tl.arange(0, _TILES)
        whole = tables.load_tasks(whole_ptr, tile, tile < tiles)
        runs = tl.load(in_tile_ptr + tile, tile < tiles, other=0)
        counts = tl.zeros([_TILES], tl.int32)
        for run in range(tl.max(runs)):
            _, steps = _run(whole, run, run < runs, key_starts_ptr, key_ends_ptr, COLUMNS, WINDOWED)
            counts += _part_counts(steps, total_steps, LANES, LEAST_STEPS)
        part = numbered + tl.cumsum(counts, 0) - counts
        numbered += tl.sum(counts)
        tl.store(merged_ptr + 2 * tile, part, tile < tiles)
        tl.store(
            merged_ptr + 2 * tile + 1, tl.where(counts > 1, part + counts - 1, -1), tile < tiles
        )

        for run in range(tl.max(runs)):
            run_start, steps = _run(
                whole, run, run < runs, key_starts_ptr, key_ends_ptr, COLUMNS, WINDOWED
            )
            pieces = _part_counts(steps, total_steps, LANES, LEAST_STEPS)
            for piece in range(tl.max(pieces)):
                first_step = piece * steps // tl.maximum(pieces, 1)
                end_step = (piece + 1) * steps // tl.maximum(pieces, 1)
                task = Task(
                    part + piece,
                    whole.head,
                    whole.request + run,
                    run_start + first_step * COLUMNS,
                    end_step - first_step,
                    whole.shared_start,
                    whole.shared_end,
                )
                tables.store_tasks(tasks_ptr, part + piece, task, piece < pieces)
                tl.store(tiles_ptr + part + piece, tile, piece < pieces)
            part += pieces
    tl.store(count_ptr, numbered)


@triton.jit
def _run(
    whole: Task,
    run: tl.tensor,
    real: tl.tensor,
    key_starts_ptr: tl.tensor,
    key_ends_ptr: tl.tensor,
    COLUMNS: tl.constexpr,
    WINDOWED: tl.constexpr,
) -> tl.tuple:
    """The first key and the steps of each tile's run with this number. No steps if it has none."""
    start = tl.load(key_starts_ptr + whole.request + run, real, other=0)
    end = tl.load(key_ends_ptr + whole.request + run, real, other=0)
    if WINDOWED:  # a later run begins with its chunk, whose window starts in its first page
        start = tl.maximum(start, whole.first_key)
    end = tl.minimum(end, whole.first_key + whole.steps * COLUMNS)
    return start, tl.cdiv(end - start, COLUMNS)


@triton.jit
def _part_counts(
    steps: tl.tensor, total_steps: tl.tensor, LANES: tl.constexpr, LEAST_STEPS: tl.constexpr
) -> tl.tensor:
    by_share = steps * LANES // total_steps
    counts = tl.maximum(tl.minimum(by_share, steps // LEAST_STEPS), 1)
    return tl.where(steps > 0, counts, 0)
