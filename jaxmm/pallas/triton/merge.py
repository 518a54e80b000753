"""Attention over keys that are split among blocks: the cutting, and the merge of the parts.

A *run* is some rows against all the keys that they see. A row is one token's query for one head of
a group, and row r is head `r % group` of token `r // group`. A run that is cut writes a float32
result and a log total for each part.

Grid of the merge: one block per run that was cut, KV head and row.

Barriers: none. Each part has one writer, and the merge is a later launch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.common.units import PAGE
from jaxmm.ops.kernel import HELPER_SCOPE, Launch, Tiles
from jaxmm.pallas.triton import flash, paged
from jaxmm.pallas.triton.call import call
from jaxmm.pallas.triton.ragged import number_items


class KeyParts(NamedTuple):
    """The first four have an entry for each item of work. One that is not in use has no keys."""

    run: Array
    low: Array  # its first key, a whole number of pages after its run's
    high: Array
    part: Array  # where its results go, or -1 if it is the whole run
    merges: Array  # a work list of (first row, stop row, first part, stop part)


def split_keys(
    keys: Array,
    first_rows: Array,
    stop_rows: Array,
    capacity: int,
    least_pages: int,
    skipped: Array | None = None,
) -> KeyParts:
    """Cuts runs of so many `keys` into at most `capacity` parts in all.

    No part has any of the first `skipped` keys of its run, which lie before its window.
    """
    if skipped is not None:
        rest = split_keys(keys - skipped, first_rows, stop_rows, capacity, least_pages)
        return rest._replace(low=rest.low + skipped[rest.run], high=rest.high + skipped[rest.run])
    pages = (keys + PAGE - 1) // PAGE
    counts = _part_counts(pages, capacity, least_pages)
    parts = jnp.where(counts > 1, counts, 0)
    stop_parts = jnp.cumsum(parts)
    first_parts = stop_parts - parts
    run, number, used = number_items(counts, capacity + len(keys) - 1)

    def first_key(offset: int) -> Array:
        """The first key of the item that lies `offset` items later in the same run."""
        return (number + offset) * pages[run] // jnp.maximum(counts[run], 1) * PAGE

    low = jnp.where(used, first_key(0), 0)
    high = jnp.where(used, jnp.minimum(first_key(1), keys[run]), 0)
    part = jnp.where(used & (parts[run] > 0), first_parts[run] + number, -1)
    merges = paged.longest_first(parts, first_rows, stop_rows, first_parts, stop_parts)
    return KeyParts(run, low, high, part, merges[: capacity // 2])  # each has at least two parts


def _part_counts(lengths: Array, capacity: int, least: int) -> Array:
    """Shares `capacity` parts among runs by their lengths. No part that is cut is under `least`.

    A run with any length gets at least one, so runs that fill the card by themselves stay whole.
    """
    by_share = lengths * capacity // jnp.maximum(lengths.sum(), 1)
    counts = jnp.maximum(jnp.minimum(by_share, lengths // least), 1)
    return jnp.where(lengths > 0, counts, 0)


def part_types(q: Array, capacity: int, rows: int) -> list[ShapeDtypeStruct]:
    """The parts' results, and log2 of each one's sum of exponentials. A run has at most `rows`."""
    _, kv_heads, _, head_dim = q.shape
    return [
        ShapeDtypeStruct((capacity, kv_heads, rows, head_dim), jnp.float32),
        ShapeDtypeStruct((capacity, kv_heads, rows), jnp.float32),
    ]


@triton.jit
def store_part(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    places: tl.tensor,  # of each row among the log totals
    softmax: tl.tuple,
    real: tl.tensor,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    column: tl.tensor = 0,  # where the softmax's slice of a head starts
) -> None:
    """Every real row must have seen a key, or been through `flash.allow_empty_rows`."""
    SLICE: tl.constexpr = softmax[2].shape[1]
    starts = parts_ptr + places * (BODY + TAIL)
    flash.store_heads(starts + column, softmax, real, SLICE, TAIL)
    if SLICE < BODY:  # every slice has the same totals; a branch here would spill registers
        real = tl.where(column == 0, real, False)
    tl.store(log_totals_ptr + places, (softmax[0] + tl.log2(softmax[1]))[:, None], real)


@triton.jit
def _merge_parts(
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    merges_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    first_row, stop_row, first, stop = paged.read_item(merges_ptr + tl.program_id(1) * 4)
    kv_head = tl.program_id(0) // ROWS
    row = first_row + tl.program_id(0) % ROWS
    if (first >= stop) | (row >= stop_row):
        return
    columns = tl.arange(0, triton.next_power_of_2(HEAD))
    row_max, total, out = -float("inf"), 0.0, tl.zeros(columns.shape, tl.float32)  # a softmax
    for at in range(first, stop, PARTS):
        parts = at + tl.arange(0, PARTS)
        places = parts * KV_HEADS * ROWS + tl.program_id(0)
        real = parts < stop
        log_totals = tl.load(log_totals_ptr + places, real, other=-float("inf"))
        inside = real[:, None] & (columns[None, :] < HEAD)
        values = tl.load(parts_ptr + places[:, None] * HEAD + columns[None, :], inside, other=0.0)
        new_max = tl.maximum(row_max, tl.max(log_totals, 0))
        weights = tl.exp2(log_totals - new_max)
        decay = tl.exp2(row_max - new_max)
        out = out * decay + tl.sum(weights[:, None] * values, 0)
        total = total * decay + tl.sum(weights, 0)
        row_max = new_max
    head = ((row // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    tl.store(out_ptr + head * HEAD + columns, out / total, columns < HEAD)


def merge_parts(
    out: Array, parts: Array, log_totals: Array, merges: Array, launch: Launch
) -> Array:
    """`out`, with the results of the runs that were cut."""
    if len(merges) == 0:
        return out
    _, kv_heads, rows, head_dim = parts.shape
    with jax.named_scope(HELPER_SCOPE):
        (out,) = call(
            _merge_parts,
            launch._replace(tiles=Tiles(warps=4, stages=1)),
            (kv_heads * rows, len(merges)),
            [out, parts, log_totals, merges],
            [],
            in_place=0,
            KV_HEADS=kv_heads,
            GROUP=out.shape[2],
            ROWS=rows,
            HEAD=head_dim,
            PARTS=32,
        )
    return out
