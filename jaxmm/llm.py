"""The library: `LLM`, `AsyncLLM` and `plan`.

Their settings are the fields of `config.Settings`, and a call's options those of
`params.PromptOptions`.
"""

import asyncio
import contextlib
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Self, overload

from jaxmm.config import DEFAULT_MODEL, Settings
from jaxmm.engine.job import Job
from jaxmm.errors import JaxmmError, RequestError
from jaxmm.inputs.messages import Messages, parse_prompt
from jaxmm.memory.plan import Plan
from jaxmm.params import PromptOptions, RawPrompt, SamplingParams
from jaxmm.reply import Reply, join
from jaxmm.runtime.engine import Engine
from jaxmm.runtime.loop import Stats
from jaxmm.runtime.mailbox import mailbox
from jaxmm.runtime.planner import Planner, open_model

type Model = str | os.PathLike[str]
type Prompt = Messages | RawPrompt
type Params = SamplingParams | Sequence[SamplingParams] | None
type Event = Reply | JaxmmError


def plan(model: Model = DEFAULT_MODEL, *, gpu: str | None = None, **settings: Any) -> Plan:
    """The memory plan for this machine, or for the card named `gpu`. It reads no weights."""
    parsed = Settings.parse(settings)
    return Planner(open_model(model, parsed), parsed, gpu).plan()


class _Client:
    def __init__(self, model: Model = DEFAULT_MODEL, **settings: Any) -> None:
        self._engine = Engine(model, Settings.parse(settings))
        self._close = weakref.finalize(self, self._engine.close)

    @property
    def plan(self) -> Plan:
        return self._engine.plan

    @property
    def stats(self) -> Stats:
        return self._engine.loop.stats()

    @property
    def generation_config(self) -> Mapping[str, Any]:
        """The model's own, from which unset sampling options come."""
        return self._engine.generation

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of some tokens, special ones included."""
        return self._engine.intake.tokenizer.decode(token_ids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _tokenize(self, messages: Prompt, options: Mapping[str, Any]) -> Future[list[int]]:
        count = partial(self._engine.intake.prompts.draft, options=PromptOptions.parse(options))
        return self._engine.prepare(parse_prompt(messages), lambda given: count(given).token_ids)

    @contextlib.contextmanager
    def _preparing(
        self, messages: Any, params: Params, options: Mapping[str, Any]
    ) -> Iterator[list[Future[list[Job]]]]:
        """Every prompt is checked before any is started. Leaving cancels what is not done."""
        parsed, batch = PromptOptions.parse(options), _is_batch(messages)
        prompts = messages if batch else [messages]
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"{len(prompts)} conversations have {len(each)} params.")
        futures: list[Future[list[Job]]] = []
        try:
            first = 0
            for prompt, given in zip(prompts, each, strict=True):
                own = SamplingParams() if given is None else given
                if not isinstance(own, SamplingParams):
                    raise RequestError(
                        f"params must be a SamplingParams, not {type(own).__name__}."
                    )
                work = partial(self._engine.intake.jobs, params=own, options=parsed, first=first)
                futures.append(self._engine.prepare(parse_prompt(prompt), work))
                first += own.n or 1
            yield futures
        except RequestError as error:
            if not batch:
                raise
            failed = (i for i, f in enumerate(futures) if f.done() and f.exception() is error)
            where = f"(In conversation {next(failed, len(futures))}.)"
            raise type(error)(f"{error} {where}") from error.__cause__
        finally:
            for future in futures:
                future.cancel()

    @contextlib.contextmanager
    def _running(self, groups: list[list[Job]], send: Callable[[Event], None]) -> Iterator[int]:
        """Sends the jobs' events while it is open, and yields their count. Leaving aborts them."""
        jobs = [job for group in groups for job in group]
        try:
            self._engine.loop.submit(jobs, send)
            yield len(jobs)
        finally:
            self._engine.loop.abort(jobs)


