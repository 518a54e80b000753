"""The gated delta rule and the convolution before it: their contracts and XLA references.

For each value head, with `k` of unit length and `q` of length `key_dim ** -0.5`, a token does:

    state *= exp(g);  state += outer(k, beta * (v - k @ state));  out = q @ state

qkv: `[tokens, key_heads, 2 * key_dim + group * value_dim]`: a query and a key, neither yet scaled,
    then the values of the key head's group.
gates: float32 `[tokens, key_heads, group, 2]`: g, then beta.
state: float32 `[slots, key_heads, group, key_dim, value_dim]`, updated in place. A fresh request's
    entry may hold NaN.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.ops.layout import CHUNK, UNIT_EPS, StateBatch
from jaxmm.ops.recent import RecentInputs


class ConvWeights(NamedTuple):
    """Those that make the rule's arguments from a layer's projections."""

    taps: Array  # [key_heads, taps, channels], the oldest input's first
    rates: Array  # float32[key_heads, 2, group]: the log of the decay's rate, then its bias


def delta_arguments(
    inputs: RecentInputs, raw_gates: Array, weights: ConvWeights
) -> tuple[Array, Array]:
    """`qkv`, which is SiLU of a depthwise convolution over each request's tokens, and `gates`.

    `raw_gates` is `[tokens, key_heads, 2, group]`. XLA fuses each result into one pass.
    """
    *earlier_taps, own_tap = jnp.unstack(weights.taps.astype(jnp.float32), axis=1)
    total = own_tap * inputs.now
    for number, tap in enumerate(earlier_taps):
        total += tap * inputs.earlier(len(earlier_taps) - number)

    a, b = jnp.unstack(raw_gates.astype(jnp.float32), axis=2)
    log_rate, bias = jnp.unstack(weights.rates, axis=1)
    g = -jnp.exp(log_rate) * jax.nn.softplus(a + bias)
    return jax.nn.silu(total).astype(inputs.now.dtype), jnp.stack([g, jax.nn.sigmoid(b)], axis=-1)


@jax.jit
def delta_conv(
    x: Array, raw_gates: Array, pool: Array, weights: ConvWeights, batch: StateBatch
) -> tuple[Array, Array, Array]:
    """`delta_arguments` in a step of decodes alone, and the pool with their inputs `x` in it.

    The pool is `[slots, taps - 1, key_heads, channels]`. The results of padding are undefined.
    """
    inputs = RecentInputs.after(pool, x, batch)
    qkv, gates = delta_arguments(inputs, raw_gates, weights)
    return qkv, gates, inputs.stored(pool, jnp.diff(batch.query_starts))


def _einsum(spec: str, a: Array, b: Array) -> Array:
    return jnp.einsum(spec, a, b, precision="highest")


def _unpack(qkv: Array, state: Array) -> tuple[Array, Array, Array]:
    """Queries and keys, both normalised, and values, in float32."""
    *_, group, key_dim, value_dim = state.shape
    q, k, v = jnp.split(qkv.astype(jnp.float32), [key_dim, 2 * key_dim], axis=-1)
    q, k = (x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + UNIT_EPS) for x in (q, k))
    return q * key_dim**-0.5, k, v.reshape(*v.shape[:-1], group, value_dim)


def _zero_results(qkv: Array, state: Array) -> Array:
    return jnp.zeros((len(qkv), *state.shape[1:3], state.shape[-1]), jnp.float32)


def _after_token(entry: Array, k: Array, v: Array, gates: Array) -> Array:
    g, beta = jnp.unstack(gates, axis=-1)
    key = k[:, None, :, None]
    entry *= jnp.exp(g)[..., None, None]
    return entry + key * (beta[..., None] * (v - jnp.sum(key * entry, axis=-2)))[..., None, :]


def _recall(entry: Array, q: Array) -> Array:
    return jnp.sum(q[:, None, :, None] * entry, axis=-2)


@jax.jit
def delta_decode(qkv: Array, gates: Array, state: Array, batch: StateBatch) -> tuple[Array, Array]:
    """One token for each of the batch's decodes: `[requests, key_heads, group, value_dim]`.

    Results from row `num_decodes` on are undefined.
    """
    q, k, v = _unpack(qkv, state)

    def one_decode(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, state = carry
        entry = _after_token(state[batch.slots[i]], k[i], v[i], gates[i])
        # Without this, XLA reads the old entry after the write, from a copy of the pool.
        entry = lax.optimization_barrier(entry)
        return out.at[i].set(_recall(entry, q[i])), state.at[batch.slots[i]].set(entry)

    decodes = batch.num_decodes[0]
    out, state = lax.fori_loop(0, decodes, one_decode, (_zero_results(qkv, state), state))
    return out.astype(qkv.dtype), state


@jax.jit
def delta_verify(
    qkv: Array, gates: Array, state: Array, batch: StateBatch, kept: Array
) -> tuple[Array, Array]:
    """Every token of decodes that have drafts: `[tokens, key_heads, group, value_dim]`.

    A request's state moves on by only its first `kept[request]` tokens, which may be none. The
    results of padding are undefined.
    """
    q, k, v = _unpack(qkv, state)
    starts = batch.query_starts

    def one_request(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def one_token(t: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, entry, kept_entry = carry
            entry = _after_token(entry, k[t], v[t], gates[t])
            kept_entry = jnp.where(t < starts[i] + kept[i], entry, kept_entry)
            return out.at[t].set(_recall(entry, q[t])), entry, kept_entry

        out, state = carry
        entry = lax.optimization_barrier(state[batch.slots[i]])
        out, _, entry = lax.fori_loop(starts[i], starts[i + 1], one_token, (out, entry, entry))
        return out, state.at[batch.slots[i]].set(entry)

    decodes = batch.num_decodes[0]
    out, state = lax.fori_loop(0, decodes, one_request, (_zero_results(qkv, state), state))
    return out.astype(qkv.dtype), state


def _unit_lower_inverse(below: Array) -> Array:
    """The inverse of the identity plus a strictly lower triangle, by doubling solved blocks."""
    index = jnp.arange(below.shape[-1])
    apart = index[:, None] ^ index  # the top bit gives the smallest block that holds both

    def double(level: Array, inverse: Array) -> Array:
        corners = jnp.where(apart >> level == 1, below, 0)
        matmul = partial(jnp.matmul, precision="highest")
        return inverse - matmul(matmul(inverse, corners), inverse)

    identity = jnp.broadcast_to(jnp.eye(len(index)), below.shape)
    return lax.fori_loop(0, (len(index) - 1).bit_length(), double, identity)


def _chunk(q: Array, k: Array, v: Array, gates: Array, state: Array) -> tuple[Array, Array]:
    """All of a chunk's tokens at once. Their corrections to the state solve a triangular system."""
    g, beta = gates.transpose(3, 1, 2, 0)[..., None]  # [heads, group, tokens, 1]
    total = jnp.cumsum(g, axis=-2)
    earlier = jnp.tri(len(q), dtype=bool)
    decay = jnp.exp(jnp.where(earlier, total - total.mT, -jnp.inf))
    overlap = beta * decay * _einsum("ihd,jhd->hij", k, k)[:, None]
    errors = v.transpose(1, 2, 0, 3) - jnp.exp(total) * _einsum("ihd,hgde->hgie", k, state)
    updates = _einsum("hgij,hgje->hgie", _unit_lower_inverse(jnp.tril(overlap, -1)), beta * errors)

    out = jnp.exp(total) * _einsum("ihd,hgde->hgie", q, state)
    out += _einsum("hgij,hgje->hgie", decay * _einsum("ihd,jhd->hij", q, k)[:, None], updates)
    last = total[..., -1:, :]
    state = state * jnp.exp(last) + _einsum("ihd,hgie->hgde", k, updates * jnp.exp(last - total))
    return out.transpose(2, 0, 1, 3), state


