"""Keeps trials' outcomes on disk, under a key of everything that could change them."""

import json
from typing import NamedTuple

from jaxmm.cache import DiskCache, software
from jaxmm.ops.backends import Choice
from jaxmm.pallas.kernel import Site, Tiles


class Outcome(NamedTuple):
    seconds: float = 0.0  # the geometric mean over the site's cases
    temp_bytes: int = 0
    failure: str | None = None


class Store:
    def __init__(self, card: str) -> None:
        self._cache = DiskCache("kernels")
        self._setting = (
            f"{card} {software('pallas/**/*.py', 'ops/*.py', 'tuning/*.py', 'compat.py')}"
        )
        self.folder = self._cache.folder

    def read(self, site: Site) -> dict[Choice, Outcome]:
        entries = json.loads(self._cache.read(f"{self._setting} {site}") or "[]")
        return {
            Choice(name, Tiles(*tiles)): Outcome(*outcome) for (name, tiles), outcome in entries
        }

    def write(self, site: Site, outcomes: dict[Choice, Outcome]) -> None:
        self._cache.write(f"{self._setting} {site}", json.dumps([*outcomes.items()]).encode())
