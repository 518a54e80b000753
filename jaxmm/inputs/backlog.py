"""Bounds the host memory that unfinished requests hold."""

import threading
from dataclasses import dataclass

from jaxmm.errors import OverloadedError
from jaxmm.units import format_bytes


class Backlog:
    def __init__(self, limit: int | None) -> None:
        self.limit, self.held = limit, 0
        self.lock = threading.RLock()  # the collector may release a claim at any time


@dataclass
class Claim:
    """One request's share. It is never refused while it is alone, or it could never be served."""

    backlog: Backlog
    size: int = 0

    def add(self, size: int) -> None:
        backlog = self.backlog
        with backlog.lock:
            if backlog.limit and backlog.held > self.size and backlog.held + size > backlog.limit:
                raise OverloadedError(
                    f"The queue holds {format_bytes(backlog.held)}, and --max-queued-bytes leaves "
                    "no room for this request. Try again shortly."
                )
            backlog.held += size
            self.size += size

    def release(self) -> None:
        with self.backlog.lock:
            self.backlog.held -= self.size
            self.size = 0

    def __del__(self) -> None:
        self.release()
