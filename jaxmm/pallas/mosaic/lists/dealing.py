"""Deals each task that has steps, once per head, among a kernel's blocks.

The longest go first, and the deal changes direction each round, which evens out a causal triangle.
A band of tasks is dealt for one head before the next, so that those which run together find their
keys in the L2 cache. Long tasks drift further apart, so get wider bands.

Grid: groups of tasks x heads. A block ranks its own tasks among all, and writes them to their
places.

Barriers: none. The first block alone writes the runs.
"""

import triton
import triton.language as tl
from jax import Array

from jaxmm.common.units import cdiv
from jaxmm.ops.kernel import Launch
from jaxmm.pallas.mosaic.lists import tables
from jaxmm.pallas.mosaic.tasks import Schedule, Task

_MIN_BAND = tl.constexpr(8)
_OWN = tl.constexpr(16)  # tasks that a block ranks
_OTHERS = tl.constexpr(128)  # that it compares them with in each turn of its loop


def deal(tasks: Array, count: Array, heads: int, blocks: int, launch: Launch) -> Schedule:
    """Deals the first `count[0]` of `tasks[tasks, fields of Task]`."""
    most_rounds = cdiv(len(tasks) * heads, blocks)
    built = tables.build(
        _deal_tasks,
        launch,
        (cdiv(len(tasks), _OWN.value), heads),
        [tasks, count],
        [(blocks * most_rounds, tables.FIELDS), (blocks, 2)],
        HEADS=heads,
        BLOCKS=blocks,
        PADDED=triton.next_power_of_2(blocks),
    )
    return Schedule(*built)


@triton.jit
def _deal_tasks(
    tasks_ptr: tl.tensor,
    count_ptr: tl.tensor,
    dealt_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    HEADS: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    count = tl.load(count_ptr)
    index = tl.program_id(0) * _OWN + tl.arange(0, _OWN)
    own = tables.load_tasks(tasks_ptr, index, index < count)
    rank = tl.zeros([_OWN], tl.int32)
    busy = 0
    longest = 0
    for first in range(0, count, _OTHERS):
        other = first + tl.arange(0, _OTHERS)
        steps = tables.load_tasks(tasks_ptr, other, other < count).steps
        is_longer = steps[None, :] > own.steps[:, None]
        wins_tie = (steps[None, :] == own.steps[:, None]) & (other[None, :] < index[:, None])
        rank += tl.sum((is_longer | wins_tie).to(tl.int32), 1)
        busy += tl.sum((steps > 0).to(tl.int32))
        longest = tl.maximum(longest, tl.max(steps))

    # Places go band by band, within a band head by head, and then by rank. The last band is short.
    band = tl.maximum(longest // 4, _MIN_BAND)
    band_start = rank // band * band
    place = band_start * HEADS + head * tl.minimum(busy - band_start, band) + rank % band
    rounds = tl.cdiv(busy * HEADS, BLOCKS)
    turn = place // BLOCKS
    task = Task(
        own.tile, head, own.request, own.first_key, own.steps, own.shared_start, own.shared_end
    )
    seat = _seat(place % BLOCKS, turn, BLOCKS)
    tables.store_tasks(dealt_ptr, seat * rounds + turn, task, own.steps > 0)

    if (tl.program_id(0) == 0) & (head == 0):
        block = tl.arange(0, PADDED)
        full_rounds = busy * HEADS // BLOCKS
        has_one_more = _seat(block, full_rounds, BLOCKS) < busy * HEADS % BLOCKS
        end = block * rounds + full_rounds + has_one_more.to(tl.int32)
        tl.store(runs_ptr + 2 * block, block * rounds, block < BLOCKS)
        tl.store(runs_ptr + 2 * block + 1, end, block < BLOCKS)


@triton.jit
def _seat(position: tl.tensor, turn: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """The block at this position of a round. It is also the position of that block."""
    return tl.where(turn % 2 == 0, position, BLOCKS - 1 - position)
