"""A compiled grammar, which lives in a process of its own, and each request's place in it."""

import itertools
import threading
import weakref
from collections import deque
from concurrent.futures import CancelledError

from jaxmm.common.units import format_bytes
from jaxmm.errors import JaxmmError, OverloadedError, RequestError, first_line
from jaxmm.isolation.channel import POLL_SECONDS, Cancelled, never
from jaxmm.isolation.children import (
    Child,
    ChildError,
    ChildKilledError,
    ChildSilentError,
    ForkServer,
    shortage_as_overload,
)
from jaxmm.outputs.grammar_child import Mask, Masks, advance, compile_grammar

COMPILE_SECONDS = 5.0  # of CPU time, as are the next four
# The thread that all requests share waits for masks. A usual one takes 50 microseconds.
_MASK_SECONDS = 0.02  # allowed for each token
_MASK_CREDIT_SECONDS = 0.5  # by which a request may overrun that allowance in all
_BATCH_SECONDS = 2.0  # for one batch of masks
_RECOMPILE_SECONDS = 0.5  # a slower grammar is not compiled again on that thread
PROCESS_BYTES = 2 * 2**30  # for a grammar and its running matchers
_BARE_PROCESS_BYTES = 2 * 2**20  # page tables, and the shared pages that a child writes to
_MAX_BATCH = 32  # masks in one message


class Grammar:
    """Its process starts when it is first waited for, and ends when it is closed or collected."""

    def __init__(self, text: str, server: ForkServer) -> None:
        self.bytes = _BARE_PROCESS_BYTES + len(text)
        self.refusal: str | None = None  # why it can never be compiled
        self.first_mask: Mask | None = None
        self.numbers = itertools.count()  # for its matchers
        self._text = text
        self._server = server
        self._child: Child | None = None
        self._is_compiled = False  # in that child
        self._fed: dict[int, int] = {}  # by matcher, how many tokens the child has been sent
        # Matchers that need a mask. The references are weak, since a matcher holds its grammar.
        self._queued: deque[weakref.ref[Matcher]] = deque()
        self._batch: list[weakref.ref[Matcher]] = []  # those that the child is working on
        self._finished: deque[int] = deque()  # matchers that the child has yet to free
        self._waiting: set[int] = set()  # the threads that wait for it to be compiled
        self._lock = threading.Lock()  # of the masks
        self._compile_lock = threading.Lock()

    def wait(self, cancelled: Cancelled) -> None:
        """Returns once it is compiled. Compiling ends when all who wait for it are cancelled."""
        if self._is_compiled:
            return
        self._waiting.add(threading.get_ident())
        try:
            self._wait_in_turn(cancelled)
        finally:
            self._waiting.remove(threading.get_ident())
            if not self._waiting and self._compile_lock.acquire(blocking=False):
                if not self._is_compiled:
                    self._drop_child()
                self._compile_lock.release()

    def free(self, number: int) -> None:
        """The collector may call this on any thread, so it takes no lock."""
        if number in self._fed:
            self._finished.append(number)

    def ask(self, matcher: "Matcher") -> None:
        """Queues it for its next mask. An idle child starts at once, beside the engine's work."""
        with self._lock:
            self._queued.append(weakref.ref(matcher))
            if self._is_compiled and not self._batch:
                self._send()

    def collect(self, matcher: "Matcher") -> None:
        """Returns once a matcher that has asked has its mask, or an error."""
        with self._lock:
            while matcher.is_waiting:
                if not self._is_compiled:
                    self._recompile(matcher)
                    continue
                if self._batch:
                    self._read()
                if self._is_compiled:
                    self._send()

    def _wait_in_turn(self, cancelled: Cancelled) -> None:
        """One thread listens to the child. If that one is cancelled, the next takes over."""
        while not self._compile_lock.acquire(timeout=POLL_SECONDS):
            if cancelled():
                raise CancelledError
        try:
            if self.refusal:
                raise RequestError(self.refusal)
            if not self._is_compiled:
                self._compile(cancelled)
        finally:
            self._compile_lock.release()

    def _compile(self, cancelled: Cancelled) -> None:
        try:
            with shortage_as_overload():
                if self._child is None:
                    self._child = self._start_compiling(cancelled)
                answer = self._child.receive(cancelled)
        except CancelledError:
            raise
        except BaseException as error:
            self._drop_child()
            if isinstance(error, ChildKilledError | ChildSilentError):
                message = f"The output format's compiler {error}. Try again shortly."
                raise OverloadedError(message) from None
            if isinstance(error, ChildError):
                self.refusal = (
                    f"The output format is too large or too complex: its compiler {error}. It may "
                    f"take {COMPILE_SECONDS:g} s and {format_bytes(PROCESS_BYTES)}."
                )
            elif isinstance(error, RequestError):
                self.refusal = str(error)
            else:
                raise
            raise RequestError(self.refusal) from None
        [self.first_mask] = answer.masks
        self._count(answer)
        self._is_compiled = True

    def _start_compiling(self, cancelled: Cancelled) -> Child:
        """A child that has the whole text. If sending is cancelled, the next thread starts anew."""
        child = self._server.fork()
        child.send(compile_grammar, self._text, cpu_seconds=COMPILE_SECONDS, cancelled=cancelled)
        return child

    def _recompile(self, matcher: "Matcher") -> None:
        """After another request has ended the process. Each matcher is then fed from the start."""
        if self.first_mask and self.first_mask.cpu_seconds > _RECOMPILE_SECONDS:
            matcher.error = "its process has ended, and it is too slow to compile again"
            return
        try:
            self.wait(never)
        except JaxmmError as error:
            matcher.error = f"its process has ended, and could not be replaced. {error}"

    def _next_batch(self) -> list["Matcher"]:
        """One that is new to the child goes alone, so a fault that recurs shows whose it is."""
        batch: list[Matcher] = []
        while self._queued and len(batch) < _MAX_BATCH:
            matcher = self._queued[0]()
            if matcher is None or not matcher.is_waiting:
                self._queued.popleft()
                continue
            if batch and (matcher.number not in self._fed or batch[0].number not in self._fed):
                break
            self._queued.popleft()
            batch.append(matcher)
        return batch

    def _send(self) -> None:
        assert self._child is not None
        batch = self._next_batch()
        if not batch:
            return
        feeds = {}
        for matcher in batch:
            feeds[matcher.number] = matcher.tokens[self._fed.get(matcher.number, 0) :]
            self._fed[matcher.number] = len(matcher.tokens)
        finished = [self._finished.popleft() for _ in range(len(self._finished))]
        for number in finished:
            self._fed.pop(number, None)
        self._batch = [weakref.ref(matcher) for matcher in batch]
        try:
            self._child.send(advance, feeds, finished, cpu_seconds=_BATCH_SECONDS)
        except ChildError as error:
            self._fail(error)

    def _read(self) -> None:
        assert self._child is not None
        try:
            answer = self._child.receive()
        except Exception as error:
            self._fail(error)
            return
        self._count(answer)
        for reference, mask in zip(self._batch, answer.masks, strict=True):
            if matcher := reference():
                matcher.take(mask)
        self._batch = []

    def _fail(self, error: Exception) -> None:
        """Only a matcher that was alone in its batch is blamed. The others are asked again."""
        if len(self._batch) == 1 and (matcher := self._batch[0]()):
            matcher.blame(error)
        self._queued.extend(self._batch)
        self._batch = []
        self._fed.clear()
        with self._compile_lock:
            self._drop_child()

    def _drop_child(self) -> None:
        self._is_compiled = False
        if self._child:
            self._child.close()
        self._child = None

    def _count(self, answer: Masks) -> None:
        self.bytes = _BARE_PROCESS_BYTES + len(self._text) + answer.process_bytes


