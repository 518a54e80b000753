"""Decides which decodes carry drafts: guesses at their next tokens, which the same step checks.

A step with drafts costs more than one without. So it gets them only if enough are likely to be
right, by each request's own record, or if none have been tried for a while. A guess that was held
back still joins the record, if the host can compare it with the tokens that came.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from jaxmm.options.speculation import Speculation
from jaxmm.scheduler.lookup import Lookup
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.wire import FROM_DRAFT_LAYER

_FIRST_ACCEPTANCE = 0.6  # what a new request is credited with
_NEWEST_WEIGHT = 1 / 3  # of a step, in a request's record
_RETRY_AFTER_STEPS = 48
_UNREAD_WITHOUT_DRAFTS = 2  # the tokens of this step and of the one in flight

# A request and a count -> at most so many tokens to follow those that it has, read or not.
type Guesser = Callable[[Request, int], list[int]]


class Drafting(NamedTuple):
    speculation: Speculation
    most_requests: int  # a larger batch keeps the device busy without drafts
    break_even: float  # the share of a step's places for drafts that must bring a token


class Verdict(NamedTuple):
    """What the device made of one request's drafts. The first `accepted` were right."""

    request: Request
    drafted: int
    accepted: int


class _HeldBack(NamedTuple):
    start: int  # among the request's tokens
    guess: list[int]


class Drafter:
    def __init__(self, drafting: Drafting) -> None:
        speculation = drafting.speculation
        self.most_requests = drafting.most_requests
        self.guess: Guesser = Lookup(speculation) if speculation.method == "ngram" else _on_device
        self.verdicts = 0
        self.drafted = 0
        self.accepted_by_position = [0] * speculation.drafts
        self._most_drafts = speculation.drafts
        self._least_gain = drafting.break_even * speculation.drafts  # in tokens, for each decode
        self._acceptance: WeakKeyDictionary[Request, float] = WeakKeyDictionary()
        self._held_back: WeakKeyDictionary[Request, _HeldBack] = WeakKeyDictionary()
        self._just_missed: WeakSet[Request] = WeakSet()
        self._steps_without = 0

    def propose(self, room: Mapping[Request, int], decodes: int) -> dict[Request, list[int]]:
        """The drafts for a step of so many `decodes`. `room` is the most that each may have."""
        drafts = {}
        expected_gain = 0.0
        for request, most in room.items():
            self._judge_held_back(request)
            guess = self.guess(request, min(most, self._most_drafts)) if most > 0 else []
            if guess and not self._is_misplaced(request, guess):
                drafts[request] = guess
                expected_gain += len(guess) * self._acceptance.get(request, _FIRST_ACCEPTANCE)

        self._just_missed.clear()
        pays = expected_gain >= self._least_gain * decodes
        if drafts and (pays or self._steps_without >= _RETRY_AFTER_STEPS):
            self._steps_without = 0
            return drafts
        self._steps_without += 1
        for request, guess in drafts.items():
            if FROM_DRAFT_LAYER not in guess:
                self._held_back.setdefault(request, _HeldBack(request.computed, guess))
        return {}

    def learn(self, verdict: Verdict) -> None:
        request, drafted, accepted = verdict
        self._record(request, accepted / drafted)
        if accepted < drafted:
            self._just_missed.add(request)
        self.verdicts += 1
        self.drafted += drafted
        for position in range(accepted):
            self.accepted_by_position[position] += 1

    def _is_misplaced(self, request: Request, guess: list[int]) -> bool:
        """The host places a guess after the drafts in flight, as if they were right.

        After a miss they were misplaced themselves, and without a pause all later ones would be.
        """
        has_drafts_in_flight = request.unread > _UNREAD_WITHOUT_DRAFTS
        is_from_host = FROM_DRAFT_LAYER not in guess
        return is_from_host and has_drafts_in_flight and request in self._just_missed

    def _judge_held_back(self, request: Request) -> None:
        """Once a token has differed from the guess, or all of it has come true."""
        if request not in self._held_back:
            return
        start, guess = self._held_back[request]
        came = request.token_ids[start : start + len(guess)]
        right = 0
        while right < len(came) and came[right] == guess[right]:
            right += 1
        if right < len(came) or right == len(guess):
            del self._held_back[request]
            self._record(request, right / len(guess))

    def _record(self, request: Request, share_right: float) -> None:
        before = self._acceptance.get(request, _FIRST_ACCEPTANCE)
        self._acceptance[request] = before + _NEWEST_WEIGHT * (share_right - before)


def _on_device(request: Request, count: int) -> list[int]:
    return [FROM_DRAFT_LAYER] * count
