"""The Hopper kernels' work lists: each key is visited once, and blocks get even shares."""

from itertools import pairwise

import numpy as np
import pytest

from jaxmm.memory.cards import CARDS
from jaxmm.ops.kernel import Launch, Site, Tiles
from jaxmm.ops.layout import PagedBatch, Segments
from jaxmm.pallas.mosaic import KERNELS
from jaxmm.pallas.mosaic.lists import dealing, lanes, parts, tiles
from jaxmm.pallas.mosaic.lists.tables import loaded
from jaxmm.pallas.mosaic.tasks import Task

H100 = CARDS["h100"].chip


def launch(rows=128, columns=128):
    return Launch(H100, Tiles(rows, columns), interpret=True)


def batch_of(decodes, chunks=(), requests=None):
    """Each decode's length, then each chunk's tokens and length."""
    counts = [1] * len(decodes) + [tokens for tokens, _ in chunks]
    lengths = [*decodes, *(length for _, length in chunks)]
    padding = [0] * ((requests or len(counts)) - len(counts))
    starts = np.cumsum([0, *counts, *padding], dtype=np.int32)
    return PagedBatch(starts, np.int32(lengths + padding), None, np.int32([len(decodes)]))


def as_tasks(table):
    return [Task(*row) for row in np.asarray(table).tolist()]


def by_block(schedule):
    table = as_tasks(schedule.tasks)
    return [table[start:end] for start, end in schedule.runs.tolist()]


def segments_of(lengths, rows):
    ends = np.cumsum([0, *lengths])
    bounds = np.full((2, rows), ends[-1], np.int32)
    bounds[:, : ends[-1]] = np.repeat([ends[:-1], ends[1:]], lengths, axis=1)
    return Segments(*bounds)


def test_vit_tiles_visit_only_their_own_segments():
    found = as_tasks(tiles.of_segments(segments_of([256, 300], 1024), launch()).tasks)
    assert [task.steps for task in found] == [2, 2, 3, 3, 3, 0, 0, 0]
    assert [task.first_key for task in found[:5]] == [0, 0, 256, 256, 256]


def test_a_vit_call_of_only_padding_has_no_tasks():
    zeros = np.zeros(300, np.int32)
    found = tiles.of_segments(Segments(zeros, zeros), launch()).tasks
    assert not any(by_block(dealing.deal(found, loaded(3), 2, 132, launch())))


