"""Hands one call's prompts to the step loop, preparing only a few more than can run.

Prepared pixels are large, so a list of thousands of conversations cannot all be held at once.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

from jaxmm.chat.messages import Conversation
from jaxmm.errors import EngineError, JaxmmError, RequestError
from jaxmm.intake.intake import Intake, Prepared
from jaxmm.media.fetch import has_urls
from jaxmm.outputs.job import Job
from jaxmm.params import PromptOptions, SamplingParams
from jaxmm.reply import Listener, Reply

_LOOK_AHEAD = 16  # prompts with media that are prepared beyond those that can run


class Loop(Protocol):
    """What a feed needs of the step loop."""

    def submit(self, listeners: Mapping[Job, Listener]) -> None: ...

    def abort(self, jobs: Sequence[Job]) -> None: ...


class CallOptions(NamedTuple):
    prompt: PromptOptions
    is_list: bool  # then an error says which conversation it is about
    return_exceptions: bool = False  # a prompt's error is kept in `failures`, and the rest go on
    joins_pieces: bool = False  # when the host is busy, a piece may hold several tokens


class Failure(NamedTuple):
    number: int  # of the prompt
    error: Exception


type Event = Reply | Failure
type Send = Callable[[Event], None]


class _Entry(NamedTuple):
    number: int  # its place in the call
    conversation: Conversation
    params: SamplingParams
    first_index: int  # of its choices, which are numbered through the whole call


class Feed:
    """Wait for `preparing`'s futures, and then `take` each event while it is `running`."""

    def __init__(
        self,
        intake: Intake,
        loop: Loop,
        prompts: Sequence[tuple[Any, SamplingParams]],
        options: CallOptions,
        at_once: int,
    ) -> None:
        """`at_once` is how many requests can run."""
        self._intake = intake
        self._loop = loop
        self._options = options
        self._call = object()  # by which its memory is counted and its turns are taken
        self.choices = [params.n or 1 for _, params in prompts]
        self.failures: dict[int, JaxmmError] = {}  # by number
        self._choices_left = dict(enumerate(self.choices))  # of each unfinished prompt
        self._numbers = [number for number, count in enumerate(self.choices) for _ in range(count)]
        entries = self._parse(prompts)
        self._with_media = {entry.number for entry in entries if entry.conversation.media}
        self._now, self._later = _split_now_and_later(entries, at_once + _LOOK_AHEAD)
        self._futures: dict[int, Future[Any]] = {}  # by number, until their jobs are submitted
        self._in_line: deque[int] = deque()  # the later prompts among those, in order
        self._running: dict[int, Prepared] = {}  # by number
        self._send: Send | None = None
        self._lock = threading.RLock()  # the collector may end a stream on any thread

    @property
    def unfinished(self) -> bool:
        return bool(self._choices_left)

    @contextmanager
    def preparing(self) -> Iterator[list[Future[Any]]]:
        """Wait for each future inside `tolerating`."""
        try:
            for entry in self._now:
                self._prepare(entry)
            if not self._options.return_exceptions:
                self._check_later()
            yield list(self._futures.values())
        except BaseException as error:
            for number, future in self._cancel().items():
                if future.done() and not future.cancelled() and future.exception() is error:
                    raise self._with_number(error, number) from error.__cause__
            raise

    def tolerating(self) -> AbstractContextManager[None]:
        """Lets a prompt's error pass, if it is to be returned in that prompt's place."""
        return suppress(JaxmmError) if self._options.return_exceptions else nullcontext()

    @contextmanager
    def running(self, send: Send) -> Iterator[None]:
        """`send` is called on other threads. Leaving aborts all that has not ended."""
        try:
            self._send = send
            self._submit([entry.number for entry in self._now], send)
            self._futures.clear()
            yield
        finally:
            self._stop()

    def take(self, event: Event) -> Reply | None:
        """The event's piece, if it is one. A prompt that has ended makes room for the next."""
        if isinstance(event, Failure):
            self._fail(*event)
            return None
        if event.finish_reason:
            number = self._numbers[event.index]
            self._choices_left[number] -= 1
            if self._choices_left[number] == 0:
                self._end(number)
        return event

    def _parse(self, prompts: Sequence[tuple[Any, SamplingParams]]) -> list[_Entry]:
        entries = []
        first_index = 0
        for number, (prompt, params) in enumerate(prompts):
            try:
                conversation = self._intake.parse(prompt, self._call)
            except RequestError as error:
                self._raise_or_keep(number, error)
                del self._choices_left[number]
            else:
                entries.append(_Entry(number, conversation, params, first_index))
            first_index += self.choices[number]
        return entries

    def _check_later(self) -> None:
        """Checks the prompts that must wait, but for their pixels and for what URLs hold."""
        for number, conversation, params, _ in self._later:
            if not has_urls(conversation.media):
                self._futures[number] = self._intake.check(
                    conversation, params, self._options.prompt
                )

    def _prepare(self, entry: _Entry) -> Future[Prepared]:
        future = self._intake.prepare(
            entry.conversation, entry.params, self._options.prompt, entry.first_index
        )
        self._futures[entry.number] = future
        return future

    def _submit(self, numbers: list[int], send: Send) -> None:
        """Starts prompts whose preparation has ended, and reports those for which it failed."""
        listeners: dict[Job, Listener] = {}
        for number in numbers:
            try:
                prompt = self._futures.pop(number).result()  # a future would keep its pixels
            except Exception as error:
                send(Failure(number, error))
                continue
            self._running[number] = prompt
            for job in prompt.jobs:
                job.request.call = self._call
                job.joins_pieces = self._options.joins_pieces
                listeners[job] = partial(_pass_on, send, number)
        try:
            self._loop.submit(listeners)
        except EngineError as error:
            for listener in listeners.values():
                listener(error)

    def _prepare_next(self) -> None:
        """Prepares the next prompt with media, and those without any that follow it."""
        entries = [self._later.popleft()]
        while self._later and not self._later[0].conversation.media:
            entries.append(self._later.popleft())
        for entry in entries:
            future = self._prepare(entry)
            self._in_line.append(entry.number)
            future.add_done_callback(self._submit_in_order)

    def _submit_in_order(self, _: Future[Prepared]) -> None:
        with self._lock:
            while self._send and self._in_line and self._futures[self._in_line[0]].done():
                self._submit([self._in_line.popleft()], self._send)

    def _fail(self, number: int, error: Exception) -> None:
        if number in self._choices_left:  # each of its choices may report the same error
            self._raise_or_keep(number, error)
            self._end(number)

    def _raise_or_keep(self, number: int, error: Exception) -> None:
        numbered = self._with_number(error, number)
        if not (self._options.return_exceptions and isinstance(numbered, JaxmmError)):
            raise numbered from error.__cause__
        self.failures[number] = numbered

    def _end(self, number: int) -> None:
        del self._choices_left[number]
        with self._lock:
            prompt = self._running.pop(number, None)
        if prompt:
            prompt.claim.release()
        if self._later and number in self._with_media:
            self._prepare_next()

    def _stop(self) -> None:
        with self._lock:
            self._send = None
            unfinished = list(self._running.values())
            self._running.clear()
        self._cancel()
        self._loop.abort([job for prompt in unfinished for job in prompt.jobs])
        # A claim that is dropped releases itself, but a traceback may keep it for long.
        for prompt in unfinished:
            prompt.claim.release()

    def _cancel(self) -> dict[int, Future[Any]]:
        """Stops all preparation, and returns the futures that were outstanding."""
        with self._lock:
            futures = self._futures
            self._futures = {}
        for future in futures.values():
            if not future.cancel():
                future.add_done_callback(_release_result)
        return futures

    def _with_number[E](self, error: E, number: int) -> E | RequestError:
        if self._options.is_list and isinstance(error, RequestError):
            return RequestError(f"{error} (In conversation {number}.)")
        return error


def _pass_on(send: Send, number: int, event: Reply | Exception) -> None:
    send(Failure(number, event) if isinstance(event, Exception) else event)


def _split_now_and_later(entries: list[_Entry], room: int) -> tuple[list[_Entry], deque[_Entry]]:
    """The entries to prepare now, of which at most `room` have media, and those that must wait."""
    with_media = [place for place, entry in enumerate(entries) if entry.conversation.media]
    first_later = with_media[room] if len(with_media) > room else len(entries)
    return entries[:first_later], deque(entries[first_later:])


def _release_result(future: Future[Prepared | None]) -> None:
    if not future.exception() and (prompt := future.result()):
        prompt.claim.release()
