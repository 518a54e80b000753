"""A batch's requests from a folder or one document: the same prompt, of each file or page."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from PIL import Image

from jaxmm.batch.inputs import (
    CHAT_ROUTE,
    EMBEDDING_ROUTE,
    Item,
    Question,
    Retries,
    SeenFile,
    Skipped,
    identity,
    stamp_of,
    system_turns,
)
from jaxmm.batch.listing import files_under, kind_of
from jaxmm.chat.messages import Placed
from jaxmm.common.units import MIB, format_bytes
from jaxmm.errors import OverloadedError, RequestError, SettingsError
from jaxmm.media.clip import has_video
from jaxmm.media.decoders import Decoders
from jaxmm.media.document import Pdf, Tiff
from jaxmm.media.fetch import IMAGE_BYTES
from jaxmm.media.kinds.image import ImageSizer
from jaxmm.media.picture import Picture

_SENT_CLIP_BYTES = 128 * MIB  # to a worker on another machine
_OPEN_DOCUMENTS = 8
# They say only where a page is given up, so one that ended by itself holds under other values.
_STOPPING_OPTIONS = ("max_tokens", "repetition_detection")


@dataclass(frozen=True)
class PageRanges:
    """What --pages selects, as ranges that include both ends."""

    ranges: tuple[tuple[int, float], ...] = ((1, float("inf")),)

    @classmethod
    def parse(cls, text: str) -> Self:
        ranges = []
        for piece in text.replace(" ", "").split(","):
            match = re.fullmatch(r"([0-9]{1,9})(-([0-9]{0,9}))?", piece)
            first = int(match[1]) if match else 0
            last = float(match[3] or "inf") if match and match[2] else first
            if not 1 <= first <= last:
                raise SettingsError(f"--pages is like 1-3,7,10- and cannot hold {piece!r:.40}.")
            ranges.append((first, last))
        return cls(tuple(ranges))

    def __contains__(self, page: int) -> bool:
        return any(first <= page <= last for first, last in self.ranges)


class _OpenFiles:
    """A batch's own decoders, and its last few documents. A pickled copy starts with none."""

    def __init__(self) -> None:
        self.decoders = Decoders()
        self.document = lru_cache(_OPEN_DOCUMENTS)(partial(_document, self.decoders))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _OpenFiles, ()


class ForMarkdown(NamedTuple):
    folder: Path
    retries: Retries


