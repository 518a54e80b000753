"""Flash attention within packed segments, for the ViT.

Grid: tiles of `tiles.rows` queries by heads. Neighbouring blocks share a head, and so find its keys
in L2. A block walks `tiles.columns` keys at a time, from the start of its first row's segment to
the end of its last row's. If those are one segment, only its last, partial tile of keys is masked.

Barriers: none. Each row of each head has one writer.
"""

from functools import partial

import jax
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.common.units import cdiv
from jaxmm.ops.kernel import Launch
from jaxmm.ops.layout import Segments
from jaxmm.pallas.triton import flash
from jaxmm.pallas.triton.call import call


@triton.jit
def _vit_attention(
    qkv_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    live_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    SCALE: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * (BODY + TAIL)
    first = tl.program_id(0) * ROWS
    live = tl.load(live_ptr)
    if first >= live:
        return
    head = tl.program_id(1) * (BODY + TAIL)
    rows = first + tl.arange(0, ROWS)[:, None]
    q = flash.load_heads(qkv_ptr + rows.to(tl.int64) * (3 * WIDTH) + head, rows < live, BODY, TAIL)

    low = tl.load(starts_ptr + first)
    high = tl.load(ends_ptr + tl.minimum(first + ROWS, live) - 1)
    one_segment = tl.load(ends_ptr + first) == high
    masked_from = tl.where(one_segment, high - (high - low) % KEYS, low)
    keys = tl.arange(0, KEYS)
    offsets = keys[:, None] * (3 * WIDTH) + WIDTH + head

    softmax = flash.start(ROWS, BODY, TAIL)
    for at in range(low, masked_from, KEYS):
        tile = qkv_ptr + tl.cast(at, tl.int64) * (3 * WIDTH) + offsets
        k = flash.load_heads(tile, None, BODY, TAIL)
        v = flash.load_heads(tile + WIDTH, None, BODY, TAIL)
        softmax = flash.fold(softmax, q, k, v, None, SCALE, TAIL)

    clamped = tl.minimum(first + tl.arange(0, ROWS), live - 1)
    starts = tl.load(starts_ptr + clamped)[:, None]
    ends = tl.load(ends_ptr + clamped)[:, None]
    for at in range(masked_from, high, KEYS):
        tile = qkv_ptr + tl.cast(at, tl.int64) * (3 * WIDTH) + offsets
        real = keys[:, None] < high - at
        k = flash.load_heads(tile, real, BODY, TAIL)
        v = flash.load_heads(tile + WIDTH, real, BODY, TAIL)
        visible = (keys[None, :] >= starts - at) & (keys[None, :] < ends - at)
        softmax = flash.fold(softmax, q, k, v, visible, SCALE, TAIL)

    flash.store_heads(out_ptr + rows.to(tl.int64) * WIDTH + head, softmax, rows < live, BODY, TAIL)


@partial(jax.jit, static_argnames=("scale", "launch"))
def vit_attention(qkv: Array, segments: Segments, *, scale: float, launch: Launch) -> Array:
    rows, _, heads, head_dim = qkv.shape
    (out,) = call(
        _vit_attention,
        launch,
        (cdiv(rows, launch.tiles.rows), heads),
        [qkv, segments.starts, segments.ends, segments.ends[-1:]],
        [ShapeDtypeStruct((rows, heads, head_dim), qkv.dtype)],
        HEADS=heads,
        **flash.constants(head_dim, scale, launch.tiles),
    )
    return out
