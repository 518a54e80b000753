"""Cuts the decodes' keys, end to end, into equal shares: one for each lane.

Grid: lanes x KV heads. Each block lines up all the decodes, and writes the tasks of its own lane.
Along the keys, each new part begins a lane or a request or both. Lane plus request therefore
numbers the parts in order, and skips a number where both begin.

Barriers: none. The first block alone writes what is not a lane's.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from jax import Array

from jaxmm.ops.kernel import Launch
from jaxmm.ops.layout import PagedBatch
from jaxmm.pallas.mosaic.lists import tables
from jaxmm.pallas.mosaic.tasks import Schedule, Task

_REQUESTS = tl.constexpr(128)  # in each turn of a loop


class Lanes(NamedTuple):
    """Only the entries of decodes are written."""

    schedule: Schedule
    key_starts: Array  # int32[requests]: on the long axis
    key_ends: Array
    parts: Array  # int32[requests, 2]: each one's first and last


def most_parts(lanes: int, requests: int) -> int:
    return lanes + requests - 1


def split(batch: PagedBatch, lanes: int, heads: int, launch: Launch, window: int = 0) -> Lanes:
    requests = len(batch.kv_lengths)
    table = heads * most_parts(lanes, requests), tables.FIELDS
    tasks, runs, key_starts, key_ends, parts = tables.build(
        _split_decodes,
        launch,
        (lanes, heads),
        [batch.kv_lengths, batch.num_decodes],
        [table, (heads * lanes, 2), (requests,), (requests,), (requests, 2)],
        LANES=lanes,
        COLUMNS=launch.tiles.columns,
        WINDOW=window,
    )
    return Lanes(Schedule(tasks, runs), key_starts, key_ends, parts)


@triton.jit
def _split_decodes(
    lengths_ptr: tl.tensor,
    decodes_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    key_starts_ptr: tl.tensor,
    key_ends_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    lane = tl.program_id(0)
    head = tl.program_id(1)
    decodes = tl.load(decodes_ptr)
    total = 0
    for first in range(0, decodes, _REQUESTS):
        request = first + tl.arange(0, _REQUESTS)
        length = tl.load(lengths_ptr + request, request < decodes, other=0)
        total += tl.sum(tables.in_whole_tiles(length, COLUMNS))
    share = tl.cdiv(total, LANES * COLUMNS) * COLUMNS

    first_task = head * (LANES + decodes - 1) + lane
    earlier = 0  # requests that end before this lane
    own = 0
    lined_up = 0
    for first in range(0, decodes, _REQUESTS):
        request = first + tl.arange(0, _REQUESTS)
        real = request < decodes
        length = tl.load(lengths_ptr + request, real, other=0)
        room = tables.in_whole_tiles(length, COLUMNS)
        start = lined_up + tl.cumsum(room, 0) - room
        end = start + length
        lined_up += tl.sum(room)

        low = tl.maximum(start, lane * share)
        high = tl.minimum(end, (lane + 1) * share)
        seen = tl.maximum(low, end - WINDOW) if WINDOW > 0 else low
        task = Task(lane + request, head, request, low, tl.cdiv(high - low, COLUMNS), seen, high)
        tables.store_tasks(tasks_ptr, first_task + request, task, low < high)
        earlier += tl.sum((real & (end <= lane * share)).to(tl.int32))
        own += tl.sum((low < high).to(tl.int32))

        if (lane == 0) & (head == 0):
            tl.store(key_starts_ptr + request, start, real)
            tl.store(key_ends_ptr + request, end, real)
            tl.store(parts_ptr + 2 * request, request + start // share, real)
            tl.store(parts_ptr + 2 * request + 1, request + (end - 1) // share, real)

    run_ptr = runs_ptr + 2 * (head * LANES + lane)
    tl.store(run_ptr, first_task + earlier)
    tl.store(run_ptr + 1, first_task + earlier + own)
