"""Times the stages of a prompt's preparation, for a caller that listens, as a server's traces do.

A call's coroutines inherit their caller's context, so the listener need not be passed down.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    began: float  # by the monotonic clock
    ended: float
    error: str | None = None  # only its class, since its text may hold what a user sent


# It is called on intake's thread.
stage_listener = ContextVar[Callable[[Stage], None] | None]("stage_listener", default=None)


@contextmanager
def stage(name: str) -> Iterator[None]:
    listener = stage_listener.get()
    began = time.monotonic()
    error = None
    try:
        yield
    except Exception as failure:
        error = type(failure).__name__
        raise
    finally:
        if listener:
            listener(Stage(name, began, time.monotonic(), error))
