"""Gives a trial's outcome, from the store or by running it in a child.

A wrong result or a crash is stored for good, and a time-out for a while. A failure of the child's
start, of the reference, or of a card that is full says nothing of the candidate, and is not stored.
Nor is the death or time-out of a child that ran beside others, since they may have caused it.
"""

import re
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import NamedTuple, Self

from jaxmm.common.progress import progress
from jaxmm.isolation.children import ChildCrashedError, ChildError, ChildSilentError
from jaxmm.options.environment import seconds_from
from jaxmm.tuning.child import TrialProcess
from jaxmm.tuning.in_process import InProcess
from jaxmm.tuning.store import Store, TimeOut, TrialOutcome
from jaxmm.tuning.trial import TrialTiming, on_gpu

_SEARCH_SECONDS = 240  # after which optional trials are skipped
# How long a retry waits after one, two, three, and four or more time-outs in a row. A busy machine
# may cause one, but a kernel that truly hangs must not cost every start its whole limit.
_BACKOFF_HOURS = (0, 1, 24, 7 * 24)
_OUT_OF_MEMORY = re.compile(
    "out.of.memory|alloc.?failed|failed to allocate|MemoryError|unable to allocate"
    "|BlasLt is unavailable|No BLAS support|CUBLAS_STATUS_NOT_INITIALIZED"
    "|cudaErrorMemoryAllocation|Recorded commands are not empty",
    re.IGNORECASE,
)


class Trial(NamedTuple):
    """One candidate on one input. Both functions run in the child, and must be picklable."""

    candidate: str
    inputs: str  # names what `prepare` makes, which several candidates may share
    prepare: Callable[[], object]  # all that is not the candidate's work
    run: Callable[[], TrialTiming]  # raises if the candidate is wrong

    @property
    def key(self) -> str:
        return f"{self.candidate} on {self.inputs}"


class Unchecked(Exception):
    """A trial has no outcome, through no fault of its candidate."""


class Outcomes:
    """What the judges of one start share. It shows progress only if a trial has to run."""

    def __init__(self, store: Store, steps: int) -> None:
        self.store = store
        self.deadline = time.monotonic() + seconds_from("JAXMM_TUNE_SECONDS", _SEARCH_SECONDS)
        self._steps = steps
        self._steps_done: set[Hashable] = set()
        self._advance_bar: Callable[[int], None] | None = None
        self._bar = ExitStack()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show_progress(self) -> None:
        with self._lock:
            if self._advance_bar is None:
                bar = progress("Trying kernels, once for this card", self._steps)
                self._advance_bar = self._bar.enter_context(bar)
                self._advance_bar(len(self._steps_done))

    def step_done(self, step: Hashable) -> None:
        with self._lock:
            if self._advance_bar and step not in self._steps_done:
                self._advance_bar(1)
            self._steps_done.add(step)


class Judge:
    """Runs trials in one child, which starts only if one has to run."""

    def __init__(
        self, outcomes: Outcomes, child: TrialProcess | InProcess, *, gpu: bool, alone: bool = True
    ) -> None:
        self.obstacle: str | None = None  # why it can run no more trials
        self._outcomes = outcomes
        self._store = outcomes.store
        self._child = child
        self._needs_gpu = gpu
        self._alone = alone
        self._unprepared: dict[str, str] = {}  # why, by `Trial.inputs`

    def outcome(self, trial: Trial, *, optional: bool = False) -> TrialOutcome:
        """The trial's outcome. Raises `Unchecked` if there can be none.

        An `optional` trial is skipped once the search is out of time, and later starts skip it too.
        """
        stored = self._store.read(trial.key)
        if stored and not self._should_retry(trial, stored, optional):
            return stored
        if optional and not stored and time.monotonic() >= self._outcomes.deadline:
            outcome = TrialOutcome(skipped=True)
        else:
            outcome = self._run(trial, stored.time_out if stored else None)
        self._store.write(trial.key, outcome)
        return outcome

    def _should_retry(self, trial: Trial, stored: TrialOutcome, optional: bool) -> bool:
        if stored.skipped:
            return not optional
        last = stored.time_out
        has_time_limit = isinstance(self._child, TrialProcess)
        if last is None or self._store.is_fresh(trial.key) or not has_time_limit:
            return False
        if self._child.seconds > last.limit_seconds:
            return True
        backoff_hours = _BACKOFF_HOURS[min(last.in_a_row, len(_BACKOFF_HOURS)) - 1]
        rested_seconds = abs(time.time() - last.at)  # the clock may have been set back
        return rested_seconds >= backoff_hours * 3600

    def _run(self, trial: Trial, earlier: TimeOut | None) -> TrialOutcome:
        self._prepare(trial)
        try:
            timing = self._child.call(trial.run)
        except ChildError as error:
            may_be_crowding = not self._alone and isinstance(
                error, ChildSilentError | ChildCrashedError
            )
            if may_be_crowding or _OUT_OF_MEMORY.search(str(error)):
                raise self._give_up(str(error)) from None
            if not isinstance(error, ChildSilentError):
                return TrialOutcome(failure=str(error))
            in_a_row = earlier.in_a_row + 1 if earlier else 1
            time_out = TimeOut(in_a_row, time.time(), self._child.seconds)
            return TrialOutcome(failure=str(error), time_out=time_out)
        return TrialOutcome(timing.seconds, timing.temp_bytes)

    def _prepare(self, trial: Trial) -> None:
        if self.obstacle:
            raise Unchecked(self.obstacle)
        if trial.inputs in self._unprepared:
            raise Unchecked(self._unprepared[trial.inputs])
        self._outcomes.show_progress()
        try:
            has_gpu = self._child.set_up(on_gpu)  # starts a new child if a failure ended the last
        except ChildError as error:
            raise self._give_up(f"a child process could not start: {error}") from None
        if self._needs_gpu and not has_gpu:
            raise self._give_up("a child process could not use the GPU")
        try:
            self._child.set_up(trial.prepare)
        except ChildError as error:
            cause = f"the reference failed: {error}"
            if isinstance(error, ChildSilentError) or _OUT_OF_MEMORY.search(str(error)):
                raise self._give_up(cause) from None
            self._unprepared[trial.inputs] = cause
            raise Unchecked(cause) from None

    def _give_up(self, cause: str) -> Unchecked:
        """Run no more trials, since each would fail for the same cause."""
        self.obstacle = cause
        return Unchecked(cause)
