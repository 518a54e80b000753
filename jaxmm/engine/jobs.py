"""The jobs in progress. An error in one job's own work ends that job alone."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import numpy as np

from jaxmm.engine.listeners import Listeners
from jaxmm.engine.pace import Pace
from jaxmm.engine.stats import StatsRecorder
from jaxmm.errors import EngineError, JaxmmError, as_request_failure
from jaxmm.outputs.job import Job
from jaxmm.outputs.pooling_job import AnyJob, PoolingJob
from jaxmm.reply import Reply
from jaxmm.runtime.heads.head import NewTokens, Pooled, PromptScores, Reading
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.scheduler import Scheduler
from jaxmm.scheduler.step import Chunk, Step

_NOT_FINITE = "The model's logits are not finite. Try a wider --dtype."


class ActiveJobs:
    """Only the engine's thread uses it."""

    def __init__(self, scheduler: Scheduler, listeners: Listeners, stats: StatsRecorder) -> None:
        self._scheduler = scheduler
        self._listeners = listeners
        self._stats = stats
        self._by_request: dict[Request, Job] = {}
        self._pooling: dict[Request, PoolingJob] = {}
        self._restricted: dict[Request, Job] = {}  # those that ever ban a token
        self._holding: dict[Request, Job] = {}  # those with tokens held, the longest held first
        self._pace = Pace()
        self._choices: dict[int, set[Request]] = {}  # the unfinished ones, by their prompt's id

    def __len__(self) -> int:
        return len(self._by_request) + len(self._pooling)

    def add(self, jobs: Sequence[AnyJob]) -> None:
        for job in jobs:
            self._choices.setdefault(id(job.request.prompt), set()).add(job.request)
            if isinstance(job, PoolingJob):
                self._pooling[job.request] = job
                self._scheduler.add(job.request)
                continue
            self._by_request[job.request] = job
            if job.restricted:
                self._restricted[job.request] = job
            self._scheduler.add(job.request, job.may_draft)

    def abort(self, jobs: Sequence[AnyJob]) -> None:
        for job in jobs:
            self._finish(job.request)

    def restricted(self, step: Step) -> dict[int, Job]:
        """By sampler row, the step's jobs that may not take every token."""
        if not self._restricted:
            return {}
        rows = enumerate(map(self._restricted.get, step.sampling))
        return {row: job for row, job in rows if job}

    def bans(self, restricted: dict[int, Job], vocab: int) -> dict[int, np.ndarray]:
        """By sampler row, a bit for each token that the next sample must not take."""
        bans = {}
        for row, job in restricted.items():
            if job.request.finished:
                continue
            try:
                bits = job.banned(vocab)
            except BaseException as error:
                self.fail(job.request, as_request_failure(error))
                continue
            if bits is not None:
                bans[row] = bits
        return bans

    def take(self, reading: Reading) -> None:
        """Hands out what a head has read."""
        match reading:
            case PromptScores(tokens, sampled):
                self._score(tokens, sampled)
            case NewTokens(requests, sampled, verdicts):
                for verdict in verdicts:
                    self._scheduler.take_back(verdict)
                self._deliver(requests, sampled)
            case Pooled(chunks, values):
                self._pool(chunks, values)

    def release_held(self, waited_seconds: float) -> None:
        """Passes on the tokens held longest. The engine has just waited so long for the device."""
        count = self._pace.streams(len(self._holding), waited_seconds, time.monotonic())
        for request in list(islice(self._holding, count)):
            self._release(request)

    def fail(self, request: Request, error: JaxmmError, *, may_hold_nan: bool = False) -> None:
        """Ends a request with an error, and the other choices of its prompt with it."""
        for choice in list(self._choices.get(id(request.prompt), ())):
            self._release(choice)
        listener = self._listeners.get(request)
        self._finish(request, may_hold_nan=may_hold_nan)
        if listener:
            listener(error)
        for other in list(self._choices.get(id(request.prompt), ())):
            self._finish(other)

    def _score(self, tokens: Sequence[tuple[Request, int]], sampled: np.ndarray) -> None:
        for (request, index), row in zip(tokens, sampled, strict=True):
            if request.finished:
                continue
            if row["ids"][0] < 0:
                self.fail(request, EngineError(_NOT_FINITE), may_hold_nan=True)
            else:
                self._by_request[request].add_score(index, row)

    def _pool(self, chunks: Sequence[Chunk], values: np.ndarray) -> None:
        for chunk, row in zip(chunks, values, strict=False):
            request = chunk.request
            if request.finished:
                continue
            if not np.isfinite(row).all():
                self.fail(request, EngineError(_NOT_FINITE), may_hold_nan=True)
                continue
            job = self._pooling[request]
            job.add(chunk, row)
            if chunk.samples:
                self._stats.count_prompt(request)
                self._pass_on(request, job.reply)

    def _deliver(self, requests: Sequence[Request], sampled: np.ndarray) -> None:
        """Gives each row of `SAMPLED` to its request. The piece is passed on, or held."""
        tokens = sampled["ids"][:, 0].tolist()
        for row, (request, token) in enumerate(zip(requests, tokens, strict=True)):
            if request.finished:  # while this step ran
                continue
            if token < 0:
                self.fail(request, EngineError(_NOT_FINITE), may_hold_nan=True)
                continue
            self._stats.count_token(request)
            self._scheduler.append(request, token)
            job = self._by_request[request]
            if job.may_hold(token):
                self._holding[request] = job
                continue
            self._release(request, newest_too=False)
            if not request.finished:
                self._pass_on(request, partial(job.accept, sampled, row))

    def _release(self, request: Request, *, newest_too: bool = True) -> None:
        if job := self._holding.pop(request, None):
            self._pass_on(request, partial(job.release, newest_too))

    def _pass_on(self, request: Request, make_piece: Callable[[], Reply]) -> None:
        listener = self._listeners.get(request)
        try:
            piece = make_piece()
        except BaseException as error:
            self.fail(request, as_request_failure(error))
            return
        if piece.finish_reason:
            self._finish(request)
        if listener:
            listener(piece)

    def _finish(self, request: Request, *, may_hold_nan: bool = False) -> None:
        self._listeners.remove(request)
        if not (self._by_request.pop(request, None) or self._pooling.pop(request, None)):
            return
        self._restricted.pop(request, None)
        self._holding.pop(request, None)
        self._scheduler.finish(request, may_hold_nan=may_hold_nan)
        choices = self._choices[id(request.prompt)]
        choices.remove(request)
        if not choices:
            del self._choices[id(request.prompt)]
