"""The requests that wait for a slot, in an order that makes calls take turns.

1. The turn belongs to the call with the fewest requests running. So a new call gets the next free
   slot, however long another's list is, and a call that is alone gets every slot.
2. Among equals, a call with a preempted request comes first, and then the one that has waited
   longest.
3. A request that has the turn but lacks pages keeps it, so smaller ones cannot starve it. Only a
   preemption reopens the choice.
4. One that lacks a slot for its adapter keeps it too, but those that cannot delay it may pass.

Apart from that, a call's own requests keep their order.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import islice

from jaxmm.scheduler.cache.adapter_slots import AdapterSlots
from jaxmm.scheduler.request import Request

_MOST_TO_PASS = 1024  # which bounds the search in each step


class WaitingQueue:
    def __init__(self) -> None:
        self._by_call: dict[object, OrderedDict[Request, None]] = {}
        self._preempted: set[Request] = set()  # they stand first in their calls
        self._running: Counter[object] = Counter()  # by call
        # For each count of running requests, the calls that have it and are waiting.
        self._lines: dict[int, OrderedDict[object, None]] = {}
        self._turn_holder: Request | None = None
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        """Call by call, in the order of their turns."""
        for key in sorted(self._lines):
            for call in self._lines[key]:
                yield from self._by_call[call]

    def add(self, request: Request) -> None:
        is_new_call = request.call not in self._by_call
        self._by_call.setdefault(request.call, OrderedDict())[request] = None
        self._length += 1
        if is_new_call:
            self._join_line(request.call)

    def add_preempted(self, request: Request) -> None:
        self.add(request)
        self._by_call[request.call].move_to_end(request, last=False)
        self._preempted.add(request)
        self._count_running(request.call, -1)
        self._turn_holder = None

    def peek(self) -> Request:
        """The request whose turn it is."""
        if self._turn_holder:
            return self._turn_holder
        call = next(iter(self._lines[min(self._lines)]))
        return next(iter(self._by_call[call]))

    def next_to_admit(self, adapters: AdapterSlots) -> Request:
        first = self.peek()
        if not adapters.has_no_slot_for(first):
            return first
        self.hold_turn()
        return next(filter(adapters.may_pass, islice(self, _MOST_TO_PASS)), first)

    def hold_turn(self) -> None:
        """Keeps the turn for the request that has it, until that is admitted."""
        self._turn_holder = self.peek()

    def take(self, request: Request) -> None:
        """For one that is admitted."""
        self._remove(request)
        self._count_running(request.call, +1)

    def forget(self, request: Request) -> None:
        """For a request that has ended, whether it was waiting or running."""
        if request in self._by_call.get(request.call, ()):
            self._remove(request)
        else:
            self._count_running(request.call, -1)

    def _remove(self, request: Request) -> None:
        requests = self._by_call[request.call]
        del requests[request]
        self._preempted.discard(request)
        self._length -= 1
        if request is self._turn_holder:
            self._turn_holder = None
        if not requests:
            self._leave_line(request.call)
            del self._by_call[request.call]

    def _count_running(self, call: object, change: int) -> None:
        """A call that is still waiting moves to its new line."""
        is_waiting = call in self._by_call
        if is_waiting:
            self._leave_line(call)
        self._running[call] += change
        if self._running[call] == 0:
            del self._running[call]
        if is_waiting:
            self._join_line(call)

    def _join_line(self, call: object) -> None:
        line = self._lines.setdefault(self._running[call], OrderedDict())
        line[call] = None
        if next(iter(self._by_call[call])) in self._preempted:
            line.move_to_end(call, last=False)

    def _leave_line(self, call: object) -> None:
        count = self._running[call]
        del self._lines[count][call]
        if not self._lines[count]:
            del self._lines[count]
