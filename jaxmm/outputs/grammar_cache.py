"""Compiles each grammar once, and bounds the processes and the memory that grammars hold."""

import hashlib
import threading
import weakref
from collections import OrderedDict

from jaxmm.common.units import format_bytes
from jaxmm.errors import OverloadedError, RequestError
from jaxmm.isolation.channel import Cancelled
from jaxmm.isolation.children import ForkServer
from jaxmm.outputs.matcher import Grammar

_MAX_RECENT = 32  # grammars kept for requests to come
_MAX_REFUSALS = 1024
# No new grammar is compiled while those in use reach either of these.
_MAX_GRAMMARS = 1024
_MAX_BYTES = 4 * 2**30


class GrammarCache:
    def __init__(self, server: ForkServer) -> None:
        self._server = server
        # All by the digest of the text. A grammar lives while it is recent or a request holds it.
        self._alive: weakref.WeakValueDictionary[bytes, Grammar] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[bytes, Grammar] = OrderedDict()
        self._refusals: OrderedDict[bytes, str] = OrderedDict()
        self._lock = threading.Lock()

    def compiled(self, text: str, cancelled: Cancelled, salt: str | None) -> Grammar:
        """Compiling ends once every request that waits for it is cancelled.

        Only requests with the same `cache_salt` share a grammar, as a hit shows in their time.
        """
        key = hashlib.sha256(f"{salt!a} {text}".encode()).digest()
        grammar = self._find(key, text)
        try:
            grammar.wait(cancelled)
        except BaseException:
            with self._lock:
                self._recent.pop(key, None)
                if grammar.refusal:
                    self._alive.pop(key, None)
                    _remember(self._refusals, key, grammar.refusal, _MAX_REFUSALS)
            raise
        with self._lock:
            _remember(self._recent, key, grammar, _MAX_RECENT)
        return grammar

    def _find(self, key: bytes, text: str) -> Grammar:
        with self._lock:
            if key in self._refusals:
                self._refusals.move_to_end(key)
                raise RequestError(self._refusals[key])
            grammar = self._alive.get(key)
            if grammar is None:
                self._make_room()
                grammar = Grammar(text, self._server)
                self._alive[key] = grammar
            return grammar

    def _make_room(self) -> None:
        while len(self._alive) >= _MAX_GRAMMARS or self._bytes() >= _MAX_BYTES:
            if not self._recent:
                raise OverloadedError(
                    f"Unfinished requests have {len(self._alive):,} output formats, which hold "
                    f"{format_bytes(self._bytes())}. The limits are {_MAX_GRAMMARS:,} and "
                    f"{format_bytes(_MAX_BYTES)}. Try again shortly."
                )
            self._recent.popitem(last=False)

    def _bytes(self) -> int:
        return sum(grammar.bytes for grammar in self._alive.values())


def _remember[T](entries: OrderedDict[bytes, T], key: bytes, value: T, limit: int) -> None:
    entries[key] = value
    entries.move_to_end(key)
    if len(entries) > limit:
        entries.popitem(last=False)
