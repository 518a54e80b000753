"""Samples each request's next token. Only the rows that sample pay for the output layer."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Shape

from jaxmm.models.families import Blueprint
from jaxmm.ops.calls import Ops
from jaxmm.ops.sampler import History, Options
from jaxmm.ops.sampling_rows import MAX_COUNT, SAMPLED
from jaxmm.ops.selection import Selection
from jaxmm.params import MAX_BIASES
from jaxmm.runtime.addresses import reserve_result
from jaxmm.runtime.device_state import DeviceState
from jaxmm.runtime.heads.head import FindBans, NewTokens, Pending
from jaxmm.runtime.program import Program
from jaxmm.runtime.resident import PoolSizes, ban_bits, ints
from jaxmm.scheduler.buckets import Buckets
from jaxmm.scheduler.step import Admission, Step
from jaxmm.scheduler.wire import Layout

_HISTORIES_IN_FLIGHT = 32  # each is as long as the vocabulary, so a step waits after this many
_BIASES = Layout(slot=(1,), biases=(2, MAX_BIASES))  # ids, or -1, then the float32 biases


def programs(
    blueprint: Blueprint, selection: Selection, buckets: Buckets, sizes: PoolSizes
) -> list[Program]:
    vocab = blueprint.model.decoder.spec.vocab
    samplers = [
        Program(
            name=f"sample_{rows}",
            stage="sample",
            function=partial(_sample, blueprint, selection, rows),
            reads=("weights", "hidden", "options"),
            updates=("last_tokens", "history"),
            inputs=(ban_bits(rows, vocab),),
        )
        for rows in buckets.samples
    ]
    set_history = Program(
        name="set_history",
        stage="history",
        function=_set_history,
        reads=(),
        updates=("history",),
        inputs=(Shape((vocab,), jnp.uint16), ints(_BIASES.size)),
        calls_a_step=min(sizes.requests, _HISTORIES_IN_FLIGHT),
    )
    return [*samplers, set_history]


def launch(state: DeviceState, buckets: Buckets, step: Step, find_bans: FindBans) -> list[Pending]:
    requests = step.sampling
    if not requests:
        return []
    rows = buckets.sample_for(len(requests))
    result = state.call(f"sample_{rows}", packed_bans(state, rows, find_bans()))
    return [
        Pending(result, lambda found: NewTokens(requests, read_sampled(found)[: len(requests)], []))
    ]


def send_histories(state: DeviceState, admitted: Sequence[Admission]) -> None:
    """For those requests that have penalties or biases."""
    adjusting = [each for each in admitted if each.request.sampling.adjusts]
    for count, admission in enumerate(adjusting):
        if count > 0 and count % _HISTORIES_IN_FLIGHT == 0:
            jax.block_until_ready(state.resident["history"])
        state.call("set_history", *_packed_history(admission, state.vocab))


def packed_bans(state: DeviceState, rows: int, bans: Mapping[int, np.ndarray]) -> Any:
    if not bans:
        return state.resident["no_bans"][rows]
    banned = np.zeros(ban_bits(rows, state.vocab).shape, np.uint32)
    for row, bits in bans.items():
        banned[row] = bits
    return banned


def as_sampled(ids: Array, logprobs: Array) -> Array:
    """The sampler's two results, as int32 rows of `SAMPLED`."""
    return jnp.concat([ids, lax.bitcast_convert_type(logprobs, jnp.int32)], axis=1)


def read_sampled(result: np.ndarray) -> np.ndarray:
    return result.view(SAMPLED)[:, 0]


def _sample(
    blueprint: Blueprint,
    selection: Selection,
    rows: int,
    weights: list[Array],
    hidden: Array,
    table: Array,
    last_tokens: Array,
    history: History,
    banned: Array,
) -> tuple[Array, History, Array]:
    """It leaves each token where the next step looks for it."""
    result, table = reserve_result(ints(rows, SAMPLED.itemsize // 4), table[:rows])
    options = Options.from_table(table)
    ops = Ops(selection, jnp.array([rows]), blueprint.devices)
    own = jnp.take(hidden, options.row, axis=0, mode="clip")
    logits = blueprint.with_weights(weights).decoder.logits(ops, own)
    ids, logprobs = ops.sample(logits, table, history, banned)
    last_tokens = last_tokens.at[options.slot].set(ids[:, 0], mode="drop")
    result = lax.dynamic_update_slice(result, as_sampled(ids, logprobs), (0, 0))
    return last_tokens, history.after(options, ids[:, 0]), result


def _packed_history(admission: Admission, vocab: int) -> tuple[np.ndarray, np.ndarray]:
    """What the penalties need to know of a request's tokens so far, and its biases."""
    request, slot, output_ids = admission
    counts = 2 * np.bincount(np.array(output_ids, int), minlength=vocab)[:vocab]
    counts[np.array(request.prompt.token_ids).clip(max=vocab - 1)] |= 1
    biases = dict(request.sampling.biases)
    buffer = np.full(_BIASES.size, -1, np.int32)
    out = _BIASES.split(buffer)
    out["slot"][:] = slot
    out["biases"][0, : len(biases)] = list(biases)
    out["biases"][1, : len(biases)].view(np.float32)[:] = list(biases.values())
    return counts.clip(max=MAX_COUNT).astype(np.uint16), buffer


def _set_history(history: History, counts: Array, buffer: Array) -> tuple[History, None]:
    """Gives a slot the token counts and biases of the request that has just taken it."""
    row = _BIASES.split(buffer)
    slot = row["slot"][0]
    biases = history.biases.at[slot].set(row["biases"])
    return History(history.counts.at[slot].set(counts), biases), None
