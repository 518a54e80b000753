"""Decides which decodes carry drafts: guesses at their next tokens, which the same step checks.

A step with drafts costs more than one without. So it gets them only if enough are likely to be
right, by each request's own record, or if none have been tried for a while. A guess that was held
back still joins the record, if the host can compare it with the tokens that came.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jaxmm.options.speculation import Speculation
from jaxmm.scheduler.lookup import Lookup
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.wire import FROM_DRAFT_LAYER

_FIRST_ACCEPTANCE = 0.6  # what a new request is credited with
_NEWEST_WEIGHT = 1 / 3  # of a step, in a request's record
_RETRY_AFTER_STEPS = 48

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


@dataclass
class _Record:
    """How one request's drafts have fared."""

    may_draft: Callable[[], bool]
    acceptance: float = _FIRST_ACCEPTANCE
    held_back: _HeldBack | None = None

    def add(self, share_right: float) -> None:
        self.acceptance += _NEWEST_WEIGHT * (share_right - self.acceptance)

    def judge_held_back(self, token_ids: list[int]) -> None:
        """Once a token has differed from the guess, or all of it has come true."""
        if self.held_back is None:
            return
        start, guess = self.held_back
        came = token_ids[start : start + len(guess)]
        right = 0
        while right < len(came) and came[right] == guess[right]:
            right += 1
        if right < len(came) or right == len(guess):
            self.held_back = None
            self.add(right / len(guess))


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
        self._records: dict[Request, _Record] = {}
        self._just_missed: set[Request] = set()
        self._steps_without = 0

    def follow(self, request: Request, may_draft: Callable[[], bool]) -> None:
        self._records[request] = _Record(may_draft)

    def forget(self, request: Request) -> None:
        del self._records[request]
        self._just_missed.discard(request)

    def propose(self, room: Mapping[Request, int]) -> dict[Request, list[int]]:
        """The drafts for a step of decodes. `room` has the most that each of them may have."""
        drafts = {}
        expected_gain = 0.0
        for request, most in room.items():
            record = self._records[request]
            if not record.may_draft():
                continue
            record.judge_held_back(request.token_ids)
            guess = self.guess(request, min(most, self._most_drafts)) if most > 0 else []
            if guess and not self._is_misplaced(request, guess):
                drafts[request] = guess
                expected_gain += len(guess) * record.acceptance

        self._just_missed.clear()
        pays = expected_gain >= self._least_gain * len(room)
        if drafts and (pays or self._steps_without >= _RETRY_AFTER_STEPS):
            self._steps_without = 0
            return drafts
        self._steps_without += 1
        for request, guess in drafts.items():
            record = self._records[request]
            if record.held_back is None and FROM_DRAFT_LAYER not in guess:
                record.held_back = _HeldBack(request.computed, guess)
        return {}

    def learn(self, verdict: Verdict) -> None:
        request, drafted, accepted = verdict
        if not request.finished:
            self._records[request].add(accepted / drafted)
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
        is_from_host = FROM_DRAFT_LAYER not in guess
        return is_from_host and request.drafts_in_flight > 0 and request in self._just_missed


def _on_device(request: Request, count: int) -> list[int]:
    return [FROM_DRAFT_LAYER] * count
