"""Who holds each KV page, and which pages the prefix cache can still offer."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    def __init__(self, size: int) -> None:
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._proven: set[int] = set()  # cached pages that are known to hold no NaN

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        pages = []
        for digest in hashes:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return pages

    def can_take(self, fresh: int, cached: Sequence[int] = ()) -> bool:
        return self.cost_of(fresh, cached) <= self.available

    def cost_of(self, fresh: int, cached: Sequence[int]) -> int:
        """By how many `take` would lower those available."""
        return fresh + len([page for page in cached if page in self._idle])

    def take(self, fresh: int, cached: Sequence[int] = ()) -> list[int]:
        """Holds the cached pages, then `fresh` more, evicting the oldest if none is blank."""
        for page in cached:
            self._idle.pop(page, None)
        pages = list(cached)
        for _ in range(fresh):
            pages.append(self._blank.pop() if self._blank else self._evict(next(iter(self._idle))))
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a page. It replaces an idle one with the same content, which would go sooner."""
        twin = self._page_of.get(digest, -1)
        if twin in self._idle:
            self._blank.append(self._evict(twin))
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._hash_of[page] = digest

    def vouch_for(self, pages: Sequence[int]) -> None:
        self._proven.update(page for page in pages if page in self._hash_of)

    def withdraw_unproven(self, pages: Sequence[int]) -> None:
        """Stops offering pages that are still held, unless they are known to hold no NaN."""
        for page in pages:
            if page in self._hash_of and page not in self._proven:
                del self._page_of[self._hash_of.pop(page)]

    def withdraw(self, digests: Iterable[bytes]) -> None:
        """Stops offering these pages, whoever holds them."""
        for digest in digests:
            page = self._page_of.get(digest, -1)
            if page in self._idle:
                self._blank.append(self._evict(page))
            elif page >= 0:
                self.withdraw_unproven([page])

    def release(self, pages: Sequence[int], *, evict_first: bool = False) -> None:
        # Last page first: a prefix's tail is of no use without its head, so it is evicted sooner.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._hash_of:
                self._idle[page] = None
                if evict_first:
                    self._idle.move_to_end(page, last=False)
            elif self._holders[page] == 0:
                self._blank.append(page)

    def _evict(self, page: int) -> int:
        del self._idle[page]
        self._proven.discard(page)
        del self._page_of[self._hash_of.pop(page)]
        return page
