"""The scheduler's one view of the caches. It asks each cache group in turn."""

from collections.abc import Mapping, Sequence

from jaxmm.common.units import PAGE
from jaxmm.scheduler.cache.full_attention import FullAttention
from jaxmm.scheduler.cache.group import CacheGroup, Hit
from jaxmm.scheduler.cache.hashes import PageHashes
from jaxmm.scheduler.cache.recurrent import RecurrentState
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.step import CacheWork, Chunk


class CacheManager:
    def __init__(
        self, pages: int, snapshots: range, *, prefix_caching: bool, short_context: int | None
    ) -> None:
        """Past `short_context` tokens, if it is set, a model takes another rotary table."""
        self.attention = FullAttention(pages, prefix_caching=prefix_caching)
        self.recurrent = RecurrentState(snapshots)
        self._groups: list[CacheGroup] = [self.attention]
        if prefix_caching and snapshots:
            self._groups.append(self.recurrent)
        self._short_context = short_context
        self._hashes: dict[Request, PageHashes] = {}
        self._long_context: set[Request] = set()

    def find_room(self, request: Request) -> Hit | None:
        """The prefix from which a request would go on, or None if it must wait for room."""
        if self._has_outgrown_its_table(request):
            self._long_context.add(request)
            self._hashes[request] = PageHashes(request, long_context=True)
        elif request not in self._hashes:
            self._hashes[request] = PageHashes(request)
        hashes = self._hashes[request]
        # The last token is always computed, since its logits are needed.
        pages = [0 if request.is_being_scored else (request.known - 1) // PAGE]
        for group in self._groups:
            pages.append(group.longest_hit(hashes, most=pages[-1]))
        hit = Hit(hashes, usable=pages[-1], found=pages[1])
        return hit if all(group.has_room(request, hit) for group in self._groups) else None

    def admit(self, request: Request, hit: Hit, next_in_line: Request | None) -> None:
        for group in self._groups:
            group.admit(request, hit, next_in_line)

    def next_stop(self, request: Request) -> int:
        return min(group.next_stop(request) for group in self._groups)

    def turn_page(self, request: Request) -> bool:
        return all(group.turn_page(request) for group in self._groups)

    def publish(self, request: Request) -> None:
        for group in self._groups:
            group.publish(request)

    def vouch_for_prompt(self, request: Request) -> None:
        """Its logits were finite, so no page of its prompt holds NaN."""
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
        return CacheWork(
            self.attention.kv_slots(decodes, drafts, chunks),
            self.attention.take_new_rows(),
            self.recurrent.pool.take_copies(),
            frozenset(self._long_context),
        )

    def _has_outgrown_its_table(self, request: Request) -> bool:
        if self._short_context is None or request in self._long_context:
            return False
        return self._short_context < request.known < request.max_length


def _free_slots_in_last_page(request: Request) -> int:
    return -request.computed % PAGE
