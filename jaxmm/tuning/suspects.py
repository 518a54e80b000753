"""Programs that have crashed or disagreed with the others on this card.

Their kernels are not blamed for that. Each gets one more trial, at the program's own sizes, and is
dropped only if it differs from XLA's reference there.
"""

import pickle
from collections.abc import Iterable

from jaxmm.cache import DiskCache
from jaxmm.models.families import Blueprint
from jaxmm.runtime.program_store import describe_model
from jaxmm.runtime.sites import calls_of
from jaxmm.scheduler.buckets import Buckets
from jaxmm.tuning.cases import Case, case_like


class Suspects:
    """They are kept on disk, since a crash may take the process with it."""

    def __init__(self, blueprint: Blueprint, card: str) -> None:
        self._blueprint = blueprint
        self._cache = DiskCache("kernels")
        self._key = f"suspects on {card} of {describe_model(blueprint)}"
        stored = self._cache.read(self._key)
        self._programs: dict[str, Buckets] = pickle.loads(stored) if stored else {}  # by name

    def add(self, names: Iterable[str], buckets: Buckets) -> list[str]:
        """Returns those that were not suspects already."""
        new = [name for name in names if name not in self._programs]
        self._programs |= dict.fromkeys(new, buckets)
        self._save()
        return new

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            del self._programs[name]
        self._save()

    def cases(self) -> list[Case]:
        """One for each of their calls of a kernel."""
        return [
            case_like(call)
            for name, buckets in self._programs.items()
            for call in calls_of(self._blueprint, buckets, name)
        ]

    def _save(self) -> None:
        self._cache.write(self._key, pickle.dumps(self._programs))
