"""Shares the card among child processes. Nearly all of their time goes on compiling."""

import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import NamedTuple

from jaxmm.common.units import GIB
from jaxmm.errors import first_line
from jaxmm.isolation.children import ChildError
from jaxmm.memory.target import attached_gpu
from jaxmm.tuning.child import TrialProcess

CONTEXT_BYTES = GIB  # generously, what a process takes of the card beside its own arrays


def cores():
    return len(os.sched_getaffinity(0))


def processes_at_once(machine, bytes_each):
    """One for each core, if the card has room."""
    if not machine.gpu:
        return cores()
    free, _ = attached_gpu().memory()
    return max(1, min(cores(), free // (bytes_each + CONTEXT_BYTES)))


def in_parallel(function, items, count):
    """The items start in their order, and each result comes as soon as it is known."""
    with ThreadPoolExecutor(count) as threads:
        for future in as_completed([threads.submit(function, item) for item in items]):
            yield future.result()


def call_alone(title, function):
    """In a new child, so that a fault of the card spoils nothing else. Raises `ChildError`."""
    with TrialProcess() as child:
        result = child.call(partial(result_or_crash, function))
    if isinstance(result, Crash):
        print(f"{title}\n{result.traceback}", file=sys.stderr, flush=True)
        raise ChildError(result.cause)
    return result


class Crash(NamedTuple):
    cause: str
    traceback: str


def result_or_crash(function):
    """This runs in the child, whose traceback would otherwise be lost."""
    try:
        return function()
    except Exception as error:
        return Crash(f"{first_line(error):.300}", traceback.format_exc())
