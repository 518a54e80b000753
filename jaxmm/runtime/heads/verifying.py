"""A step of decodes with drafts, whose one program runs the decoder, samples and judges.

Every token is sampled just as it would be alone: a draw depends only on its logits, its seed and
its position. A draft is right if it is the token that was sampled before it, and only then does
the next one count. So drafts change how soon tokens come, and never which.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmm.models.families import Blueprint
from jaxmm.models.step import Tokens
from jaxmm.ops.calls import Ops
from jaxmm.ops.sampler import History, Options
from jaxmm.ops.sampling_rows import COLUMNS, NO_SLOT, REJECTED, SAMPLED
from jaxmm.ops.selection import Selection
from jaxmm.runtime.adapter_pools import Pools
from jaxmm.runtime.addresses import reserve_result
from jaxmm.runtime.device_state import DeviceState
from jaxmm.runtime.heads.head import FindBans, NewTokens, Pending
from jaxmm.runtime.heads.sampling import as_sampled, packed_bans, read_sampled
from jaxmm.runtime.program import Program
from jaxmm.runtime.resident import PageTables, PoolSizes, ban_bits, ints
from jaxmm.runtime.stages import ops_for
from jaxmm.runtime.unpacking import unpack
from jaxmm.scheduler.buckets import Buckets, TextBucket
from jaxmm.scheduler.drafter import Verdict
from jaxmm.scheduler.packing import pack_text
from jaxmm.scheduler.step import Step
from jaxmm.scheduler.wire import FROM_DRAFT_LAYER, Layout


def programs(
    blueprint: Blueprint, selection: Selection, buckets: Buckets, sizes: PoolSizes
) -> list[Program]:
    vocab = blueprint.model.decoder.spec.vocab
    return [
        Program(
            name=bucket.name,
            stage="verify",
            function=partial(_verify, blueprint, selection, buckets.text_layout(bucket), bucket),
            reads=("weights", "adapters", "images"),
            updates=("caches", "page_table", "last_tokens", "rejected", "history"),
            inputs=(ints(buckets.text_layout(bucket).size), ban_bits(bucket.requests, vocab)),
        )
        for bucket in buckets.verifies
    ]


def launch(state: DeviceState, buckets: Buckets, step: Step, find_bans: FindBans) -> list[Pending]:
    [(bucket, buffer)] = pack_text(step, buckets)
    banned = packed_bans(state, bucket.requests, find_bans())
    return [Pending(state.call(bucket.name, buffer, banned), partial(_read, step))]


def _read(step: Step, result: np.ndarray) -> NewTokens:
    sampled = read_sampled(result)[: step.tokens]
    is_kept = sampled["ids"][:, 0] != REJECTED
    requests = []
    verdicts = []
    start = 0
    for request in step.decodes:
        drafted = len(step.drafts.get(request, ()))
        kept = int(is_kept[start : start + 1 + drafted].sum())
        requests += [request] * kept
        if drafted:
            verdicts.append(Verdict(request, drafted, accepted=kept - 1))
        start += 1 + drafted
    return NewTokens(requests, sampled[is_kept], verdicts)


class _Judged(NamedTuple):
    sampled: Array  # a row of `SAMPLED` for each of the step's tokens
    kept: Array  # int32[requests]: its token, and those of its drafts that were right
    last_tokens: Array  # int32[requests]
    history: History


def _verify(
    blueprint: Blueprint,
    selection: Selection,
    layout: Layout,
    bucket: TextBucket,
    weights: list[Array],
    adapters: Pools,
    images: Array,
    caches: list[Array],
    page_table: PageTables,
    last_tokens: Array,
    rejected: Array,
    history: History,
    buffer: Array,
    banned: Array,
) -> tuple[list[Array], PageTables, Array, Array, History, Array]:
    """Runs the decoder and the sampler, and moves recurrent state past only the right drafts."""
    result, buffer = reserve_result(ints(bucket.tokens, SAMPLED.itemsize // 4), buffer, REJECTED)
    call = layout.split(buffer)
    tokens, table, page_table = unpack(
        call, images, last_tokens, rejected, page_table, blueprint.paging
    )
    table = table[: bucket.requests]
    starts = tokens.batch.query_starts
    ops = ops_for(blueprint, selection, starts[-1:], call, decode_only=True, drafts=bucket.drafts)
    decoder = blueprint.with_weights(weights, adapters).decoder

    if decoder.draft:
        guesses, caches = decoder.draft.guess(ops, decoder, tokens, caches)
        tokens = tokens._replace(ids=jnp.where(tokens.ids == FROM_DRAFT_LAYER, guesses, tokens.ids))
    hidden, pending = decoder(ops, tokens, caches)
    judged = _judge(ops, tokens, decoder.logits(ops, hidden), table, history, banned, result)

    slots = Options.from_table(table).slot
    return (
        [ops.keep(cache, judged.kept) for cache in pending],
        page_table,
        last_tokens.at[slots].set(judged.last_tokens, mode="drop"),
        rejected.at[slots].set(jnp.diff(starts) - judged.kept, mode="drop"),
        judged.history,
        judged.sampled,
    )


def _judge(
    ops: Ops,
    tokens: Tokens,
    logits: Array,
    table: Array,
    history: History,
    banned: Array,
    sampled: Array,
) -> _Judged:
    """Samples each request's tokens in turn, so that penalties count those that came before.

    It writes straight into `sampled`, the result. XLA would run a last copy outside the CUDA graph.
    """
    rows = tokens.batch.query_starts[:-1]
    ends = tokens.batch.query_starts[1:]
    drafts = jnp.diff(tokens.batch.query_starts) - 1
    table = table.at[:, COLUMNS["position"]].subtract(drafts)  # it was that of the last token
    kept = jnp.zeros_like(rows)
    last_tokens = jnp.zeros_like(rows)
    goes_on = rows < ends
    for _ in range(1 + ops.drafts):
        table = table.at[:, COLUMNS["slot"]].max(jnp.where(goes_on, 0, NO_SLOT))
        ids, logprobs = ops.sample(jnp.take(logits, rows, 0, mode="clip"), table, history, banned)
        token = ids[:, 0]
        history = history.after(Options.from_table(table), token)
        both = as_sampled(ids, logprobs)
        sampled = sampled.at[jnp.where(goes_on, rows, len(sampled))].set(both, mode="drop")
        last_tokens = jnp.where(goes_on, token, last_tokens)
        kept += goes_on.astype(jnp.int32)

        rows += 1
        table = table.at[:, COLUMNS["position"]].add(1)
        goes_on &= (rows < ends) & (token == jnp.take(tokens.ids, rows, mode="clip"))
    return _Judged(sampled, kept, last_tokens, history)
