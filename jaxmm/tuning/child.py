"""Runs calls in a child process, where a hang or a fault of the GPU harms nothing else."""

import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, Self

from jaxmm.compat import POOL_VARIABLES
from jaxmm.errors import JaxmmError, first_line
from jaxmm.isolation.children import (
    Child,
    ChildCrashedError,
    ChildError,
    ChildSilentError,
    ForkServer,
)
from jaxmm.options.environment import seconds_from

_SET_UP_SECONDS = 180


class TrialProcess:
    """It starts at the first call and again after each failure, which is a `ChildError`."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        """`variables` are added to its environment."""
        self._variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **(variables or {})}
        self.seconds = seconds_from("JAXMM_TRIAL_SECONDS", 90)  # for a call, with its compiling
        self._server: ForkServer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call[T](self, function: Callable[[], T]) -> T:
        """Run a picklable function in the child, and return its result."""
        return self._call(function, self.seconds)

    def set_up[T](self, function: Callable[[], T]) -> T:
        """Like `call`, with a longer time limit that also covers the child's start."""
        return self._call(function, max(self.seconds, _SET_UP_SECONDS))

    def kill(self) -> None:
        """From another thread, makes a call that is under way fail at once."""
        if server := self._server:
            server.close()

    def _call[T](self, function: Callable[[], T], seconds: float) -> T:
        try:
            child = self._child if self._server else self._start()
            child.send(_attempt, function, wait_seconds=seconds)
            [result] = child.receive()
            return result
        except ChildSilentError:
            failure: ChildError = ChildSilentError(f"it did not finish within {seconds:g} s")
        except ChildError:
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = f"it crashed with status {child.exit_code} {last_line:.200}"
            failure = ChildCrashedError(cause.strip())
        except (RuntimeError, JaxmmError) as error:  # the second if it could not start
            failure = ChildError(str(error))
        self._stop()  # a CUDA fault ruins its context for good
        raise failure

    def _start(self) -> Child:
        inherited = {k: v for k, v in os.environ.items() if k not in POOL_VARIABLES}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        server = ForkServer(dict, None, inherited | self._variables, self._log)
        self._child = server.fork()
        self._server = server
        return self._child

    def _stop(self) -> None:
        if self._server:
            self._server.close()  # which waits for the child, so that its device memory is free
            self._child.close()
            self._log.close()
            self._server = None


def _attempt(_: object, function: Callable[[], Any]) -> list[Any]:
    try:
        return [function()]
    except Exception as error:  # only its text is sure to survive pickling
        raise RuntimeError(first_line(error)) from None