@dataclass(frozen=True)
class Documents:
    path: Path  # a folder or one file
    prompt: str
    defaults: dict[str, Any]
    system: str | None = None
    pages: PageRanges = PageRanges()
    dpi: int | None = None
    outputs: tuple[Path, ...] = ()  # the batch's own, which may lie in the folder
    is_local: bool = False  # whether the engine can read these files itself
    markdown: ForMarkdown | None = None
    route: str = CHAT_ROUTE
    _open: _OpenFiles = field(default_factory=_OpenFiles, init=False, compare=False, repr=False)

    def items(self) -> Iterator[Item | Skipped]:
        for found in files_under(self.path) if self.path.is_dir() else [self.path]:
            if isinstance(found, Skipped):
                yield found._replace(name=self._name_of(Path(found.name)))
            elif not self._is_output(found.resolve()):
                yield from self._items_of(found)

    def has_changed(self, item: Item) -> bool:
        assert item.file
        return _stamp(self.root / item.file.name) != item.file.stamp

    def question(self, item: Item, sizer: ImageSizer | None = None) -> Question:
        assert item.file
        if self.has_changed(item):
            return Question(item.source, has_changed=True)
        if item.file.problem:
            return Question(item.source, problem=item.file.problem)
        try:
            page = self._draw(item.file, item.page, sizer) if item.is_drawn else None
            media = page or self._whole(item.file)
            kind = self._part_kind(item.file)
        except (RequestError, OverloadedError) as error:
            return Question(item.source, problem=str(error).removesuffix("."))
        except OSError as error:
            return Question(item.source, problem=error.strerror or str(error))
        parts: list[dict[str, Any]] = [Placed(item.source, {"type": kind, kind: media})]
        if self.prompt or not (self.markdown or self.route == EMBEDDING_ROUTE):
            parts.append({"type": "text", "text": self.prompt})
        messages = [*system_turns(self.system), {"role": "user", "content": parts}]
        return Question(item.source, self.route, {**self.defaults, "messages": messages}, page)

    @property
    def root(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def _is_output(self, path: Path) -> bool:
        if self.markdown and path.suffix == ".md" and path.is_relative_to(self.markdown.folder):
            return True
        return path in self.outputs

    def _name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _identity(self, source: str, kind: str) -> str:
        options = {"system": self.system, "dpi": self.dpi if kind == "pdf" else None}
        given = [f"{name}={value}" for name, value in options.items() if value is not None]
        defaults = self.defaults
        if self.markdown:
            defaults = {k: v for k, v in sorted(defaults.items()) if k not in _STOPPING_OPTIONS}
            given.append("markdown")
        return identity(source, self.prompt, repr(defaults), *given)

    def _items_of(self, path: Path) -> Iterator[Item | Skipped]:
        name = self._name_of(path)
        stamp = _stamp(path)  # first, so that any change during the rest will show
        kind = kind_of(path)
        if kind is None:
            yield Skipped(name, "it is not an image, a PDF, a video or audio")
            return
        if self.markdown and kind in ("video", "audio"):
            yield Skipped(name, "--markdown reads only images and PDFs")
            return
        retries = self.markdown.retries if self.markdown else None
        file = SeenFile(name, kind, "", stamp, self._identity(name, kind))
        count = 1
        try:
            with path.open("rb") as opened:
                file = file._replace(digest=hashlib.file_digest(opened, "sha256").hexdigest()[:24])
            if kind in ("pdf", "tiff"):
                count = len(self._open.document(path, kind, stamp))
        except (RequestError, OverloadedError) as error:
            file = file._replace(problem=str(error).removesuffix("."))
        except OSError as error:
            file = file._replace(problem=error.strerror or str(error))
        if file.problem or (kind != "pdf" and count == 1):
            yield Item(name, file.id, file=file, retries=retries)
            return
        numbers = [number for number in range(1, count + 1) if number in self.pages]
        if not numbers:
            yield Skipped(name, f"--pages selects none of its {count}")
        for number in numbers:
            source = f"{name}#page={number}"
            yield Item(
                source, self._identity(source, kind), file=file, page=number, retries=retries
            )

    def _part_kind(self, file: SeenFile) -> str:
        if file.kind == "video":  # such a container may hold only sound
            return "video" if has_video(self.root / file.name, self._open.decoders) else "audio"
        return "audio" if file.kind == "audio" else "image"

    def _whole(self, file: SeenFile) -> bytes | Path:
        path = self.root / file.name
        is_clip = file.kind in ("video", "audio")
        if is_clip and self.is_local:
            return path
        limit = _SENT_CLIP_BYTES if is_clip else IMAGE_BYTES
        if path.stat().st_size > limit:
            raise RequestError(f"it is not a file of up to {format_bytes(limit)}")
        return path.read_bytes()

    def _draw(self, file: SeenFile, number: int | None, sizer: ImageSizer | None) -> Image.Image:
        if number is None:
            return Picture(self._whole(file), self._open.decoders).decode()
        document = self._open.document(self.root / file.name, file.kind, file.stamp)
        if isinstance(document, Tiff):
            return document.page(number - 1).decode()
        page = document.page(number - 1)
        if self.dpi:
            return page.at_dpi(self.dpi)
        return page.decode(sizer.usual_size(page) if sizer else None)


def _document(decoders: Decoders, path: Path, kind: str, _stamp: tuple[int, ...]) -> Pdf | Tiff:
    return Pdf(path, decoders) if kind == "pdf" else Tiff(path, decoders)


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        return stamp_of(path)
    except OSError:
        return ()
