"""The event loop on which all calls are prepared, so that they hold up no caller's own."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from jaxmm.errors import EngineError

_BLOCKING_THREADS = 32  # for DNS, files and long conversations
_CLOSED = "The engine has been closed."


class EventLoopThread:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None  # while it takes work
        self._outcomes: set[Future[Any]] = set()  # asyncio itself keeps no task alive
        self._lock = threading.RLock()  # the collector may close an engine on any thread

    def start(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_BLOCKING_THREADS))
        threading.Thread(
            target=self._run, args=[self._loop], name="jaxmm-calls", daemon=True
        ).start()

    @contextmanager
    def running[T](self, work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
        """For any thread. Leaving cancels the work, unless it has ended."""
        with self._lock:
            if self._loop is None:
                work.close()
                raise EngineError(_CLOSED)
            outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._outcomes.add(outcome)
        outcome.add_done_callback(self._outcomes.discard)
        try:
            yield outcome
        except CancelledError:  # from `outcome.result()`, after `close`
            raise EngineError(_CLOSED) from None
        finally:
            outcome.cancel()

    def close(self) -> None:
        """Cancels all work, and ends the thread."""
        with self._lock:
            if self._loop is not None:
                asyncio.run_coroutine_threadsafe(_stop(), self._loop)
            self._loop = None

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.run_forever()
        loop.close()


async def _stop() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    asyncio.get_running_loop().stop()
