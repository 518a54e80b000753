"""The program of a fork server and of its children. Both end when their socket closes."""

import contextlib
import gc
import os
import resource
import signal
import socket
import struct
import traceback
from collections.abc import Generator
from enum import IntEnum
from pathlib import Path
from typing import Any

from jaxmm.errors import JaxmmError, first_line
from jaxmm.isolation.channel import Channel

# An order and a child's id. Being small, it is written whole, so its senders need no lock.
ORDER = struct.Struct("ii")
_STACK_BYTES = 8 * 2**20
_SEND_BUFFER_BYTES = 2**20


class Order(IntEnum):
    FORK = 0  # it comes with the child's socket, on which the child's id is the answer
    END = 1
    END_AND_REPORT = 2  # the answer is the child's exit code


_parent: Channel  # in a child, the way to the process that it works for


def ask_parent(question: Any) -> Any:
    """In a child's job: sends an answer early, and waits for what the parent then tells it."""
    _parent.send(question)
    return _parent.receive()


def serve(descriptor: int) -> None:
    """Sets up once, and then forks on demand. It has one thread, which makes forking safe."""
    control = Channel(socket.socket(fileno=descriptor))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, no child could be waited for
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends a child, even in native code
    set_up, memory_bytes = control.receive()
    state = set_up()
    gc.freeze()  # or each child's collector would copy the pages that they share
    control.send("ready")
    children: set[int] = set()
    try:
        while True:
            message, descriptors, _, _ = socket.recv_fds(control.connection, ORDER.size, 1)
            if not message:
                return
            order, pid = ORDER.unpack(message)
            if order == Order.FORK:
                channel = Channel(socket.socket(fileno=descriptors[0]))
                _fork(channel, control, children, state, memory_bytes)
                continue
            children.remove(pid)
            exit_code = _end(pid)
            if order == Order.END_AND_REPORT:
                control.send(exit_code)
    finally:
        for pid in children:
            _end(pid)


def _fork(
    channel: Channel, control: Channel, children: set[int], state: Any, memory_bytes: int | None
) -> None:
    """If the system refuses a process, the socket closes with no answer."""
    global _parent
    with contextlib.closing(channel), contextlib.suppress(OSError):
        pid = os.fork()
        if pid != 0:
            children.add(pid)
            return
        try:
            control.close()
            _parent = channel
            # Room for many answers, so that the two sides need not take turns at each.
            channel.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            if memory_bytes:
                _limit(memory_bytes)
            channel.send(os.getpid())
            while True:
                _answer_call(channel, state)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _end(pid: int) -> int:
    """A child is reaped only here, so until now its id cannot be another process's."""
    os.kill(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(status)


def _limit(memory_bytes: int) -> None:
    _lower(resource.RLIMIT_STACK, _STACK_BYTES)
    with contextlib.suppress(FileNotFoundError):  # only Linux has it
        inherited_pages = int(Path("/proc/self/statm").read_text().split()[0])
        _lower(resource.RLIMIT_AS, inherited_pages * resource.getpagesize() + memory_bytes)
    with contextlib.suppress(OSError):  # a host that runs out of memory should pick this process
        Path("/proc/self/oom_score_adj").write_text("1000")


def _lower(kind: int, limit: int) -> None:
    soft, hard = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY or soft > limit:
        resource.setrlimit(kind, (limit, hard))


def _answer_call(channel: Channel, state: Any) -> None:
    function, arguments, cpu_seconds = channel.receive()
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        result = function(state, *arguments)
        answers = result if isinstance(result, Generator) else [result]
        for answer in answers:
            channel.send(answer)
    except (JaxmmError, MemoryError) as error:
        channel.send(error)
    except BaseException as error:  # a Rust panic is no `Exception`
        channel.send(RuntimeError(f"{first_line(error):.300}"))
    signal.setitimer(signal.ITIMER_PROF, 0)
