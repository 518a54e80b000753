"""Brings the engine back after a step has run short of device memory."""

import logging

from jaxmm.engine.jobs import ActiveJobs
from jaxmm.engine.stats import Stats
from jaxmm.errors import EngineError, first_line
from jaxmm.runtime.runner import Runner
from jaxmm.runtime.shortage import shortage
from jaxmm.scheduler.scheduler import Scheduler
from jaxmm.scheduler.step import Step

logger = logging.getLogger("jaxmm")

_MAX_FAILURES_WITHOUT_A_TOKEN = 3
_IMAGE_FAILED = "Memory ran out while encoding this request's image alone. Lower max_image_tokens."


class Recovery:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, jobs: ActiveJobs, counts: Stats
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._jobs = jobs
        self._counts = counts
        self._failures = 0  # since the last token
        self._tokens_at_last_failure = 0

    def recover(self, error: Exception) -> None:
        """A failed call may have consumed the pools, so make new ones and compute again.

        Raises if the error is no shortage, or if recovering has not helped.
        """
        match shortage(error):
            case "pool":
                self._rebuild_pools(error)
            case "outside":
                self._reload_programs(error)
            case None:
                raise error
        self._scheduler.restart()
        self._counts.rebuilds += 1

    def fail_lost_images(self, step: Step | None) -> None:
        """Ends the requests whose images could not be encoded even alone."""
        if lost := self._runner.vision.take_lost_images():
            for request in self._scheduler.lose_images(lost, step):
                self._jobs.fail(request, EngineError(_IMAGE_FAILED), may_hold_nan=True)

    def _rebuild_pools(self, error: Exception) -> None:
        # Blaming a vision call halves the batch or fails a request, so that cannot go on for ever.
        if not self._runner.vision.blame():
            self._count_failure(error)
        logger.warning(f"A step failed, so running requests are recomputed: {first_line(error)}")
        self.fail_lost_images(None)
        self._runner.rebuild()

    def _reload_programs(self, error: Exception) -> None:
        """Memory ran short outside the pool, where only another program can have taken it."""
        logger.warning(f"A step failed, so the programs are loaded again: {first_line(error)}")
        try:
            self._count_failure(error)
            self._runner.reload()
        except Exception as again:
            if shortage(again) != "outside":
                raise
            raise EngineError(
                "Memory ran out outside XLA's pool, so another program has probably taken it. "
                f"Leave it more with --gpu-memory-utilization. ({first_line(again)})"
            ) from again

    def _count_failure(self, error: Exception) -> None:
        tokens = self._counts.generated_tokens + self._counts.prompt_tokens  # an embedder has those
        if tokens > self._tokens_at_last_failure:
            self._failures = 0
        self._tokens_at_last_failure = tokens
        self._failures += 1
        if self._failures > _MAX_FAILURES_WITHOUT_A_TOKEN:
            raise error
