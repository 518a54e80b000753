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
from jaxmm.engine.scheduler import Scheduler, Step
from jaxmm.errors import EngineError
from jaxmm.folder import first_line
from jaxmm.reply import Reply
from jaxmm.runtime.compiler import compilations
from jaxmm.runtime.runner import Launched, Runner
from jaxmm.runtime.shortage import shortage

logger = logging.getLogger("jaxmm")

_MAX_FRUITLESS_REBUILDS = 3
_IMAGE_FAILED = "Memory ran out while encoding this request's image alone. Lower max_image_tokens."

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
    rebuilds: int = 0  # of the device's state, after memory ran short
    vision_batch_patches: int = 0  # the most that are packed; it falls if memory runs short
    compilations_after_ready: int = 0


class StepLoop:
    """Other threads only send it messages, so the scheduler needs no lock."""

    def __init__(self, runner: Runner) -> None:
        self._scheduler, self._runner = Scheduler(runner.capacity), runner
        self._fruitless_rebuilds = 0  # since the last token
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
            vision_batch_patches=self._runner.vision_patches,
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
        try:
            self._launch_and_read()
        except Exception as error:
            if not shortage(error):
                raise
            self._recover(error)

    def _launch_and_read(self) -> None:
        step = self._scheduler.schedule()
        self._stats.encoded_images += len(step.encodes)
        previous = self._in_flight
        self._in_flight = self._runner.launch(step) if step.chunks else None
        self._fail_lost_images(step)
        if previous:
            sampled = previous.read()
            rows = zip(previous.requests, sampled["ids"], sampled["logprobs"], strict=True)
            for request, ids, logprobs in rows:
                if not request.finished:  # else it ended while this step ran
                    self._deliver(request, ids, logprobs)

    def _recover(self, error: Exception) -> None:
        """A failed call may have consumed the pools, so make new ones and compute again."""
        self._in_flight = None
        # Blaming a vision call halves the batch or fails a request, so that cannot go on for ever.
        self._fruitless_rebuilds += not self._runner.blame_vision()
        if self._fruitless_rebuilds > _MAX_FRUITLESS_REBUILDS:
            raise error
        logger.warning(f"A step failed, so running requests are recomputed: {first_line(error)}")
        self._fail_lost_images(None)
        self._runner.rebuild()
        self._scheduler.restart()
        self._stats.rebuilds += 1

    def _fail_lost_images(self, step: Step | None) -> None:
        if lost := self._runner.lost_images:
            for request in self._scheduler.lose_images(lost, step):
                self._fail(request, _IMAGE_FAILED)
            lost.clear()

    def _fail(self, request: Request, reason: str) -> None:
        _, listener = self._jobs[request]
        self._finish(request, spoilt=True)
        listener(EngineError(reason))

    def _deliver(self, request: Request, ids: np.ndarray, logprobs: np.ndarray) -> None:
        detokenizer, listener = self._jobs[request]
        if ids[0] < 0:
            self._fail(request, "The model's logits are not finite. Try a wider --dtype.")
            return
        if len(request.token_ids) == request.prompt_length:
            self._stats.prompt_tokens += request.prompt_length
            self._stats.cached_tokens += request.cached_tokens or 0
        self._stats.generated_tokens += 1
        self._fruitless_rebuilds = 0
        self._scheduler.append(request, int(ids[0]))
        piece = detokenizer.piece(ids, logprobs)
        if piece.finish_reason:
            self._finish(request)
        listener(piece)

    def _finish(self, request: Request, *, spoilt: bool = False) -> None:
        if self._jobs.pop(request, None):
            self._scheduler.finish(request, spoilt=spoilt)
