"""The processes that decode the files of one engine, or of one batch."""

import copy
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from jaxmm.errors import OverloadedError, RequestError
from jaxmm.isolation.channel import Cancelled, never
from jaxmm.isolation.children import (
    Child,
    ChildCrashedError,
    ChildError,
    ChildKilledError,
    ForkServer,
    shortage_as_overload,
)

_ABANDONED = "the request has been abandoned"
KILLED = "decoder was killed"
_DECODER_BYTES = 8 * 2**30  # of address space

type SetUp = Callable[[], Any]  # it imports a decoder's libraries, and stands for that decoder


class Decoders:
    """Each has as many processes as threads have used it at once, until closed or collected."""

    def __init__(self) -> None:
        self.cancelled: Cancelled = never
        self._servers: dict[SetUp, ForkServer] = {}
        self._idle: dict[SetUp, deque[Child]] = defaultdict(deque)
        self._closed = threading.Event()

    def until(self, cancelled: Cancelled) -> "Decoders":
        """The same processes, for one request. Its media stop being decoded once `cancelled`."""
        cancellable = copy.copy(self)
        cancellable.cancelled = cancelled
        return cancellable

    def check_wanted(self) -> None:
        if self.cancelled():
            raise RequestError(_ABANDONED)

    def run[T](self, set_up: SetUp, noun: str, job: Callable[[Child], T], *, reuse: bool) -> T:
        """Calls `job` with a child to itself. Without `reuse`, that child then ends."""
        self.check_wanted()
        server = self._servers.setdefault(set_up, ForkServer(set_up, _DECODER_BYTES))
        if self._closed.is_set():
            server.close()
        try:
            with shortage_as_overload():
                return _run_with_retry(job, server, self._idle[set_up], reuse)
        except CancelledError:
            raise RequestError(_ABANDONED) from None
        except ChildKilledError:
            raise OverloadedError(f"The {noun}'s {KILLED}. Try again shortly.") from None
        except ChildError as error:
            raise RequestError(f"the {noun} cannot be read: its decoder {error}") from None

    def close(self) -> None:
        self._closed.set()
        for server in list(self._servers.values()):
            server.close()
        self._idle.clear()


def _run_with_retry[T](
    job: Callable[[Child], T], server: ForkServer, idle: deque[Child], reuse: bool
) -> T:
    try:
        used = idle.pop()
    except IndexError:
        pass
    else:
        # An earlier job may have damaged it, or it died while it was idle.
        with suppress(ChildCrashedError):
            return _run(job, used, idle, reuse)
    return _run(job, server.fork(), idle, reuse)


def _run[T](job: Callable[[Child], T], child: Child, idle: deque[Child], reuse: bool) -> T:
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
            idle.append(child)
        else:
            child.close()
