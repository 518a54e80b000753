"""What the runner asks of each head, and what the engine reads of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxmm.models.families import Blueprint
from jaxmm.ops.selection import Selection
from jaxmm.runtime.device_state import DeviceState
from jaxmm.runtime.program import Program
from jaxmm.runtime.resident import PoolSizes
from jaxmm.scheduler.buckets import Buckets
from jaxmm.scheduler.drafter import Verdict
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.step import Chunk, Step

# By sampler row, a bit for each token that it must not take. Finding them may wait for the step
# before, so a head asks once the device has all else to get on with.
type FindBans = Callable[[], Mapping[int, np.ndarray]]


class NewTokens(NamedTuple):
    requests: list[Request]  # for each new token, in order
    sampled: np.ndarray  # a row of `SAMPLED` for each
    verdicts: list[Verdict]


class PromptScores(NamedTuple):
    tokens: list[tuple[Request, int]]  # each with its index in the prompt
    sampled: np.ndarray  # a row of `SAMPLED` for each, as if it had been sampled


class Pooled(NamedTuple):
    chunks: Sequence[Chunk]
    values: np.ndarray  # float32, with a row for each chunk, and then padding


type Reading = NewTokens | PromptScores | Pooled


class Pending(NamedTuple):
    """A call's result, which the device may still be computing."""

    result: jax.Array
    read: Callable[[np.ndarray], Reading]


class Head(Protocol):
    """A module of this package. It keeps no state of its own."""

    def programs(
        self, blueprint: Blueprint, selection: Selection, buckets: Buckets, sizes: PoolSizes
    ) -> list[Program]:
        """Those of each stage in ascending order of size."""

    def launch(
        self, state: DeviceState, buckets: Buckets, step: Step, find_bans: FindBans
    ) -> list[Pending]:
        """Nothing, if the step has no work for this head."""
