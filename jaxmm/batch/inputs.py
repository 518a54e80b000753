"""What every kind of input gives a batch: items to list, and each one's question when due."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image

    from jaxmm.media.kinds.image import ImageSizer

CHAT_ROUTE = "/v1/chat/completions"
COMPLETION_ROUTE = "/v1/completions"
EMBEDDING_ROUTE = "/v1/embeddings"


class Item(NamedTuple):
    """A request that has been seen but not kept."""

    source: str  # its line, or its file's path within the folder, with any `#page=N`
    id: str  # a digest of the request, which shows whether a stored result still answers it
    span: tuple[int, int] = (0, 0)  # a line's bytes in the file
    file: "SeenFile | None" = None
    page: int | None = None  # counted from 1
    retries: "Retries | None" = None  # if an answer that loops is to be asked for again

    @property
    def is_drawn(self) -> bool:
        """Whether the batch decodes it, and not the engine. With retries, it looks for ink."""
        return bool(self.page or self.retries)


class Retries(NamedTuple):
    seed: int | None  # with None, each run samples anew
    detection: Mapping[str, int] | None  # the user's own `repetition_detection`
    keeps_nearly_blank_short: bool = True


class SeenFile(NamedTuple):
    name: str  # its path within the folder
    kind: str  # image, video, audio, pdf or tiff
    digest: str  # of its bytes
    stamp: tuple[int, ...]  # which changes whenever they may have
    id: str  # of the request for the whole of it
    problem: str | None = None  # which kept it from being read


class Skipped(NamedTuple):
    name: str
    reason: str


class Question(NamedTuple):
    """A request that is ready to send, or the problem that keeps it from being sent."""

    custom_id: Any
    url: str = ""
    body: Mapping[str, Any] = {}  # as the server takes it, but its media need not be URLs
    page: "Image | None" = None  # the one that was drawn for the body
    problem: str | None = None
    has_changed: bool = False  # since it was listed. It gets no result, and is listed again.


class BatchInput(Protocol):
    def items(self) -> Iterator[Item | Skipped]: ...

    def question(self, item: Item, sizer: "ImageSizer | None" = None) -> Question:
        """`sizer` says at what size the model takes a page."""

    def has_changed(self, item: Item) -> bool:
        """Whether an answer that has just come may be about something that is no longer there."""


def identity(*parts: str) -> str:
    """Stored results hold these ids. With any other digest or parts, they would not resume."""
    digest = hashlib.sha256(json.dumps(parts).encode())
    return f"batch_req_{digest.hexdigest()[:24]}"


def stamp_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def system_turns(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
