"""The cache group of LoRA adapters. A request runs only while its adapter is in a slot."""

from collections import Counter, OrderedDict

from jaxmm.scheduler.cache.group import CacheGroup, Hit, Need
from jaxmm.scheduler.cache.hashes import PageHashes
from jaxmm.scheduler.request import Adapter, Request


class AdapterSlots(CacheGroup):
    """While a request waits for a slot, one adapter takes no more requests, and so falls idle."""

    def __init__(self, count: int) -> None:
        # In the order in which they were loaded or last fell idle.
        self.slot_of: OrderedDict[Adapter, int] = OrderedDict()
        self._empty = list(range(count))
        self._users: Counter[Adapter] = Counter()
        self._loads: list[Adapter] = []

    def longest_hit(self, hashes: PageHashes, most: int) -> int:
        return most  # the hashes cover the adapter

    def need(self, request: Request, hit: Hit) -> Need:
        return Need(must_wait=self.has_no_slot_for(request))

    def has_no_slot_for(self, request: Request) -> bool:
        if request.adapter is None or request.adapter in self.slot_of:
            return False
        return not self._empty and self._unused() is None

    @property
    def next_to_go(self) -> Adapter:
        """When all slots are in use. It stays the same until one falls idle."""
        return next(iter(self.slot_of))

    def may_pass(self, request: Request) -> bool:
        """Whether it can run without delaying one that waits for a slot."""
        return not self.has_no_slot_for(request) and request.adapter is not self.next_to_go

    def admit(self, request: Request, hit: Hit, next_in_line: Request | None) -> None:
        adapter = request.adapter
        if adapter is None:
            return
        if adapter not in self.slot_of:
            if not self._empty and (unused := self._unused()):
                self._empty.append(self.slot_of.pop(unused))
            self.slot_of[adapter] = self._empty.pop()
            self._loads.append(adapter)
        self._users[adapter] += 1

    def turn_page(self, request: Request) -> bool:
        return True

    def release(self, request: Request, *, may_hold_nan: bool) -> None:
        if request.adapter is not None:
            self._users -= Counter([request.adapter])
            if request.adapter not in self._users:
                self.slot_of.move_to_end(request.adapter)

    def take_loads(self) -> list[Adapter]:
        """Those that must be sent to their slots before the next step."""
        loads = [adapter for adapter in self._loads if adapter in self.slot_of]
        self._loads = []
        return loads

    def _unused(self) -> Adapter | None:
        return next((adapter for adapter in self.slot_of if adapter not in self._users), None)
