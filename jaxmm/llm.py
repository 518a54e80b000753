"""The library: `LLM`, `AsyncLLM` and `plan`.

Their settings are the fields of `config.Settings`, and a call's options those of
`params.PromptOptions`.
"""

import asyncio
import contextlib
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, overload

from jaxmm.chat.messages import Messages
from jaxmm.chat.nesting import has_many_values
from jaxmm.common.progress import console, progress
from jaxmm.engine.setup import open_model, set_up_planner
from jaxmm.engine.startup import start_engine
from jaxmm.engine.stats import Stats
from jaxmm.errors import RequestError
from jaxmm.intake.call import CallOptions, Event, Feed
from jaxmm.intake.collector import Collector
from jaxmm.intake.mailbox import Inbox, mailbox
from jaxmm.intake.vllm_prompts import raw_prompts
from jaxmm.media.kinds.image import ImageSizer
from jaxmm.memory.plan import Plan
from jaxmm.options.settings import DEFAULT_MODEL, Settings
from jaxmm.params import PromptOptions, RawPrompt, SamplingParams
from jaxmm.reply import Reply

_LONG_LIST = 4  # of conversations, from which a terminal shows a bar

type Model = str | os.PathLike[str]
type PromptInput = Messages | RawPrompt
type Params = SamplingParams | Sequence[SamplingParams] | None


def plan(model: Model = DEFAULT_MODEL, *, gpu: str | None = None, **settings: Any) -> Plan:
    """The memory plan for this machine, or for the card named `gpu`. It reads no weights."""
    parsed = Settings.parse(settings)
    return set_up_planner(open_model(model, parsed), parsed, gpu).plan()


class _Client:
    def __init__(self, model: Model = DEFAULT_MODEL, **settings: Any) -> None:
        self._engine = start_engine(model, Settings.parse(settings))
        self._close = weakref.finalize(self, self._engine.close)

    @property
    def plan(self) -> Plan:
        return self._engine.plan

    @property
    def stats(self) -> Stats:
        return self._engine.stats()

    @property
    def generation_config(self) -> Mapping[str, Any]:
        """The model's generation config, from which unset sampling options come."""
        return self._engine.generation_config

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of some tokens, special ones included."""
        return self._engine.detokenize(token_ids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _tokenize(self, messages: PromptInput, options: Mapping[str, Any]) -> Future[list[int]]:
        return self._engine.tokenize(messages, PromptOptions.parse(options))

    def _feed(
        self, messages: Any, params: Params, options: Mapping[str, Any], **delivery: bool
    ) -> Feed:
        """`delivery` has the last fields of `CallOptions`."""
        options = dict(options)
        if (vllm_params := options.pop("sampling_params", None)) is not None:
            if params is not None:
                raise RequestError("params and sampling_params are the same. Give one of them.")
            params = vllm_params
        batch = _is_batch(messages)
        prompts = messages if batch else [messages]
        given = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(given) != len(prompts):
            raise RequestError(f"{len(prompts)} conversations have {len(given)} params.")
        each = [SamplingParams() if own is None else own for own in given]
        if wrong := [own for own in each if not isinstance(own, SamplingParams)]:
            raise RequestError(f"params must be a SamplingParams, not {type(wrong[0]).__name__}.")
        pairs = list(zip(prompts, each, strict=True))
        call = CallOptions(PromptOptions.parse(options), batch, **delivery)
        return self._engine.open_call(pairs, call)


class LLM(_Client):
    """A model that is planned, compiled and loaded. Any number of threads may call it."""

    @overload
    def chat(self, messages: PromptInput, params: Params = None, **options: Any) -> Reply: ...
    @overload
    def chat(
        self, messages: Sequence[PromptInput], params: Params = None, **options: Any
    ) -> list[Reply]: ...
    def chat(self, messages: Any, params: Params = None, **options: Any) -> Any:
        """The reply to a conversation, or the replies to a list of them, which run together.

        With `return_exceptions=True`, a conversation that fails gives its error in its place.
        """
        return_exceptions = bool(options.pop("return_exceptions", False))
        shows_bar = options.pop("use_tqdm", True)
        feed = self._prepare(
            messages, params, options, return_exceptions=return_exceptions, joins_pieces=True
        )
        with Collector(feed) as collector, _bar(feed, shows_bar) as advance:
            for piece in self._pieces(feed):
                collector.add(piece)
                if piece.finish_reason:
                    advance(1)
        return collector.results() if _is_batch(messages) else collector.results()[0]

    def generate(self, prompts: Any, sampling_params: Params = None, **options: Any) -> list[Reply]:
        """As in vLLM: a list of replies, to text that has been through any chat template."""
        raw, own_options = raw_prompts(prompts)
        if not raw:
            return []
        replies = self.chat(raw, sampling_params=sampling_params, **own_options | options)
        for reply, prompt in zip(replies, raw, strict=True):
            if isinstance(reply, Reply) and isinstance(prompt.text, str):
                reply.prompt = prompt.text
        return replies

    def stream(
        self, messages: PromptInput | Sequence[PromptInput], params: Params = None, **options: Any
    ) -> Generator[Reply]:
        """The reply, a token at a time. Closing or dropping the iterator aborts the request."""
        return self._pieces(self._prepare(messages, params, options))

    def tokenize(self, messages: PromptInput, **options: Any) -> list[int]:
        """The prompt's ids, however long it is. Of each image, only the header is read."""
        return self._tokenize(messages, options).result()

    def close(self) -> None:
        """Fails the requests in progress, and frees the device's memory."""
        self._close()

    def _prepare(self, messages: Any, params: Params, options: Any, **delivery: bool) -> Feed:
        feed = self._feed(messages, params, options, **delivery)
        with feed.preparing() as futures:
            for future in futures:
                with feed.tolerating():
                    future.result()
        return feed

    def _pieces(self, feed: Feed) -> Generator[Reply]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        with feed.running(events.put):
            while feed.unfinished:
                self._engine.check_process()  # a stream may be carried into a forked child
                if piece := feed.take(events.get()):
                    yield piece


