"""Files that save work at the next start. Losing or damaging one only costs that work.

Entries are unpickled and run, so none is read that another user could have written. That is
why this is not a library's cache: diskcache and JAX's own trust whatever their folder holds.
"""

import contextlib
import hashlib
import logging
import os
import stat
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from jaxmm.common.units import GIB

logger = logging.getLogger("jaxmm")

_HEADER = b"jaxmm cache 1\n"  # then the SHA-256 of the key and the content, then the content
_FOLDER_BYTES = 4 * GIB
_first_faults: dict[Path, str] = {}  # by the cache's root


def exposure(status: os.stat_result) -> str | None:
    """How other users could change a file or folder. Its group is the owner's own choice."""
    if status.st_uid not in (0, os.geteuid()):
        return "belongs to another user"
    if status.st_mode & stat.S_IWOTH:
        return "can be written by everyone"
    return None


def open_entry(path: Path) -> BinaryIO:
    """Opens a file in one of the cache's folders. It raises OSError if others could change it."""
    _check_folder(path.parent)
    file = path.open("rb")
    try:
        # The open file is checked, because a folder could be swapped after its own check.
        _refuse_if_exposed(path, os.fstat(file.fileno()), root=path.parent.parent)
    except OSError:
        file.close()
        raise
    return file


def create_entry(path: Path) -> BinaryIO:
    """Makes a new file in one of the cache's folders. No umask opens it to other users."""
    make_folder(path.parent)
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb")


def make_folder(folder: Path) -> None:
    """Makes one of the cache's folders. It raises OSError if others could change it."""
    folder.parent.mkdir(0o755, parents=True, exist_ok=True)
    _refuse_if_exposed(folder.parent, folder.parent.stat(), root=folder.parent)
    folder.mkdir(0o700, exist_ok=True)
    _check_folder(folder)


def _check_folder(folder: Path) -> None:
    for each in (folder.parent, folder):
        _refuse_if_exposed(each, each.stat(), root=folder.parent)


def _refuse_if_exposed(path: Path, status: os.stat_result, root: Path) -> None:
    if fault := exposure(status):
        _warn_once(
            root,
            f"{path} {fault}, and the cache holds code. jaxmm will compile instead of reading it. "
            "Make it yours alone, or name another folder in JAXMM_CACHE_DIR.",
        )
        raise PermissionError(fault)


def first_fault() -> str | None:
    """Why this process could not use its cache, if it could not."""
    return _first_faults.get(_root())


def _root() -> Path:
    # The documented place on every system. platformdirs would choose another on macOS.
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxmm"
    return Path(os.environ.get("JAXMM_CACHE_DIR") or default)


def _warn_once(root: Path, text: str) -> None:
    if root not in _first_faults:
        _first_faults[root] = text
        logger.warning(text)


class DiskCache:
    def __init__(self, kind: str) -> None:
        self.folder = _root() / kind

    def read(self, key: str) -> bytes | None:
        """None if there is no entry, a damaged one, or one that another user could have written."""
        path = self._path(key)
        try:
            with open_entry(path) as file:
                entry = file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):  # a read-only cache is still of use
            path.touch()
        content = entry[len(_seal(key, b"")) :]
        return content if entry.startswith(_seal(key, content)) else None

    def write(self, key: str, content: bytes) -> None:
        unfinished = self.folder / f"unfinished-{uuid4().hex}"
        try:
            with create_entry(unfinished) as file:
                file.writelines([_seal(key, content), content])
            unfinished.replace(self._path(key))
        except OSError as error:
            with contextlib.suppress(OSError):
                unfinished.unlink()
            _warn_once(
                self.folder.parent,
                f"Cannot write to {self.folder.parent} ({error.strerror}), so the next start "
                "will repeat this one's work. JAXMM_CACHE_DIR names another folder.",
            )

    def trim(self) -> None:
        """Deletes the entries that were used longest ago, down to the size limit."""
        with contextlib.suppress(OSError):  # another process may be trimming too
            _check_folder(self.folder)  # or a link could aim this at any folder
            entries = [(path.stat(), path) for path in self.folder.iterdir()]
            total = 0
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                total += status.st_size
                if total > _FOLDER_BYTES:
                    path.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode()).hexdigest()[:32]


def _seal(key: str, content: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(content)
    return _HEADER + digest.digest()
