"""Decides what each step computes. It never touches a tensor.

A request has tokens known and tokens computed, and a step spends one budget on the difference,
oldest request first. Nobody is admitted behind an unfinished prefill, so only the newest running
request can be in one: decodes never wait for it, and it always finds the image pool unpinned.

A step counts as computed once it is scheduled. The device runs steps in order, so its pages can be
shared or reused at once, and the next step can be scheduled before this one's tokens are read.
Drafts are only more tokens of a decode. Those that prove wrong are taken back when that is read.
"""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxmm.common.units import PAGE
from jaxmm.scheduler.cache.manager import CacheManager
from jaxmm.scheduler.cache.snapshots import StateCopy
from jaxmm.scheduler.drafter import Drafter, Drafting, Verdict
from jaxmm.scheduler.image_rows import ImageRowPool
from jaxmm.scheduler.prompt import MediaUnit
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.waiting import WaitingQueue


class SchedulerLimits(NamedTuple):
    requests: int  # at most `step_tokens`
    step_tokens: int
    step_patches: int  # a step's first image is encoded even if it is larger
    pages: int  # enough for the longest request
    image_rows: int  # enough for the largest image
    prefix_caching: bool = True
    short_context: int | None = None  # past this length a request changes its rotary table
    snapshots: int = 0  # of recurrent state; a model that has such state needs them for any hit
    drafting: Drafting | None = None


class PlacedUnit(NamedTuple):
    image: MediaUnit
    rows: np.ndarray


class Chunk(NamedTuple):
    request: Request
    start: int
    end: int
    images: list[PlacedUnit]
    samples: bool


class Score(NamedTuple):
    """A sampler row that is made to take a prompt's own next token, to give its probability."""

    request: Request
    index_in_prompt: int  # of the token whose logits it reads
    row: int  # that token's place among the step's


