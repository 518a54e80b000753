"""Child processes with limits on time and memory, forked from a small server that has set up.

multiprocessing's fork server is not used, since it would import the user's main script.
"""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import IO, Any

from jaxmm.errors import EngineError, OverloadedError
from jaxmm.isolation.channel import Cancelled, Channel, never
from jaxmm.isolation.server import ORDER, Order

_START_SECONDS = 120
_ORDER_SECONDS = 30
# Limits are on CPU time, which a busy host does not change. A wait may last this many times that.
_WAIT_FACTOR = 5
_PROGRAM = "import sys; from jaxmm.isolation.server import serve; serve(int(sys.argv[1]))"
_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",  # a process that forks must have no other thread
    "TOKENIZERS_PARALLELISM": "false",
    "MALLOC_ARENA_MAX": "2",  # each arena takes address space, which the memory limit counts
}
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN)


class ChildError(Exception):
    """The child has ended. A `Child` gives a text that completes a sentence about it."""


class ChildCrashedError(ChildError):
    """A signal ended it, as for a bad address or a stack overflow, or it passed its memory."""


class ChildKilledError(ChildCrashedError):
    """It was killed from outside, as when the host runs out of memory."""


class ChildOvertimeError(ChildError):
    """It used up a call's CPU time."""


class ChildSilentError(ChildError):
    """It had CPU time left but did not answer. It hung, or the host is very busy."""


def is_shortage(error: BaseException) -> bool:
    """Whether the host lacks memory, files or processes, which is no fault of a request."""
    if isinstance(error, OSError):
        return error.errno in _SHORTAGES
    return isinstance(error, MemoryError)


@contextlib.contextmanager
def shortage_as_overload() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        if not is_shortage(error):
            raise
        # An error's own text may name a file of the server's.
        cause = os.strerror(getattr(error, "errno", errno.ENOMEM))
        raise OverloadedError(
            f"The host is short of resources ({cause}). Try again shortly."
        ) from None


class ForkServer:
    """Makes children in milliseconds. Its own process starts with the first of them."""

    def __init__(
        self,
        set_up: Callable[[], Any],
        memory_bytes: int | None,
        environment: Mapping[str, str] | None = None,
        log: IO[bytes] | None = None,
    ) -> None:
        """`set_up` is picklable. Each child gets a copy of its result, and `memory_bytes` more.

        Without a `log`, their output is dropped, as a library's last words may quote a request.
        """
        self._settings = (set_up, memory_bytes)
        self._environment = environment
        self._log = log
        self._process: _ServerProcess | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def fork(self) -> "Child":
        with shortage_as_overload():
            return self._running_process().fork()

    def close(self) -> None:
        """Ends its process and all the children, for good. The collector may call it."""
        self._is_closed = True
        if process := self._process:
            process.stop()

    def _running_process(self) -> "_ServerProcess":
        with self._lock:
            if not self._is_closed and not (self._process and self._process.is_running()):
                self._process = self._start()
            process = self._process
        if self._is_closed or process is None:
            self.close()  # which may have come while the process started
            raise EngineError("The engine has been closed.")
        return process

    def _start(self) -> "_ServerProcess":
        ours, theirs = socket.socketpair()
        environment = self._environment or os.environ | _VARIABLES
        search_path = os.pathsep.join(map(str, sys.path))
        with theirs:
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    env={**environment, "PYTHONPATH": search_path},
                    stdin=subprocess.DEVNULL,
                    stdout=self._log or subprocess.DEVNULL,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # so that Ctrl-C leaves it to serve the drain
                )
            except BaseException:
                ours.close()
                raise
        server = _ServerProcess(process, Channel(ours))
        deadline = time.monotonic() + _START_SECONDS
        try:
            server.control.send(self._settings, deadline)
            server.control.receive(deadline)
        except (EOFError, TimeoutError):
            server.stop()
            status = process.returncode
            raise EngineError(f"A child process failed to start, with status {status}.") from None
        return server


