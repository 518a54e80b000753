"""Decides which KV pages each request holds, and what a later request may reuse.

The scheduler asks it for room. What makes cached content valid is known only here.

A model with recurrent state can go on from a prefix only if it has a snapshot of the state there.
Snapshots are saved between steps, at three kinds of page boundary: near the end of a prompt, near
the end of a reply, and where a request finds pages but no snapshot, since requests branch there.
"""

from jaxmm.common.units import PAGE, cdiv
from jaxmm.scheduler.cache.pages import PagePool
from jaxmm.scheduler.cache.snapshots import SnapshotPool
from jaxmm.scheduler.request import Request

_LONG_CONTEXT_SALT = b"long context"
# A prompt ends by opening the reply, which the next turn's history may spell differently.
_OPENING_TOKENS = 8
# Nobody is admitted behind a prefill that has stopped. If others wait, it must save this much.
_TOKENS_WORTH_A_WAIT = 512


class CacheManager:
    def __init__(
        self, pages: int, snapshots: range, *, prefix_caching: bool, short_context: int | None
    ) -> None:
        """Past `short_context` tokens, if it is set, a model takes another rotary table."""
        self.pages = PagePool(pages)
        self.snapshots = SnapshotPool(snapshots)
        self._prefix_caching = prefix_caching
        self._needs_snapshots = prefix_caching and len(snapshots) > 0
        self._short_context = short_context

    def admit(self, request: Request) -> bool:
        """Gives a request pages for all its known tokens, if there is room. Some may be a hit.

        Taking them at once means that no prefill is begun only to be preempted.
        """
        if self._has_outgrown_its_table(request):
            request.long_context = True
            request.add_salt(_LONG_CONTEXT_SALT)
        found = self._cached_prefix(request)
        cached = self._up_to_last_snapshot(request, found)
        fresh = cdiv(request.known, PAGE) - len(cached)
        if not self.pages.can_take(fresh, cached):
            return False
        request.pages = self.pages.take(fresh, cached)
        request.published = len(cached)
        request.computed = len(cached) * PAGE
        request.branch = len(found) * PAGE if len(found) > len(cached) else 0
        return True

    def start(self, request: Request, next_in_line: Request | None) -> None:
        """For an admitted request that has its slot: restores its state, and plans to save it."""
        if not self._needs_snapshots:
            return
        if request.computed > 0:
            self.snapshots.restore(_hash_so_far(request), request)
        near_end = (request.known - _OPENING_TOKENS) // PAGE * PAGE
        gain = near_end - max(request.branch, request.computed)
        holds_up_others = next_in_line is not None and next_in_line.prompt is not request.prompt
        is_worthwhile = gain >= (_TOKENS_WORTH_A_WAIT if holds_up_others else PAGE)
        request.near_end = near_end if is_worthwhile else 0

    def next_stop(self, request: Request) -> int:
        """The length beyond which a request's next chunk may not go."""
        stops = request.branch, request.near_end, request.known
        return next(stop for stop in stops if stop > request.computed)

    def room_for_drafts(self, request: Request) -> int:
        """How many drafts may follow a request's last computed token.

        They stay in that token's page, and leave its last place empty. So they never need a page,
        and the host has read all their verdicts before it publishes one or saves a state.
        """
        room = -request.computed % PAGE - 1
        if self._short_context is not None and not request.long_context:
            room = min(room, self._short_context - request.known)
        return room

    def turn_page(self, request: Request) -> bool:
        """For a request whose computed tokens end with a page. False if no next page is free."""
        if len(request.pages) * PAGE == request.computed:
            if not self.pages.can_take(1):
                return False
            request.pages += self.pages.take(1)
        self.publish(request)
        if self._needs_snapshots and request.computed > 0:
            self._save_state(request)
        return True

    def publish(self, request: Request) -> None:
        """Offers a request's full pages to later ones."""
        if not self._prefix_caching:
            return
        full_pages = min(request.computed, len(request.token_ids)) // PAGE
        while request.published < full_pages:
            index = request.published
            self.pages.publish(request.pages[index], request.page_hash(index))
            request.published += 1

    def vouch_for_prompt(self, request: Request) -> None:
        """Its logits were finite, so no page of its prompt holds NaN."""
        self.pages.vouch_for(request.pages[: request.prompt_length // PAGE])

    def release(self, request: Request, *, may_hold_nan: bool = False) -> None:
        """Takes back a request's pages. If they `may_hold_nan`, only proven ones stay on offer."""
        self.publish(request)
        self.snapshots.forget(request)
        if may_hold_nan:
            self.pages.withdraw_unproven(request.pages)
            for index in range(request.published):
                self.snapshots.drop(request.page_hash(index))
        self.pages.release(request.pages)
        request.pages = []
        request.computed = 0

    def outdated(self, running: list[Request]) -> list[Request]:
        """The requests whose cached keys no longer serve, and must all be computed again."""
        if self._short_context is None:
            return []
        return [request for request in running if self._has_outgrown_its_table(request)]

    def clear(self) -> None:
        """Forgets all content. No request may hold a page."""
        self.pages = PagePool(self.pages.size)
        self.snapshots = SnapshotPool(self.snapshots.entries)

    def _save_state(self, request: Request) -> None:
        digest = _hash_so_far(request)
        if request.decoding:
            self.snapshots.save_reply(request, digest)
        elif request.computed in (request.branch, request.near_end):
            self.snapshots.save(request, digest, is_branch=request.computed == request.branch)

    def _cached_prefix(self, request: Request) -> list[int]:
        if not self._prefix_caching:
            return []
        # The last token is always computed, since its logits are needed.
        reusable = (request.known - 1) // PAGE
        if request.unscored:  # so are those of its other tokens
            reusable = request.unscored.start // PAGE
        return self.pages.cached_prefix(map(request.page_hash, range(reusable)))

    def _up_to_last_snapshot(self, request: Request, pages: list[int]) -> list[int]:
        count = len(pages)
        while (
            self._needs_snapshots and count and request.page_hash(count - 1) not in self.snapshots
        ):
            count -= 1
        return pages[:count]

    def _has_outgrown_its_table(self, request: Request) -> bool:
        if self._short_context is None or request.long_context:
            return False
        return self._short_context < request.known < request.max_length


def _hash_so_far(request: Request) -> bytes:
    """Names the state of a request whose computed tokens end with a page."""
    return request.page_hash(request.computed // PAGE - 1)
