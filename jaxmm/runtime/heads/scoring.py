"""Gives the tokens of prompts their log-probabilities, a block of rows at a time.

A block's logits are all that it holds, and it takes none of the sampler's rows. So scoring keeps up
with a prefill, however many requests are running.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmm.common.units import cdiv
from jaxmm.models.families import Blueprint
from jaxmm.ops.calls import Ops
from jaxmm.ops.sampler import History, Options
from jaxmm.ops.sampling_rows import COLUMNS, SAMPLED, SCORING_SLOT
from jaxmm.ops.selection import Selection
from jaxmm.runtime.addresses import reserve_result
from jaxmm.runtime.device_state import DeviceState
from jaxmm.runtime.heads.head import FindBans, Pending, PromptScores
from jaxmm.runtime.heads.sampling import as_sampled, read_sampled
from jaxmm.runtime.program import Program
from jaxmm.runtime.resident import PoolSizes, ban_bits, ints
from jaxmm.scheduler.buckets import Buckets
from jaxmm.scheduler.packing import blank_rows
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.step import Step


def programs(
    blueprint: Blueprint, selection: Selection, buckets: Buckets, sizes: PoolSizes
) -> list[Program]:
    score = Program(
        name=f"score_{buckets.scored}",
        stage="score",
        function=partial(_score, blueprint, selection),
        reads=("weights", "hidden", "history"),
        updates=(),
        # Each row is the sampler's options, and then the token to score.
        inputs=(ints(buckets.scored, len(COLUMNS) + 1),),
        calls_a_step=cdiv(sizes.step_tokens, buckets.scored),
    )
    return [score]


def launch(state: DeviceState, buckets: Buckets, step: Step, find_bans: FindBans) -> list[Pending]:
    if not any(chunk.scored_ids for chunk in step.chunks):
        return []
    size = buckets.scored
    tokens, upload = _packed(step, size)
    return [
        Pending(
            state.call(f"score_{size}", upload[start : start + size]),
            partial(_read, tokens[start : start + size]),
        )
        for start in range(0, len(tokens), size)
    ]


def _packed(step: Step, size: int) -> tuple[list[tuple[Request, int]], np.ndarray]:
    """The tokens that a step scores, and their rows of the upload in whole blocks."""
    tokens: list[tuple[Request, int]] = []
    total = sum(len(chunk.scored_ids) for chunk in step.chunks)
    table = blank_rows(cdiv(total, size) * size)
    table["slot"][:total] = SCORING_SLOT
    targets = np.zeros(len(table), np.int32)
    first_row = len(step.decodes)
    for chunk in step.chunks:
        count = len(chunk.scored_ids)
        own = slice(len(tokens), len(tokens) + count)
        table["row"][own] = first_row + np.arange(count)
        table["top_logprobs"][own] = chunk.request.score_tops or 0
        targets[own] = chunk.scored_ids
        tokens += [(chunk.request, chunk.start + 1 + offset) for offset in range(count)]
        first_row += len(chunk.token_ids)
    return tokens, np.column_stack([table.view(np.int32).reshape(len(table), -1), targets])


def _read(tokens: list[tuple[Request, int]], result: np.ndarray) -> PromptScores:
    return PromptScores(tokens, read_sampled(result)[: len(tokens)])


def _score(
    blueprint: Blueprint,
    selection: Selection,
    weights: list[Array],
    hidden: Array,
    history: History,
    upload: Array,
) -> tuple[Array]:
    """The sampler finds the likeliest tokens, and a target's logit is measured from the best's."""
    rows = len(upload)
    result, upload = reserve_result(ints(rows, SAMPLED.itemsize // 4), upload)
    table = upload[:, :-1]
    targets = upload[:, -1:]
    ops = Ops(selection, jnp.array([rows]), blueprint.devices)
    own = jnp.take(hidden, Options.from_table(table).row, axis=0, mode="clip")
    logits = blueprint.with_weights(weights).decoder.logits(ops, own)
    no_bans = jnp.zeros_like(ban_bits(*logits.shape))
    ids, logprobs = ops.sample(logits, table, history, no_bans)

    best = ids[:, :1]
    pair = jnp.take_along_axis(logits, jnp.concat([targets, best], axis=1), axis=1, mode="clip")
    logprobs = logprobs.at[:, 0].add(pair[:, 0] - pair[:, 1])
    ids = ids.at[:, :1].set(jnp.where(best < 0, best, targets))
    return (lax.dynamic_update_slice(result, as_sampled(ids, logprobs), (0, 0)),)
