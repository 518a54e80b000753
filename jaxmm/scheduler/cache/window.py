"""The cache group of layers with a sliding window. It shares the full layers' pool of pages.

A request holds a page in each band for every 64 tokens of its window, and gives them back once no
later query can see them. A prefill takes its pages chunk by chunk, and its chunks are shorter when
few are free.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxmm.common.units import PAGE, cdiv
from jaxmm.ops.paging import Paging
from jaxmm.scheduler.cache.group import CacheGroup, Hit, Need
from jaxmm.scheduler.cache.hashes import PageHashes, full_pages
from jaxmm.scheduler.cache.pages import PagePool
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.step import Chunk, WindowRow


@dataclass
class _Window:
    hashes: PageHashes
    first: int  # the index, among the request's pages, of the first that it still holds
    pages: list[list[int]]  # from there on, each with one for every band
    published: int
    branches: tuple[int, ...]  # the pages at which later requests are likely to leave this one

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class SlidingWindow(CacheGroup):
    def __init__(
        self, pool: PagePool, paging: Paging, least_chunk: int, *, prefix_caching: bool
    ) -> None:
        """A request is admitted only if there is room for chunks of `least_chunk` tokens."""
        self._pool = pool
        self._paging = paging
        self._least_chunk = least_chunk
        self._prefix_caching = prefix_caching
        self._windows: dict[Request, _Window] = {}
        self._new_rows: list[WindowRow] = []

    def longest_hit(self, hashes: PageHashes, most: int) -> int:
        """A hit needs only the window before its end."""
        count = most if self._prefix_caching else 0
        index = count - 1
        while index >= self._paging.first_in_window(count):
            if len(self._cached(hashes[index])) < self._paging.bands:
                count = index
            index -= 1
        return count

    def need(self, request: Request, hit: Hit) -> Need:
        cached = self._hit_pages(hit)
        fresh = min(
            cdiv(request.known, PAGE) - hit.usable,
            self._paging.window_pages(self._least_chunk) - len(cached),
        )
        return Need(fresh * self._paging.bands, [page for bands in cached for page in bands])

    def admit(self, request: Request, hit: Hit, next_in_line: Request | None) -> None:
        pages = [self._pool.take(0, bands) for bands in self._hit_pages(hit)]
        first = hit.usable - len(pages)
        # A prompt ends by opening the reply, which the next turn's history may spell differently.
        last = request.prompt_length // PAGE
        branches = hit.usable, hit.found, last - 1, last
        self._windows[request] = _Window(hit.hashes, first, pages, hit.usable, branches)
        if pages:
            self._new_rows.append(WindowRow(request.slot, first, np.array(pages).T))

    def next_stop(self, request: Request) -> int:
        room = self._windows[request].end + self._pool.available // self._paging.bands
        return min(request.known, room * PAGE)

    def turn_page(self, request: Request) -> bool:
        if not request.decoding:
            return True
        self.publish(request)
        self._give_back(request)
        window = self._windows[request]
        if window.end * PAGE == request.computed:
            if not self._pool.can_take(self._paging.bands):
                return False
            window.pages.append(self._pool.take(self._paging.bands))
        return True

    def advance(self, request: Request) -> None:
        window = self._windows[request]
        while window.end * PAGE < request.computed:
            window.pages.append(self._pool.take(self._paging.bands))
        self.publish(request)

    def publish(self, request: Request) -> None:
        window = self._windows[request]
        while self._prefix_caching and window.published < full_pages(request):
            if window.published >= window.first:
                names = self._names(window.hashes[window.published])
                pages = window.pages[window.published - window.first]
                for page, name in zip(pages, names, strict=True):
                    self._pool.publish(page, name)
            window.published += 1

    def release(self, request: Request, *, may_hold_nan: bool) -> None:
        self.publish(request)
        window = self._windows.pop(request)
        if may_hold_nan:  # by name, since it has given some of them back
            for index in range(window.published):
                self._pool.withdraw(self._names(window.hashes[index]))
        self._pool.release([page for bands in window.pages for page in bands])

    def close_step(
        self,
        decodes: Sequence[Request],
        drafts: Mapping[Request, Sequence[int]],
        chunks: Sequence[Chunk],
    ) -> np.ndarray:
        """int32[bands, tokens]: where each of a step's tokens is written.

        Only now do the chunks give pages back, so that no other request writes them in this step.
        """
        pages = []
        offsets: list[int] = []
        for request in decodes:
            count = 1 + len(drafts.get(request, ()))
            pages += [self._windows[request].pages[-1]] * count
            offsets += range(request.computed - count, request.computed)
        slots = [np.array(pages, np.int32).reshape(-1, self._paging.bands) * PAGE]
        slots[0] += np.array(offsets, np.int32)[:, None] % PAGE
        for chunk in chunks:
            window = self._windows[chunk.request]
            indices = np.arange(chunk.start, chunk.end)
            of_tokens = np.array(window.pages)[indices // PAGE - window.first]
            slots.append(of_tokens * PAGE + indices[:, None] % PAGE)
            self._give_back(chunk.request)
        return np.concatenate(slots).T

    def take_new_rows(self) -> list[WindowRow]:
        rows = self._new_rows
        self._new_rows = []
        return rows

    def _give_back(self, request: Request) -> None:
        """A long prompt's would flush the prefix cache, so few of them stay in it for long."""
        window = self._windows[request]
        first_seen = self._paging.first_in_window
        while window.first < first_seen(request.computed // PAGE):
            is_wanted = any(first_seen(end) <= window.first < end for end in window.branches)
            self._pool.release(window.pages.pop(0), evict_first=not is_wanted)
            window.first += 1

    def _hit_pages(self, hit: Hit) -> list[list[int]]:
        indices = range(self._paging.first_in_window(hit.usable), hit.usable)
        return [self._cached(hit.hashes[index]) for index in indices]

    def _cached(self, digest: bytes) -> list[int]:
        return self._pool.cached_prefix(self._names(digest))

    def _names(self, digest: bytes) -> list[bytes]:
        return [digest + band.to_bytes(2) for band in range(self._paging.bands)]
