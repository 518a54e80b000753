"""How tokens, segments and KV pages lie in device memory. Every back end reads these alike.

One layer's KV cache is one array, `[pages, 2, kv_heads, PAGE, head_dim]`, keys before values. It
can pass 2**31 elements, and rows that no request owns may hold NaN.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

CHUNK = 64  # tokens that the delta rule takes at once
UNIT_EPS = 1e-6  # added to the squared length when the delta rule normalises a query or a key


class Fp8Pages(NamedTuple):
    """A layer's KV cache in 8 bits. A key or a value is its FP8 code times its scale."""

    codes: jax.Array  # uint8, in the shape of any other cache
    scales: jax.Array  # float32[2]: of keys, and of values


class Segments(NamedTuple):
    """Packed sequences: row i attends to rows `starts[i]` up to `ends[i]`.

    Neither array ever decreases. Padding rows come last, and both their bounds are the number of
    real rows.
    """

    starts: jax.Array  # int32[rows]
    ends: jax.Array  # int32[rows]


class PagedBatch(NamedTuple):
    """The requests that share one step's flat token axis.

    The first `num_decodes` requests have one token each, so token i is request i's. The others are
    prefill chunks. A request's tokens are the last of its `kv_lengths`, and their keys are already
    in the pages. Padding requests come last, with no tokens and a length of 0.

    In a step with drafts all requests are decodes, and each one's drafts follow its token.

    A token sees the keys up to its own, and `ahead` more: for an image's token, the rest of that
    image. The last key that it sees is in its chunk, and is not before an earlier token's last.
    """

    query_starts: jax.Array  # int32[requests + 1]
    kv_lengths: jax.Array  # int32[requests]
    page_table: jax.Array  # int32[requests, max_pages]; past a request's length, any valid page
    num_decodes: jax.Array  # int32[1]
    ahead: jax.Array | None = None  # int32[tokens], 0 for decodes and padding; None if causal


class StateBatch(NamedTuple):
    """A step's requests, as in `PagedBatch`, for layers that keep a state in place of pages."""

    query_starts: jax.Array  # int32[requests + 1]
    slots: jax.Array  # int32[requests]: its entry in the pool; for padding, any valid one
    fresh: jax.Array  # int32[requests]: 1 if these are its first tokens, which a decode's never are
    num_decodes: jax.Array  # int32[1]


def owners(query_starts: jax.Array, tokens: int) -> jax.Array:
    """The request of each of a step's tokens. Padding gets the last."""
    return jnp.sum(query_starts[1:-1] <= jnp.arange(tokens)[:, None], axis=1)


def indices(batch: PagedBatch, tokens: int) -> jax.Array:
    """The place of each of a step's tokens in its request."""
    first_tokens = batch.query_starts[1:] - batch.kv_lengths
    return jnp.arange(tokens) - first_tokens[owners(batch.query_starts, tokens)]


class Scores(NamedTuple):
    """What a router makes of each token."""

    logits: jax.Array  # float32[tokens, experts]
    shared_share: jax.Array | None  # float32[tokens, 1], if there is an expert that all share


class Routes(NamedTuple):
    """The (token, expert) pairs of a step. A token's i-th choice is pair `token * chosen + i`."""

    order: jax.Array  # int32[pairs]: the pairs sorted by expert, with those of padding last
    ends: jax.Array  # int32[experts]: where each expert's run of them ends
