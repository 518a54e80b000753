"""The bytes that a request gives in place, as they are or in a data URL, or names by a path."""

import binascii
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote_to_bytes

from jaxmm.errors import RequestError
from jaxmm.isolation.children import shortage_as_overload


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def as_url(data: str) -> str:
    """A field for base64 may hold a URL instead. Only that has a colon."""
    return data if ":" in data[:8] else f"data:;base64,{data}"


def bytes_or_path(source: object, noun: str, forms: str = "a URL, a path or bytes") -> bytes | Path:
    """`noun` is like "an image". The fetcher has replaced any http or file URL by now.

    A path keeps its `~`, so that an error shows it as it was given.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str) and is_data_url(source):
        return _read_data_url(source)
    if isinstance(source, str) and "://" in source[:12]:
        raise RequestError(f"{noun}'s URL must be http, https, file or data")
    if not isinstance(source, str | os.PathLike):
        raise RequestError(f"{noun} is {forms}, not {type(source).__name__}")
    return Path(source)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        with shortage_as_overload():
            yield
    except OSError as error:
        raise RequestError(f"cannot read {os.fspath(path)!r:.200}: {error.strerror}") from None


def _read_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise RequestError("the data URL has no comma before its data")
    data = unquote_to_bytes(payload)
    if "base64" not in header.lower().replace(" ", "").split(";"):
        return data
    # Clients also send the URL-safe alphabet, wrapped lines, and too much or too little padding.
    data = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        raise RequestError("the data URL's base64 is damaged or cut short") from None
