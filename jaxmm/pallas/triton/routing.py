"""Chooses each token's experts, and sorts the (token, expert) pairs by expert.

`_choose`. Grid: tiles of `tiles.rows` tokens. A block takes the softmax of their logits, and then
the best expert that is left, once for each choice.

`_sort`. Grid: one block for each expert, and one more for the padding. A block reads all the pairs'
experts twice: to count the pairs that come before its own, and then to place its own.

The tokens of a decode often fit one tile. `_choose_and_sort` then does both in one launch, in which
every block makes the same choices for itself.

Barriers: none. Each pair belongs to one expert, so each result has one writer.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.common.units import cdiv
from jaxmm.ops.kernel import Chip, Launch, Site, Tiles
from jaxmm.ops.layout import Routes
from jaxmm.pallas.triton.call import call

_LOWEST = tl.constexpr(-3e38)  # NaN ranks as this, and a taken expert below it
_LOGITS_A_WARP = 512
_PAIRS_A_TURN = tl.constexpr(2048)
_SORT_TILES = Tiles(warps=8, stages=1)


@triton.jit
def _choices(
    logits_ptr: tl.tensor,
    gains_ptr: tl.tensor,  # or None
    tokens: tl.tensor,  # [ROWS, 1]
    live: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
) -> tl.tuple:
    """Each token's shares and experts, best first. The expert of padding is `EXPERTS`."""
    columns = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
    choices = tl.arange(0, triton.next_power_of_2(CHOSEN))[None, :]
    is_expert = columns < EXPERTS
    logits = tl.load(logits_ptr + tokens * EXPERTS + columns, is_expert & (tokens < live), 0.0)
    keys = tl.where(logits == logits, tl.maximum(logits, _LOWEST), _LOWEST)
    keys = tl.where(is_expert, keys, -float("inf"))
    highest = tl.max(keys, 1)[:, None]
    total = tl.sum(tl.where(is_expert, tl.exp(logits - highest), 0.0), 1)[:, None]

    shares = tl.zeros([tokens.shape[0], choices.shape[1]], tl.float32)
    experts = tl.full(shares.shape, EXPERTS, tl.int32)
    for choice in tl.static_range(CHOSEN):
        best, expert = tl.max(keys, 1, return_indices=True)  # the lower index wins a tie
        keys = tl.where(columns == expert[:, None], -float("inf"), keys)
        shares = tl.where(choices == choice, tl.exp(best[:, None] - highest) / total, shares)
        experts = tl.where((choices == choice) & (tokens < live), expert[:, None], experts)
    if NORMALISED:
        shares /= tl.sum(shares, 1)[:, None]
    if gains_ptr is not None:
        shares *= tl.load(gains_ptr + experts, experts < EXPERTS, other=0.0)
    return shares, experts


@triton.jit
def _place(
    order_ptr: tl.tensor, first: tl.tensor, pairs: tl.tensor, is_own: tl.tensor
) -> tl.tensor:
    """Stores the block's own pairs in order from `first`, and returns where they end."""
    own = is_own.to(tl.int32)
    tl.store(order_ptr + first + tl.cumsum(own, 0) - 1, pairs, is_own)
    return first + tl.sum(own, 0)


@triton.jit
def _choose(
    logits_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    live_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    live = tl.load(live_ptr)
    shares, experts = _choices(logits_ptr, gains_ptr, tokens, live, EXPERTS, CHOSEN, NORMALISED)
    choices = tl.arange(0, shares.shape[1])[None, :]
    pairs = tokens * CHOSEN + choices
    tl.store(shares_ptr + pairs, shares, (choices < CHOSEN) & (tokens < live))
    tl.store(experts_ptr + pairs, experts, (choices < CHOSEN) & (tokens < tl.load(tokens_ptr)))


@triton.jit
def _sort(
    experts_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    order_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
) -> None:
    own = tl.program_id(0)
    count = tl.load(tokens_ptr) * CHOSEN
    turn = tl.arange(0, _PAIRS_A_TURN)
    before = tl.zeros([_PAIRS_A_TURN], tl.int32)
    for at in range(0, count, _PAIRS_A_TURN):
        before += (tl.load(experts_ptr + at + turn, at + turn < count, EXPERTS) < own).to(tl.int32)
    end = tl.sum(before, 0)
    for at in range(0, count, _PAIRS_A_TURN):
        is_own = tl.load(experts_ptr + at + turn, at + turn < count, -1) == own
        end = _place(order_ptr, end, at + turn, is_own)
    tl.store(ends_ptr + own, end, own < EXPERTS)


@triton.jit
def _choose_and_sort(
    logits_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    live_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    order_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    own = tl.program_id(0)
    tokens = tl.arange(0, ROWS)[:, None]
    live = tl.load(live_ptr)
    shares, experts = _choices(logits_ptr, gains_ptr, tokens, live, EXPERTS, CHOSEN, NORMALISED)
    choices = tl.arange(0, shares.shape[1])[None, :]
    pairs = tokens * CHOSEN + choices
    if own == 0:
        tl.store(shares_ptr + pairs, shares, (choices < CHOSEN) & (tokens < live))

    is_own = (experts == own) & (choices < CHOSEN) & (tokens < tl.load(tokens_ptr))
    first = tl.sum((experts < own).to(tl.int32))
    end = _place(order_ptr, first, tl.ravel(pairs), tl.ravel(is_own))
    tl.store(ends_ptr + own, end, own < EXPERTS)


@partial(jax.jit, static_argnames=("chosen", "normalised", "launch"))
def route(
    logits: Array,
    live: Array,
    gains: Array | None = None,
    *,
    chosen: int,
    normalised: bool,
    launch: Launch,
) -> tuple[Array, Routes]:
    tokens, experts = logits.shape
    token_count = jnp.full(1, tokens, jnp.int32)  # as data, so that all buckets share a kernel
    shares_type = ShapeDtypeStruct((tokens, chosen), jnp.float32)
    pairs_type = ShapeDtypeStruct((tokens * chosen,), jnp.int32)
    routes_types = [ShapeDtypeStruct((experts,), jnp.int32), pairs_type]
    rows = launch.tiles.rows
    counts: dict[str, Any] = {"EXPERTS": experts, "CHOSEN": chosen}
    choosing = counts | {"NORMALISED": normalised, "ROWS": rows}
    inputs = [logits, gains, token_count, live]
    if tokens <= rows:
        outputs = [shares_type, *routes_types]
        shares, ends, order = call(
            _choose_and_sort, launch, (experts + 1,), inputs, outputs, **choosing
        )
        return shares, Routes(order, ends)
    grid = (cdiv(tokens, rows),)
    shares, of_pairs = call(_choose, launch, grid, inputs, [shares_type, pairs_type], **choosing)
    sorting = launch._replace(tiles=_SORT_TILES)
    ends, order = call(
        _sort, sorting, (experts + 1,), [of_pairs, token_count], routes_types, **counts
    )
    return shares, Routes(order, ends)


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    """A tile has the tokens of the second decode bucket, and a warp takes whole tokens."""
    rows = 8
    warps = min(rows, max(1, rows * triton.next_power_of_2(site.width) // _LOGITS_A_WARP))
    return list(dict.fromkeys(Tiles(rows=rows, warps=count, stages=1) for count in (rows, warps)))
