"""The cache group of layers that attend to every earlier token, whose KV lies in pages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxmm.common.units import PAGE, cdiv
from jaxmm.scheduler.cache.group import CacheGroup, Hit, Need
from jaxmm.scheduler.cache.hashes import PageHashes, full_pages
from jaxmm.scheduler.cache.pages import PagePool
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.step import Chunk, TableRow


@dataclass
class _Table:
    hashes: PageHashes
    pages: list[int]
    published: int  # how many of them the prefix cache has been offered


class FullAttention(CacheGroup):
    def __init__(self, pool: PagePool, *, prefix_caching: bool) -> None:
        self.pool = pool
        self._prefix_caching = prefix_caching
        self._tables: dict[Request, _Table] = {}
        self._new_rows: list[TableRow] = []

    def longest_hit(self, hashes: PageHashes, most: int) -> int:
        return len(self._cached(hashes, most)) if self._prefix_caching else 0

    def need(self, request: Request, hit: Hit) -> Need:
        """For all its known tokens, so that no prefill is begun only to be preempted."""
        fresh = cdiv(request.known, PAGE) - hit.usable
        return Need(fresh, self._cached(hit.hashes, hit.usable))

    def admit(self, request: Request, hit: Hit, next_in_line: Request | None) -> None:
        need = self.need(request, hit)
        pages = self.pool.take(need.fresh, need.cached)
        self._tables[request] = _Table(hit.hashes, pages, published=hit.usable)
        if hit.usable:
            self._new_rows.append(TableRow(request.slot, tuple(pages)))

    def turn_page(self, request: Request) -> bool:
        table = self._tables[request]
        if len(table.pages) * PAGE == request.computed:
            if not self.pool.can_take(1):
                return False
            table.pages += self.pool.take(1)
        self.publish(request)
        return True

    def advance(self, request: Request) -> None:
        self.publish(request)

    def publish(self, request: Request) -> None:
        table = self._tables[request]
        while self._prefix_caching and table.published < full_pages(request):
            self.pool.publish(table.pages[table.published], table.hashes[table.published])
            table.published += 1

    def release(self, request: Request, *, may_hold_nan: bool) -> None:
        self.publish(request)
        pages = self._tables.pop(request).pages
        if may_hold_nan:
            self.pool.withdraw_unproven(pages)
        self.pool.release(pages)

    def vouch_for_prompt(self, request: Request) -> None:
        if table := self._tables.get(request):  # or it has just been preempted
            self.pool.vouch_for(table.pages[: request.prompt_length // PAGE])

    def kv_slots(
        self,
        decodes: Sequence[Request],
        drafts: Mapping[Request, Sequence[int]],
        chunks: Sequence[Chunk],
    ) -> np.ndarray:
        """Where each of a step's tokens is written. A decode's all lie in its last page."""
        tables = self._tables
        slots = [tables[each].pages[-1] * PAGE + (each.computed - 1) % PAGE for each in decodes]
        if drafts:
            last_slots = slots
            slots = []
            for request, last in zip(decodes, last_slots, strict=True):
                slots += range(last - len(drafts.get(request, ())), last + 1)
        of_chunks = [slots_in(tables[each.request].pages, each.start, each.end) for each in chunks]
        return np.concatenate([np.array(slots, np.int32), *of_chunks])

    def take_new_rows(self) -> list[TableRow]:
        """Those that the device's table must be given before it runs the next step."""
        rows = self._new_rows
        self._new_rows = []
        return rows

    def _cached(self, hashes: PageHashes, most: int) -> list[int]:
        return self.pool.cached_prefix(hashes[index] for index in range(most))


def slots_in(pages: Sequence[int], start: int, end: int) -> np.ndarray:
    """The KV slots of a request's tokens from `start` to `end`."""
    indices = np.arange(start, end)
    first = start // PAGE
    return np.array(pages[first : cdiv(end, PAGE)])[indices // PAGE - first] * PAGE + indices % PAGE
