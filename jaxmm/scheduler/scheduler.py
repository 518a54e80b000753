"""Decides what each step computes. It never touches a tensor.

A request has tokens known and tokens computed, and a step spends one budget on the difference,
decodes first. Nobody is admitted behind an unfinished prefill, so each priority has at most one.
Decodes do not wait for them, and the most urgent always finds the image pool unpinned.

A step counts as computed once it is scheduled. The device runs steps in order, so its pages can be
shared or reused at once, and the next step can be scheduled before this one's tokens are read.
Drafts are only more tokens of a decode. Those that prove wrong are taken back when that is read.
"""

import time
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from jaxmm.common.units import PAGE
from jaxmm.scheduler.cache.manager import CacheManager
from jaxmm.scheduler.displacement import in_the_way
from jaxmm.scheduler.drafter import Drafter, Verdict
from jaxmm.scheduler.image_rows import ImageRowPool
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.prompt import MediaUnit
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.step import Admission, Chunk, PlacedUnit, Step
from jaxmm.scheduler.waiting import WaitingQueue


@dataclass
class _OpenStep:
    """A step while it is being filled."""

    decodes: list[Request] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    encodes: list[PlacedUnit] = field(default_factory=list)
    admitted: list[Admission] = field(default_factory=list)
    tokens: int = 0
    patches: int = 0


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.cache = CacheManager(limits)
        self.drafter = Drafter(limits.drafting) if limits.drafting else None
        self.images = ImageRowPool(limits.image_rows)
        self.waiting = WaitingQueue()
        self.running: list[Request] = []  # the most urgent first, and then the oldest
        self.preemptions = 0
        self.image_hits = 0  # images that were found in the pool
        self.image_encodes = 0
        self._free_slots = list(range(limits.requests))

    @property
    def kv_usage(self) -> float:
        """The share of pages that running requests hold."""
        return 1 - self.cache.pool.available / self.limits.pages

    def add(self, request: Request, may_draft: Callable[[], bool] = lambda: True) -> None:
        """`may_draft` is asked before the request's next tokens are guessed."""
        request.queued_at = time.monotonic()
        self.waiting.add(request)
        if self.drafter:
            self.drafter.follow(request, may_draft)

    def schedule(self) -> Step:
        for request in self.cache.outdated(self.running):
            self._preempt(request)
        while in_way := in_the_way(self.waiting, self.running, self.cache, self.limits):
            self._preempt(in_way)
        step = _OpenStep()
        preemptions_before = self.preemptions
        prefills = self._add_decodes(step)
        may_admit = self.preemptions == preemptions_before  # not just after pages have run out
        while prefill := self._next_prefill(prefills, step, may_admit):
            if not self._add_chunk(prefill, step):
                break
        self.images.unpin_all()
        return self._close(step)

    def append(self, request: Request, token_id: int) -> None:
        """Records a token that a step has sampled."""
        if not request.has_output:
            self.cache.vouch_for_prompt(request)
        request.token_ids.append(token_id)
        request.tokens_in_flight -= 1

    def take_back(self, verdict: Verdict) -> None:
        """Forgets the drafts that a step has rejected. The others are now tokens, to be read."""
        assert self.drafter
        self.drafter.learn(verdict)
        request, drafted, accepted = verdict
        request.drafts_in_flight -= drafted
        request.tokens_in_flight += accepted
        if request.decoding:  # or else it has been stopped, and has nothing computed
            request.computed -= drafted - accepted

    def finish(self, request: Request, *, may_hold_nan: bool = False) -> None:
        """Frees all that a request holds. Pages that `may_hold_nan` are not offered again."""
        request.finished = True
        self.waiting.forget(request)
        if request.slot >= 0:
            self._stop(request, may_hold_nan=may_hold_nan)
        self.cache.forget(request)
        if self.drafter:
            self.drafter.forget(request)

    def lose_images(self, digests: set[bytes], step: Step | None) -> list[Request]:
        """Forgets images that could not be encoded, and names the requests that relied on them.

        With a `step`, those are the ones that it computed from such an image's rows. Without one,
        they are all running requests that have such an image.
        """
        for digest in digests:
            self.images.forget(digest)
        if step is None:
            images_of = {request: request.prompt.images for request in self.running}
        else:
            images_of = {}
            for chunk in step.chunks:
                images_of[chunk.request] = [placed.image for placed in chunk.images]
            for request, _, _ in step.admitted:  # whose prefix hit this step may be filling
                images_of[request] = request.prompt.images_in(0, request.computed)
        return [
            request
            for request, images in images_of.items()
            if any(image.digest in digests for image in images)
        ]

    def restart(self) -> None:
        """The device's state is lost, and the steps in flight with it. All is computed again."""
        while self.running:
            self._preempt(self.running[-1])
        for request in self.waiting:
            request.tokens_in_flight = 0
            request.drafts_in_flight = 0
        self.cache = CacheManager(self.limits)
        self.images = ImageRowPool(self.limits.image_rows)

    def _add_decodes(self, step: _OpenStep) -> list[Request]:
        """Returns the running requests that are in a prefill, the most urgent first."""
        prefills = []
        most = self._most_decodes()
        for request in self.running:  # preemption shortens the list from its end, which is safe
            known = request.known
            if known >= request.max_length:
                continue
            if request.decoding and step.tokens == most:
                continue
            if request.computed % PAGE == 0 and not self._make_room(request):
                continue
            if not request.decoding:
                prefills.append(request)
                continue
            # Decodes are nearly all of the work. Spelt out here, one costs a fifth of a chunk.
            step.decodes.append(request)
            step.tokens += 1
            request.computed = known
            request.tokens_in_flight += 1
        return prefills

    def _most_decodes(self) -> int:
        """All of them, unless some must sit out a step for a span to fit in it."""
        prefill = next((request for request in self.running if not request.decoding), None)
        if prefill is None or self.waiting.outranks(prefill):  # whose tokens would leave no room
            return self.limits.step_tokens
        end = prefill.prompt.next_cut(prefill.computed)
        kept = end - prefill.computed if end <= self.cache.next_stop(prefill) else 0
        return self.limits.step_tokens - kept

    def _next_prefill(
        self, prefills: list[Request], step: _OpenStep, may_admit: bool
    ) -> Request | None:
        """Only a more urgent request is admitted ahead of an unfinished one."""
        is_next_waiting = not prefills or self.waiting.outranks(prefills[0])
        if may_admit and is_next_waiting and (admitted := self._admit(step)):
            return admitted
        return prefills.pop(0) if prefills else None

    def _close(self, step: _OpenStep) -> Step:
        unjudged = {request for request in step.decodes if request.drafts_in_flight}
        drafts = self._add_drafts(step)
        members = step.decodes + [chunk.request for chunk in step.chunks]
        return Step(
            decodes=step.decodes,
            drafts=drafts,
            unjudged=unjudged,
            chunks=step.chunks,
            slots=[request.slot for request in members],
            lengths=[request.computed for request in members],
            cache=self.cache.take_work(step.decodes, drafts, step.chunks),
            encodes=step.encodes,
            admitted=step.admitted,
        )

    def _add_drafts(self, step: _OpenStep) -> dict[Request, list[int]]:
        """Lengthens the decodes of a small step. One with a prefill is busy enough already."""
        if not self.drafter or step.chunks or len(step.decodes) > self.drafter.most_requests:
            return {}
        room = {
            request: min(self.cache.room_for_drafts(request), request.max_length - request.known)
            for request in step.decodes
        }
        drafts = self.drafter.propose(room)
        for request, guess in drafts.items():
            request.computed += len(guess)
            request.drafts_in_flight += len(guess)
        return drafts

    def _make_room(self, request: Request) -> bool:
        """Finds a page for a request's next token. False if it had to be preempted itself."""
        while not self.cache.turn_page(request):
            last = self.running[-1]
            self._preempt(last)
            if last is request:
                return False
        return True

    def _preempt(self, request: Request) -> None:
        self._stop(request)
        self.waiting.add_preempted(request)
        self.preemptions += 1

    def _admit(self, step: _OpenStep) -> Request | None:
        if not self.waiting or not self._free_slots or step.tokens == self.limits.step_tokens:
            return None
        request = self.waiting.next_to_admit(self.cache.adapters)
        if request.tokens_in_flight:  # it was preempted in this step, and cannot be recomputed yet
            return None
        hit = self.cache.find_room(request)
        if hit is None:
            self.waiting.hold_turn()
            return None
        self.waiting.take(request)
        insort(self.running, request, key=attrgetter("priority"))
        request.slot = self._free_slots.pop()
        request.computed = hit.usable * PAGE
        self.cache.admit(request, hit, self.waiting.peek() if self.waiting else None)
        if request.cached_tokens is None:  # its first admission
            request.cached_tokens = request.computed
            request.admitted_at = time.monotonic()
        output_ids = request.token_ids[request.prompt_length :]
        step.admitted.append(Admission(request, request.slot, output_ids))
        return request

    def _add_chunk(self, request: Request, step: _OpenStep) -> bool:
        """Adds as much of a request as fits to the step. True if that reaches its last token."""
        start = request.computed
        end = min(self.cache.next_stop(request), start + self.limits.step_tokens - step.tokens)
        end = request.prompt.last_cut(end)
        placed = []
        for image in request.prompt.images_in(start, end):
            rows = self._place(image, step, is_first_use=start <= image.start)
            if rows is None:
                end = max(start, image.start)
                break
            placed.append(PlacedUnit(image, rows))
        samples = end == request.known
        if end > start:
            ids = request.token_ids
            scored_ids = ids[start + 1 : end + 1] if request.is_being_scored else []
            step.chunks.append(Chunk(request, start, ids[start:end], placed, samples, scored_ids))
            step.tokens += end - start
            request.computed = end
            request.decoding = samples
            if samples:
                request.tokens_in_flight += 1
            self.cache.advance(request)
        return samples

    def _place(self, image: MediaUnit, step: _OpenStep, *, is_first_use: bool) -> np.ndarray | None:
        """An image's pool rows, after adding it to the step's encodes if need be."""
        rows = self.images.find(image.digest)
        if rows is not None:
            if is_first_use and not image.continues:  # its later chunks are no hits
                self.image_hits += 1
            return rows
        over_budget = step.encodes and step.patches + image.patches > self.limits.step_patches
        if over_budget or image.rows > self.images.unpinned:
            return None
        rows = self.images.add(image.digest, image.rows)
        step.encodes.append(PlacedUnit(image, rows))
        step.patches += image.patches
        self.image_encodes += 1
        return rows

    def _stop(self, request: Request, *, may_hold_nan: bool = False) -> None:
        self.cache.release(request, may_hold_nan=may_hold_nan)
        self.running.remove(request)
        self._free_slots.append(request.slot)
        request.slot = -1
        request.computed = 0
        request.decoding = False