class Child:
    """One thread at a time may use it. It ends when it is closed or collected."""

    def __init__(self, server: "_ServerProcess", channel: Channel, pid: int) -> None:
        self.pid = pid
        self.exit_code: int | None = None  # once it has failed to answer
        self._channel = channel
        self._cpu_seconds = self._wait_seconds = 0.0
        self._server = server
        self._finalizer = weakref.finalize(self, server.end, pid, channel)

    def send(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        cpu_seconds: float = 0,
        wait_seconds: float = 0,
        cancelled: Cancelled = never,
    ) -> None:
        """Starts `function(state, *arguments)`, where `state` is the result of the set-up.

        It takes one of the limits: on its CPU time, or on the wait for each answer.
        """
        self._cpu_seconds = cpu_seconds
        self._wait_seconds = wait_seconds or _WAIT_FACTOR * cpu_seconds
        self.tell((function, arguments, cpu_seconds), cancelled)

    def tell(self, message: Any, cancelled: Cancelled = never) -> None:
        """Answers a job's `ask_parent`."""
        try:
            self._channel.send(message, self._deadline(), cancelled)
        except CancelledError:
            self.close()  # half a message has gone, so it could read no other
            raise
        except EOFError:
            pass  # `receive` reports it, after any answers that the child gave before it ended
        except TimeoutError as error:
            raise self._failure(error) from None

    def receive(self, cancelled: Cancelled = never) -> Any:
        """The next result, or the next item if the function yields. It raises what that raised."""
        try:
            answer = self._channel.receive(self._deadline(), cancelled)
        except (EOFError, TimeoutError) as error:
            raise self._failure(error) from None
        if isinstance(answer, Exception):
            try:
                raise answer
            finally:
                del answer  # or its traceback would keep the callers' frames in a cycle
        return answer

    def close(self) -> None:
        self._finalizer()

    def _deadline(self) -> float:
        return time.monotonic() + self._wait_seconds

    def _failure(self, error: Exception) -> ChildError:
        """Ends the child, and says what became of it."""
        if isinstance(error, TimeoutError):
            self.close()
            return ChildSilentError(f"gave no answer in {self._wait_seconds:.3g} s")
        self._finalizer.detach()
        exit_code = self.exit_code = self._server.end_and_report(self.pid)
        self._channel.close()
        if exit_code == -signal.SIGPROF:
            return ChildOvertimeError(f"took over {self._cpu_seconds:.3g} s of CPU time")
        if exit_code == -signal.SIGKILL:
            return ChildKilledError("was killed")
        if exit_code >= 0:
            return ChildCrashedError(f"exited with status {exit_code}")
        return ChildCrashedError(f"crashed ({signal.strsignal(-exit_code)})")


class _ServerProcess:
    """This side of a fork server that has started. It ends when it is stopped or collected."""

    def __init__(self, process: subprocess.Popen[bytes], control: Channel) -> None:
        self._process = process
        self.control = control
        self._owner = os.getpid()
        self._report_lock = threading.Lock()
        self.stop = weakref.finalize(self, _stop, process, control, self._owner)

    def is_running(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def fork(self) -> Child:
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        try:
            with theirs:
                order = ORDER.pack(Order.FORK, 0)
                socket.send_fds(self.control.connection, [order], [theirs.fileno()])
            pid = channel.receive(time.monotonic() + _ORDER_SECONDS)
        except (EOFError, OSError):
            channel.close()
            raise OverloadedError(
                "The host could not start a process. Try again shortly."
            ) from None
        return Child(self, channel, pid)

    def end(self, pid: int, channel: Channel) -> None:
        """The collector may call this on any thread, so it takes no lock."""
        channel.close()
        if self._owner == os.getpid():  # a fork of this process must leave the children alone
            with contextlib.suppress(OSError):  # the server has ended
                self.control.connection.send(ORDER.pack(Order.END, pid), socket.MSG_NOSIGNAL)

    def end_and_report(self, pid: int) -> int:
        """The child's exit code."""
        order = ORDER.pack(Order.END_AND_REPORT, pid)
        with self._report_lock:
            try:
                self.control.connection.send(order, socket.MSG_NOSIGNAL)
                return self.control.receive(time.monotonic() + _ORDER_SECONDS)
            except (EOFError, OSError, ValueError):  # the last if the socket has been closed
                self.stop()  # a late answer would be taken for the next child's
                return -signal.SIGKILL


def _stop(process: subprocess.Popen[bytes], control: Channel, owner: int) -> None:
    if owner == os.getpid():
        with contextlib.suppress(OSError):
            control.connection.shutdown(socket.SHUT_RDWR)  # a fork may hold a copy of the socket
        try:
            process.wait(_ORDER_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    control.close()
