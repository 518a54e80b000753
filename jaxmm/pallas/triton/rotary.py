"""The rotary embedding, fused with the QK-norm before it and the KV write after it.

Grid: tokens by tiles of `tiles.rows` of a token's heads, be they queries, keys or values. A head is
read in three pieces: the two halves that rotate, and the rest. A padding token's blocks return at
once. Where keys also give the values, a value's row of the tile reads its key.

Barriers: none. No two tokens share a slot, so no two blocks write the same address.
"""

from functools import partial

import jax
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.common import units
from jaxmm.ops.kernel import Chip, Launch, Site, Tiles
from jaxmm.pallas.triton import narrow
from jaxmm.pallas.triton.call import call


@triton.jit
def _load(starts: tl.tensor, real: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`SIZE` elements from each pointer, in float32 and padded with zeros to a power of two."""
    columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    return tl.load(starts + columns, real & (columns < SIZE), other=0.0).to(tl.float32)


@triton.jit
def _store(
    starts: tl.tensor, pieces: tl.tuple, real: tl.tensor, HALF: tl.constexpr, REST: tl.constexpr
) -> None:
    for i in tl.static_range(3 if REST > 0 else 2):
        columns = tl.arange(0, pieces[i].shape[1])[None, :]
        pointers = starts + i * HALF + columns
        tl.store(pointers, pieces[i], real & (columns < (HALF if i < 2 else REST)))


@triton.jit
def _rotary_kv_write(
    qkv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    pages_ptr: tl.tensor,  # None for queries alone
    slots_ptr: tl.tensor,
    norm_ptr: tl.tensor,  # or None
    kv_scales_ptr: tl.tensor,  # None unless the pages hold FP8 codes
    q_ptr: tl.tensor,
    EPS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_MEMBERS: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    HEAD: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    PAGE: tl.constexpr = units.PAGE
    MEMBERS: tl.constexpr = GROUP + 2 if KV_MEMBERS else GROUP  # of the results
    HEADS: tl.constexpr = KV_HEADS * MEMBERS
    REST: tl.constexpr = HEAD - 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    if slot < 0:
        return
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    real = heads < HEADS
    kv_head = heads // MEMBERS
    member = heads % MEMBERS
    is_query = member < GROUP
    is_value = member > GROUP

    if KV_MEMBERS == 1:
        source_row = (token * KV_HEADS + kv_head) * (GROUP + 1) + tl.minimum(member, GROUP)
    else:
        source_row = token * HEADS + heads
    source = qkv_ptr + source_row * HEAD
    a = _load(source, real, HALF)
    b = _load(source + HALF, real, HALF)
    rest = _load(source + 2 * HALF, real, REST) if REST > 0 else b
    cos = _load(cos_ptr + token * HALF, True, HALF)
    sin = _load(sin_ptr + token * HALF, True, HALF)

    if norm_ptr is not None or NORM_VALUES:
        squares = tl.sum(a * a + b * b, 1)
        if REST > 0:
            squares += tl.sum(rest * rest, 1)
        scale = tl.rsqrt(squares / HEAD + EPS)[:, None]
    if NORM_VALUES:
        value_scale = tl.where(is_value, scale, 1.0)
        a *= value_scale
        b *= value_scale
        rest *= value_scale
    if norm_ptr is not None:
        weights = norm_ptr + (member >= GROUP).to(tl.int32) * HEAD  # row 0 for queries, else row 1
        a = tl.where(is_value, a, a * scale * _load(weights, real, HALF))
        b = tl.where(is_value, b, b * scale * _load(weights + HALF, real, HALF))
        if REST > 0:
            rest = tl.where(is_value, rest, rest * scale * _load(weights + 2 * HALF, real, REST))

    pieces = (
        tl.where(is_value, a, a * cos - b * sin),
        tl.where(is_value, b, b * cos + a * sin),
        rest,
    )
    # Two masked stores, since choosing between the pointers would hide their alignment from Triton.
    q_row = (token * KV_HEADS + kv_head) * GROUP + member
    _store(q_ptr + q_row * HEAD, pieces, real & is_query, HALF, REST)
    page_row = ((slot // PAGE * 2 + member - GROUP) * KV_HEADS + kv_head) * PAGE + slot % PAGE
    if kv_scales_ptr is not None:
        kv_scale = tl.load(kv_scales_ptr + is_value.to(tl.int32))
        pieces = [narrow.to_fp8(piece / kv_scale) for piece in pieces]  # type: ignore[assignment]
    if pages_ptr is not None:
        _store(pages_ptr + page_row * HEAD, pieces, real & ~is_query, HALF, REST)


@partial(jax.jit, static_argnames=("eps", "kv_members", "norm_values", "launch"))
def rotary_kv_write(
    qkv: Array,
    cos: Array,
    sin: Array,
    pages: Array | None,
    slots: Array,
    qk_norm: Array | None,
    kv_scales: Array | None = None,
    *,
    eps: float,
    kv_members: int = 2,
    norm_values: bool = False,
    launch: Launch,
) -> tuple[Array, Array | None]:
    tokens, kv_heads, members, head_dim = qkv.shape
    group = members - kv_members
    results = kv_heads * (group + 2 if kv_members else group)
    q, *written = call(
        _rotary_kv_write,
        launch,
        (tokens, units.cdiv(results, launch.tiles.rows)),
        [qkv, cos, sin, pages, slots, qk_norm, kv_scales],
        [ShapeDtypeStruct((tokens, kv_heads, group, head_dim), qkv.dtype)],
        in_place=3 if kv_members else None,
        EPS=eps,
        KV_HEADS=kv_heads,
        GROUP=group,
        KV_MEMBERS=kv_members,
        NORM_VALUES=norm_values,
        HEAD=head_dim,
        HALF=cos.shape[-1],
        ROWS=launch.tiles.rows,
    )
    return q, written[0] if written else None


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    rows = 16 if site.width <= 64 else 8  # 16 bytes of each half of a head for every thread
    if site.width > 256:
        rows = 4  # or a thread's share would crowd its registers
    return [Tiles(rows, 0, 2, 1), Tiles(rows, 0, 1, 1), Tiles(2 * rows, 0, 4, 1)]
