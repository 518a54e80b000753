"""Lets long work on many threads take turns, so that none holds up another's.

A thread works inside `Turns.taking`. Wherever it could stop, it calls `pause`.
"""

import threading
import time
from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from operator import attrgetter

from jaxmm.isolation.channel import Cancelled

_TURN_SECONDS = 0.1
_MOST_YIELDED_SECONDS = 2.0  # for which work that has had many turns lets newer work go first
_OVERDUE_SECONDS = 0.3  # after which work that has not paused no longer counts as having a turn
_MOST_OVERDUE = 2
_POLL_SECONDS = 0.2
# A long job waits only for others in its own lane. These part the lanes, by the work expected.
_LANE_BOUNDS_SECONDS = (5, 50)
_current = threading.local()


@dataclass(eq=False)
class _Work:
    turns: "Turns"
    cancelled: Cancelled
    priority: int  # lower is sooner
    has_turn: threading.Event = field(default_factory=threading.Event)
    worked_seconds: float = 0.0
    began: float = 0.0  # its turn
    due: float = 0.0  # of the most urgent that wait, the earliest goes next
    lane: list["_Work"] | None = None  # during a long job


class Turns:
    def __init__(self, at_once: int, long_jobs: int) -> None:
        """So many threads work `at_once`, and each lane holds `long_jobs`."""
        self._at_once = at_once
        self._long_jobs = long_jobs
        self._lanes: dict[int, list[_Work]] = defaultdict(list)  # those under way stand first
        self._waiting: list[_Work] = []
        self._working: list[_Work] = []
        self._lock = threading.Lock()

    @contextmanager
    def taking(self, cancelled: Cancelled, priority: int = 0) -> Iterator[None]:
        """Waits for a first turn. Every wait raises CancelledError once `cancelled`."""
        work = _current.work = _Work(self, cancelled, priority)
        try:
            self._wait(work)
            yield
        finally:
            _current.work = None
            with self._lock:
                self._remove(work)
                self._give_turns()

    @contextmanager
    def _in_lane(self, work: _Work, seconds: float) -> Iterator[None]:
        with self._lock:
            lane = work.lane = self._lanes[bisect(_LANE_BOUNDS_SECONDS, seconds)]
            under_way = min(len(lane), self._long_jobs)
            insort(lane, work, lo=under_way, key=attrgetter("priority"))
        try:
            if not self._may_go(work):
                self._wait(work)
            yield
        finally:
            with self._lock:
                lane.remove(work)
                work.lane = None
                self._give_turns()

    def _may_go(self, work: _Work) -> bool:
        return work.lane is None or work in work.lane[: self._long_jobs]

    def _wait(self, work: _Work) -> None:
        """Ends its turn, if it has one, and waits for the next."""
        if work.cancelled():
            raise CancelledError
        with self._lock:
            self._remove(work)
            work.due = time.monotonic() + min(work.worked_seconds, _MOST_YIELDED_SECONDS)
            self._waiting.append(work)
            self._give_turns()
        while not work.has_turn.wait(_POLL_SECONDS):
            if work.cancelled():
                raise CancelledError
            with self._lock:
                self._give_turns()

    def _remove(self, work: _Work) -> None:
        if work in self._waiting:
            self._waiting.remove(work)
        if work in self._working:
            self._working.remove(work)
            work.worked_seconds += time.monotonic() - work.began
            work.has_turn.clear()

    def _give_turns(self) -> None:
        now = time.monotonic()
        overdue = sum(now - work.began > _OVERDUE_SECONDS for work in self._working)
        while len(self._working) < self._at_once + min(overdue, _MOST_OVERDUE):
            ready = filter(self._may_go, self._waiting)
            work = min(ready, key=attrgetter("priority", "due"), default=None)
            if work is None:
                return
            self._waiting.remove(work)
            self._working.append(work)
            work.began = now
            work.has_turn.set()


def pause() -> None:
    """Lets others work, if this thread's turn is over. Outside `Turns.taking` it does nothing."""
    work: _Work | None = getattr(_current, "work", None)
    if work and time.monotonic() - work.began >= _TURN_SECONDS:
        work.turns._wait(work)


def long_job(seconds: float) -> AbstractContextManager[None]:
    """Around work that keeps much memory while it pauses, such as a video's decoder.

    Only a few jobs of about so many `seconds` are under way at once. The others wait here, and hold
    no turn meanwhile.
    """
    work: _Work | None = getattr(_current, "work", None)
    return work.turns._in_lane(work, seconds) if work else nullcontext()
