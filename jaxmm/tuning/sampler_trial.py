"""Checks XLA's sampler with its loops and conditionals in a CUDA graph. This runs in the child.

One executable takes steps that send it down different branches, for different loop counts.
Each step's logits are a known ranking of the vocabulary, so the host knows what must come out.
"""

import time
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmm.common.units import cdiv
from jaxmm.ops import sampler
from jaxmm.ops.sampler import History
from jaxmm.ops.sampling_rows import SAMPLED, SAMPLING
from jaxmm.params import MAX_BIASES, MAX_TOP_LOGPROBS
from jaxmm.runtime.compiler_options import compiler_options
from jaxmm.tuning.judge import Trial
from jaxmm.tuning.trial import TOLERANCE, TrialTiming, WrongResult, on_gpu

_ROWS = 8
_ROUNDS = 3  # XLA builds the graph only on a later run, and updates it on those after


class _Step(NamedTuple):
    name: str
    options: dict[str, Any]  # columns of `SAMPLING`
    ranks: range  # of the tokens that it may take; the likeliest has rank 0


def sampler_trial(vocab: int) -> Trial:
    return Trial("the sampler's graph", f"{vocab} tokens", on_gpu, partial(check_sampler, vocab))


def check_sampler(vocab: int) -> TrialTiming:
    """Raises `WrongResult` if any step is wrong. The time that it returns decides nothing."""
    started = time.perf_counter()
    by_rank = -0.5 * np.log1p(np.arange(vocab))  # so flat that an unfiltered draw lands far down
    logprobs = by_rank - np.log(np.exp(by_rank).sum())
    rng = np.random.default_rng(0)
    compiled = None
    for step in _steps(logprobs) * _ROUNDS:
        ranked_ids = np.stack([rng.permutation(vocab) for _ in range(_ROWS)])
        history, *inputs = _inputs(step, by_rank, ranked_ids, rng)
        if compiled is None:
            lowered = jax.jit(_sample, donate_argnums=0).lower(history, *inputs)
            compiled = lowered.compile(compiler_options(graph_loops=True) if on_gpu() else None)
        _, sampled = compiled(jax.device_put(history), *inputs)
        _verify(step, np.array(sampled).view(SAMPLED)[:, 0], ranked_ids, logprobs)
    return TrialTiming(time.perf_counter() - started)


def _steps(logprobs: np.ndarray) -> list[_Step]:
    mass = np.cumsum(np.exp(logprobs))
    reaches_the_fourth = (mass[2] + mass[3]) / 2
    return [
        _Step("a greedy step", {}, range(1)),
        _Step("top_k", {"temperature": 1, "top_k": 3, "top_logprobs": MAX_TOP_LOGPROBS}, range(3)),
        _Step("a penalty and a ban", {"adjusts": 1, "presence_penalty": 2}, range(2, 3)),
        _Step("top_p", {"temperature": 1, "top_p": reaches_the_fourth}, range(4)),
        _Step("top_logprobs", {"top_logprobs": 2}, range(1)),
    ]


def _inputs(
    step: _Step, by_rank: np.ndarray, ranked_ids: np.ndarray, rng: np.random.Generator
) -> tuple[Any, ...]:
    """The arguments of `_sample`."""
    rows = np.arange(_ROWS)
    logits = np.empty(ranked_ids.shape, np.float32)
    logits[rows[:, None], ranked_ids] = by_rank

    table = np.zeros(_ROWS, SAMPLING)
    seeds = rng.integers(2**32, size=_ROWS)
    neutral = {"slot": rows, "top_p": 1, "repetition_penalty": 1, "seed_low": seeds}
    for name, value in (neutral | step.options).items():
        table[name] = value

    counts = np.zeros(logits.shape, np.uint16)
    banned = np.zeros((_ROWS, cdiv(len(by_rank), 32)), np.uint32)
    if "adjusts" in step.options:
        counts[rows, ranked_ids[:, 0]] = 2  # the likeliest token has been written once
        word, bit = np.divmod(ranked_ids[:, 1], 32)  # and the second is banned
        banned[rows, word] = 1 << bit
    history = History(counts, np.full((_ROWS, 2, MAX_BIASES), -1, np.int32))
    hidden = np.eye(_ROWS, dtype=np.float32)
    return history, hidden, logits, table.view(np.int32).reshape(_ROWS, -1), banned


def _sample(
    history: History, hidden: Array, head: Array, table: Array, banned: Array
) -> tuple[History, Array]:
    """As the served program: a matrix product, the sampler, and an update of donated state."""
    options = sampler.Options.from_table(table)
    logits = jnp.matmul(hidden, head, precision="highest")
    ids, logprobs = sampler.sample(logits, table, history, banned)
    sampled = jnp.concat([ids, lax.bitcast_convert_type(logprobs, jnp.int32)], axis=1)
    return history.after(options, ids[:, 0]), sampled


def _verify(step: _Step, sampled: np.ndarray, ranked_ids: np.ndarray, logprobs: np.ndarray) -> None:
    ids = sampled["ids"]
    matches = ranked_ids[:, step.ranks] == ids[:, :1]
    if not matches.any(axis=1).all():
        raise WrongResult(f"it took a token that {step.name} rules out")
    ranks = step.ranks.start + matches.argmax(axis=1)
    if len(step.ranks) > 1 and not ranks.any():
        raise WrongResult(f"it drew only the likeliest tokens under {step.name}")

    count = step.options.get("top_logprobs", 0)
    if not np.array_equal(ids[:, 1 : 1 + count], ranked_ids[:, :count]):
        raise WrongResult(f"it listed the wrong tokens as likeliest under {step.name}")
    expected = np.column_stack([logprobs[ranks], np.tile(logprobs[:count], (_ROWS, 1))])
    if not np.allclose(sampled["logprobs"][:, : 1 + count], expected, TOLERANCE["float32"], 0):
        raise WrongResult(f"its log-probabilities are wrong under {step.name}")
