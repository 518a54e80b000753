"""Bounds the host memory that unfinished requests hold."""

import threading
from typing import Self

from jaxmm.common.units import format_bytes
from jaxmm.errors import OverloadedError


class Backlog:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.held = 0
        self._by_owner: dict[object, int] = {}
        self._lock = threading.RLock()  # the collector may release a claim at any time

    def change(self, owner: object, size: int) -> None:
        """An owner that is alone is never refused, or it could never be served."""
        with self._lock:
            own = self._by_owner.get(owner, 0)
            is_alone = own == self.held
            if self.limit and size > 0 and not is_alone and self.held + size > self.limit:
                raise OverloadedError(
                    f"The queue holds {format_bytes(self.held)}, and --max-queued-bytes leaves "
                    "no room for this request. Try again shortly."
                )
            self.held += size
            if total := self._by_owner.pop(owner, 0) + size:
                self._by_owner[owner] = total


class Claim:
    """A part of what one owner holds. It takes nothing more once it has been released."""

    def __init__(self, backlog: Backlog, owner: object = None) -> None:
        self._backlog = backlog
        self._owner = owner or object()
        self._size: int | None = 0  # None once it has been released
        self._lock = threading.RLock()

    def add(self, size: int) -> None:
        with self._lock:
            if self._size is not None:
                self._backlog.change(self._owner, size)
                self._size += size

    def release(self) -> None:
        with self._lock:
            size = self._size
            self._size = None
        if size:
            self._backlog.change(self._owner, -size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
