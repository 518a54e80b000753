"""The three attentions: each one's contract and XLA reference.

The references fold one block of keys at a time into a running softmax. Their memory is therefore
linear in length, and their loops stop at the real lengths, not at the bucket's.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.common.units import PAGE
from jaxmm.ops import fp8
from jaxmm.ops.layout import Fp8Pages, PagedBatch, Segments

_VIT_TILE = 512
# Up to this many rows, all scores are computed at once, which halves a CPU's time for a tile.
_VIT_ONE_PASS_ROWS = 1100
_PREFILL_ROWS = 64
_MASKED = -1e30  # finite, so that a row with no key yet subtracts to 0 and not to NaN

# Block number -> keys and values `[..., keys, head_dim]`, and a mask `[..., queries, keys]`.
type _Blocks = Callable[[Array], tuple[Array, Array, Array]]


def _einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=jnp.float32)


def _attend(q: Array, blocks: _Blocks, stop: Array, scale: float, first: Array | int = 0) -> Array:
    """Attention of `q[..., queries, head_dim]` over the blocks from `first` up to `stop`."""

    def fold(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, row_max, total = carry
        k, v, visible = blocks(i)
        scores = jnp.where(visible, _einsum("...qd,...kd->...qk", q, k) * scale, _MASKED)
        new_max = jnp.maximum(row_max, scores.max(axis=-1, keepdims=True))
        weights = jnp.where(visible, jnp.exp(scores - new_max), 0)
        decay = jnp.exp(row_max - new_max)
        out = out * decay + _einsum("...qk,...kd->...qd", weights.astype(v.dtype), v)
        return out, new_max, total * decay + weights.sum(axis=-1, keepdims=True)

    zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    start = jnp.zeros(q.shape, jnp.float32), zeros + _MASKED, zeros
    out, _, total = lax.fori_loop(first, stop, fold, start)
    return (out / jnp.maximum(total, 1e-30)).astype(q.dtype)


def _paged_block(
    pages: Array | Fp8Pages, table: Array, length: Array, i: Array
) -> tuple[Array, Array, Array]:
    """Page i of one request: keys and values `[kv_heads, PAGE, head_dim]`, and their positions."""
    page = jnp.take(table, i, mode="clip")
    if isinstance(pages, Fp8Pages):
        codes = jnp.take(pages.codes, page, axis=0, mode="clip")
        k, v = fp8.widen(codes) * pages.scales[:, None, None, None]
    else:
        k, v = jnp.take(pages, page, axis=0, mode="clip")
    positions = i * PAGE + jnp.arange(PAGE)
    # Stale values may be NaN, which a weight of zero would not remove.
    return k, jnp.where(positions[:, None] < length, v, 0), positions


def _sees(keys: Array, own: Array, window: int, ahead: Array | int = 0) -> Array:
    """Whether the queries at the positions `own` see the keys at the positions `keys`."""
    visible = keys <= own + ahead
    return visible & (keys > own - window) if window else visible


def _block_count(length: Array, block_size: int = PAGE) -> Array:
    return -(-length // block_size)


def _attend_at_once(qkv: Array, segments: Segments, scale: float) -> Array:
    keys = jnp.arange(len(qkv))
    q, k, v = jnp.where(keys[:, None] < segments.ends[-1], qkv.transpose(1, 2, 0, 3), 0)
    visible = (keys >= segments.starts[:, None]) & (keys < segments.ends[:, None])
    bias = jnp.where(visible, 0, _MASKED)
    q, k, v, bias = (x.astype(jnp.float32) for x in (q, k, v, bias))
    # Behind the barrier, XLA's CPU back end runs the products and the softmax as one.
    q, k, v, bias = lax.optimization_barrier([q * scale, k, v, bias])
    weights = jax.nn.softmax(_einsum("hqd,hkd->hqk", q, k) + bias)
    return _einsum("hqk,hkd->hqd", weights, v).swapaxes(0, 1).astype(qkv.dtype)


@partial(jax.jit, static_argnames="scale")
def vit_attention(qkv: Array, segments: Segments, *, scale: float) -> Array:
    """Attention within packed segments, from `qkv[rows, 3, heads, head_dim]`.

    Returns `[rows, heads, head_dim]`. Padding rows may hold NaN, and their results are undefined.
    """
    rows = len(qkv)
    if rows <= _VIT_ONE_PASS_ROWS:
        return _attend_at_once(qkv, segments, scale)
    tile = _VIT_TILE
    q, k, v = qkv.transpose(1, 2, 0, 3)

    def one_tile(t: Array, out: Array) -> Array:
        first = jnp.minimum(t * tile, rows - tile)
        starts, ends = (lax.dynamic_slice_in_dim(x, first, tile)[:, None] for x in segments)
        low = starts[0, 0]
        high = ends[-1, 0]

        def blocks(i: Array) -> tuple[Array, Array, Array]:
            # The last block slides back to stay inside the array, over keys already seen.
            first_unseen = low + i * tile
            at = jnp.minimum(first_unseen, rows - tile)
            keys = at + jnp.arange(tile)
            k_block, v_block = (lax.dynamic_slice_in_dim(x, at, tile, 1) for x in (k, v))
            visible = (keys >= jnp.maximum(starts, first_unseen)) & (keys < ends)
            return k_block, jnp.where(keys[:, None] < high, v_block, 0), visible

        queries = lax.dynamic_slice_in_dim(q, first, tile, 1)
        result = _attend(queries, blocks, _block_count(high - low, tile), scale)
        return lax.dynamic_update_slice_in_dim(out, result.swapaxes(0, 1), first, 0)

    tiles = _block_count(segments.ends[-1], tile)
    return lax.fori_loop(0, tiles, one_tile, jnp.zeros_like(qkv[:, 0]))


@partial(jax.jit, static_argnames=("scale", "window"))
def prefill_attention(
    q: Array, pages: Array | Fp8Pages, batch: PagedBatch, *, scale: float, window: int = 0
) -> Array:
    """Attention for the batch's prefill chunks, from `q[tokens, kv_heads, group, head_dim]`.

    Returns the same shape. The results of decodes and of padding are undefined. NaN in one
    request's queries or pages reaches no other request's results.

    The query at position p sees the keys up to `p + batch.ahead`, and with a `window` only those
    after `p - window`. The keys and values that the window hides must be finite.
    """
    tokens, kv_heads, group, head_dim = q.shape
    tile = min(tokens, _PREFILL_ROWS)
    starts = batch.query_starts

    def one_tile(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, out = carry
        request = jnp.sum(starts <= first) - 1
        end = starts[request + 1]
        length = batch.kv_lengths[request]
        stop = jnp.minimum(first + tile, end)
        at = jnp.minimum(first, tokens - tile)
        rows = at + jnp.arange(tile)
        positions = jnp.repeat(length - end + rows, group)[:, None]
        ahead: Array | int = 0
        keys_seen = length - end + stop
        if batch.ahead is not None:
            ahead = jnp.repeat(lax.dynamic_slice_in_dim(batch.ahead, at, tile), group)[:, None]
            keys_seen += batch.ahead[stop - 1]
        first_page = jnp.maximum(length - end + first - window + 1, 0) // PAGE if window else 0

        def blocks(i: Array) -> tuple[Array, Array, Array]:
            k, v, keys = _paged_block(pages, batch.page_table[request], length, i)
            return k, v, _sees(keys, positions, window, ahead)

        queries = lax.dynamic_slice_in_dim(q, at, tile).swapaxes(0, 1)
        queries = queries.reshape(kv_heads, tile * group, head_dim)
        result = _attend(queries, blocks, _block_count(keys_seen), scale, first_page)
        result = result.reshape(kv_heads, tile, group, head_dim).swapaxes(0, 1)
        # Rows past `stop` get a wrong result here, and the right one from a later tile.
        earlier = lax.dynamic_slice_in_dim(out, at, tile)
        result = jnp.where((rows >= first)[:, None, None, None], result, earlier)
        return stop, lax.dynamic_update_slice_in_dim(out, result, at, 0)

    start = batch.num_decodes[0], jnp.zeros_like(q)
    _, out = lax.while_loop(lambda carry: carry[0] < starts[-1], one_tile, start)
    return out


@partial(jax.jit, static_argnames=("scale", "window", "drafts"))
def decode_attention(
    q: Array,
    pages: Array | Fp8Pages,
    batch: PagedBatch,
    into: Array | None = None,
    *,
    scale: float,
    window: int = 0,
    drafts: int = 0,
) -> Array:
    """Attention for the batch's decodes, from `q[requests or more, kv_heads, group, head_dim]`.

    Returns the same shape. From row `num_decodes` on it holds the rows of `into`, in whose memory
    a kernel writes. Without `into`, those rows are undefined.

    With `drafts`, a group has the queries of a request's last `1 + drafts` tokens, one token after
    another. The results of a token that is not in the request's last page are undefined.

    The `window` is as in a prefill. Every page of the table is read, so the caller drops those
    before the window from the table and from the length.
    """
    requests = len(batch.kv_lengths)
    later_tokens = jnp.repeat(jnp.arange(drafts, -1, -1), q.shape[2] // (1 + drafts))
    is_decode = jnp.arange(requests) < batch.num_decodes
    lengths = jnp.where(is_decode, batch.kv_lengths, 0)

    def blocks(i: Array) -> tuple[Array, Array, Array]:
        k, v, keys = jax.vmap(partial(_paged_block, pages, i=i))(batch.page_table, lengths)
        positions = lengths[:, None] - 1 - later_tokens
        return k, v, _sees(keys[:, None], positions[:, :, None], window)[:, None]

    decoded = _attend(q[:requests], blocks, _block_count(lengths.max()), scale)
    if into is not None:
        decoded = jnp.where(is_decode[:, None, None, None], decoded, into[:requests])
    return lax.dynamic_update_slice_in_dim(q if into is None else into, decoded, 0, axis=0)
