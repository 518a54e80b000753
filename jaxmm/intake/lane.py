"""A pool of threads on which calls take turns, so that a long list delays others by one task."""

import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

type Task = Callable[[], None]


class TurnTakingPool:
    def __init__(self, threads: int, name: str, threads_per_call: int | None = None) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        self._threads_per_call = threads_per_call or threads
        self._by_call: OrderedDict[object, deque[Task]] = OrderedDict()  # in the order of turns
        self._running: Counter[object] = Counter()  # tasks, by call
        self._lock = threading.RLock()  # the collector may end a stream while it is held

    def submit(self, call: object, task: Task) -> None:
        """A call's own tasks start in order. Raises RuntimeError after `shut_down`."""
        with self._lock:
            self._by_call.setdefault(call, deque()).append(task)
        self._executor.submit(self._run_tasks)  # which may be another call's

    def shut_down(self) -> None:
        self._executor.shutdown(wait=False)

    def _run_tasks(self) -> None:
        """Until none may start. The thread that ends a call's task may then start its next."""
        while taken := self._take():
            call, task = taken
            try:
                task()
            finally:
                with self._lock:
                    self._running -= Counter([call])

    def _take(self) -> tuple[object, Task] | None:
        with self._lock:
            for call in list(self._by_call):
                if self._running[call] < self._threads_per_call:
                    tasks = self._by_call.pop(call)
                    task = tasks.popleft()
                    if tasks:
                        self._by_call[call] = tasks
                    self._running[call] += 1
                    return call, task
        return None
