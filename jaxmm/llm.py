"""The library: `LLM`, `AsyncLLM` and `plan`. Their settings are the fields of `config.Settings`."""

import asyncio
import contextlib
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from typing import Any, Self, overload

from jaxmm.config import DEFAULT_MODEL, SamplingParams, Settings
from jaxmm.errors import EngineError, RequestError
from jaxmm.inputs.messages import Messages
from jaxmm.memory.plan import Plan
from jaxmm.reply import Reply, join
from jaxmm.runtime.engine import Engine
from jaxmm.runtime.loop import Job, Stats
from jaxmm.runtime.planner import Planner, open_model

type Model = str | os.PathLike[str]
type Params = SamplingParams | Sequence[SamplingParams] | None
type Event = tuple[int, Reply | EngineError]  # with the index of its job


def plan(model: Model = DEFAULT_MODEL, *, gpu: str | None = None, **settings: Any) -> Plan:
    """The memory plan for this machine, or for the card named `gpu`. It reads no weights."""
    parsed = Settings.parse(settings)
    return Planner(open_model(model, parsed), parsed, gpu).plan()


class _Client:
    def __init__(self, model: Model = DEFAULT_MODEL, **settings: Any) -> None:
        self._engine = Engine(model, Settings.parse(settings))
        self._close = weakref.finalize(self, self._engine.loop.close)

    @property
    def plan(self) -> Plan:
        return self._engine.plan

    @property
    def stats(self) -> Stats:
        return self._engine.loop.stats()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _prepare_all(self, messages: Any, params: Params, *sizing: Any) -> list[Job]:
        """Every conversation is checked before any is started."""
        conversations = messages if _is_batch(messages) else [messages]
        each = params if isinstance(params, Sequence) else [params] * len(conversations)
        if len(each) != len(conversations):
            raise RequestError(f"{len(conversations)} conversations have {len(each)} params.")
        jobs: list[Job] = []
        try:
            for conversation, own in zip(conversations, each, strict=True):
                jobs.append(self._engine.prepare(conversation, own, *sizing))
        except RequestError as error:
            if _is_batch(messages):
                raise RequestError(f"{error} (In conversation {len(jobs)}.)") from error.__cause__
            raise
        return jobs

    @contextlib.contextmanager
    def _running(self, jobs: list[Job], send: Any) -> Iterator[None]:
        """Sends the jobs' events while it is open. Leaving aborts those that have not ended."""
        try:
            for index, job in enumerate(jobs):
                self._engine.loop.submit(job, lambda item, index=index: send((index, item)))  # type: ignore[misc]
            yield
        finally:
            for job in jobs:
                if not job.request.finished:
                    self._engine.loop.abort(job)


class LLM(_Client):
    """A model that is planned, compiled and loaded. Any number of threads may call it."""

    @overload
    def chat(self, messages: Messages, params: Params = None, **sizing: Any) -> Reply: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], params: Params = None, **sizing: Any
    ) -> list[Reply]: ...
    def chat(  # type: ignore[misc]
        self,
        messages: Any,
        params: Params = None,
        *,
        max_image_tokens: int | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Reply | list[Reply]:
        """The reply to a conversation, or the replies to a list of them, which run together."""
        jobs = self._prepare_all(messages, params, max_image_tokens, mm_processor_kwargs)
        return _replies(messages, list(self._pieces(jobs)))

    def stream(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        max_image_tokens: int | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Reply]:
        """The reply, a token at a time. Closing or dropping the iterator aborts the request."""
        job = self._engine.prepare(messages, params, max_image_tokens, mm_processor_kwargs)
        return (piece for _, piece in self._pieces([job]))

    def close(self) -> None:
        """Fails the requests in progress, and frees the device's memory."""
        self._close()

    def _pieces(self, jobs: list[Job]) -> Iterator[tuple[int, Reply]]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        with self._running(jobs, events.put):
            for _ in jobs:
                while True:
                    index, piece = _unwrap(events.get())
                    yield index, piece
                    if piece.finish_reason:
                        break


class AsyncLLM(_Client):
    """`LLM` for asyncio. Cancelling a call aborts its requests."""

    @overload
    async def chat(self, messages: Messages, params: Params = None, **sizing: Any) -> Reply: ...
    @overload
    async def chat(
        self, messages: Sequence[Messages], params: Params = None, **sizing: Any
    ) -> list[Reply]: ...
    async def chat(  # type: ignore[misc]
        self,
        messages: Any,
        params: Params = None,
        *,
        max_image_tokens: int | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Reply | list[Reply]:
        sizing = max_image_tokens, mm_processor_kwargs
        jobs = await asyncio.to_thread(self._prepare_all, messages, params, *sizing)
        return _replies(messages, [event async for event in self._pieces(jobs)])

    async def stream(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        max_image_tokens: int | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Reply]:
        sizing = max_image_tokens, mm_processor_kwargs
        job = await asyncio.to_thread(self._engine.prepare, messages, params, *sizing)
        async with contextlib.aclosing(self._pieces([job])) as pieces:
            async for _, piece in pieces:
                yield piece

    def close(self) -> "_Done":
        """As `LLM.close`. Awaiting the result is allowed but not needed."""
        self._close()
        return _Done()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._close)

    async def _pieces(self, jobs: list[Job]) -> AsyncGenerator[tuple[int, Reply]]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def send(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(events.put_nowait, event)

        with self._running(jobs, send):
            for _ in jobs:
                while True:
                    index, piece = _unwrap(await events.get())
                    yield index, piece
                    if piece.finish_reason:
                        break


class _Done:
    def __await__(self) -> Generator[None]:
        yield from ()


def _is_batch(messages: Any) -> bool:
    sequence = list | tuple
    return isinstance(messages, sequence) and bool(messages) and isinstance(messages[0], sequence)


def _unwrap(event: Event) -> tuple[int, Reply]:
    index, item = event
    if isinstance(item, EngineError):
        raise item
    return index, item


def _replies(messages: Any, events: list[tuple[int, Reply]]) -> Reply | list[Reply]:
    pieces: dict[int, list[Reply]] = {}
    for index, piece in events:
        pieces.setdefault(index, []).append(piece)
    replies = [join(pieces[index]) for index in sorted(pieces)]
    return replies if _is_batch(messages) else replies[0]
