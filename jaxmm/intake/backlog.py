"""Bounds the host memory that unfinished requests hold."""

import threading
from typing import Self

from jaxmm.common.units import format_bytes
from jaxmm.errors import OverloadedError

_URGENT_SHARE = 1 / 8


class Backlog:
    def __init__(self, limit: int | None, *, has_priorities: bool = False) -> None:
        self.limit = limit
        self.has_priorities = has_priorities
        self.held = 0
        self._by_owner: dict[object, int] = {}
        self._by_priority: dict[int, int] = {}
        self._lock = threading.RLock()  # the collector may release a claim at any time

    def change(self, owner: object, size: int, priority: int = 0) -> None:
        """An owner that is alone is never refused, or it could never be served."""
        with self._lock:
            if size > 0 and not self._has_room(self._by_owner.get(owner, 0), size, priority):
                raise OverloadedError(
                    f"The queue holds {format_bytes(self.held)}, and --max-queued-bytes leaves "
                    "no room for this request. Try again shortly."
                )
            self.held += size
            if total := self._by_owner.pop(owner, 0) + size:
                self._by_owner[owner] = total
            if total := self._by_priority.pop(priority, 0) + size:
                self._by_priority[priority] = total

    def _has_room(self, own: int, size: int, priority: int) -> bool:
        if not self.limit:
            return True
        reserve = self.limit * _URGENT_SHARE if self.has_priorities else 0
        if own == self.held or self.held + size <= self.limit - reserve:
            return True
        # The reserve is for those that are more urgent than most of what is held.
        usual, urgent_bytes = self._median_priority()
        if priority < usual:
            return self.held + size <= self.limit or urgent_bytes + size <= reserve
        return own == self.held - urgent_bytes  # it is alone but for them

    def _median_priority(self) -> tuple[int, int]:
        """Also the bytes of the more urgent."""
        urgent_bytes = 0
        for priority, held in sorted(self._by_priority.items()):
            if 2 * (urgent_bytes + held) > self.held:
                return priority, urgent_bytes
            urgent_bytes += held
        return 0, 0


class Claim:
    """A part of what one owner holds. It takes nothing more once it has been released."""

    def __init__(self, backlog: Backlog, owner: object = None, priority: int = 0) -> None:
        self._backlog = backlog
        self._owner = owner or object()
        self._priority = priority
        self._size: int | None = 0  # None once it has been released
        self._lock = threading.RLock()

    def add(self, size: int) -> None:
        with self._lock:
            if self._size is not None:
                self._backlog.change(self._owner, size, self._priority)
                self._size += size

    def release(self) -> None:
        with self._lock:
            size = self._size
            self._size = None
        if size:
            self._backlog.change(self._owner, -size, self._priority)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
