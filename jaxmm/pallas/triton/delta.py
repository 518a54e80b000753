"""The gated delta rule for decodes. `ops/delta.py` gives the mathematics and the layouts.

Grid: requests by value heads by tiles of `tiles.columns` of a value. A block reads its part
of the state once, updates it and writes it back. With drafts it goes through each request's
tokens in registers, and writes the state only as it is after the last one that is kept.

Barriers: none. No two requests share a slot, and the columns of a state are independent, so no
block reads what another of its kernel writes.
"""

from functools import partial
from typing import Any

import jax
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.ops import layout
from jaxmm.ops.kernel import Chip, Launch, Site, Tiles
from jaxmm.ops.layout import StateBatch
from jaxmm.pallas.triton.call import call

_HEAD_SIZES = (16, 32, 64, 128)  # of keys and of values


@triton.jit
def head_start(
    qkv_ptr: tl.tensor,
    token: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> tl.tuple:
    """Where the query and the value of this block's head start. The key follows the query."""
    key_head = tl.program_id(1) // GROUP
    member = tl.program_id(1) % GROUP
    query = qkv_ptr + (token * (HEADS // GROUP) + key_head) * (2 * KEY + GROUP * VALUE)
    return query, query + 2 * KEY + member * VALUE


@triton.jit
def state_tile(
    state_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """This block's columns of a value, and its pointers into the pool."""
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    entry = tl.load(slots_ptr + tl.program_id(0)).to(tl.int64) * HEADS + tl.program_id(1)
    return columns, state_ptr + (entry * KEY + tl.arange(0, KEY)[:, None]) * VALUE + columns


@triton.jit
def _unit_column(x: tl.tensor) -> tl.tensor:
    EPS: tl.constexpr = layout.UNIT_EPS
    wide = x.to(tl.float32)
    return (wide * tl.rsqrt(tl.sum(wide * wide, 0) + EPS))[:, None]


@triton.jit
def _step(
    state: tl.tensor,
    token: tl.tensor,
    columns: tl.tensor,
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> tl.tensor:
    """Stores one token's result, and returns the state after it."""
    query, value = head_start(qkv_ptr, token, HEADS, GROUP, KEY, VALUE)
    q = _unit_column(tl.load(query + tl.arange(0, KEY))) * KEY**-0.5
    k = _unit_column(tl.load(query + KEY + tl.arange(0, KEY)))
    row = token * HEADS + tl.program_id(1)

    state *= tl.exp(tl.load(gates_ptr + 2 * row))
    error = tl.load(value + columns).to(tl.float32) - tl.sum(k * state, 0)[None, :]
    state += k * (tl.load(gates_ptr + 2 * row + 1) * error)
    tl.store(out_ptr + row * VALUE + columns, tl.sum(q * state, 0)[None, :])
    return state


@triton.jit
def _decode(
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    state_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    decodes_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    if token >= tl.load(decodes_ptr):
        return
    columns, states = state_tile(state_ptr, slots_ptr, HEADS, KEY, VALUE, COLUMNS)
    state = tl.load(states)
    state = _step(state, token, columns, qkv_ptr, gates_ptr, out_ptr, HEADS, GROUP, KEY, VALUE)
    tl.store(states, state)


@triton.jit
def _verify(
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    state_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    start = tl.load(starts_ptr + request)
    end = tl.load(starts_ptr + request + 1)
    if start == end:
        return
    last_kept = start + tl.load(kept_ptr + request) - 1
    columns, states = state_tile(state_ptr, slots_ptr, HEADS, KEY, VALUE, COLUMNS)
    state = tl.load(states)
    for token in range(start, end):
        state = _step(state, token, columns, qkv_ptr, gates_ptr, out_ptr, HEADS, GROUP, KEY, VALUE)
        if token == last_kept:
            tl.store(states, state)


def sizes(state: Array) -> dict[str, Any]:
    _, key_heads, group, key_dim, value_dim = state.shape
    return {"HEADS": key_heads * group, "GROUP": group, "KEY": key_dim, "VALUE": value_dim}


def result_type(qkv: Array, state: Array) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((len(qkv), *state.shape[1:3], state.shape[-1]), qkv.dtype)


def _update(kernel: Any, launch: Launch, inputs: list[Array], requests: int) -> tuple[Array, Array]:
    """Launches a kernel that updates the state in `inputs`, and gives a result for each token."""
    qkv, _, state, *_ = inputs
    constants = sizes(state)
    columns = min(launch.tiles.columns, constants["VALUE"])
    grid = requests, constants["HEADS"], constants["VALUE"] // columns
    results = [result_type(qkv, state)]
    out, state = call(kernel, launch, grid, inputs, results, 2, **constants, COLUMNS=columns)
    return out, state


@partial(jax.jit, static_argnames="launch")
def delta_decode(
    qkv: Array, gates: Array, state: Array, batch: StateBatch, *, launch: Launch
) -> tuple[Array, Array]:
    inputs = [qkv, gates, state, batch.slots, batch.num_decodes]
    return _update(_decode, launch, inputs, requests=len(qkv))


@partial(jax.jit, static_argnames="launch")
def delta_verify(
    qkv: Array, gates: Array, state: Array, batch: StateBatch, kept: Array, *, launch: Launch
) -> tuple[Array, Array]:
    inputs = [qkv, gates, state, batch.query_starts, batch.slots, kept]
    return _update(_verify, launch, inputs, requests=len(batch.slots))


def serves(site: Site) -> bool:
    return site.width in _HEAD_SIZES and site.outputs in _HEAD_SIZES


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    if not serves(site):
        return []
    return [Tiles(0, 32, 4, 1), Tiles(0, 64, 4, 1), Tiles(0, 128, 8, 1)]
