"""A file that a decoder's process reads through its parent. Every decoder is called this way.

The child is given no path. It asks for each stretch of bytes, so a long file is never copied whole.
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
from jaxmm.media.decoders import Decoders, SetUp
from jaxmm.media.sources import reading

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


class ByteRange(NamedTuple):
    """The child's question, to which the parent answers with bytes."""

    offset: int
    count_bytes: int


def offer_pause() -> None:
    """In a child: now and then asks for no bytes. The parent answers when it is the job's turn."""
    global _last_offer
    if time.monotonic() - _last_offer >= _OFFER_SECONDS:
        ask_parent(ByteRange(0, 0))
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
        data = ask_parent(ByteRange(self._position, count)) if count > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class SharedFile:
    """The parent's side: the bytes, wherever they lie, and the way to their decoder."""

    def __init__(self, source: bytes | Path, noun: str, decoders: Decoders, set_up: SetUp) -> None:
        self.noun = noun
        self._source = source
        self._decoders = decoders
        self._set_up = set_up
        if isinstance(source, bytes):
            self.length = len(source)
        else:
            with reading(source):
                self.length = source.expanduser().stat().st_size
        if self.length == 0:
            raise RequestError(f"the {noun} is empty")
        if self.length > MAX_BYTES:
            raise RequestError(f"the {noun} is over the limit of {format_bytes(MAX_BYTES)}")

    def run(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        take: Callable[[Answers], Any] = next,
        pixels: int = 0,
        cpu_seconds: float | None = None,
        reuse: bool = True,
        work_seconds: float = 0,
    ) -> Any:
        """Calls a decoder's function with the file's length, and gives its answers to `take`.

        Without `cpu_seconds`, its limit follows from the file's length and the `pixels`. Others may
        have their turn before it starts. If `work_seconds`, a guess at its time, is long, they also
        may between its answers.
        """
        is_long = work_seconds > _LONG_SECONDS
        usual_seconds = _FILE_SECONDS + _BYTE_SECONDS * self.length + _PIXEL_SECONDS * pixels
        seconds = cpu_seconds or min(usual_seconds, _MOST_SECONDS)

        def job(child: Child) -> Any:
            child.send(function, self.length, *arguments, cpu_seconds=seconds)
            return take(self._answers(child, file, is_long))

        pause()
        with long_job(work_seconds) if is_long else nullcontext(), self._open() as file:
            return self._decoders.run(self._set_up, self.noun, job, reuse=reuse)

    def _open(self) -> IO[bytes]:
        if isinstance(self._source, bytes):
            return io.BytesIO(self._source)
        with reading(self._source):
            return self._source.expanduser().open("rb")

    def _answers(self, child: Child, file: IO[bytes], is_long: bool) -> Answers:
        cancelled = self._decoders.cancelled
        while True:
            answer = child.receive(cancelled)
            if is_long:
                pause()
            if isinstance(answer, ByteRange):
                file.seek(answer.offset)
                child.tell(file.read(answer.count_bytes), cancelled)
            else:
                yield answer
