"""The scheduler's one view of the caches. It asks each cache group in turn."""

from collections.abc import Mapping, Sequence

from jaxmm.common.units import PAGE
from jaxmm.scheduler.cache.adapter_slots import AdapterSlots
from jaxmm.scheduler.cache.full_attention import FullAttention
from jaxmm.scheduler.cache.group import CacheGroup, Hit, Need
from jaxmm.scheduler.cache.hashes import PageHashes
from jaxmm.scheduler.cache.pages import PagePool
from jaxmm.scheduler.cache.recurrent import RecurrentState
from jaxmm.scheduler.cache.window import SlidingWindow
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.step import CacheWork, Chunk


class CacheManager:
    def __init__(self, limits: SchedulerLimits) -> None:
        caching = limits.prefix_caching
        self.pool = PagePool(limits.pages)
        self.recurrent = RecurrentState(range(limits.requests, limits.requests + limits.snapshots))
        self.attention = None
        self.window = None
        if limits.paging.has_full_layers:
            self.attention = FullAttention(self.pool, prefix_caching=caching)
        if limits.paging.window:
            self.window = SlidingWindow(
                self.pool, limits.paging, limits.least_chunk, prefix_caching=caching
            )
        self.adapters = AdapterSlots(limits.adapter_slots)
        groups = (
            self.attention,
            self.window,
            self.recurrent if caching and limits.snapshots else None,
            self.adapters if limits.adapter_slots else None,
        )
        self._groups: list[CacheGroup] = [group for group in groups if group]
        self._short_context = limits.short_context
        self._hashes: dict[Request, PageHashes] = {}
        self._long_context: set[Request] = set()

    def find_room(self, request: Request) -> Hit | None:
        """The prefix from which a request would go on, or None if it must wait for room."""
        hit = self._hit(request)
        needs = [group.need(request, hit) for group in self._groups]
        if any(need.must_wait for need in needs):
            return None
        return hit if self._cost_of(needs) <= self.pool.available else None

    def pages_to_admit(self, request: Request) -> int:
        hit = self._hit(request)
        return self._cost_of([group.need(request, hit) for group in self._groups])

    def lacks_pages(self, prefill: Request, end: int) -> bool:
        """Whether its chunk could not reach `end`. Only windows take their pages as it goes."""
        return bool(self.window and self.window.next_stop(prefill) < min(end, prefill.known))

    def admit(self, request: Request, hit: Hit, next_in_line: Request | None) -> None:
        # Only the first group takes fresh pages, which could evict those of the others' hits.
        for group in reversed(self._groups):
            group.admit(request, hit, next_in_line)

    def next_stop(self, request: Request) -> int:
        return min(group.next_stop(request) for group in self._groups)

    def turn_page(self, request: Request) -> bool:
        return all(group.turn_page(request) for group in self._groups)

    def advance(self, request: Request) -> None:
        for group in self._groups:
            group.advance(request)

    def vouch_for_prompt(self, request: Request) -> None:
        """Its logits were finite, so no page of its prompt holds NaN."""
        if self.attention:
            self.attention.vouch_for_prompt(request)

    def release(self, request: Request, *, may_hold_nan: bool) -> None:
        for group in self._groups:
            group.release(request, may_hold_nan=may_hold_nan)

    def forget(self, request: Request) -> None:
        """For one that has finished, and holds nothing."""
        self._hashes.pop(request, None)
        self._long_context.discard(request)

    def room_for_drafts(self, request: Request) -> int:
        """How many drafts may follow a request's last computed token.

        They stay in that token's page, and leave its last place empty. So they never need a page,
        and the host has read all their verdicts before it publishes one or saves a state.
        """
        room = _free_slots_in_last_page(request) - 1
        if self._short_context is not None and request not in self._long_context:
            room = min(room, self._short_context - request.known)
        return room

    def outdated(self, running: list[Request]) -> list[Request]:
        """The requests whose cached keys no longer serve, and must all be computed again."""
        if self._short_context is None:
            return []
        return [request for request in running if self._has_outgrown_its_table(request)]

    def take_work(
        self,
        decodes: Sequence[Request],
        drafts: Mapping[Request, Sequence[int]],
        chunks: Sequence[Chunk],
    ) -> CacheWork:
        """For the step that has just been scheduled."""
        window_slots = self.window.close_step(decodes, drafts, chunks) if self.window else None
        if self.attention:
            kv_slots = self.attention.kv_slots(decodes, drafts, chunks)
        else:
            assert window_slots is not None
            kv_slots = window_slots[0]  # which no layer uses, but which tell tokens from padding
        return CacheWork(
            kv_slots,
            self.attention.take_new_rows() if self.attention else (),
            self.recurrent.pool.take_copies(),
            frozenset(self._long_context),
            window_slots,
            self.window.take_new_rows() if self.window else (),
            dict(self.adapters.slot_of),
            self.adapters.take_loads(),
        )

    def _hit(self, request: Request) -> Hit:
        if self._has_outgrown_its_table(request):
            self._long_context.add(request)
            self._hashes[request] = PageHashes(request, long_context=True)
        elif request not in self._hashes:
            self._hashes[request] = PageHashes(request)
        hashes = self._hashes[request]
        # The last token is always computed, since its logits are needed.
        most = 0 if request.needs_every_token else (request.known - 1) // PAGE
        found = self._groups[0].longest_hit(hashes, most)
        return Hit(hashes, self._usable(request, hashes, found), found)

    def _cost_of(self, needs: Sequence[Need]) -> int:
        cached = [page for need in needs for page in need.cached]
        return self.pool.cost_of(sum(need.fresh for need in needs), cached)

    def _usable(self, request: Request, hashes: PageHashes, found: int) -> int:
        """The longest hit that every group has, and that ends inside no span."""
        usable = found
        while True:
            shorter = request.prompt.last_cut(usable * PAGE) // PAGE
            # The first group has just found this hit, and need not walk its pages again.
            for group in self._groups[1:] if shorter == found else self._groups:
                shorter = group.longest_hit(hashes, shorter)
            if shorter == usable:
                return usable
            usable = shorter

    def _has_outgrown_its_table(self, request: Request) -> bool:
        if self._short_context is None or request in self._long_context:
            return False
        return self._short_context < request.known < request.max_length


def _free_slots_in_last_page(request: Request) -> int:
    return -request.computed % PAGE
