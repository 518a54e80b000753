"""Flash attention over pages, for the prefill chunks of a ragged batch.

Grid: one block per KV head and item of the work list, the longest items first. An item is
`tiles.rows` rows of one request, where a row is one token's query for one head of the group, so a
key is loaded once for the whole group and no row is wasted whatever the group's size. A block walks
`tiles.columns` keys at a time: first the tiles that all its rows see whole, then the others, which
alone are masked. With a window, it starts at the tile where its first token's window does.

The results of a head of 512 would not fit the registers of a wgmma tile. There, `tiles.parts`
neighbouring blocks each take all the scores, and one slice of the values' columns.

When such tiles are too few to fill the card, as for a short turn after a long history, each is cut
along its keys into several items. Those write parts, which merge.py weighs together.

Barriers: none. Each result and each part has one writer.
"""

from functools import partial

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from jaxmm.common.units import PAGE
from jaxmm.ops.kernel import Chip, Launch, Tiles
from jaxmm.ops.layout import Fp8Pages, PagedBatch
from jaxmm.pallas.triton import flash, merge, paged
from jaxmm.pallas.triton.call import call, like
from jaxmm.pallas.triton.ragged import most_tiles, number_items

# A shorter part would not repay its prologue and its share of the merge.
_MIN_PART_PAGES = 4
_WORK_COLUMNS = tl.constexpr(7)


