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
    """Waiters of equal priority keep their order.

    The `spare` places are only for those that are more urgent than someone who holds a place.
    """

    def __init__(self, places: int, spare: int = 0) -> None:
        self._places = places
        self._spare = spare
        self._holders: list[int] = []  # their priorities
        self._waiters: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()

    async def acquire(self, priority: int) -> None:
        place: asyncio.Future[None] = asyncio.Future()
        heapq.heappush(self._waiters, (priority, next(self._arrivals), place))
        self._give_places()
        try:
            await place
        except asyncio.CancelledError:
            if not place.cancelled():  # it had just been given one
                self.release(priority)
            raise

    def release(self, priority: int) -> None:
        self._holders.remove(priority)
        self._give_places()

    def _give_places(self) -> None:
        while self._waiters and self._has_place_for(self._waiters[0][0]):
            priority, _, place = heapq.heappop(self._waiters)
            if not place.cancelled():
                self._holders.append(priority)
                place.set_result(None)

    def _has_place_for(self, priority: int) -> bool:
        taken = len(self._holders)
        if taken < self._places:
            return True
        return taken < self._places + self._spare and priority < max(self._holders)
