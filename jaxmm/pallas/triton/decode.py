"""Attention over pages for decodes, which memory bandwidth bounds.

Grid: one block per KV head and item of the work list, the longest items first. An item is a run of
one request's pages. Its `tiles.rows` rows hold the group's queries, so a page is read once, and it
walks `tiles.columns` keys at a time. The queries of drafts are more rows, which see more keys. If
they outgrow a tile, neighbouring blocks take a tile of them each, and meet in the L2 cache. With a
window, a request's first item starts at the tile of keys where its window does.

Each request gets a share of the blocks that the card holds at once, in proportion to its real
length. One with a single item writes its result itself, as do all in an even batch that fills the
card. The others write parts, which merge.py weighs together.

Barriers: none. Each result and each part has one writer.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from jaxmm.common.units import PAGE, cdiv
from jaxmm.ops.kernel import Chip, Launch, Load, Site, Tiles
from jaxmm.ops.layout import Fp8Pages, PagedBatch
from jaxmm.ops.work import bytes_before_window
from jaxmm.pallas.triton import attention_tiles, flash, merge, paged
from jaxmm.pallas.triton.call import call, like

_MIN_PART_PAGES = 2  # a shorter part would not repay its prologue and its share of the merge
_MAX_BLOCKS_PER_SM = 4


@triton.jit
def _decode_attention(
    q_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_width_ptr: tl.tensor,
    work_ptr: tl.tensor,
    lengths_ptr: tl.tensor,  # None unless there are drafts or a window
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DRAFTS: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    ROW_TILES: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    block = tl.program_id(0) // ROW_TILES
    request, low, high, part = paged.read_item(work_ptr + block // KV_HEADS * 4)
    if low >= high:
        return
    kv_head = block % KV_HEADS
    members = tl.arange(0, ROWS)[:, None]
    if ROW_TILES > 1:
        members += tl.program_id(0) % ROW_TILES * ROWS
    heads = kv_head * GROUP + members
    real = members < GROUP
    at = (request * KV_HEADS * GROUP + heads) * (BODY + TAIL)
    q = flash.load_heads(q_ptr + at, real, BODY, TAIL)

    limits = high
    later_tokens = 0
    if DRAFTS > 0:
        later_tokens = DRAFTS - members // (GROUP // (1 + DRAFTS))
        limits = tl.minimum(high, tl.load(lengths_ptr + request) - later_tokens)
        limits = tl.maximum(limits, low + 1)  # even a row that goes unused must see a key
    firsts = tl.load(lengths_ptr + request) - later_tokens - WINDOW if WINDOW > 0 else None

    table = table_ptr + request * tl.load(table_width_ptr)
    # Every tile is masked: that hides behind the loads, and a second loop would stall them.
    softmax = paged.fold_pages(
        flash.start(ROWS, BODY, TAIL), q, pages_ptr, kv_scales_ptr, table, kv_head,
        low, high, limits, KV_HEADS, SCALE, BODY, TAIL, KEYS, firsts,
    )  # fmt: skip
    softmax = paged.scale_values(softmax, kv_scales_ptr)

    if part < 0:
        flash.store_heads(out_ptr + at, softmax, real, BODY, TAIL)
    else:
        places = part * KV_HEADS * GROUP + heads
        merge.store_part(parts_ptr, log_totals_ptr, places, softmax, real, BODY, TAIL)


def work_lists(
    batch: PagedBatch, group: int, capacity: int, reach: int = 0, columns: int = PAGE
) -> tuple[Array, Array]:
    """Items of (request, first key, stop key, part or -1), and the merges of their parts.

    With a `reach`, they cover only the tiles of `columns` keys that hold a request's last so many.
    """
    requests = jnp.arange(len(batch.kv_lengths), dtype=jnp.int32)
    lengths = jnp.where(requests < batch.num_decodes, batch.kv_lengths, 0)
    skipped = paged.window_start(lengths, reach, columns) if reach else None
    first_rows = requests * group
    request, low, high, part, merges = merge.split_keys(
        lengths, first_rows, first_rows + group, capacity, _MIN_PART_PAGES, skipped
    )
    return paged.longest_first(high - low, request, low, high, part), merges


def _capacity(q: Array, batch: PagedBatch, launch: Launch) -> int:
    """How many items the card runs at once, or the batch could ever be cut into."""
    chip = launch.chip
    _, kv_heads, group, head_dim = q.shape
    per_sm = attention_tiles.blocks_per_sm(head_dim, q.dtype, launch.tiles, chip)
    blocks = chip.sms * min(per_sm, _MAX_BLOCKS_PER_SM)
    items = blocks // (kv_heads * cdiv(group, launch.tiles.rows))
    return max(1, min(items, batch.page_table.size // _MIN_PART_PAGES))


@partial(jax.jit, static_argnames=("scale", "window", "drafts", "launch"))
def decode_attention(
    q: Array,
    pages: Array | Fp8Pages,
    batch: PagedBatch,
    into: Array | None = None,
    *,
    scale: float,
    window: int = 0,
    drafts: int = 0,
    launch: Launch,
) -> Array:
    _, kv_heads, group, head_dim = q.shape
    capacity = _capacity(q, batch, launch)
    reach = window + drafts if window else 0
    work, merges = work_lists(batch, group, capacity, reach, launch.tiles.columns)
    inputs = [q, *paged.page_arrays(pages), batch.page_table, paged.table_width(batch), work]
    inputs.append(batch.kv_lengths if drafts or window else None)
    part_types = merge.part_types(q, capacity, group)
    run: Callable[..., list[Array]] = partial(
        call,
        _decode_attention,
        paged.pipelined(launch),
        (len(work) * kv_heads * cdiv(group, launch.tiles.rows),),
        KV_HEADS=kv_heads,
        GROUP=group,
        DRAFTS=drafts,
        WINDOW=window,
        **flash.constants(head_dim, scale, launch.tiles),
    )
    if into is None:
        out, parts, log_totals = run(inputs, [like(q), *part_types])
    else:
        parts, log_totals, out = run([*inputs, into], part_types, in_place=len(inputs))
    return merge.merge_parts(out, parts, log_totals, merges, launch)


def extra_bytes(site: Site, tiles: Tiles, chip: Chip, rows: float, load: Load) -> float:
    """The keys and values that share a tile with the start of a window."""
    return bytes_before_window(site, load, tiles.columns)