class AsyncLLM(_Client):
    """`LLM` for asyncio. Cancelling a call aborts its requests."""

    @overload
    async def chat(self, messages: PromptInput, params: Params = None, **options: Any) -> Reply: ...
    @overload
    async def chat(
        self, messages: Sequence[PromptInput], params: Params = None, **options: Any
    ) -> list[Reply]: ...
    async def chat(self, messages: Any, params: Params = None, **options: Any) -> Any:
        return_exceptions = bool(options.pop("return_exceptions", False))
        feed = await self._prepare(
            messages, params, options, return_exceptions=return_exceptions, joins_pieces=True
        )
        with Collector(feed) as collector:
            async for pieces in _bursts(feed):
                for piece in pieces:
                    collector.add(piece)
        return collector.results() if _is_batch(messages) else collector.results()[0]

    async def stream(
        self, messages: PromptInput | Sequence[PromptInput], params: Params = None, **options: Any
    ) -> AsyncGenerator[Reply]:
        feed = await self._prepare(messages, params, options)
        async with contextlib.aclosing(_bursts(feed)) as bursts:
            async for pieces in bursts:
                for piece in pieces:
                    yield piece

    async def tokenize(self, messages: PromptInput, **options: Any) -> list[int]:
        future = await _parsing(messages, partial(self._tokenize, messages, options))
        return await asyncio.wrap_future(future)

    def close(self) -> "_Done":
        """As `LLM.close`. Awaiting the result is allowed but not needed."""
        self._close()
        return _Done()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._close)

    async def _prepare(self, messages: Any, params: Params, options: Any, **delivery: bool) -> Feed:
        open_feed = partial(self._feed, messages, params, options, **delivery)
        feed = await _parsing(messages, open_feed)
        with feed.preparing() as futures:
            for future in futures:
                with feed.tolerating():
                    await asyncio.wrap_future(future)
        return feed


def _bar(feed: Feed, is_wanted: Any) -> contextlib.AbstractContextManager[Callable[[int], None]]:
    if is_wanted and console.is_terminal and len(feed.choices) >= _LONG_LIST:
        return progress(f"Answering {len(feed.choices):,} prompts", sum(feed.choices))
    return contextlib.nullcontext(lambda _: None)


def tokenizer_info(llm: AsyncLLM) -> dict[str, Any]:
    """For the server's /tokenizer_info."""
    return llm._engine.tokenizer_info


def image_sizer(llm: AsyncLLM) -> ImageSizer | None:
    """For a batch, which draws pages at the size that the model will use."""
    return llm._engine.image_sizer


async def stream_bursts(
    llm: AsyncLLM,
    messages: Any,
    params: Params,
    options: Mapping[str, Any],
    patience_seconds: float | None = None,
) -> AsyncGenerator[list[Reply]]:
    """`llm.stream` for the server. Each list has the pieces that were ready together.

    A piece may hold several tokens. The first list is empty if the prompts have been accepted and
    have then waited for `patience_seconds`.
    """
    feed = await llm._prepare(messages, params, options, joins_pieces=True)
    async with contextlib.aclosing(_bursts(feed, patience_seconds)) as bursts:
        async for pieces in bursts:
            yield pieces


async def _bursts(feed: Feed, patience_seconds: float | None = None) -> AsyncGenerator[list[Reply]]:
    inbox = Inbox[Event]()
    with feed.running(partial(mailbox().post, inbox.put)):
        events = []
        if patience_seconds is not None:
            with contextlib.suppress(TimeoutError):
                events = await asyncio.wait_for(inbox.take(), patience_seconds)
            if not events:
                yield []
        while feed.unfinished:
            pieces = []
            try:
                for event in events or await inbox.take():
                    if piece := feed.take(event):
                        pieces.append(piece)
            except Exception:
                if pieces:  # they came before the failure
                    yield pieces
                raise
            events = []
            if pieces:
                yield pieces


class _Done:
    def __await__(self) -> Generator[None]:
        yield from ()


async def _parsing[T](messages: Any, parse: Callable[[], T]) -> T:
    """Calls `parse`, on a thread if the prompts are large enough to hold up the event loop."""
    prompts = messages if _is_batch(messages) else [messages]
    contents = [vars(prompt) if isinstance(prompt, RawPrompt) else prompt for prompt in prompts]
    if has_many_values(contents):
        return await asyncio.to_thread(parse)
    return parse()


def _is_batch(messages: Any) -> bool:
    is_list = isinstance(messages, list | tuple) and bool(messages)
    return is_list and isinstance(messages[0], list | tuple | RawPrompt)
