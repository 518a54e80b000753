"""Sends the server's log to standard error, as text or as JSON lines."""

import io
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from jaxmm.common.progress import console


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _ConsoleLines(io.StringIO):
    """Makes a record of each thing that start-up prints. As in text, no level hides those."""

    def __init__(self, handler: logging.Handler) -> None:
        super().__init__()
        self._handler = handler

    def write(self, text: str) -> int:
        if text.strip():
            record = logging.LogRecord("jaxmm", logging.INFO, "", 0, text.rstrip(), None, None)
            self._handler.handle(record)
        return len(text)


@contextmanager
def logging_to_stderr(level: str, *, as_json: bool) -> Iterator[None]:
    """Other libraries give only warnings at any level, since their lower ones show URLs."""
    handler = logging.StreamHandler()
    handler.setLevel(level.upper())
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JsonLines() if as_json else text)
    ours = logging.getLogger("jaxmm")
    ours.setLevel(level.upper())
    logging.root.addHandler(handler)
    if as_json:
        console.file = _ConsoleLines(handler)
    try:
        yield
    finally:
        console.file = None  # type: ignore[assignment]  # it then follows sys.stderr again
        logging.root.removeHandler(handler)
        ours.setLevel(logging.NOTSET)
