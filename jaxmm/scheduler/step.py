"""A scheduled step. It holds all that the runner needs, so requests may move on once it is made."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxmm.scheduler.prompt import MediaUnit
from jaxmm.scheduler.request import Adapter, Request


class PlacedUnit(NamedTuple):
    image: MediaUnit
    rows: np.ndarray  # of the image pool


class Chunk(NamedTuple):
    """The part of a prefill that one step computes."""

    request: Request
    start: int
    token_ids: Sequence[int]
    images: Sequence[PlacedUnit]
    samples: bool
    scored_ids: Sequence[int] = ()  # for each of its first tokens, the next one, to be scored

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Admission(NamedTuple):
    request: Request
    slot: int
    output_ids: Sequence[int]  # from before a preemption


class TableRow(NamedTuple):
    slot: int
    pages: Sequence[int]


class WindowRow(NamedTuple):
    slot: int
    first: int  # the index of the first of these among its request's pages
    pages: np.ndarray  # [bands, pages]


class StateCopy(NamedTuple):
    """Between two entries of the device's states. The slots' entries come first, then snapshots."""

    source: int
    target: int


class CacheWork(NamedTuple):
    """What a step does to the caches."""

    kv_slots: np.ndarray  # for each of its tokens: page * PAGE + offset
    table_rows: Sequence[TableRow] = ()  # of prefix hits, to whose pages no token is written
    state_copies: Sequence[StateCopy] = ()  # to be made first, in this order
    long_context: Set[Request] = frozenset()  # those whose keys the long rotary table turns
    window_slots: np.ndarray | None = None  # [bands, tokens], if layers have a window
    window_rows: Sequence[WindowRow] = ()  # of prefix hits
    adapter_slots: Mapping[Adapter, int] = {}
    adapter_loads: Sequence[Adapter] = ()  # those that are not in their slots yet

    def slot_of(self, adapter: Adapter | None) -> int:
        return -1 if adapter is None else self.adapter_slots[adapter]


@dataclass(frozen=True, kw_only=True)
class Step:
    """Its tokens are those of the decodes, and then those of the chunks."""

    decodes: Sequence[Request] = ()  # each with its last token, which the device holds
    drafts: Mapping[Request, Sequence[int]] = field(default_factory=dict)  # to follow those
    unjudged: Set[Request] = frozenset()  # decodes whose drafts of the step before are in flight
    chunks: Sequence[Chunk] = ()
    # For each decode and then each chunk:
    slots: Sequence[int]
    lengths: Sequence[int]  # of its request, up to its last token in this step
    cache: CacheWork
    encodes: Sequence[PlacedUnit] = ()
    admitted: Sequence[Admission] = ()

    @property
    def tokens(self) -> int:
        return len(self.cache.kv_slots)

    @property
    def requests(self) -> list[Request]:
        return [*self.decodes, *(chunk.request for chunk in self.chunks)]

    @property
    def sampling(self) -> list[Request]:
        """In the order of the sampler's rows. Only the last chunk can fall short of sampling."""
        return [*self.decodes, *(chunk.request for chunk in self.chunks if chunk.samples)]
