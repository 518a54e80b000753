"""Keeps trials' outcomes on disk, under a key of everything that could change them."""

import json
from typing import NamedTuple

from jaxmm.common.cache import DiskCache
from jaxmm.common.compilers import software

_SOURCES = (
    "pallas/**/*.py",
    "ops/*.py",
    "tuning/*.py",
    "runtime/compiler_options.py",
    "memory/cards.py",  # for the compiler's options
    "compat/*.py",
)


class TimeOut(NamedTuple):
    """The latest of a trial's time-outs."""

    in_a_row: int
    at: float  # seconds since the epoch
    limit_seconds: float


class TrialOutcome(NamedTuple):
    """What became of one trial."""

    seconds: float = 0.0
    temp_bytes: int = 0
    failure: str | None = None
    time_out: TimeOut | None = None  # if that was the failure
    skipped: bool = False  # the search had run out of time, and went on without it


class Store:
    def __init__(self, card: str) -> None:
        self._cache = DiskCache("kernels")
        self._key_prefix = f"{card} {software(*_SOURCES)}"
        self._written: dict[str, TrialOutcome] = {}  # which stand even if the cache is read-only
        self.folder = self._cache.folder

    def read(self, key: str) -> TrialOutcome | None:
        if key in self._written:
            return self._written[key]
        content = self._cache.read(f"{self._key_prefix} {key}")
        if content is None:
            return None
        fields = json.loads(content)
        if fields["time_out"]:
            fields["time_out"] = TimeOut(*fields["time_out"])
        return TrialOutcome(**fields)

    def is_fresh(self, key: str) -> bool:
        """Whether its outcome is from this start."""
        return key in self._written

    def write(self, key: str, outcome: TrialOutcome) -> None:
        self._written[key] = outcome
        self._cache.write(f"{self._key_prefix} {key}", json.dumps(outcome._asdict()).encode())
