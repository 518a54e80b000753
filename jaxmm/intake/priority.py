"""How urgent a prompt is, and a line in which the urgent go first. As in vLLM, lower is sooner."""

import asyncio
import heapq
from itertools import count
from typing import Any

from jaxmm.errors import RequestError


def priorities_of(given: Any, prompts: int, *, is_allowed: bool) -> list[int]:
    """For a call's `priority`, which is for all its prompts or for each."""
    if given is None:
        return [0] * prompts
    listed = list(given) if isinstance(given, list | tuple) else [given] * prompts
    if len(listed) != prompts or not all(type(each) is int for each in listed):
        raise RequestError("priority is a whole number, or a list with one for each prompt.")
    if any(listed) and not is_allowed:
        raise RequestError("A priority other than 0 needs --scheduling-policy priority.")
    return listed


class PrioritySemaphore:
    """Waiters of equal priority keep their order."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiters: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()

    async def acquire(self, priority: int) -> None:
        if self._free:
            self._free -= 1
            return
        place: asyncio.Future[None] = asyncio.Future()
        heapq.heappush(self._waiters, (priority, next(self._arrivals), place))
        try:
            await place
        except asyncio.CancelledError:
            if not place.cancelled():  # it had just been given one
                self.release()
            raise

    def release(self) -> None:
        while self._waiters:
            *_, place = heapq.heappop(self._waiters)
            if not place.cancelled():
                place.set_result(None)
                return
        self._free += 1
