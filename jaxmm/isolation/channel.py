"""Messages over a socket. Unlike with multiprocessing's, a wait can have a deadline."""

import math
import pickle
import select
import socket
import struct
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

type Cancelled = Callable[[], bool]

POLL_SECONDS = 0.05  # between looks at whether a wait has been cancelled
_HEADER = struct.Struct("Q?")  # the body's length, and whether it is pickled


def never() -> bool:
    return False


class Channel:
    """It raises EOFError once the other end has gone, and TimeoutError at a deadline."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever socket.setdefaulttimeout() was given
        self.connection = connection

    def send(self, message: Any, deadline: float = math.inf, cancelled: Cancelled = never) -> None:
        """Bytes go as they are, which spares copies, and arrive as a bytearray.

        Cancelling ends a wait for room in the socket, and leaves the message half sent.
        """
        is_pickled = not isinstance(message, bytes | bytearray)
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL) if is_pickled else message
        parts = [memoryview(_HEADER.pack(len(body), is_pickled)), memoryview(body)]
        while parts:
            try:
                sent = self.connection.sendmsg(parts, [], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                while parts and sent >= len(parts[0]):
                    sent -= len(parts.pop(0))
                if parts:
                    parts[0] = parts[0][sent:]
            except BlockingIOError:
                self._wait(select.POLLOUT, deadline, cancelled)
            except ConnectionError:
                raise EOFError from None

    def receive(self, deadline: float = math.inf, cancelled: Cancelled = never) -> Any:
        """Cancelling consumes nothing, so another thread may then wait for the same message."""
        if cancelled is not never:
            self._wait(select.POLLIN, deadline, cancelled)
        length, is_pickled = _HEADER.unpack(self._read(_HEADER.size, deadline))
        body = self._read(length, deadline)
        return pickle.loads(body) if is_pickled else body

    def close(self) -> None:
        self.connection.close()

    def _read(self, length: int, deadline: float) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            try:
                count = self.connection.recv_into(rest, 0, socket.MSG_DONTWAIT)
            except BlockingIOError:
                self._wait(select.POLLIN, deadline)
                continue
            except ConnectionError:
                raise EOFError from None
            if count == 0:
                raise EOFError
            rest = rest[count:]
        return data

    def _wait(self, event: int, deadline: float, cancelled: Cancelled = never) -> None:
        poller = select.poll()
        poller.register(self.connection, event)
        is_endless = deadline == math.inf and cancelled is never
        milliseconds = None if is_endless else POLL_SECONDS * 1000
        while not cancelled():
            if poller.poll(milliseconds):
                return
            if time.monotonic() > deadline:
                raise TimeoutError
        raise CancelledError
