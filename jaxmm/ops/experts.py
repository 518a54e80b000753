"""The experts' routing and grouped matrix product: their contracts and XLA references.

`lax.ragged_dot` expands densely, to gigabytes. The reference loops over tiles of one expert's rows,
so it reads only the experts in use and needs little memory.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.common.units import cdiv
from jaxmm.ops.handover import Addend, Fp8Use, Input, plain
from jaxmm.ops.layout import Routes, Scores
from jaxmm.ops.product import product
from jaxmm.ops.rowwise import rms_norm
from jaxmm.ops.scaled import ScaledWeight, times_rows

_ROWS = 64
FEW_PAIRS = 16  # for each expert on average; up to here a call has a site of its own
ROUTER_NORM_ROWS = 8  # at most; more rows repay a launch of their own for the router's product


@partial(jax.jit, static_argnames=("eps", "fp8_use"))
def router_norm(
    x: Addend,
    residual: Array,
    weight: Array,
    router: Array,
    shared_gate: Array | None,
    live: Array,
    *,
    eps: float,
    fp8_use: Fp8Use = "",
) -> tuple[Input, Array, Scores]:
    """The results of `rms_norm`, and the first one's scores for the experts.

    `router` is `[experts, width]`, and `shared_gate` is `[1, width]`.
    """
    normed, summed = rms_norm(x, residual, weight, live, eps=eps, fp8_use=fp8_use)
    times = partial(product, plain(normed), dtype=jnp.float32)
    shared_share = None if shared_gate is None else jax.nn.sigmoid(times(shared_gate))
    return normed, summed, Scores(times(router), shared_share)


@partial(jax.jit, static_argnames=("chosen", "normalised"))
def route(
    logits: Array, live: Array, gains: Array | None = None, *, chosen: int, normalised: bool
) -> tuple[Array, Routes]:
    """The shares of each token's best experts, best first, and the pairs sorted by expert.

    A share is the softmax of `logits[tokens, experts]`, over only the chosen ones if `normalised`.
    It is then multiplied by its expert's entry in any `gains`, a float32[experts].
    A token with NaN still gets `chosen` different experts, and shares of NaN.

    It counts instead of sorting. XLA's sorts depend on the card, and each layer's compiles anew.
    """
    tokens, experts = logits.shape
    keys = jnp.nan_to_num(logits, nan=-jnp.inf)
    index = jnp.arange(experts)
    rival = keys[:, None]
    own = keys[:, :, None]
    # An expert's rank is the count of those that beat it. The lower index wins a tie.
    rank = jnp.sum((rival > own) | ((rival == own) & (index < index[:, None])), axis=-1)
    is_real = jnp.arange(tokens)[:, None] < live
    taken = ((rank < chosen) & is_real).astype(jnp.int32)
    taken_so_far = jnp.cumsum(taken, axis=0)  # by each expert, up to and with each token
    ends = jnp.sum(jnp.where(index <= index[:, None], taken_so_far[-1], 0), axis=1)

    is_choice = rank[:, None] == jnp.arange(chosen)[:, None]
    pairs = jnp.arange(tokens * chosen)
    sorted_places = ends - taken_so_far[-1] + taken_so_far - 1

    def of_chosen(values: Array) -> Array:
        """From `[tokens, experts]` to `[tokens, chosen]`."""
        return jnp.sum(jnp.where(is_choice, values[:, None], 0), axis=-1)

    shares = of_chosen(jax.nn.softmax(logits))
    if normalised:
        shares /= shares.sum(axis=-1, keepdims=True)
    if gains is not None:
        shares *= of_chosen(gains[None])
    places = jnp.where(is_real, of_chosen(sorted_places), pairs.reshape(tokens, chosen)).ravel()
    return shares, Routes(pairs.at[places].set(pairs, unique_indices=True), ends)


def experts_of_pairs(routes: Routes) -> Array:
    """Each pair's expert, in the pairs' own order. That of padding is one past the last."""
    places = jnp.arange(len(routes.order))
    by_place = jnp.sum(routes.ends <= places[:, None], axis=1)
    return jnp.zeros_like(by_place).at[routes.order].set(by_place, unique_indices=True)


@partial(jax.jit, static_argnames=("gated", "gelu_gate"))
def grouped_product(
    x: Input,
    weights: Array | ScaledWeight,
    routes: Routes,
    *,
    gated: bool = False,
    gelu_gate: bool = False,
) -> Array:
    """For each routed pair, its row of `x` times its expert's `weights[experts, *out, in]`.

    `x` has a row for each token or for each pair. Returns `[pairs, *out]`, in the pairs' own order.
    The results of padding are undefined. Quantised weights are treated as in `scaled_product`.

    If `gated`, the weights are `[experts, 2, out, in]`, and the result is `silu(first) * second`.
    `gelu_gate` puts the tanh form of GELU in place of that SiLU.
    """
    values = plain(x)
    pairs = len(routes.order)
    experts = weights.shape[0]
    outputs = weights.shape[1:-1]
    tile = min(_ROWS, 4 * cdiv(pairs, experts), pairs)
    width = math.prod(outputs)

    def times_expert(rows: Array, expert: Array) -> Array:
        if isinstance(weights, ScaledWeight):
            return times_rows(rows, weights, first=expert * width, count=width)
        matrix = weights.reshape(experts, width, -1)[expert]
        return lax.dot_general(rows, matrix, (([1], [1]), ([], [])), "highest", jnp.float32)

    def one_tile(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, out = carry
        expert = jnp.sum(routes.ends <= first)
        stop = jnp.minimum(first + tile, routes.ends[expert])
        places = first + jnp.arange(tile)
        pair = jnp.where(places < stop, jnp.take(routes.order, places, mode="clip"), pairs)
        rows = jnp.take(values, pair // (pairs // len(x)), axis=0, mode="clip")
        return stop, out.at[pair].set(times_expert(rows, expert), mode="drop")

    start = jnp.int32(0), jnp.zeros((pairs, width), jnp.float32)
    _, out = lax.while_loop(lambda carry: carry[0] < routes.ends[-1], one_tile, start)
    out = out.reshape(pairs, *outputs)
    activation = jax.nn.gelu if gelu_gate else jax.nn.silu
    return (activation(out[:, 0]) * out[:, 1] if gated else out).astype(x.dtype)
