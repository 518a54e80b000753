"""Replaces a file at once, so that a kill or a full disk leaves the old one or the new."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxmm.errors import SettingsError

_NAME_BYTES = 255  # the most that file systems allow


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the path at which to write the new file."""
    new = path.with_name(f".{path.name}.new")
    if len(os.fsencode(new.name)) > _NAME_BYTES:
        new = path.with_name(f".{zlib.crc32(os.fsencode(path.name)):x}.new")
    try:
        try:
            new.unlink(missing_ok=True)  # which could be a link
            yield new
            new.replace(path)
        finally:
            new.unlink(missing_ok=True)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from None
