"""Lets several children compile for one card at once, while each has it alone for its timings."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

LOCK_VARIABLE = "JAXMM_CARD_LOCK"  # names a file, in children that share the card


def using_the_card() -> AbstractContextManager[None]:
    """For work on the device that is not timed. It must have finished by the end of the block."""
    return _locked(fcntl.LOCK_SH)


def alone_on_the_card() -> AbstractContextManager[None]:
    return _locked(fcntl.LOCK_EX)


@contextmanager
def _locked(kind: int) -> Iterator[None]:
    if LOCK_VARIABLE not in os.environ:
        yield
        return
    with Path(os.environ[LOCK_VARIABLE]).open("a+") as file:
        fcntl.flock(file, kind)
        yield
