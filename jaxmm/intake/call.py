"""One call's prompts on their way through the engine, with a coroutine for each.

The coroutines run on intake's event loop. Tokens do not pass through it: the engine's thread sends
them straight to the caller.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from enum import Enum, auto
from itertools import accumulate, batched
from typing import Any, Protocol

from jaxmm.errors import JaxmmError, RequestError
from jaxmm.intake.intake import CallOptions, Entry, Intake, parsing
from jaxmm.intake.mailbox import mailbox
from jaxmm.intake.sender import Sender
from jaxmm.media.fetch import has_urls
from jaxmm.outputs.pooling_job import AnyJob
from jaxmm.params import PoolingParams, SamplingParams
from jaxmm.reply import Listener, Reply

# Prompts with media that are prepared beyond those that can run. Prepared pixels are large, so a
# list of thousands cannot all be held at once.
_LOOK_AHEAD = 16


class Signal(Enum):
    ACCEPTED = auto()  # all that can be checked before the first token has been
    ENDED = auto()


type Event = Reply | Signal
type _Listeners = dict[AnyJob, Listener]
type _Prepared = asyncio.Future[_Listeners | JaxmmError]


class Steps(Protocol):
    """What a call needs of the step loop."""

    def submit(self, listeners: Mapping[AnyJob, Listener]) -> None: ...

    def abort(self, jobs: Sequence[AnyJob]) -> None: ...


class Call:
    """The caller uses the public methods, on any thread. The rest runs on intake's event loop."""

    def __init__(
        self,
        intake: Intake,
        steps: Steps,
        prompts: Sequence[Any],
        params: Sequence[SamplingParams | PoolingParams],
        options: CallOptions,
        at_once: int,
    ) -> None:
        """Each prompt has its own `params`. `at_once` is how many requests can run."""
        self.options = options
        self.choices = [(each.n or 1) if isinstance(each, SamplingParams) else 1 for each in params]
        self.failures: dict[int, JaxmmError] = {}  # by number, with `return_exceptions`
        self._intake = intake
        self._steps = steps
        self._prompts = prompts
        self._params = params
        self._window = at_once + _LOOK_AHEAD
        self._room_for_media = asyncio.Semaphore(self._window)
        self._line = asyncio.Queue[tuple[Entry, _Prepared]](self._window)  # to be submitted
        self._may_start: Future[None] = Future()

    @contextmanager
    def running(self, send: Callable[[Event], None]) -> Iterator[None]:
        """Other threads `send` ACCEPTED, the pieces and ENDED. A refused call sends only ENDED.

        Leaving after ENDED raises the call's error, if it has one. An exception aborts the call.
        """
        self._send = send
        with self._intake.loop.running(self._run()) as outcome:
            outcome.add_done_callback(lambda _: send(Signal.ENDED))
            yield
            outcome.result()

    def start(self) -> None:
        """Lets the prompts go to the engine, once they have been accepted."""
        with suppress(InvalidStateError):  # the engine has been closed
            self._may_start.set_result(None)

    async def _run(self) -> None:
        entries = await parsing(self._prompts, self._parse)
        senders = await self._senders()
        entries = [entry._replace(sender=senders[entry.number]) for entry in entries]
        entries.sort(key=lambda entry: entry.sender.priority)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._begin_each(entries, group))
                await self._submit_in_order(entries)
        except ExceptionGroup as failures:
            error = failures.exceptions[0]
            raise error from error.__cause__

    async def _senders(self) -> list[Sender]:
        count = len(self._prompts)
        find_adapters = self.options.find_adapters
        adapters = await asyncio.to_thread(find_adapters) if find_adapters else [None] * count
        priorities = self.options.priorities or [0] * count
        call = object()
        return [Sender(call, *terms) for terms in zip(priorities, adapters, strict=True)]

    def _parse(self) -> list[Entry]:
        entries = []
        first_indices = [0, *accumulate(self.choices)]
        for number, (prompt, params) in enumerate(zip(self._prompts, self._params, strict=True)):
            try:
                conversation = self._intake.parse(prompt)
            except RequestError as error:
                self._fail(number, error)
            else:
                entries.append(Entry(conversation, params, number, first_indices[number]))
        return entries

    async def _begin_each(self, entries: list[Entry], group: asyncio.TaskGroup) -> None:
        for entry in entries:
            if entry.conversation.media:
                await self._room_for_media.acquire()
            prepared: _Prepared = asyncio.Future()
            await self._line.put((entry, prepared))
            group.create_task(self._answer(entry, prepared))

    async def _answer(self, entry: Entry, prepared: _Prepared) -> None:
        """One prompt, from its URLs to its last token."""
        try:
            async with self._intake.prepared(entry, self.options) as jobs:
                ended: asyncio.Future[JaxmmError | None] = asyncio.Future()
                _settle(prepared, dict.fromkeys(jobs, self._listener(len(jobs), ended)))
                try:
                    failure = await ended
                finally:
                    self._steps.abort(jobs)
        except JaxmmError as error:
            _settle(prepared, error)  # so that the first bad prompt is named, not the quickest
        else:
            if failure:
                self._fail(entry.number, failure)
        if entry.conversation.media:
            self._room_for_media.release()

    def _listener(self, choices: int, ended: asyncio.Future[Any]) -> Listener:
        post = mailbox().post

        def listen(event: Reply | Exception) -> None:
            nonlocal choices
            if isinstance(event, Exception):
                post(lambda error: _settle(ended, error), event)
                return
            self._send(event)
            if event.finish_reason:
                choices -= 1
                if choices == 0:
                    post(lambda _: _settle(ended, None), None)

        return listen

    async def _submit_in_order(self, entries: list[Entry]) -> None:
        """All that fit the look-ahead start together, and each later one when it is prepared."""
        with_media = [place for place, entry in enumerate(entries) if entry.conversation.media]
        first_count = with_media[self._window] if len(with_media) > self._window else len(entries)
        later = entries[first_count:]
        first: _Listeners = {}
        for _ in range(first_count):
            first |= await self._next_in_line()
        if not self.options.return_exceptions:
            await self._check([entry for entry in later if not has_urls(entry.conversation.media)])
        self._send(Signal.ACCEPTED)
        if not self._may_start.done():
            await asyncio.wrap_future(self._may_start)
        self._steps.submit(first)
        del first  # which would keep their pixels
        for _ in later:
            self._steps.submit(await self._next_in_line())

    async def _next_in_line(self) -> _Listeners:
        entry, prepared = await self._line.get()
        result = await prepared
        if isinstance(result, JaxmmError):
            self._fail(entry.number, result)
            return {}
        return result

    async def _check(self, entries: list[Entry]) -> None:
        for some in batched(entries, self._window):
            checks = [self._intake.check(entry, self.options) for entry in some]
            errors = await asyncio.gather(*checks, return_exceptions=True)
            for entry, error in zip(some, errors, strict=True):
                if isinstance(error, JaxmmError):
                    self._fail(entry.number, error)

    def _fail(self, number: int, error: JaxmmError) -> None:
        """Ends the call with a prompt's error, or keeps it to be returned in the prompt's place."""
        cause = error.__cause__
        if self.options.is_list and isinstance(error, RequestError):
            names = self.options.prompt_names
            name = names[number] if names else f"conversation {number}"
            error = RequestError(f"{error} (In {name}.)")
        if not self.options.return_exceptions:
            raise error from cause
        self.failures[number] = error


def _settle[T](future: asyncio.Future[T], result: T) -> None:
    with suppress(asyncio.InvalidStateError):  # its reader has been cancelled, or has a result
        future.set_result(result)
