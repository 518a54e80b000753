"""Lets a token see the inputs of the last few tokens, even if an earlier step computed those."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmm.ops.layout import StateBatch, owners


class RecentInputs(NamedTuple):
    """They are kept between steps in a pool, `[slots, history, ...]`."""

    before: Array  # [requests, history, ...]; zeros for a fresh request
    now: Array  # [tokens, ...]
    batch: StateBatch

    @classmethod
    def after(cls, pool: Array, now: Array, batch: StateBatch) -> "RecentInputs":
        before = jnp.where(_like(batch.fresh > 0, pool), 0, pool[batch.slots])
        # Without this, XLA would read the pool again after writing it, and so copy it first.
        return cls(lax.optimization_barrier(before), now, batch)

    def earlier(self, distance: int) -> Array:
        """For each token, the input of the one that lies so far before it in its request."""
        tokens = len(self.now)
        return self._at(owners(self.batch.query_starts, tokens), jnp.arange(tokens) - distance)

    def stored(self, pool: Array, counts: Array) -> Array:
        """The pool as it is after each request's first `counts` tokens."""
        requests, history = self.before.shape[:2]
        ends = self.batch.query_starts[:-1] + counts
        last = self._at(jnp.arange(requests)[:, None], ends[:, None] + jnp.arange(-history, 0))
        slots = jnp.where(counts > 0, self.batch.slots, len(pool))
        return pool.at[slots].set(last, mode="drop")

    def _at(self, request: Array, token: Array) -> Array:
        place = token - self.batch.query_starts[request]
        before = self.before.at[request, self.before.shape[1] + place].get(mode="clip")
        now = jnp.take(self.now, token, axis=0, mode="clip")
        return jnp.where(_like(place < 0, now), before, now)


def _like(mask: Array, x: Array) -> Array:
    """A mask over the first axes of `x`, with axes added so that it broadcasts."""
    return jnp.expand_dims(mask, range(mask.ndim, x.ndim))
