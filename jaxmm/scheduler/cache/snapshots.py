"""Saved recurrent states. A hybrid model needs one, as well as pages, to go on from a prefix."""

from collections import OrderedDict

from jaxmm.scheduler.request import Request
from jaxmm.scheduler.step import StateCopy


class SnapshotPool:
    """A snapshot is named by the hash of the last page that it has read.

    A request copies the one that it starts from, so none is ever held. The least recently used
    one makes way for a new one. But a conversation's last snapshot goes first, once its next turn
    has saved another, or a full pool would lose each conversation just before its turn.
    """

    def __init__(self, entries: range) -> None:
        self.entries = entries
        self._blank = list(entries)
        self._entry_of: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._unused: set[int] = set()  # entries that end a prompt or a reply, and have had no hit
        self._last_turn: dict[Request, bytes] = {}  # such a one, by the first request to hit it
        self._latest: dict[Request, bytes] = {}  # of each reply that is being written
        self._copies: list[StateCopy] = []

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._entry_of

    def restore(self, digest: bytes, request: Request) -> None:
        entry = self._entry_of[digest]
        self._entry_of.move_to_end(digest)
        self._copies.append(StateCopy(entry, request.slot))
        self._keep(digest)
        if entry in self._unused:
            self._unused.remove(entry)
            self._last_turn[request] = digest

    def save(self, request: Request, digest: bytes, *, is_branch: bool = False) -> None:
        last_turn = self._last_turn.pop(request, b"")
        if last_turn in self:
            self._entry_of.move_to_end(last_turn, last=False)
        if digest not in self:
            entry = self._blank.pop() if self._blank else self._entry_of.popitem(last=False)[1]
            self._entry_of[digest] = entry
            self._copies.append(StateCopy(request.slot, entry))
            self._unused.add(entry)
        else:
            self._keep(digest)
        if is_branch:
            self._unused.discard(self._entry_of[digest])
        self._entry_of.move_to_end(digest)

    def save_reply(self, request: Request, digest: bytes) -> None:
        """Nobody knows where a reply will end, so each of its snapshots replaces the one before.

        Replies in progress get half of the pool at most, or a full batch would flush all else.
        """
        if request in self._latest:
            self.drop(self._latest.pop(request))
        if digest in self:
            self._keep(digest)
        elif len(self._latest) < len(self.entries) // 2:
            self._latest[request] = digest
            self.save(request, digest)

    def forget(self, request: Request) -> None:
        """For one that has stopped running. Its snapshots stay."""
        self._last_turn.pop(request, None)
        self._latest.pop(request, None)

    def drop(self, digest: bytes) -> None:
        if digest in self:
            self._blank.append(self._entry_of.pop(digest))

    def take_copies(self) -> list[StateCopy]:
        """Those that the device must make, in this order, before it runs the next step."""
        copies = self._copies
        self._copies = []
        return copies

    def _keep(self, digest: bytes) -> None:
        """Another request relies on it, so the reply that saved it must not replace it."""
        self._latest = {writer: own for writer, own in self._latest.items() if own != digest}
