"""The engine's thread. It handles other threads' messages, and steps while there is work."""

import logging
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from jaxmm.engine.jobs import ActiveJobs
from jaxmm.engine.listeners import Listeners
from jaxmm.engine.recovery import Recovery
from jaxmm.engine.stats import Stats, StatsRecorder
from jaxmm.engine.step import Stepper
from jaxmm.engine.watchdog import Watchdog
from jaxmm.errors import EngineError, first_line
from jaxmm.outputs.pooling_job import AnyJob
from jaxmm.reply import Listener
from jaxmm.runtime.runner import Runner
from jaxmm.scheduler.scheduler import Scheduler

logger = logging.getLogger("jaxmm")


class StepLoop:
    """Other threads only send it messages, so the scheduler needs no lock."""

    def __init__(self, runner: Runner, step_limit_seconds: float, *, overlap: bool) -> None:
        scheduler = Scheduler(runner.limits)
        self._listeners = Listeners()
        self._stats = StatsRecorder(scheduler, runner)
        self._jobs = ActiveJobs(scheduler, self._listeners, self._stats)
        recovery = Recovery(scheduler, runner, self._jobs, self._stats.counts)
        self._stepper = Stepper(scheduler, runner, self._jobs, recovery, overlap=overlap)
        self._watchdog = Watchdog(step_limit_seconds, self._give_up)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="jaxmm-engine", daemon=True)
        self._ended = threading.Event()  # that thread has returned, or is given up for lost

    def start(self) -> None:
        self._thread.start()
        self._watchdog.start()

    def check_running(self) -> None:
        if self._listeners.stop_reason:
            raise EngineError(self._listeners.stop_reason)

    def submit(self, listeners: Mapping[AnyJob, Listener]) -> None:
        """Starts these jobs, in their order."""
        self._listeners.add(listeners)
        self._inbox.put(partial(self._jobs.add, list(listeners)))

    def abort(self, jobs: Sequence[AnyJob]) -> None:
        """Does nothing to those that have ended."""
        if not all(job.request.finished for job in jobs):
            self._inbox.put(partial(self._jobs.abort, jobs))

    def stats(self) -> Stats:
        return replace(self._stats.snapshot(), error=self._listeners.stop_reason)

    def close(self) -> None:
        self._inbox.put(partial(self._listeners.refuse_more, "The engine has been closed."))
        if threading.current_thread() is not self._thread:  # the collector may call from there
            self._ended.wait()

    def _run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            logger.exception("The engine failed.")
            self._listeners.refuse_more(f"The engine has failed: {first_line(error)}")
        try:
            self._listeners.fail_all()
            with self._watchdog.watching():
                self._stepper.close()
        finally:
            self._watchdog.stop()
            self._ended.set()

    def _work(self) -> None:
        while not self._listeners.stop_reason:
            if self._inbox.empty() and self._stepper.has_work:
                with self._watchdog.watching():
                    self._stepper.step()
            else:
                handle_message = self._inbox.get()
                handle_message()

    def _give_up(self, reason: str) -> None:
        logger.error(reason)
        self._listeners.refuse_more(f"The engine has stalled. {reason}")
        self._listeners.fail_all()
        self._ended.set()
