"""What LoRA adapters add to a product's result: its contract and XLA reference."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

FEW_ADAPTED_ROWS = 256  # up to here a kernel cuts the inputs into runs, to fill the card


class Factors(NamedTuple):
    """Pools for the matrices of one shape. Each matrix has an entry for each slot."""

    down: Any  # [entries, rank, in]
    up: Any  # [entries, out, rank], with the adapter's scale
    first: Any  # int32[1]: the entry of this matrix's slot 0


@partial(jax.jit, static_argnames="count")
def add_low_rank(y: Array, factors: Factors, x: Array, slots: Array, *, count: int) -> Array:
    """`y[rows, out]` plus `up @ down @ x`, for each row with the factors in its own slot.

    There are `count` slots. A row whose slot is -1 keeps its value. All the factors are finite, and
    the rank is a multiple of 16. NaN in one row reaches no other.
    """
    down, up = (lax.dynamic_slice_in_dim(pool, factors.first[0], count) for pool in factors[:2])
    product = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
    is_own = slots[:, None, None] == jnp.arange(count)[:, None]
    narrow = jnp.where(is_own, product("ti,sri->tsr", x, down), 0).astype(x.dtype)
    return (y + product("tsr,sor->to", narrow, up)).astype(y.dtype)