class LLM(_Client):
    """A model that is planned, compiled and loaded. Any number of threads may call it."""

    @overload
    def chat(self, messages: Prompt, params: Params = None, **options: Any) -> Reply: ...
    @overload
    def chat(
        self, messages: Sequence[Prompt], params: Params = None, **options: Any
    ) -> list[Reply]: ...
    def chat(self, messages: Any, params: Params = None, **options: Any) -> Reply | list[Reply]:
        """The reply to a conversation, or the replies to a list of them, which run together."""
        groups = self._prepare(messages, params, options)
        return _replies(messages, groups, list(self._pieces(groups)))

    def stream(
        self, messages: Prompt | Sequence[Prompt], params: Params = None, **options: Any
    ) -> Generator[Reply]:
        """The reply, a token at a time. Closing or dropping the iterator aborts the request."""
        return self._pieces(self._prepare(messages, params, options))

    def tokenize(self, messages: Prompt, **options: Any) -> list[int]:
        """The prompt's ids, however long it is. Of each image, only the header is read."""
        return self._tokenize(messages, options).result()

    def close(self) -> None:
        """Fails the requests in progress, and frees the device's memory."""
        self._close()

    def _prepare(self, messages: Any, params: Params, options: Any) -> list[list[Job]]:
        with self._preparing(messages, params, options) as futures:
            return [future.result() for future in futures]

    def _pieces(self, groups: list[list[Job]]) -> Generator[Reply]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        with self._running(groups, events.put) as unfinished:
            while unfinished:
                piece = _unwrap(events.get())
                unfinished -= piece.finish_reason is not None
                yield piece


class AsyncLLM(_Client):
    """`LLM` for asyncio. Cancelling a call aborts its requests."""

    @overload
    async def chat(self, messages: Prompt, params: Params = None, **options: Any) -> Reply: ...
    @overload
    async def chat(
        self, messages: Sequence[Prompt], params: Params = None, **options: Any
    ) -> list[Reply]: ...
    async def chat(
        self, messages: Any, params: Params = None, **options: Any
    ) -> Reply | list[Reply]:
        groups = await self._prepare(messages, params, options)
        return _replies(messages, groups, [piece async for piece in self._pieces(groups)])

    async def stream(
        self, messages: Prompt | Sequence[Prompt], params: Params = None, **options: Any
    ) -> AsyncGenerator[Reply]:
        groups = await self._prepare(messages, params, options)
        async with contextlib.aclosing(self._pieces(groups)) as pieces:
            async for piece in pieces:
                yield piece

    async def tokenize(self, messages: Prompt, **options: Any) -> list[int]:
        return await asyncio.wrap_future(self._tokenize(messages, options))

    def close(self) -> "_Done":
        """As `LLM.close`. Awaiting the result is allowed but not needed."""
        self._close()
        return _Done()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._close)

    async def _prepare(self, messages: Any, params: Params, options: Any) -> list[list[Job]]:
        with self._preparing(messages, params, options) as futures:
            return [await asyncio.wrap_future(future) for future in futures]

    async def _pieces(self, groups: list[list[Job]]) -> AsyncGenerator[Reply]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        with self._running(groups, partial(mailbox().post, events.put_nowait)) as unfinished:
            while unfinished:
                piece = _unwrap(await events.get())
                unfinished -= piece.finish_reason is not None
                yield piece


class _Done:
    def __await__(self) -> Generator[None]:
        yield from ()


def _is_batch(messages: Any) -> bool:
    is_list = isinstance(messages, list | tuple) and bool(messages)
    return is_list and isinstance(messages[0], list | tuple | RawPrompt)


def _unwrap(event: Event) -> Reply:
    if isinstance(event, JaxmmError):
        raise event
    return event


def _replies(messages: Any, groups: list[list[Job]], pieces: list[Reply]) -> Reply | list[Reply]:
    wholes, replies = iter(join(pieces)), []
    for group in groups:
        first, *others = (replace(r, index=i) for i, r in enumerate(islice(wholes, len(group))))
        replies.append(replace(first, others=tuple(others)))
    return replies if _is_batch(messages) else replies[0]
