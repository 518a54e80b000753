"""The threads that prepare requests.

Two kinds can take seconds, and have threads of their own so that they delay only their like: those
with a great many pixels, and those that may wait for a grammar to compile. Those with a clip or a
document can take minutes, so each has a thread, and they take turns in small pieces.
"""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any

from jaxmm.chat.messages import Conversation
from jaxmm.errors import EngineError, as_request_failure
from jaxmm.intake.backlog import Backlog, Claim
from jaxmm.intake.lane import TurnTakingPool
from jaxmm.intake.opening import has_pages, open_part, pixels_to_decode
from jaxmm.isolation.turns import Turns, pause
from jaxmm.media.decoders import Decoders
from jaxmm.media.fetch import Fetcher
from jaxmm.media.parts import IMAGE, MediaPart, OpenedPart

# Pillow and the tokenizer release the GIL. Each thread holds one full-size picture at most.
_THREADS = min(8, max(2, os.cpu_count() or 1))
_TURNS = _THREADS // 2  # clips and documents that are worked on at one moment
_TURN_TAKERS = 256  # and that have been begun
_LONG_JOBS = _TURNS + 2  # in each lane. Each keeps its decoder's memory while it pauses
_HEAVY_PIXELS = 64 * 10**6  # about a second's work
_CLOSED = "The engine has been closed."


@dataclass
class _Task:
    conversation: Conversation
    work: Callable[[Conversation], Any]
    decodes: bool
    fetched: Future[list[MediaPart]]
    claim: Claim
    opened: list[OpenedPart] = field(default_factory=list)


type _Stage = Callable[[Future[Any], _Task], None]


class Workers:
    def __init__(self, fetcher: Fetcher, backlog: Backlog) -> None:
        self._fetcher = fetcher
        self._backlog = backlog
        self._decoders = Decoders()
        self._usual = TurnTakingPool(_THREADS, "jaxmm-intake")
        self._heavy = TurnTakingPool(_THREADS // 2, "jaxmm-heavy-intake")
        self._constrained = TurnTakingPool(2 * _THREADS, "jaxmm-grammar-intake")
        self._in_turns = TurnTakingPool(_TURN_TAKERS, "jaxmm-clip-intake", _TURNS)
        self._turns = Turns(_TURNS, _LONG_JOBS)
        # The pools' queues hold only the futures, so a task is freed as soon as it is cancelled.
        self._tasks: dict[Future[Any], _Task] = {}

    def submit[T](
        self,
        conversation: Conversation,
        work: Callable[[Conversation], T],
        *,
        decodes: bool,
        may_compile: bool = False,
    ) -> Future[T]:
        """Fetches its URLs, reads its media's headers, then does `work`. Cancelling stops that."""
        result: Future[T] = Future()
        claim = Claim(self._backlog, conversation.owner)
        fetched = self._fetcher.fetch(conversation.media, claim)
        self._tasks[result] = _Task(conversation, work, decodes, fetched, claim)
        result.add_done_callback(self._forget)
        pool = self._constrained if may_compile else self._usual
        stage = self._measure
        if any(part.kind != IMAGE for part in conversation.media):
            pool, stage = self._in_turns, self._work_in_turns
        fetched.add_done_callback(lambda _: self._queue(pool, result, stage))
        return result

    def close(self) -> None:
        for pool in (self._usual, self._heavy, self._constrained, self._in_turns):
            pool.shut_down()
        for result in list(self._tasks):
            _fail(result, EngineError(_CLOSED))
        self._fetcher.close()
        self._decoders.close()

    def _measure(self, result: Future[Any], task: _Task) -> None:
        _open(result, task, self._decoders)
        if any(map(has_pages, task.opened)):
            self._queue(self._in_turns, result, self._work_in_turns)
        elif task.decodes and pixels_to_decode(task.opened) > _HEAVY_PIXELS:
            self._queue(self._heavy, result, _work)
        else:
            _work(result, task)

    def _work_in_turns(self, result: Future[Any], task: _Task) -> None:
        with self._turns.taking(result.done):
            _open(result, task, self._decoders)
            if task.decodes:
                pixels_to_decode(task.opened)  # which refuses too many
            _work(result, task)

    def _queue(self, pool: TurnTakingPool, result: Future[Any], stage: _Stage) -> None:
        def run() -> None:
            try:
                if task := self._tasks.get(result):
                    stage(result, task)
            except BaseException as error:
                if not result.done():
                    _fail(result, as_request_failure(error))

        task = self._tasks.get(result)
        if task is None:  # it has been cancelled
            return
        try:
            pool.submit(task.conversation.owner or result, run)
        except RuntimeError:  # it has been shut down
            _fail(result, EngineError(_CLOSED))

    def _forget(self, result: Future[Any]) -> None:
        task = self._tasks.pop(result)
        task.fetched.cancel()
        task.claim.release()
        for opened in task.opened:
            opened.media.discard()


def _open(result: Future[Any], task: _Task, decoders: Decoders) -> None:
    for part in task.fetched.result()[len(task.opened) :]:
        pause()
        if not result.done():
            task.opened.append(open_part(part, decoders))
    if result.done():
        raise CancelledError


def _work(result: Future[Any], task: _Task) -> None:
    result.set_result(task.work(task.conversation.with_media(task.opened)))


def _fail(result: Future[Any], error: Exception) -> None:
    with contextlib.suppress(InvalidStateError):  # it has just ended
        result.set_exception(error)
