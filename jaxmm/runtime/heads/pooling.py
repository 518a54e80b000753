"""Gives an embedder's hidden states, or a reranker's two logits, a block of requests at a time.

A mean is summed chunk by chunk, and the host adds the sums up. So nothing stays on the device.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Shape

from jaxmm.common.units import cdiv
from jaxmm.models.families import Blueprint
from jaxmm.ops.selection import Selection
from jaxmm.runtime.addresses import reserve_result
from jaxmm.runtime.device_state import DeviceState
from jaxmm.runtime.heads.head import FindBans, Pending, Pooled
from jaxmm.runtime.program import Program
from jaxmm.runtime.resident import PoolSizes, ints
from jaxmm.scheduler.buckets import Buckets
from jaxmm.scheduler.step import Step


def programs(
    blueprint: Blueprint, selection: Selection, buckets: Buckets, sizes: PoolSizes
) -> list[Program]:
    pool = Program(
        name=f"pool_{buckets.pooled}",
        stage="pool",
        function=partial(_pool, blueprint),
        reads=("weights", "hidden"),
        updates=(),
        inputs=(ints(buckets.pooled, 2),),  # each chunk's first row, and the row after its last
        calls_a_step=cdiv(sizes.requests, buckets.pooled),
    )
    return [pool]


def launch(state: DeviceState, buckets: Buckets, step: Step, find_bans: FindBans) -> list[Pending]:
    size = buckets.pooled
    edges = np.cumsum([0, *(len(chunk.token_ids) for chunk in step.chunks)])
    upload = np.zeros((cdiv(len(step.chunks), size) * size, 2), np.int32)
    upload[: len(step.chunks)] = np.column_stack([edges[:-1], edges[1:]])
    return [
        Pending(
            state.call(f"pool_{size}", upload[start : start + size]),
            partial(Pooled, step.chunks[start : start + size]),
        )
        for start in range(0, len(step.chunks), size)
    ]


def _pool(blueprint: Blueprint, weights: list[Array], hidden: Array, upload: Array) -> tuple[Array]:
    pooling = blueprint.pooling
    assert pooling
    width = len(pooling.scored_tokens) or hidden.shape[1]
    result, upload = reserve_result(Shape((len(upload), width), jnp.float32), upload)
    starts, ends = upload.T
    if pooling.takes_mean:
        values = _sums(hidden, starts, ends)
    else:
        values = jnp.take(hidden, ends - 1, axis=0, mode="clip").astype(jnp.float32)
    if pooling.scored_tokens:
        values = blueprint.with_weights(weights).decoder.scored_logits(values)
    return (lax.dynamic_update_slice(result, values, (0, 0)),)


def _sums(hidden: Array, starts: Array, ends: Array) -> Array:
    """A product sums in a fixed order, but would spread one request's NaN to all the others."""
    rows = jnp.arange(len(hidden))
    is_own = (starts[:, None] <= rows) & (rows < ends[:, None])
    is_finite = jnp.isfinite(hidden).all(axis=1)
    sums = jnp.dot(
        is_own.astype(hidden.dtype),
        jnp.where(is_finite[:, None], hidden, 0),
        precision="highest",
        preferred_element_type=jnp.float32,
    )
    return jnp.where((is_own & ~is_finite).any(axis=1)[:, None], jnp.nan, sums)
