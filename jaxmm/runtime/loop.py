"""The engine's thread: schedule a step, launch it, then read the one before."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxmm.engine.detokenizer import Detokenizer
from jaxmm.engine.request import Request
from jaxmm.engine.scheduler import Scheduler
from jaxmm.errors import EngineError
from jaxmm.folder import first_line
from jaxmm.reply import Reply
from jaxmm.runtime.compiler import compilations
from jaxmm.runtime.runner import Launched, Runner

logger = logging.getLogger("jaxmm")

# Called on the engine's thread with each piece, or with the error that ends the request.
type Listener = Callable[[Reply | EngineError], None]


class Job(NamedTuple):
    request: Request
    detokenizer: Detokenizer


@dataclass
class Stats:
    error: str | None = None  # why the engine has stopped
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0  # the share of pages that running requests hold
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    encoded_images: int = 0
    preemptions: int = 0
    compilations_after_ready: int = 0


class StepLoop:
    """Other threads only send it messages, so the scheduler needs no lock."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler, self._runner = scheduler, runner
        self._jobs: dict[Request, tuple[Detokenizer, Listener]] = {}
        self._in_flight: Launched | None = None
        self._stats = Stats()
        self._compilations_when_ready = compilations.value
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._accepting = threading.Lock()  # no job may enter the inbox after its last emptying
        self._thread = threading.Thread(target=self._run, name="jaxmm-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job, listener: Listener) -> None:
        def add() -> None:
            self._jobs[job.request] = job.detokenizer, listener
            self._scheduler.add(job.request)

        with self._accepting:
            if self._stats.error:
                raise EngineError(self._stats.error)
            self._inbox.put(add)

    def abort(self, job: Job) -> None:
        """Does nothing to a job that has ended."""
        self._inbox.put(lambda: self._finish(job.request))

    def stats(self) -> Stats:
        scheduler = self._scheduler
        return replace(
            self._stats,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_usage=1 - scheduler.pages.available / scheduler.pages.size,
            preemptions=scheduler.preemptions,
            compilations_after_ready=compilations.value - self._compilations_when_ready,
        )

    def close(self) -> None:
        self._inbox.put(lambda: self._stop("The engine has been closed."))
        if threading.current_thread() is not self._thread:  # the collector may call from there
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stats.error:
                if self._inbox.empty() and (self._jobs or self._in_flight):
                    self._step()
                else:
                    self._inbox.get()()
            if self._in_flight:
                self._in_flight.read()
        except Exception as error:
            logger.exception("The engine failed.")
            self._stop(f"The engine has failed: {first_line(error)}")
        while not self._inbox.empty():
            self._inbox.get()()
        self._in_flight = None
        self._runner.close()
        for _, listener in self._jobs.values():
            listener(EngineError(self._stats.error))
        self._jobs.clear()

    def _stop(self, reason: str) -> None:
        with self._accepting:
            self._stats.error = self._stats.error or reason

    def _step(self) -> None:
        step = self._scheduler.schedule()
        self._stats.encoded_images += len(step.encodes)
        previous = self._in_flight
        self._in_flight = self._runner.launch(step) if step.chunks else None
        if previous:
            sampled = previous.read()
            rows = zip(previous.requests, sampled["ids"], sampled["logprobs"], strict=True)
            for request, ids, logprobs in rows:
                if not request.finished:  # else it ended while this step ran
                    self._deliver(request, ids, logprobs)

    def _deliver(self, request: Request, ids: np.ndarray, logprobs: np.ndarray) -> None:
        detokenizer, listener = self._jobs[request]
        if ids[0] < 0:
            self._finish(request, spoilt=True)
            listener(EngineError("The model's logits are not finite. Try a wider --dtype."))
            return
        if len(request.token_ids) == request.prompt_length:
            self._stats.prompt_tokens += request.prompt_length
            self._stats.cached_tokens += request.cached_tokens or 0
        self._stats.generated_tokens += 1
        self._scheduler.append(request, int(ids[0]))
        piece = detokenizer.piece(ids, logprobs)
        if piece.finish_reason:
            self._finish(request)
        listener(piece)

    def _finish(self, request: Request, *, spoilt: bool = False) -> None:
        if self._jobs.pop(request, None):
            self._scheduler.finish(request, spoilt=spoilt)
