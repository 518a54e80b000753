"""A file that a decoder's process reads through its parent.

The child is given no path. It asks for each stretch of bytes, so no file is ever copied whole.
"""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

from jaxmm.common.units import GIB, format_bytes
from jaxmm.errors import RequestError
from jaxmm.isolation.children import Child
from jaxmm.isolation.server import ask_parent
from jaxmm.isolation.turns import long_job, pause
from jaxmm.media.decoders import ABANDONED, Decoders
from jaxmm.media.parts import FILE, NOUNS
from jaxmm.media.sources import bytes_or_path, unreadable

MAX_BYTES = 16 * GIB
# A decoder's limits, in CPU time.
_FILE_SECONDS = 20.0
_BYTE_SECONDS = 1e-6  # more for each byte of the file
_PIXEL_SECONDS = 2e-7  # and for each pixel that is decoded or written
_MOST_SECONDS = 1200.0
_LONG_SECONDS = 0.5
_OFFER_SECONDS = 0.02
_last_offer = 0.0  # in a child

type Answers = Iterator[Any]


class Read(NamedTuple):
    """The child's question, to which the parent answers with bytes."""

    offset: int
    count_bytes: int


def offer_pause() -> None:
    """In a child: now and then asks for no bytes. The parent answers when it is the job's turn."""
    global _last_offer
    if time.monotonic() - _last_offer >= _OFFER_SECONDS:
        ask_parent(Read(0, 0))
        _last_offer = time.monotonic()


class ParentsFile(io.RawIOBase):
    """The child's side."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._length)[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._length - self._position)
        data = ask_parent(Read(self._position, count)) if count > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class SharedFile:
    """The parent's side: the bytes, wherever they lie, and the way to their decoder."""

    def __init__(self, source: Any, noun: str, decoders: Decoders) -> None:
        self.noun = noun
        self._decoders = decoders
        found = bytes_or_path(source, NOUNS.get(noun, NOUNS[FILE]))
        try:
            self.length = len(found) if isinstance(found, bytes) else found.stat().st_size
        except OSError as error:
            raise unreadable(Path(source), error) from None
        if self.length == 0:
            raise RequestError(f"the {noun} is empty")
        if self.length > MAX_BYTES:
            raise RequestError(f"the {noun} is over the limit of {format_bytes(MAX_BYTES)}")
        self._source: bytes | Path | None = found

    def discard(self) -> None:
        """Frees the bytes. A thread that decodes them, now or later, is stopped by an error."""
        self._source = None

    def run[T](
        self,
        function: Callable[..., Any],
        *arguments: Any,
        take: Callable[[Answers], T],
        pixels: int = 0,
        reuse: bool = True,
        work_seconds: float = 0,
    ) -> T:
        """Calls a decoder's function with the file's length, and gives its answers to `take`.

        Others may have their turn before it starts. If `work_seconds`, a guess at its time, is
        long, they also may between its answers.
        """
        is_long = work_seconds > _LONG_SECONDS
        seconds = _FILE_SECONDS + _BYTE_SECONDS * self.length + _PIXEL_SECONDS * pixels

        def job(child: Child) -> T:
            child.send(function, self.length, *arguments, cpu_seconds=min(seconds, _MOST_SECONDS))
            return take(self._answers(child, file, is_long))

        pause()
        with long_job(work_seconds) if is_long else nullcontext(), self._open() as file:
            return self._decoders.run(self.noun, job, reuse=reuse)

    def _is_discarded(self) -> bool:
        return self._source is None

    def _open(self) -> IO[bytes]:
        source = self._source  # read once, since another thread may discard it
        if source is None:
            raise RequestError(ABANDONED)
        if isinstance(source, bytes):
            return io.BytesIO(source)
        try:
            return source.open("rb")
        except OSError as error:
            raise unreadable(source, error) from None

    def _answers(self, child: Child, file: IO[bytes], is_long: bool) -> Answers:
        while True:
            answer = child.receive(self._is_discarded)
            if is_long:
                pause()
            if isinstance(answer, Read):
                file.seek(answer.offset)
                child.tell(file.read(answer.count_bytes), self._is_discarded)
            else:
                yield answer