@dataclass
class Step:
    decodes: list[Request] = field(default_factory=list)  # each with its last token, which samples
    drafts: dict[Request, list[int]] = field(default_factory=dict)  # to follow those, and sample
    chunks: list[Chunk] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    encodes: list[PlacedUnit] = field(default_factory=list)
    admitted: list[Request] = field(default_factory=list)
    prefix_hits: list[Request] = field(default_factory=list)  # admitted with pages already filled
    state_copies: list[StateCopy] = field(default_factory=list)  # to be made first
    tokens: int = 0
    patches: int = 0

    @property
    def sampler_rows(self) -> int:
        return len(self.decodes) + len(self.chunks) + len(self.scores)


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.cache = CacheManager(
            limits.pages,
            snapshots=range(limits.requests, limits.requests + limits.snapshots),
            prefix_caching=limits.prefix_caching,
            short_context=limits.short_context,
        )
        self.drafter = Drafter(limits.drafting) if limits.drafting else None
        self.images = ImageRowPool(limits.image_rows)
        self.waiting = WaitingQueue()
        self.running: list[Request] = []  # oldest first
        self.preemptions = 0
        self.image_hits = 0  # images that were found in the pool
        self.image_encodes = 0
        self._free_slots = list(range(limits.requests))

    @property
    def kv_usage(self) -> float:
        """The share of pages that running requests hold."""
        return 1 - self.cache.pages.available / self.limits.pages

    def add(self, request: Request) -> None:
        request.queued_at = time.monotonic()
        self.waiting.add(request)

    def schedule(self) -> Step:
        for request in self.cache.outdated(self.running):
            self._preempt(request)
        step = Step()
        preemptions_before = self.preemptions
        caught_up = self._continue_running(step)
        # Nobody is admitted behind an unfinished prefill, or just after pages have run out.
        while caught_up and self.preemptions == preemptions_before:
            admitted = self._admit(step)
            if admitted is None:
                break
            caught_up = self._add_chunk(admitted, step)
        self._add_drafts(step)
        step.state_copies = self.cache.snapshots.take_copies()
        self.images.unpin_all()
        return step

    def append(self, request: Request, token_id: int) -> None:
        """Records a token that a step has sampled."""
        if len(request.token_ids) == request.prompt_length:
            self.cache.vouch_for_prompt(request)
        request.token_ids.append(token_id)
        request.unread -= 1

    def take_back(self, verdict: Verdict) -> None:
        """Forgets the drafts that a step has rejected."""
        assert self.drafter
        self.drafter.learn(verdict)
        request = verdict.request
        rejected = verdict.drafted - verdict.accepted
        request.unread -= rejected
        if request.decoding:  # or else it has been stopped, and has nothing computed
            request.computed -= rejected

    def finish(self, request: Request, *, may_hold_nan: bool = False) -> None:
        """Frees all that a request holds. Pages that `may_hold_nan` are not offered again."""
        request.finished = True
        self.waiting.forget(request)
        if request.slot >= 0:
            self._stop(request, may_hold_nan=may_hold_nan)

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
            for request in step.prefix_hits:
                images_of[request] = request.images_in(0, request.computed)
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
            request.unread = 0
        self.cache.clear()
        self.images = ImageRowPool(self.limits.image_rows)

    def _continue_running(self, step: Step) -> bool:
        """Adds the running requests to a step. False if one is left in the midst of a prefill."""
        caught_up = True
        for request in self.running:  # preemption shortens the list from its end, which is safe
            computed = request.computed
            known = len(request.token_ids) + request.unread
            if known >= request.max_length:
                continue
            if computed % PAGE == 0 and not self._make_room(request):
                continue
            if not request.decoding:
                caught_up = self._add_chunk(request, step)
                continue
            # Decodes are nearly all of the work. Spelt out here, one costs a fifth of a chunk.
            step.decodes.append(request)
            step.tokens += 1
            request.computed = known
            request.unread += 1
        return caught_up

    def _add_drafts(self, step: Step) -> None:
        """Lengthens the decodes of a small step. One with a prefill is busy enough already."""
        if not self.drafter or step.chunks or len(step.decodes) > self.drafter.most_requests:
            return
        room = {
            request: min(self.cache.room_for_drafts(request), request.max_length - request.known)
            for request in step.decodes
            if request.known > request.drafts_from
        }
        step.drafts = self.drafter.propose(room, len(step.decodes))
        for request, drafts in step.drafts.items():
            step.tokens += len(drafts)
            request.computed += len(drafts)
            request.unread += len(drafts)

    def _make_room(self, request: Request) -> bool:
        """Finds a page for a request's next token. False if it had to be preempted itself."""
        while not self.cache.turn_page(request):
            newest = self.running[-1]
            self._preempt(newest)
            if newest is request:
                return False
        return True

    def _preempt(self, request: Request) -> None:
        self._stop(request)
        self.waiting.add_preempted(request)
        self.preemptions += 1

    def _admit(self, step: Step) -> Request | None:
        if not self.waiting or not self._free_slots or step.tokens == self.limits.step_tokens:
            return None
        if step.sampler_rows >= self.limits.requests:
            return None
        request = self.waiting.peek()
        if request.unread:  # it was preempted in this step, and cannot be recomputed yet
            return None
        if not self.cache.admit(request):
            self.waiting.hold_turn()
            return None
        self.running.append(self.waiting.pop())
        request.slot = self._free_slots.pop()
        self.cache.start(request, self.waiting.peek() if self.waiting else None)
        if request.cached_tokens is None:  # its first admission
            request.cached_tokens = request.computed
            request.admitted_at = time.monotonic()
        step.admitted.append(request)
        if request.computed > 0:
            step.prefix_hits.append(request)
        return request

    def _add_chunk(self, request: Request, step: Step) -> bool:
        """Adds as much of a request as fits to the step. True if that reaches its last token."""
        start = request.computed
        end = min(self.cache.next_stop(request), start + self.limits.step_tokens - step.tokens)
        first_score = max(start, request.unscored.start)
        if first_score < request.unscored.stop:  # each of those tokens needs a sampler row
            end = min(end, first_score + self.limits.requests - step.sampler_rows)
        placed = []
        for image in request.images_in(start, end):
            rows = self._place(image, step, is_first_use=start <= image.start)
            if rows is None:
                end = max(start, image.start)
                break
            placed.append(PlacedUnit(image, rows))
        samples = end == request.known
        if end > start:
            step.chunks.append(Chunk(request, start, end, placed, samples))
            for index in range(first_score, min(end, request.unscored.stop)):
                step.scores.append(Score(request, index, step.tokens + index - start))
            step.tokens += end - start
            request.computed = end
            request.decoding = samples
            if samples:
                request.unread += 1
            self.cache.publish(request)
        return samples

    def _place(self, image: MediaUnit, step: Step, *, is_first_use: bool) -> np.ndarray | None:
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
        request.decoding = False
