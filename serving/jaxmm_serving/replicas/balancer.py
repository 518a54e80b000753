"""Chooses a request's replica: the one that has its prefix, unless that one is much busier."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jaxmm_serving.replicas.prefixes import Prefixes

# A replica is much busier once it has this many times the idlest one's requests, and these more.
_BUSIER_FACTOR = 1.25
_BUSIER_REQUESTS = 4
_MOST_PREFIXES = 100_000  # about 17 MB


class Balancer:
    """It knows replicas by their numbers."""

    def __init__(self, replicas: int, queue_length: int) -> None:
        self._queue_length = queue_length  # a replica refuses any more requests
        self._requests = [0] * replicas  # in progress
        self._turns = list(range(replicas))  # the one that took new work longest ago is first
        self._homes: OrderedDict[bytes, int] = OrderedDict()  # by prefix, the latest used last

    @contextmanager
    def place(self, prefixes: Prefixes, candidates: Sequence[int]) -> Iterator[int]:
        """The request counts as that replica's until the block ends."""
        number = self._choose(prefixes, candidates)
        self._remember(prefixes, number)
        self._requests[number] += 1
        try:
            yield number
        finally:
            self._requests[number] -= 1

    def _choose(self, prefixes: Prefixes, candidates: Sequence[int]) -> int:
        in_turn = [number for number in self._turns if number in candidates]
        idlest = min(in_turn, key=self._requests.__getitem__)
        much_busier = _BUSIER_FACTOR * self._requests[idlest] + _BUSIER_REQUESTS
        too_many = min(much_busier, self._queue_length)
        home = self._home_of(prefixes)
        if home is not None and home in candidates and self._requests[home] < too_many:
            return home
        if prefixes.kept:  # polls between two new conversations must not use up a turn
            self._turns.remove(idlest)
            self._turns.append(idlest)
        return idlest

    def _home_of(self, prefixes: Prefixes) -> int | None:
        """Where the longest of them was last sent."""
        for prefix in reversed(prefixes.sought):
            if prefix in self._homes:
                return self._homes[prefix]
        return None

    def _remember(self, prefixes: Prefixes, number: int) -> None:
        for prefix in prefixes.kept:
            self._homes[prefix] = number
            self._homes.move_to_end(prefix)
        while len(self._homes) > _MOST_PREFIXES:
            self._homes.popitem(last=False)
