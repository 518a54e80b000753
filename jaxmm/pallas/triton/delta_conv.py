"""The convolution and the gates before the delta rule, in a step of decodes alone.

Grid: requests by key heads. A block reads its head's last inputs from the pool, and writes them
back with the new one in place of the oldest.

Barriers: one, between the block's reads of the pool and its writes. No two requests share a slot.
"""

from functools import partial

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.ops.delta import ConvWeights
from jaxmm.ops.kernel import Chip, Launch, Site, Tiles
from jaxmm.ops.layout import StateBatch
from jaxmm.pallas.triton.call import call, like


@triton.jit
def _store_gates(
    raw_ptr: tl.tensor, rates_ptr: tl.tensor, gates_ptr: tl.tensor, GROUP: tl.constexpr
) -> None:
    """The pointers are to one key head's part of each array."""
    members = tl.arange(0, triton.next_power_of_2(GROUP))
    inside = members < GROUP
    a = tl.load(raw_ptr + members, inside).to(tl.float32)
    a += tl.load(rates_ptr + GROUP + members, inside)
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    g = -tl.exp(tl.load(rates_ptr + members, inside)) * softplus
    beta = tl.sigmoid(tl.load(raw_ptr + GROUP + members, inside).to(tl.float32))
    tl.store(gates_ptr + 2 * members, g, inside)
    tl.store(gates_ptr + 2 * members + 1, beta, inside)


@triton.jit
def _delta_conv(
    x_ptr: tl.tensor,
    raw_gates_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    decodes_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    if token >= tl.load(decodes_ptr):
        return
    head = tl.program_id(1)
    row = token * HEADS + head
    taps = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    channels = tl.arange(0, triton.next_power_of_2(CHANNELS))[None, :]
    inside = channels < CHANNELS
    slot = tl.load(slots_ptr + token).to(tl.int64)
    entry = pool_ptr + ((slot * (TAPS - 1) + taps) * HEADS + head) * CHANNELS + channels

    earlier = tl.load(entry, inside & (taps < TAPS - 1), other=0.0)
    now = tl.load(x_ptr + row * CHANNELS + channels, inside, other=0.0)
    window = tl.where(taps == TAPS - 1, now, earlier)
    at = (head * TAPS + taps) * CHANNELS + channels
    weights = tl.load(taps_ptr + at, inside & (taps < TAPS), other=0.0)
    total = tl.sum(window.to(tl.float32) * weights.to(tl.float32), 0)[None, :]
    tl.store(qkv_ptr + row * CHANNELS + channels, total * tl.sigmoid(total), inside)

    tl.debug_barrier()
    tl.store(entry - HEADS * CHANNELS, window, inside & (taps > 0) & (taps < TAPS))
    first = 2 * GROUP * row
    _store_gates(raw_gates_ptr + first, rates_ptr + 2 * GROUP * head, gates_ptr + first, GROUP)


@partial(jax.jit, static_argnames="launch")
def delta_conv(
    x: Array,
    raw_gates: Array,
    pool: Array,
    weights: ConvWeights,
    batch: StateBatch,
    *,
    launch: Launch,
) -> tuple[Array, Array, Array]:
    requests, heads, _, group = raw_gates.shape
    qkv, gates, pool = call(
        _delta_conv,
        launch,
        (requests, heads),
        [x, raw_gates, pool, *weights, batch.slots, batch.num_decodes],
        [like(x), ShapeDtypeStruct((requests, heads, group, 2), jnp.float32)],
        in_place=2,
        HEADS=heads,
        GROUP=group,
        TAPS=weights.taps.shape[1],
        CHANNELS=x.shape[-1],
    )
    return qkv, gates, pool


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    return [Tiles(warps=warps, stages=1) for warps in (2, 4)]
