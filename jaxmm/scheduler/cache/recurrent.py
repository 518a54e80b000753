"""The cache group of layers that keep a recurrent state, which lies in each request's slot.

A request can go on from a prefix only if there is a snapshot of the state there. Snapshots are
saved between steps, at three kinds of page boundary: near the end of a prompt, near the end of a
reply, and where a request finds pages but no snapshot, since requests branch there.
"""

from typing import NamedTuple

from jaxmm.common.units import PAGE
from jaxmm.scheduler.cache.group import CacheGroup, Hit
from jaxmm.scheduler.cache.hashes import PageHashes, full_pages
from jaxmm.scheduler.cache.snapshots import SnapshotPool
from jaxmm.scheduler.request import Request

# A prompt ends by opening the reply, which the next turn's history may spell differently.
_OPENING_TOKENS = 8
# Nobody is admitted behind a prefill that has stopped. If others wait, it must save this much.
_TOKENS_WORTH_A_WAIT = 512


class _Stops(NamedTuple):
    """The lengths at which a prefill stops to save its state, or 0."""

    hashes: PageHashes
    branch: int  # where it leaves the cached pages
    near_end: int


class RecurrentState(CacheGroup):
    def __init__(self, entries: range) -> None:
        self.pool = SnapshotPool(entries)
        self._stops: dict[Request, _Stops] = {}

    def longest_hit(self, hashes: PageHashes, most: int) -> int:
        return next((count for count in range(most, 0, -1) if hashes[count - 1] in self.pool), 0)

    def admit(self, request: Request, hit: Hit, next_in_line: Request | None) -> None:
        if hit.usable:
            self.pool.restore(hit.hashes[hit.usable - 1], request)
        branch = hit.found * PAGE if hit.found > hit.usable else 0
        near_end = (request.known - _OPENING_TOKENS) // PAGE * PAGE
        gain = near_end - hit.found * PAGE
        holds_up_others = next_in_line is not None and next_in_line.prompt is not request.prompt
        is_worthwhile = gain >= (_TOKENS_WORTH_A_WAIT if holds_up_others else PAGE)
        self._stops[request] = _Stops(hit.hashes, branch, near_end if is_worthwhile else 0)

    def next_stop(self, request: Request) -> int:
        _, branch, near_end = self._stops[request]
        return next(stop for stop in (branch, near_end, request.known) if stop > request.computed)

    def turn_page(self, request: Request) -> bool:
        if request.computed == 0:
            return True
        hashes, branch, near_end = self._stops[request]
        digest = hashes[request.computed // PAGE - 1]
        if request.decoding:
            self.pool.save_reply(request, digest)
        elif request.computed in (branch, near_end):
            self.pool.save(request, digest, is_branch=request.computed == branch)
        return True

    def release(self, request: Request, *, may_hold_nan: bool) -> None:
        hashes = self._stops.pop(request).hashes
        self.pool.forget(request)
        if may_hold_nan:
            for index in range(full_pages(request)):
                self.pool.drop(hashes[index])
