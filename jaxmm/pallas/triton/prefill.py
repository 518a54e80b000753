"""Causal flash attention over pages, for the prefill chunks of a ragged batch.

Grid: one block per KV head and item of the work list, the longest items first. An item is
`tiles.rows` rows of one request, where a row is one token's query for one head of the group, so a
key is loaded once for the whole group and no row is wasted whatever the group's size. A block walks
`tiles.columns` keys at a time, and masks only the tiles that reach past its first token.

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
from jaxmm.ops.kernel import Chip, Launch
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
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    item_ptr = work_ptr + tl.program_id(0) // KV_HEADS * _WORK_COLUMNS
    request, low, high, part = paged.read_item(item_ptr)
    if low >= high:
        return
    first = tl.load(item_ptr + 4)
    stop = tl.load(item_ptr + 5)
    shift = tl.load(item_ptr + 6)
    kv_head = tl.program_id(0) % KV_HEADS
    rows = first + tl.arange(0, ROWS)[:, None]
    tokens = rows // GROUP
    at = ((tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP) * (BODY + TAIL)
    q = flash.load_heads(q_ptr + at, rows < stop, BODY, TAIL)

    table = table_ptr + request * tl.load(table_width_ptr)
    masked_from = tl.minimum((first // GROUP + shift) // KEYS * KEYS, high)
    softmax = flash.start(ROWS, BODY, TAIL)
    softmax = paged.fold_pages(
        softmax, q, pages_ptr, kv_scales_ptr, table, kv_head, low, masked_from, None,
        KV_HEADS, SCALE, BODY, TAIL, KEYS,
    )  # fmt: skip
    softmax = paged.fold_pages(
        softmax, q, pages_ptr, kv_scales_ptr, table, kv_head, masked_from, high, tokens + shift,
        KV_HEADS, SCALE, BODY, TAIL, KEYS,
    )  # fmt: skip
    softmax = paged.scale_values(softmax, kv_scales_ptr)

    if part < 0:
        flash.store_heads(out_ptr + at, softmax, rows < stop, BODY, TAIL)
    else:
        places = (part * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)[:, None]
        merge.store_part(parts_ptr, log_totals_ptr, places, softmax, rows < stop, BODY, TAIL)


def most_parts(chip: Chip, kv_heads: int) -> int:
    """Enough to give each SM a block."""
    return max(1, chip.sms // kv_heads)


def work_lists(
    batch: PagedBatch, tokens: int, group: int, rows: int, capacity: int
) -> tuple[Array, Array]:
    """Items of (request, first key, stop key, part or -1, first row, stop row, shift), and merges.

    Token t sees `t + shift` keys.
    """
    if rows > (_MIN_PART_PAGES - 1) * PAGE:
        raise ValueError("A tile's first row must see the first key of its last part.")
    requests = len(batch.kv_lengths)
    starts = batch.query_starts[:-1]
    ends = batch.query_starts[1:]
    is_chunk = jnp.arange(requests) >= batch.num_decodes
    counts = jnp.where(is_chunk, ((ends - starts) * group + rows - 1) // rows, 0)
    tiles = most_tiles(tokens * group, min(requests, tokens), rows)

    request, number, used = number_items(counts, tiles)
    first = starts[request] * group + number * rows
    stop = jnp.minimum(first + rows, ends[request] * group)
    shift = (batch.kv_lengths - ends + 1)[request]
    keys = jnp.where(used, (stop - 1) // group + shift, 0)
    tile, low, high, part, merges = merge.split_keys(keys, first, stop, capacity, _MIN_PART_PAGES)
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
    capacity = most_parts(launch.chip, kv_heads)
    work, merges = work_lists(batch, tokens, group, launch.tiles.rows, capacity)
    out, parts, log_totals = call(
        _prefill_attention,
        paged.pipelined(launch),
        (len(work) * kv_heads,),
        [q, *paged.page_arrays(pages), batch.page_table, paged.table_width(batch), work],
        [like(q), *merge.part_types(q, capacity, launch.tiles.rows)],
        KV_HEADS=kv_heads,
        GROUP=group,
        **flash.constants(head_dim, scale, launch.tiles),
    )
    return merge.merge_parts(out, parts, log_totals, merges, launch)
