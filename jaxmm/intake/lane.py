"""Threads on which calls take turns, so that a long list delays another call by one prompt."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

from jaxmm.errors import as_request_failure
from jaxmm.intake.priority import PrioritySemaphore
from jaxmm.intake.sender import Sender


class Lane:
    def __init__(
        self, threads: int, name: str, threads_per_call: int | None = None, for_urgent: int = 0
    ) -> None:
        """It has `for_urgent` more threads, for a lane whose work holds them long."""
        self._executor = ThreadPoolExecutor(threads + for_urgent, name)
        self._free_threads = PrioritySemaphore(threads, for_urgent)  # whose waiters are the line
        self._threads_per_call = threads_per_call or threads
        # Both are by call, and last while one of its prompts is here.
        self._shares = WeakValueDictionary[object, asyncio.Semaphore]()
        self._places_in_line = WeakValueDictionary[object, asyncio.Lock]()

    async def run[T](self, sender: Sender, work: Callable[..., T], *arguments: Any) -> T:
        """A call has one place in the line for a thread, so equals are served in rotation."""
        call = sender.call, sender.priority
        async with self._shares.setdefault(call, asyncio.Semaphore(self._threads_per_call)):
            async with self._places_in_line.setdefault(call, asyncio.Lock()):
                await self._free_threads.acquire(sender.priority)
            try:
                result, error = await asyncio.wrap_future(
                    self._executor.submit(_result_or_error, work, arguments)
                )
            finally:
                self._free_threads.release(sender.priority)
        if error:
            raise as_request_failure(error)
        return result

    def close(self) -> None:
        self._executor.shutdown(wait=False)


def _result_or_error(work: Callable[..., Any], arguments: Any) -> tuple[Any, BaseException | None]:
    """Were they raised, asyncio would take some errors for its own, and end a task or its loop."""
    try:
        return work(*arguments), None
    except BaseException as error:
        return None, error