@triton.jit
def _prefill_attention(
    q_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_width_ptr: tl.tensor,
    work_ptr: tl.tensor,
    ahead_ptr: tl.tensor,  # None if no token sees later ones
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    tl.static_assert(SLICES == 1 or TAIL == 0, "only a head with no tail can be sliced")
    SLICE: tl.constexpr = BODY // SLICES
    block = tl.program_id(0) // SLICES
    column = tl.program_id(0) % SLICES * SLICE
    item_ptr = work_ptr + block // KV_HEADS * _WORK_COLUMNS
    request, low, high, part = paged.read_item(item_ptr)
    if low >= high:
        return
    first = tl.load(item_ptr + 4)
    stop = tl.load(item_ptr + 5)
    shift = tl.load(item_ptr + 6)
    kv_head = block % KV_HEADS
    rows = first + tl.arange(0, ROWS)[:, None]
    tokens = rows // GROUP
    at = ((tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP) * (BODY + TAIL)
    q = flash.load_heads(q_ptr + at, rows < stop, BODY, TAIL)

    table = table_ptr + request * tl.load(table_width_ptr)
    shared = _shared_tiles(low, high, first, stop, shift, ahead_ptr, GROUP, WINDOW, KEYS)
    softmax = flash.start(ROWS, SLICE, TAIL)
    softmax = paged.fold_pages(
        softmax, q, pages_ptr, kv_scales_ptr, table, kv_head, shared[0], shared[1], None,
        KV_HEADS, SCALE, BODY, TAIL, KEYS, column=column,
    )  # fmt: skip
    limits = tokens + shift
    if ahead_ptr is not None:
        limits += tl.load(ahead_ptr + tokens, rows < stop, other=0)
    if WINDOW > 0:  # one loop takes the tiles on both sides
        softmax = paged.fold_pages(
            softmax, q, pages_ptr, kv_scales_ptr, table, kv_head, low, high, limits,
            KV_HEADS, SCALE, BODY, TAIL, KEYS, tokens + shift - WINDOW, shared, column,
        )  # fmt: skip
    else:
        softmax = paged.fold_pages(
            softmax, q, pages_ptr, kv_scales_ptr, table, kv_head, shared[1], high, limits,
            KV_HEADS, SCALE, BODY, TAIL, KEYS, column=column,
        )  # fmt: skip
    softmax = paged.scale_values(softmax, kv_scales_ptr)
    if ahead_ptr is not None:  # the text before a long image sees none of the tile's last part
        softmax = flash.allow_empty_rows(softmax)

    if part < 0:
        flash.store_heads(out_ptr + at + column, softmax, rows < stop, SLICE, TAIL)
    else:
        places = (part * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)[:, None]
        merge.store_part(
            parts_ptr, log_totals_ptr, places, softmax, rows < stop, BODY, TAIL, column
        )


@triton.jit
def _shared_tiles(
    low: tl.tensor,
    high: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    shift: tl.tensor,
    ahead_ptr: tl.tensor,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The start and the end of an item's tiles of keys that all its rows see whole.

    The first token's keys end soonest, and the last token's start latest.
    """
    end = first // GROUP + shift
    if ahead_ptr is not None:
        end = tl.maximum(end + tl.load(ahead_ptr + first // GROUP), low)
    end = tl.minimum(end // KEYS * KEYS, high)
    start = low
    if WINDOW > 0:
        latest = tl.maximum((stop - 1) // GROUP + shift - WINDOW, low)
        start = tl.minimum(tl.cdiv(latest, KEYS) * KEYS, end)
    return start, end


def flops_factor(tiles: Tiles) -> float:
    """Each slice's block repeats the scores, which are half of the products."""
    return (tiles.parts + 1) / 2


def most_parts(chip: Chip, blocks_per_item: int) -> int:
    """Enough to give each SM a block."""
    return max(1, chip.sms // blocks_per_item)


def work_lists(
    batch: PagedBatch, tokens: int, group: int, tiles: Tiles, capacity: int, window: int = 0
) -> tuple[Array, Array]:
    """Items of (request, first key, stop key, part or -1, first row, stop row, shift), and merges.

    Token t's own key is the last of `t + shift`.
    """
    rows = tiles.rows
    if rows > (_MIN_PART_PAGES - 1) * PAGE:
        raise ValueError("A tile's first row must reach its last part, and its last its first.")
    requests = len(batch.kv_lengths)
    starts = batch.query_starts[:-1]
    ends = batch.query_starts[1:]
    is_chunk = jnp.arange(requests) >= batch.num_decodes
    counts = jnp.where(is_chunk, ((ends - starts) * group + rows - 1) // rows, 0)
    most = most_tiles(tokens * group, min(requests, tokens), rows)

    request, number, used = number_items(counts, most)
    first = starts[request] * group + number * rows
    stop = jnp.minimum(first + rows, ends[request] * group)
    shift = (batch.kv_lengths - ends + 1)[request]
    last_token = (stop - 1) // group
    keys = last_token + shift
    if batch.ahead is not None:
        keys += jnp.take(batch.ahead, last_token, mode="clip")
    skipped = None
    if window:
        first_keys = jnp.where(used, first // group + shift, 0)
        skipped = paged.window_start(first_keys, window, tiles.columns)
    tile, low, high, part, merges = merge.split_keys(
        jnp.where(used, keys, 0), first, stop, capacity, _MIN_PART_PAGES, skipped
    )
    columns = request[tile], low, high, part, first[tile], stop[tile], shift[tile]
    return paged.longest_first(high - low, *columns), merges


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
    tokens, kv_heads, group, head_dim = q.shape
    blocks_per_item = kv_heads * launch.tiles.parts
    capacity = most_parts(launch.chip, blocks_per_item)
    work, merges = work_lists(batch, tokens, group, launch.tiles, capacity, window)
    table = batch.page_table, paged.table_width(batch)
    out, parts, log_totals = call(
        _prefill_attention,
        paged.pipelined(launch),
        (len(work) * blocks_per_item,),
        [q, *paged.page_arrays(pages), *table, work, batch.ahead],
        [like(q), *merge.part_types(q, capacity, launch.tiles.rows)],
        KV_HEADS=kv_heads,
        GROUP=group,
        WINDOW=window,
        SLICES=launch.tiles.parts,
        **flash.constants(head_dim, scale, launch.tiles),
    )
    return merge.merge_parts(out, parts, log_totals, merges, launch)
