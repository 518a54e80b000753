"""The requests that wait for a slot, in the order of the scheduling policy.

1. The most urgent go first, and may displace others, as `displacement.py` says.
2. Among those, the turn belongs to the call with the fewest requests running. So a new call gets
   the next free slot, however long another's list is, and a call that is alone gets every slot.
3. Among equals, a call with a preempted request comes first, and then the one that has waited
   longest.
4. A request that has the turn but lacks pages keeps it, so smaller ones cannot starve it. Only a
   preemption or a more urgent request reopens the choice.
5. One that lacks a slot for its adapter keeps it too, but those that cannot delay it may pass.

Apart from that, a call's own requests keep their order.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from jaxmm.scheduler.cache.adapter_slots import AdapterSlots
from jaxmm.scheduler.request import Request

_MOST_TO_PASS = 1024  # which bounds the search in each step


class _Call(NamedTuple):
    """Its requests of each priority count as a call of their own."""

    priority: int
    identity: object


def _call_of(request: Request) -> _Call:
    return _Call(request.priority, request.call)


class WaitingQueue:
    def __init__(self) -> None:
        self._by_call: dict[_Call, OrderedDict[Request, None]] = {}
        self._preempted: set[Request] = set()  # they stand first in their calls
        self._running: Counter[_Call] = Counter()
        # For each priority and count of running requests, the calls that have them and are waiting.
        self._lines: dict[tuple[int, int], OrderedDict[_Call, None]] = {}
        self._turn_holder: Request | None = None
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        """Call by call, in the order of their turns."""
        for rank in sorted(self._lines):
            for call in self._lines[rank]:
                yield from self._by_call[call]

    def add(self, request: Request) -> None:
        call = _call_of(request)
        is_new_call = call not in self._by_call
        self._by_call.setdefault(call, OrderedDict())[request] = None
        self._length += 1
        if is_new_call:
            self._join_line(call)
        if self._turn_holder and request.priority < self._turn_holder.priority:
            self._turn_holder = None

    def add_preempted(self, request: Request) -> None:
        self.add(request)
        self._by_call[_call_of(request)].move_to_end(request, last=False)
        self._preempted.add(request)
        self._count_running(_call_of(request), -1)
        if self._turn_holder and request.priority == self._turn_holder.priority:
            self._turn_holder = None

    def peek(self) -> Request:
        """The request whose turn it is."""
        if self._turn_holder:
            return self._turn_holder
        call = next(iter(self._lines[min(self._lines)]))
        return next(iter(self._by_call[call]))

    def most_urgent(self) -> Iterator[Request]:
        """The request whose turn it is, and then the others of its priority."""
        first = self.peek()
        yield first
        for other in takewhile(lambda other: other.priority == first.priority, self):
            if other is not first:
                yield other

    def outranks(self, request: Request) -> bool:
        """Whether a more urgent one is waiting."""
        return bool(self) and self.peek().priority < request.priority

    def next_to_admit(self, adapters: AdapterSlots) -> Request:
        first = self.peek()
        if not adapters.has_no_slot_for(first):
            return first
        self.hold_turn()
        return next(filter(adapters.may_pass, islice(self.most_urgent(), _MOST_TO_PASS)), first)

    def hold_turn(self) -> None:
        """Keeps the turn for the request that has it, until that is admitted."""
        self._turn_holder = self.peek()

    def take(self, request: Request) -> None:
        """For one that is admitted."""
        self._remove(request)
        self._count_running(_call_of(request), +1)

    def forget(self, request: Request) -> None:
        """For a request that has ended, whether it was waiting or running."""
        if request in self._by_call.get(_call_of(request), ()):
            self._remove(request)
        else:
            self._count_running(_call_of(request), -1)

    def _remove(self, request: Request) -> None:
        call = _call_of(request)
        requests = self._by_call[call]
        del requests[request]
        self._preempted.discard(request)
        self._length -= 1
        if request is self._turn_holder:
            self._turn_holder = None
        if not requests:
            self._leave_line(call)
            del self._by_call[call]

    def _count_running(self, call: _Call, change: int) -> None:
        """A call that is still waiting moves to its new line."""
        is_waiting = call in self._by_call
        if is_waiting:
            self._leave_line(call)
        self._running[call] += change
        if self._running[call] == 0:
            del self._running[call]
        if is_waiting:
            self._join_line(call)

    def _join_line(self, call: _Call) -> None:
        line = self._lines.setdefault((call.priority, self._running[call]), OrderedDict())
        line[call] = None
        if next(iter(self._by_call[call])) in self._preempted:
            line.move_to_end(call, last=False)

    def _leave_line(self, call: _Call) -> None:
        rank = call.priority, self._running[call]
        del self._lines[rank][call]
        if not self._lines[rank]:
            del self._lines[rank]
