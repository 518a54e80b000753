"""Marks on disk for the programs that are warming up, in case one kills or hangs its process."""

import fcntl
import hashlib
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from jaxmm.common.cache import create_entry, open_entry
from jaxmm.scheduler.buckets import Buckets


class Mark(NamedTuple):
    programs: Sequence[str]
    buckets: Buckets


class RunMarks:
    """Each is a file, which is locked while its programs run. Replicas may share the folder."""

    def __init__(self, folder: Path, model_and_card: str) -> None:
        self._folder = folder
        self._prefix = f"running-{hashlib.sha256(model_and_card.encode()).hexdigest()[:24]}"

    @contextmanager
    def running(self, mark: Mark) -> Iterator[None]:
        """The mark stays unless the block ends normally."""
        path = self._folder / f"{self._prefix}-{uuid4().hex}"
        with ExitStack() as stack:
            with suppress(OSError):  # the cache may be read-only
                file = stack.enter_context(create_entry(path))
                fcntl.flock(file, fcntl.LOCK_EX)
                os.write(file.fileno(), pickle.dumps(mark))  # no buffer, as the process may die
            yield
            with suppress(OSError):
                path.unlink()

    @contextmanager
    def left_behind(self) -> Iterator[list[Mark]]:
        """Those of warm-ups that never ended. They are removed if the block ends normally."""
        found: dict[Path, Mark] = {}
        for path in self._folder.glob(f"{self._prefix}-*"):
            with suppress(OSError, EOFError, pickle.UnpicklingError), open_entry(path) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                found[path] = pickle.load(file)
        yield list(found.values())
        for path in found:
            with suppress(OSError):
                path.unlink()
