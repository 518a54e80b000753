"""Replaces a file at once, so that a kill or a full disk leaves the old one or the new."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxmm.errors import SettingsError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the path at which to write the new file."""
    new = path.with_name(f".{path.name}.new")
    try:
        try:
            new.unlink(missing_ok=True)  # which could be a link
            yield new
            new.replace(path)
        finally:
            new.unlink(missing_ok=True)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from None