class Matcher:
    """One request's place in a grammar.

    It holds no native memory until its first token, so a request that waits costs nothing.
    """

    def __init__(self, grammar: Grammar) -> None:
        self.number = next(grammar.numbers)
        self.tokens: list[int] = []
        self.mask = grammar.first_mask  # None while the next is being worked out
        self.error = ""
        self._grammar: Grammar | None = grammar
        self._cpu_seconds = 0.0
        self._was_killed = False
        self._free = weakref.finalize(self, grammar.free, self.number)

    @property
    def is_waiting(self) -> bool:
        return self.mask is None and not self.error and self._grammar is not None

    def restarted(self) -> "Matcher":
        """Another one, at the start of the same grammar."""
        assert self._grammar is not None
        return Matcher(self._grammar)

    def compute_bitmask(self) -> bytes:
        """A bit for each token, set if it may come next. It raises if the matcher has failed."""
        self._wait()
        if self.mask is None or self.error:
            raise RequestError(f"The output format is too complex: {self.error:.300}")
        return self.mask.bits

    def consume_token(self, token: int) -> bool:
        """Whether the grammar takes it. For a token that the mask allows, nothing is waited for."""
        assert self._grammar is not None
        self._wait()
        if self.mask is None or self.error:
            return False
        byte, bit = divmod(token, 8)
        is_allowed = byte < len(self.mask.bits) and self.mask.bits[byte] >> bit & 1
        self.tokens.append(token)
        self.mask = None
        self._grammar.ask(self)
        if not is_allowed:  # a mask leaves out other spellings of a text that is forced
            self._wait()
        return not self.error

    def close(self) -> None:
        """Frees its memory, and its hold on the grammar."""
        self._free()
        self._grammar = None

    def take(self, mask: Mask) -> None:
        """Called by its grammar, with the mask that follows this matcher's tokens."""
        self.mask = mask
        self.error = mask.error
        self._cpu_seconds += mask.cpu_seconds
        allowed_seconds = _MASK_CREDIT_SECONDS + _MASK_SECONDS * len(self.tokens)
        if not self.error and self._cpu_seconds > allowed_seconds:
            self.error = "it is too slow"

    def blame(self, error: Exception) -> None:
        """Called by its grammar, whose process has ended before it gave this matcher's mask."""
        if isinstance(error, ChildKilledError) and not self._was_killed:
            self._was_killed = True  # that came from outside, so it gets one more try
        elif isinstance(error, ChildError):
            self.error = f"its matcher {error}"
        else:
            self.error = f"its matcher failed ({first_line(error)})"

    def _wait(self) -> None:
        if self.mask is None and self._grammar:
            self._grammar.collect(self)