@pytest.mark.parametrize(
    ("tokens", "heads", "group"),
    [(4096, 4, 7), pytest.param(8192, 8, 4, marks=pytest.mark.slow), (8064, 32, 1)],
)
def test_a_causal_triangle_is_dealt_once_and_evenly(tokens, heads, group):
    live = tokens * group // 128
    table = np.tile(np.arange(live + 9, dtype=np.int32)[:, None], len(Task._fields))
    table[:, Task._fields.index("steps")] = np.pad(np.arange(live) // group + 1, (0, 9))
    blocks = by_block(dealing.deal(table, loaded(len(table)), heads, 132, launch()))
    dealt = sorted((task.tile, task.head) for block in blocks for task in block)
    assert dealt == [(tile, head) for tile in range(live) for head in range(heads)]
    loads = [sum(task.steps for task in block) for block in blocks]
    assert max(loads) < 1.1 * np.mean(loads)


@pytest.mark.parametrize(
    "lengths",
    [[32768], [4096] * 64, [1, 20000, 128, 5, 640], [3], [], list(range(262_144, 261_888, -1))],
    ids=["one", "even", "uneven", "short", "none", "longest"],
)
def test_decode_lanes_cover_each_key_once_and_evenly(lengths):
    work = lanes.split(batch_of(lengths, [(2, 900)], requests=258), 11, 2, launch())
    blocks = by_block(work.schedule)
    loads = [sum(task.steps for task in block) for block in blocks]
    assert max(loads) == -(-sum(-(-length // 128) for length in lengths) // 11)
    owned = {}
    for task in (task for block in blocks for task in block):
        owned.setdefault((task.request, task.head), []).append(task)
    assert sorted(owned) == [(request, head) for request in range(len(lengths)) for head in (0, 1)]
    starts, ends, numbers = map(np.asarray, (work.key_starts, work.key_ends, work.parts))
    for (request, _), own in owned.items():
        first, last = numbers[request]
        assert [task.tile for task in own] == list(range(first, last + 1))
        assert ends[request] - starts[request] == lengths[request]
        edges = [starts[request], *(task.shared_end for task in own)]
        assert edges == [*(task.first_key for task in own), ends[request]]


@pytest.mark.parametrize(("rows", "columns", "group"), [(128, 128, 4), (192, 64, 7), (64, 64, 1)])
@pytest.mark.parametrize(
    ("decodes", "chunks"),
    [
        ([70, 1, 9], [(1, 129), (60, 384), (3, 3), (66, 270)]),
        ([], [(5, 9000), (2, 2000)]),
        ([4], [(1, length) for length in range(1, 300, 11)]),
        ([7, 7], []),
    ],
    ids=["mixed", "short turns", "single tokens", "no chunks"],
)
@pytest.mark.parametrize("window", [0, pytest.param(100, marks=pytest.mark.slow)])
def test_each_prefill_row_meets_its_keys_once(rows, columns, group, decodes, chunks, window):
    """With a window, the second half of each chunk is an image."""
    batch = batch_of(decodes, chunks, requests=32)
    ahead = np.zeros(144, np.int32)
    if window:
        for first, end in pairwise(batch.query_starts):
            ahead[(first + end) // 2 : end] = np.arange(end - (first + end) // 2)[::-1]
        batch = batch._replace(ahead=ahead)
    found = tiles.of_chunks(batch, 144 // 8 * group, group, launch(rows, columns), window)
    cut = parts.cut(found, group, 16, launch(rows, columns), windowed=window > 0)
    tasks = as_tasks(cut.tasks[: cut.used[0]])
    assert [task.tile for task in tasks] == list(range(len(tasks)))
    starts, ends = (np.reshape(x, (-1, rows)) for x in (found.tiles.starts, found.tiles.ends))
    key_starts, tile_of_part = np.asarray(found.key_starts), np.asarray(cut.tiles)

    met = {}
    for task in tasks:
        assert task.steps > 0
        tile = tile_of_part[task.tile]
        low = np.maximum(starts[tile], task.first_key)
        high = np.minimum(ends[tile], task.first_key + task.steps * columns)
        for row in np.flatnonzero(low < high):
            span = low[row] - key_starts[task.request], high[row] - key_starts[task.request]
            met.setdefault((tile * rows + row, task.request), []).extend(range(*span))
    wanted = {}
    for request, (count, length) in enumerate(chunks, len(decodes)):
        for i, head in np.ndindex(count, group):
            token, own = batch.query_starts[request] + i, length - count + i
            keys = range(max(own - window + 1, 0) if window else 0, own + ahead[token] + 1)
            wanted[(token // 8 * group + head) * 8 + token % 8, request] = list(keys)
    assert met == wanted

    for tile, (first, last) in enumerate(cut.merged.tolist()):
        own = np.flatnonzero(tile_of_part[: len(tasks)] == tile).tolist()
        assert list(range(first, last + 1)) == (own if len(own) > 1 else [])


@pytest.mark.slow
def test_the_longest_prefills_do_not_overflow():
    batch = batch_of([], [(1, 262_144 - i) for i in range(256)])
    cut = parts.cut(tiles.of_chunks(batch, 32, 1, launch(columns=64)), 1, 4, launch(columns=64))
    blocks = by_block(dealing.deal(cut.tasks, cut.used, 1, 132, launch(columns=64)))
    dealt = sorted((task.request, task.steps) for block in blocks for task in block)
    assert dealt == list(enumerate((-(-batch.kv_lengths // 64)).tolist()))
    assert cut.merged.tolist() == [[0, 127], [128, 255]]


@pytest.mark.parametrize(("kv_heads", "group"), [(8, 4), (4, 7), (4, 8), (32, 1)])
@pytest.mark.slow
def test_a_short_turn_after_a_long_history_fills_the_card(kv_heads, group):
    site = Site("prefill_attention", "bfloat16", 128, kv_heads, group)
    for shape in KERNELS[site.op].tilings(site, H100):
        each = launch(shape.rows, shape.columns)
        found = tiles.of_chunks(batch_of([], [(32, 16_384 + 32)]), 12 * group, group, each)
        cut = parts.cut(found, group, H100.sms // kv_heads, each)
        blocks = by_block(dealing.deal(cut.tasks, cut.used, kv_heads, H100.sms, each))
        assert sum(len(block) > 0 for block in blocks) >= 100
