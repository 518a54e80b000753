"""Runs calls in a child process, where a hang or a fault of the GPU harms nothing else.

multiprocessing is not used for the process itself, since it would import the user's main script.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from jaxmm.compat import POOL_VARIABLES
from jaxmm.errors import first_line
from jaxmm.options.environment import seconds_from

_SET_UP_SECONDS = 180


class ChildError(Exception):
    """A call raised, crashed or hung. The child is gone, and the next call starts another."""

    def __init__(self, cause: str, *, hung: bool = False, died: bool = False) -> None:
        super().__init__(cause)
        self.hung = hung
        self.died = died


class Child:
    """A child process, which starts at the first call and again after each failure."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        """`variables` are added to its environment."""
        self._variables = variables or {}
        self.seconds = seconds_from("JAXMM_TRIAL_SECONDS", 90)  # for a call, with its compiling
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call[T](self, function: Callable[[], T]) -> T:
        """Run a picklable function in the child, and return its result. Raises `ChildError`."""
        return self._call(function, self.seconds)

    def set_up[T](self, function: Callable[[], T]) -> T:
        """Like `call`, with a longer time limit that also covers the child's start."""
        return self._call(function, max(self.seconds, _SET_UP_SECONDS))

    def kill(self) -> None:
        """From another thread, makes a call that is under way fail at once."""
        if process := self._process:
            process.kill()

    def _call[T](self, function: Callable[[], T], seconds: float) -> T:
        process = self._process or self._start()
        try:
            self._pipe.send(function)
            if not self._pipe.poll(seconds):
                self._stop()
                raise ChildError(f"it did not finish within {seconds:g} s", hung=True)
            succeeded, result = self._pipe.recv()
        except (EOFError, OSError):
            status = process.wait()
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self._stop()
            cause = f"it crashed with status {status} {last_line:.200}".strip()
            raise ChildError(cause, died=True) from None
        if not succeeded:
            self._stop()  # a CUDA fault ruins its context for good
            raise ChildError(result)
        return result

    def _start(self) -> subprocess.Popen[bytes]:
        environment = {k: v for k, v in os.environ.items() if k not in POOL_VARIABLES}
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        environment.update(self._variables)
        self._pipe, child_end = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_end.fileno())],
                pass_fds=[child_end.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        return self._process

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()  # only then is its device memory free
            self._pipe.close()
            self._log.close()
            self._process = None


def _serve(pipe: "Connection[Any, Any]") -> None:
    while True:
        function = pipe.recv()  # ends the process once the parent has gone
        try:
            pipe.send((True, function()))
        except Exception as error:
            pipe.send((False, f"{first_line(error):.300}"))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