@jax.jit
def delta_prefill(qkv: Array, gates: Array, state: Array, batch: StateBatch) -> tuple[Array, Array]:
    """The batch's prefills, `CHUNK` tokens at a time: `[tokens, key_heads, group, value_dim]`.

    The results of decodes and of padding are undefined.
    """
    tokens = len(qkv)
    starts = batch.query_starts

    def one_chunk(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        first, out, state = carry
        request = jnp.sum(starts <= first) - 1
        stop = jnp.minimum(first + CHUNK, starts[request + 1])
        slot = batch.slots[request]
        rows = first + jnp.arange(min(CHUNK, tokens))
        rows = jnp.where(rows < stop, rows, tokens)
        # Rows of zeros change nothing, so they fill the chunk.
        chunk_qkv, chunk_gates = (
            jnp.take(x, rows, 0, mode="fill", fill_value=0) for x in (qkv, gates)
        )
        is_fresh = (first == starts[request]) & (batch.fresh[request] > 0)
        entry = lax.optimization_barrier(jnp.where(is_fresh, 0, state[slot]))
        result, entry = _chunk(*_unpack(chunk_qkv, state), chunk_gates, entry)
        return stop, out.at[rows].set(result, mode="drop"), state.at[slot].set(entry)

    start = batch.num_decodes[0], _zero_results(qkv, state), state
    _, out, state = lax.while_loop(lambda carry: carry[0] < starts[-1], one_chunk, start)
    return out.astype(qkv.dtype), state
