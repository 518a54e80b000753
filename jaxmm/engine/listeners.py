"""Who is told of each request's progress. Intake's thread and the engine's share it, unlocked."""

import contextlib
from collections.abc import Mapping

from jaxmm.errors import EngineError
from jaxmm.outputs.pooling_job import AnyJob
from jaxmm.reply import Listener
from jaxmm.scheduler.request import Request


class Listeners:
    def __init__(self) -> None:
        self.stop_reason: str | None = None  # why the engine has stopped
        self._by_request: dict[Request, Listener] = {}

    def add(self, listeners: Mapping[AnyJob, Listener]) -> None:
        for job, listener in listeners.items():
            self._by_request[job.request] = listener
        # Checked afterwards: if there is no reason yet, `fail_all` will still find these.
        if self.stop_reason:
            for job in listeners:
                self.remove(job.request)
            raise EngineError(self.stop_reason)

    def get(self, request: Request) -> Listener | None:
        return self._by_request.get(request)

    def remove(self, request: Request) -> None:
        self._by_request.pop(request, None)

    def refuse_more(self, reason: str) -> None:
        """The first reason given is the one that stays."""
        self.stop_reason = self.stop_reason or reason

    def fail_all(self) -> None:
        """Tells every listener why the engine has stopped. It follows `refuse_more`."""
        with contextlib.suppress(KeyError):  # none is left
            while True:
                _, listener = self._by_request.popitem()
                listener(EngineError(self.stop_reason))
