"""One step: schedule it, launch it, then read the step before."""

from functools import partial

import numpy as np

from jaxmm.engine.jobs import ActiveJobs
from jaxmm.engine.recovery import Recovery
from jaxmm.runtime.launched import Launched
from jaxmm.runtime.runner import Runner
from jaxmm.scheduler.scheduler import Scheduler
from jaxmm.scheduler.step import Step


class Stepper:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        jobs: ActiveJobs,
        recovery: Recovery,
        *,
        overlap: bool,
    ) -> None:
        """With `overlap`, the device runs each step while the host reads the last one."""
        self._scheduler = scheduler
        self._runner = runner
        self._jobs = jobs
        self._overlap = overlap
        self._recovery = recovery
        self._in_flight: Launched | None = None

    def step(self) -> None:
        try:
            step = self._scheduler.schedule()
            launched = self._launch(step)
            self._read()
            self._in_flight = launched
            if not self._overlap:
                self._read()
        except Exception as error:
            self._in_flight = None
            self._recovery.recover(error)

    @property
    def has_work(self) -> bool:
        return len(self._jobs) > 0 or self._in_flight is not None

    def close(self) -> None:
        """Frees the device's memory."""
        self._in_flight = None
        self._runner.close()

    def _launch(self, step: Step) -> Launched | None:
        if not step.tokens:
            return None
        self._runner.prepare(step)
        self._recovery.fail_lost_images(step)
        return self._runner.compute(step, partial(self._find_bans, step))

    def _find_bans(self, step: Step) -> dict[int, np.ndarray]:
        restricted = self._jobs.restricted(step)
        if any(job.needs_last_token for job in restricted.values()):
            self._read()
        return self._jobs.bans(restricted, self._runner.vocab)

    def _read(self) -> None:
        """Waits for the step in flight, if there is one, and hands out its results."""
        launched = self._in_flight
        self._in_flight = None
        if launched is None:
            return
        waited_seconds = launched.wait()
        for reading in launched.read():
            self._jobs.take(reading)
        self._jobs.release_held(waited_seconds)
