"""Lends child processes to threads, for jobs that leave nothing behind, such as decoding a file."""

from collections import deque
from collections.abc import Callable

from jaxmm.errors import RequestError
from jaxmm.isolation.children import Child, ChildCrashedError, ForkServer


class ChildPool:
    """It has as many children as threads have used it at once."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._idle: deque[Child] = deque()

    def run[T](self, job: Callable[[Child], T], *, reuse: bool = True) -> T:
        """Calls `job` with a child to itself. Without `reuse`, that child then ends."""
        try:
            used = self._idle.pop()
        except IndexError:
            pass
        else:
            try:
                return self._run(job, used, reuse)
            except ChildCrashedError:
                pass  # an earlier job may have damaged it, or it died while it was idle
        return self._run(job, self._server.fork(), reuse)

    def close(self) -> None:
        """Ends the processes, for good."""
        self._server.close()
        self._idle.clear()

    def _run[T](self, job: Callable[[Child], T], child: Child, reuse: bool) -> T:
        is_ready = False  # for another job, with no answer left unread
        try:
            result = job(child)
            is_ready = True
            return result
        except RequestError:  # the child's own refusal, which is its last answer
            is_ready = True
            raise
        finally:
            if is_ready and reuse:
                self._idle.append(child)
            else:
                child.close()
