"""A batch's requests from a file in OpenAI's JSON Lines."""

import codecs
import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxmm.batch.inputs import (
    CHAT_ROUTE,
    COMPLETION_ROUTE,
    EMBEDDING_ROUTE,
    Item,
    Question,
    identity,
    stamp_of,
    system_turns,
)
from jaxmm.errors import SettingsError

_ROUTES = (CHAT_ROUTE, COMPLETION_ROUTE, EMBEDDING_ROUTE)
_ENCODINGS_BY_MARK = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_SYSTEM_ROLES = ("system", "developer")
_relisting = threading.Lock()


def _encoding_of(path: Path) -> str:
    """The encoding that the file's byte-order mark names, or else UTF-8.

    Python's "utf-16" reads the mark itself, but does not say which order it found, and a line from
    the middle of the file can be decoded only with that. `json.detect_encoding` does not say
    either, and takes UTF-8 that opens with a stray NUL for UTF-16.
    """
    with path.open("rb") as file:
        head = file.read(len(codecs.BOM_UTF8))
    for mark, encoding in _ENCODINGS_BY_MARK.items():
        if head.startswith(mark):
            return encoding
    return "utf-8"


class Lines:
    """A file of JSON Lines. An item keeps only where its line is, since lines hold whole images.

    That place is a span of bytes, so that each line is decoded strictly and alone. A text file's
    `seek` and `readline` decode a block at a time: one damaged line would fail its neighbours, or
    under a lenient handler pass unnoticed.
    """

    def __init__(
        self,
        path: Path,
        defaults: dict[str, Any],
        system: str | None = None,
        *,
        has_adapters: bool = False,
    ) -> None:
        """`defaults` and `system` fill in what a request's body leaves out."""
        if not path.is_file():
            raise SettingsError(f"{path} is neither a file nor a folder.")
        self._path = path
        self._defaults = defaults
        self._system = system
        self._has_adapters = has_adapters
        self._encoding = _encoding_of(path)
        self._spans: dict[str, tuple[int, int]] = {}  # by id, once the file has been saved again
        self._relisted_at: tuple[int, ...] = ()

    def items(self) -> Iterator[Item]:
        self._encoding = _encoding_of(self._path)
        # With these handlers a damaged line encodes back to its own length, so later spans hold.
        errors = self._lenience
        start = 0
        with self._path.open(encoding=self._encoding, errors=errors, newline="") as file:
            for number, line in enumerate(file, 1):
                end = start + len(line.encode(self._encoding, errors))
                text = _trimmed(line)
                if text:
                    source = f"line {number}"
                    yield Item(source, self._identity(source, text), (start, end))
                start = end

    def has_changed(self, item: Item) -> bool:
        return False  # `question` has checked the very bytes that it sent

    def question(self, item: Item, sizer: object = None) -> Question:
        data = self._line(item)
        if data is None:
            self._relist()
            data = self._line(item)
        if data is None:
            return Question(None, has_changed=True)
        try:
            record = json.loads(_trimmed(data.decode(self._encoding)))
        except (ValueError, RecursionError) as error:
            return Question(
                None, problem=f"it is not JSON in {self._encoding.upper()}: {error!s:.200}"
            )
        if not isinstance(record, dict):
            return Question(None, problem="it is not a JSON object")
        custom_id = record.get("custom_id")
        url = record.get("url", CHAT_ROUTE)
        if url not in _ROUTES or record.get("method", "POST") != "POST":
            return Question(custom_id, problem=f"it must be a POST to {' or '.join(_ROUTES)}")
        body = record.get("body")
        if not isinstance(body, dict) or body.get("stream"):
            return Question(
                custom_id, problem="its body must be an object that does not ask for a stream"
            )
        given = {key: value for key, value in body.items() if value is not None}
        if self._system is not None and url == EMBEDDING_ROUTE:
            if "prompt_name" not in given:
                given.setdefault("instruction", self._system)
        elif self._system is not None:
            turns = given.get("messages")
            if not isinstance(turns, list):
                return Question(custom_id, problem="--system needs messages, and it has none")
            if not any(isinstance(t, dict) and t.get("role") in _SYSTEM_ROLES for t in turns):
                given["messages"] = system_turns(self._system) + turns
        if not self._has_adapters:  # then a file names whatever model it was written for
            given["model"] = None
        return Question(custom_id, url, {**self._defaults, **given})

    @property
    def _lenience(self) -> str:
        return "surrogateescape" if self._encoding == "utf-8" else "replace"

    def _identity(self, source: str, text: str) -> str:
        system = () if self._system is None else (self._system,)
        return identity(source, text, repr(self._defaults), *system)

    def _line(self, item: Item) -> bytes | None:
        """None if it is not where it was last seen."""
        start, end = self._spans.get(item.id, item.span)
        try:
            with self._path.open("rb") as file:
                file.seek(start)
                data = file.read(end - start)
        except FileNotFoundError:  # an editor may remove a file for a moment as it saves
            return None
        text = _trimmed(data.decode(self._encoding, self._lenience))
        return data if self._identity(item.source, text) == item.id else None

    def _relist(self) -> None:
        """Finds the lines again, once for each time that the file has been saved."""
        with _relisting, suppress(FileNotFoundError):
            stamp = stamp_of(self._path)
            if stamp != self._relisted_at:
                self._spans = {item.id: item.span for item in self.items()}
                self._relisted_at = stamp


def _trimmed(line: str) -> str:
    """Files that were joined together have byte-order marks in their middle too."""
    return line.strip().lstrip("\ufeff").strip()
