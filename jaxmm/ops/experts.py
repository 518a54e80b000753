"""The experts' grouped matrix product: its contract and XLA reference.

`lax.ragged_dot` expands densely, to gigabytes. The reference loops over tiles of one expert's rows,
so it reads only the experts in use and needs little memory.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.pallas.layout import Routes

_ROWS = 64


def sort_by_expert(experts: Array, live: Array, count: int) -> Routes:
    """From each token's choices, `int32[tokens, chosen]`, of which `live` rows are real."""
    experts = jnp.where(jnp.arange(len(experts))[:, None] < live, experts, count).ravel()
    ends = jnp.sum(experts <= jnp.arange(count)[:, None], axis=1, dtype=jnp.int32)
    return Routes(jnp.argsort(experts, stable=False).astype(jnp.int32), ends)


@jax.jit
def grouped_product(x: Array, weights: Array, routes: Routes) -> Array:
    """For each routed pair, its row of `x` times its expert's `weights[experts, *out, in]`.

    `x` has a row for each token or for each pair. Returns `[pairs, *out]`, in the pairs' own order.
    The results of padding are undefined.
    """
    pairs, experts, outputs = len(routes.order), len(weights), weights.shape[1:-1]
    tile = min(_ROWS, 4 * -(-pairs // experts), pairs)
    matrices = weights.reshape(experts, -1, weights.shape[-1])

    def one_tile(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, out = carry
        expert = jnp.sum(routes.ends <= first)
        stop, places = jnp.minimum(first + tile, routes.ends[expert]), first + jnp.arange(tile)
        pair = jnp.where(places < stop, jnp.take(routes.order, places, mode="clip"), pairs)
        rows = jnp.take(x, pair // (pairs // len(x)), axis=0, mode="clip")
        y = lax.dot_general(rows, matrices[expert], (([1], [1]), ([], [])), "highest", jnp.float32)
        return stop, out.at[pair].set(y, mode="drop")

    start = jnp.int32(0), jnp.zeros((pairs, math.prod(outputs)), jnp.float32)
    _, out = lax.while_loop(lambda carry: carry[0] < routes.ends[-1], one_tile, start)
    return out.astype(x.dtype).reshape(pairs, *outputs)
