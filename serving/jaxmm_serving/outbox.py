"""Writes a stream's pieces to its client, and holds those for which the client is not ready."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

from starlette.types import Send

from jaxmm.reply import Reply
from jaxmm_serving.connections import ChunkWriter
from jaxmm_serving.reply_memory import ReplyMemory, piece_bytes

PING_SECONDS = 3  # a proxy closes a stream that stays silent, so none does for twice this long
_PIECES_AT_ONCE = 64  # with log-probabilities, more would keep the event loop from others

# Makes the events of some pieces. It may join those of one choice into one event.
type Write = Callable[[list[Reply]], Iterable[str]]
type Ping = Callable[[], str]  # makes an event that says nothing


class Outbox:
    """The engine does not wait for a slow reader, so the pieces wait here, and are counted."""

    def __init__(
        self,
        send: Send,
        shortcut: ChunkWriter | None,
        write: Write,
        memory: ReplyMemory,
        deadline: asyncio.Timeout,
        patience_seconds: float,
    ) -> None:
        """`deadline` expires once the waits for the reader add up to `patience_seconds`."""
        self._send = send
        self._shortcut = shortcut
        self._write = write
        self._memory = memory
        self._deadline = deadline
        self._seconds_left = patience_seconds
        self._unsent: deque[Reply] = deque()
        self._counted_bytes = 0
        self._flushing: asyncio.Task[None] | None = None
        self._has_written = False  # since the last time that a ping was considered
        self._owed_ping: Ping | None = None
        self._ping_timer: asyncio.TimerHandle | None = None

    def keep_alive(self, ping: Ping, *, is_overdue: bool) -> None:
        """From now until `drain`, pings whenever nothing has been written of late."""
        self._has_written = not is_overdue
        self._ping_if_silent(ping)

    def add(self, pieces: list[Reply]) -> None:
        """Raises if they must wait and there is no room for them. They are still sent."""
        if self._flushing and self._flushing.done():
            ended = self._flushing
            self._flushing = None
            ended.result()
        if self._flushing:
            self._unsent.extend(pieces)
            size = sum(map(piece_bytes, pieces))
            self._memory.add(size)
            self._counted_bytes += size
        elif self._shortcut and self._shortcut.is_ready and len(pieces) <= _PIECES_AT_ONCE:
            self._shortcut.write(self._events(pieces))
        else:
            self._unsent.extend(pieces)
            self._flushing = asyncio.create_task(self._flush())

    async def drain(self) -> None:
        self._stop_pings()
        if self._flushing:
            await self._flushing

    async def end_with(self, text: str) -> None:
        await self._send_in_time(text.encode(), more=False)

    def close(self) -> None:
        self._stop_pings()
        if self._flushing:
            self._flushing.cancel()

    def _ping_if_silent(self, ping: Ping) -> None:
        if not self._has_written:
            self._owed_ping = ping
            if not self._is_flushing():
                self._flushing = asyncio.create_task(self._flush())
        self._has_written = False
        loop = asyncio.get_running_loop()
        self._ping_timer = loop.call_later(PING_SECONDS, self._ping_if_silent, ping)

    def _stop_pings(self) -> None:
        if self._ping_timer:
            self._ping_timer.cancel()

    def _is_flushing(self) -> bool:
        """One that has failed still counts, so that `add` or `drain` raises its error."""
        task = self._flushing
        return task is not None and not (task.done() and task.exception() is None)

    def _events(self, pieces: list[Reply]) -> bytes:
        events = "".join(self._write(pieces)).encode()
        self._has_written |= bool(events)
        return events

    async def _flush(self) -> None:
        while self._unsent or self._owed_ping:
            if ping := self._owed_ping:
                self._owed_ping = None
                await self._send_in_time(ping().encode(), more=True)
            if not self._unsent:
                continue
            count = min(len(self._unsent), _PIECES_AT_ONCE)
            pieces = [self._unsent.popleft() for _ in range(count)]
            await self._send_in_time(self._events(pieces), more=True)
            size = min(self._counted_bytes, sum(map(piece_bytes, pieces)))
            self._memory.add(-size)
            self._counted_bytes -= size
            if self._unsent:
                await asyncio.sleep(0)

    async def _send_in_time(self, body: bytes, *, more: bool) -> None:
        if self._deadline.expired():  # the stream is about to be cancelled
            return
        loop = asyncio.get_running_loop()
        due = loop.time() + self._seconds_left
        self._deadline.reschedule(due)
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
        self._seconds_left = due - loop.time()
        if self._seconds_left > 0 and not self._deadline.expired():
            self._deadline.reschedule(None)
