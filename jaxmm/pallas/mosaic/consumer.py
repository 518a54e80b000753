"""The warpgroups that multiply and take the softmax. pipeline.py gives the barriers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.pallas.mosaic.block import Block
from jaxmm.pallas.mosaic.softmax import MATRIX, Softmax, mask, per_row
from jaxmm.pallas.mosaic.tasks import Ref, Task
from jaxmm.pallas.mosaic.tiling import WGMMA_ROWS

type _Folded = tuple[Softmax, Array, Array]  # as from `Softmax.fold`
type _Carry = tuple[Array, Array, Softmax]  # the results so far, and weights not yet applied


def consume(block: Block, consumer: Array, scale: float) -> None:
    key_scale = 1 if block.keys.scales is None else block.keys.scales[0]
    block.each_task(partial(_attend_task, block, consumer, scale * key_scale))
    plgpu.wait_smem_to_gmem(0)


def _attend_task(
    block: Block, consumer: Array, scale: Array | float, task: Task, q_item: Array, item: Array
) -> None:
    ring = block.kv_ring
    starts, ends = block.queries.bounds(task, consumer)
    last_start = block.keys.last_start()
    q = block.q_ring.wait(q_item).at[consumer]

    def masked(scores: Array, key: Array) -> Array:
        if last_start is None:
            return mask(scores, starts - key, ends - key)
        # A tile that slid back holds keys of the tile before. It ends past `shared_end`.
        first = jnp.minimum(key, last_start)
        return mask(scores, jnp.maximum(starts, key) - first, ends - first)

    def fold(i: Array | int, softmax: Softmax, scores: Array) -> _Folded:
        key = task.first_key + i * block.columns
        needs_mask = (key < task.shared_start) | (key + block.columns > task.shared_end)
        scores = lax.cond(needs_mask, lambda: masked(scores, key), lambda: scores)
        return softmax.fold(scores, scale)

    def step(i: Array, carry: _Carry) -> _Carry:
        return _step(block, consumer, q, item + 2 * i - 1, partial(fold, i), carry)

    scores = _add_product(_zeros(block.columns), q, ring.wait(item).transpose((1, 0)))
    ring.release(item)
    softmax, weights, _ = fold(0, Softmax.empty(), scores)
    ring.wait(item + 1)  # the next keys, or the values if the task has one tile
    carry = _zeros(q.shape[1]), weights.astype(q.dtype), softmax
    out, weights, softmax = lax.fori_loop(1, task.steps, step, carry)
    last = item + 2 * task.steps - 1
    out = _add_product(out, weights, ring.at(last))
    ring.release(last)

    value_scale = 1 if block.keys.scales is None else block.keys.scales[1]
    # Every product that read these queries has finished, and no other consumer reads them.
    q[...] = softmax.normalise(out, value_scale).astype(q.dtype)
    plgpu.commit_smem()
    block.queries.store(task, consumer, q, softmax, block.out)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    block.q_ring.release(q_item)


def _step(
    block: Block,
    consumer: Array,
    q: Ref,
    item: Array,
    fold: Callable[[Softmax, Array], _Folded],
    carry: _Carry,
) -> _Carry:
    """One tile's softmax, while the tensor cores add in the values of the tile before it.

    The keys are `item`, which has been waited for, and the values are the next. On return the item
    after those has been waited for: the next keys, or the task's last values.
    """
    ring = block.kv_ring
    out, weights, softmax = carry
    keys = ring.at(item)
    values = ring.wait(item + 1)

    def overlap(refs: tuple[Ref, Ref, Any]) -> None:
        out_ref, scores_ref, folded_refs = refs
        plgpu.wgmma(scores_ref, q, keys.transpose((1, 0)))
        plgpu.wgmma(out_ref, weights, values)
        if block.consumers > 1:
            plgpu.barrier_arrive(block.turn.at[lax.rem(consumer + 1, block.consumers)])
        # Products finish in order, so with one still running the scores are complete.
        scores = plgpu.wgmma_accumulator_load(scores_ref, wait_n=1)
        ring.release(item)
        # The softmax must stay ahead of the wait for the second product, or nothing overlaps. The
        # barrier holds LLVM to that. Only a branch holds ptxas, and a barrier wait is one.
        folded = lax.optimization_barrier(fold(softmax, scores))
        jax.tree.map(lambda ref, x: ref.set(x), folded_refs, folded)
        ring.wait(item + 2)

    if block.consumers > 1:
        plgpu.barrier_wait(block.turn.at[consumer])
    # run_state waits for both products. It returns only its state, hence the placeholders.
    zeros = _zeros(block.columns)
    state = plgpu.ACC.init(out), plgpu.ACC.init(zeros), (softmax, zeros, softmax.row_max)
    out, _, (new_softmax, new_weights, decay) = pl.run_state(overlap)(state)
    ring.release(item + 1)
    return out * per_row(decay, out), new_weights.astype(q.dtype), new_softmax


def _zeros(columns: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, columns), jnp.float32), MATRIX)


def _add_product(out: Array, a: Array | Ref, b: Ref) -> Array:
    """`out + a @ b`, once it has finished."""
    return pl.run_state(lambda ref: plgpu.wgmma(ref, a, b))(plgpu.ACC.init(out))
