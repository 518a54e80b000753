"""The library: `LLM`, `AsyncLLM` and `plan`. Their settings are the fields of `Settings`."""

import asyncio
import copy
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Awaitable, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, aclosing, closing
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack, cast, overload

from jaxmm.chat.messages import Messages
from jaxmm.engine.adapters import Adapters
from jaxmm.engine.setup import open_model, set_up_planner
from jaxmm.engine.startup import start_engine
from jaxmm.engine.stats import Stats
from jaxmm.errors import RequestError
from jaxmm.intake.call import Call, Event, Signal
from jaxmm.intake.collector import Collector
from jaxmm.intake.intake import CallOptions
from jaxmm.intake.keywords import (
    ChatKeywords,
    PoolingKeywords,
    PromptKeywords,
    StreamKeywords,
    pooling_options,
    spelled_out,
)
from jaxmm.intake.mailbox import Inbox, mailbox
from jaxmm.intake.pooling_call import PoolingCall, embedding_call, scoring_call
from jaxmm.intake.priority import priorities_of
from jaxmm.intake.vllm_prompts import raw_prompts, with_prompts, without_vllm_keywords
from jaxmm.media.kinds.image import ImageSizer
from jaxmm.memory.plan import Plan
from jaxmm.model_files.pooling import Pooling
from jaxmm.options.settings import DEFAULT_MODEL, Settings
from jaxmm.options.spelling import naming_keywords
from jaxmm.params import PoolingParams, PromptOptions, RawPrompt, SamplingParams
from jaxmm.reply import Embedding, Reply, Score

type ModelName = str | os.PathLike[str]
type PromptInput = Messages | RawPrompt
type Prompts = Sequence[PromptInput]
type Params = SamplingParams | Sequence[SamplingParams] | None


def plan(model: ModelName = DEFAULT_MODEL, *, gpu: str | None = None, **settings: Any) -> Plan:
    """The memory plan for this machine, or for the card named `gpu`. It reads no weights."""
    with naming_keywords():
        parsed = Settings.parse(settings)
        return set_up_planner(open_model(model, parsed), parsed, gpu).plan()


class _Client:
    def __init__(self, model: ModelName = DEFAULT_MODEL, **settings: Any) -> None:
        with naming_keywords():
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
        """The model's generation config with any overrides, from which unset options come."""
        return self._engine.defaults.generation_config

    def get_default_sampling_params(self) -> SamplingParams:
        """Those that the model's generation config and `override_generation_config` set."""
        return self._engine.defaults.params

    def get_tokenizer(self) -> Any:
        """A copy of the model's tokenizer from transformers, with the chat template in use."""
        tokenizer = copy.deepcopy(self._engine.tokenizer.pretrained)
        tokenizer.chat_template = self._engine.tokenizer.info["chat_template"]
        return tokenizer

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of some tokens, special ones included."""
        return self._engine.tokenizer.decode(token_ids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _new_call(
        self,
        messages: Any,
        sampling_params: Params,
        options: Mapping[str, Any],
        *,
        return_exceptions: bool = False,
        joins_pieces: bool = False,
    ) -> Call:
        is_list = _is_list(messages)
        prompts = messages if is_list else [messages]
        params = _params_for_each(len(prompts), sampling_params)
        return self._checked_call(
            prompts,
            params,
            without_vllm_keywords(options),
            is_list=is_list,
            return_exceptions=return_exceptions,
            joins_pieces=joins_pieces,
        )

    def _new_pooling_call(self, call: PoolingCall[Any]) -> Call:
        params = [call.params] * len(call.prompts)
        return self._checked_call(
            call.prompts, params, call.options, is_list=True, prompt_names=call.names
        )

    def _tokenizing(
        self, prompt: Any, keywords: Mapping[str, Any]
    ) -> AbstractContextManager[Future[list[int]]]:
        pooling = self._engine.pooling
        if pooling and pooling.task == "embed":
            call = embedding_call(pooling, [prompt], PoolingParams(), keywords)
            prompt, keywords = call.prompts[0], call.options
        return self._engine.tokenizing(prompt, PromptOptions.parse(keywords))

    def _checked_call(
        self, prompts: Prompts, params: Sequence[Any], keywords: Mapping[str, Any], **traits: Any
    ) -> Call:
        """`traits` are the other fields of `CallOptions`."""
        others = dict(keywords)
        find_adapters = self._engine.adapters.finder(others.pop("lora_request", None), len(prompts))
        with naming_keywords():
            priorities = priorities_of(
                others.pop("priority", None), len(prompts), is_allowed=self._engine.has_priorities
            )
        options = CallOptions(
            PromptOptions.parse(others),
            find_adapters=find_adapters,
            priorities=priorities,
            **traits,
        )
        return self._engine.new_call(prompts, params, options)


class LLM(_Client):
    """A model that is planned, compiled and loaded. Any number of threads may call it."""

    @overload
    def chat(
        self, messages: PromptInput, sampling_params: Params = None, **options: Unpack[ChatKeywords]
    ) -> Reply: ...
    @overload
    def chat(
        self, messages: Prompts, sampling_params: Params = None, **options: Unpack[ChatKeywords]
    ) -> list[Reply]: ...
    @spelled_out
    def chat(
        self,
        messages: PromptInput | Prompts,
        sampling_params: Params = None,
        *,
        return_exceptions: bool = False,
        use_tqdm: bool = True,
        **options: Unpack[StreamKeywords],
    ) -> Reply | list[Reply]:
        """The reply to a conversation, or the replies to a list of them, which run together.

        With `return_exceptions`, a conversation that fails gives its error in its place. With
        `use_tqdm`, a long list shows a progress bar on a terminal.
        """
        call = self._new_call(
            messages,
            sampling_params,
            options,
            return_exceptions=return_exceptions,
            joins_pieces=True,
        )
        return self._collect(call, use_tqdm)

    @spelled_out
    def embed(
        self,
        inputs: Any,
        pooling_params: PoolingParams | None = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[PoolingKeywords],
    ) -> list[Embedding]:
        """An embedding for each input, which is text, media or a conversation. It gives a list."""
        with naming_keywords():
            call = embedding_call(
                self._engine.pooling, inputs, *pooling_options(pooling_params, options)
            )
        return call.results(self._collect(self._new_pooling_call(call), use_tqdm))

    @spelled_out
    def score(
        self,
        queries: Any,
        documents: Any,
        pooling_params: PoolingParams | None = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[PoolingKeywords],
    ) -> list[Score]:
        """A score for each document, against one query or against a query each.

        An embedder gives the cosine of their embeddings.
        """
        with naming_keywords():
            call = scoring_call(
                self._engine.pooling, queries, documents, *pooling_options(pooling_params, options)
            )
        return call.results(self._collect(self._new_pooling_call(call), use_tqdm))

    @spelled_out
    def generate(
        self, prompts: Any, sampling_params: Params = None, **options: Unpack[ChatKeywords]
    ) -> list[Reply]:
        """As in vLLM: a list of replies, to text that has been through any chat template.

        A `max_tokens` that does not fit is lowered.
        """
        raw, keywords = raw_prompts(prompts)
        keywords.update(options)
        params = _clipping(len(raw), sampling_params)
        return with_prompts(self.chat(raw, params, **keywords), raw) if raw else []

    @spelled_out
    def stream(
        self,
        messages: PromptInput | Prompts,
        sampling_params: Params = None,
        **options: Unpack[StreamKeywords],
    ) -> Generator[Reply]:
        """The reply, a token at a time. Closing or dropping the iterator aborts the request."""
        return self._pieces(self._new_call(messages, sampling_params, options))

    @spelled_out
    def tokenize(self, messages: PromptInput, **options: Unpack[PromptKeywords]) -> list[int]:
        """The prompt's ids, however long it is. Of each image, only the header is read."""
        with naming_keywords(), self._tokenizing(messages, options) as token_ids:
            return token_ids.result()

    def close(self) -> None:
        """Fails the requests in progress, and frees the device's memory."""
        self._close()

    def _collect(self, call: Call, use_tqdm: bool) -> Any:
        collector = Collector(call)
        with collector.collecting(shows_bar=use_tqdm) as add, closing(self._pieces(call)) as pieces:
            for piece in pieces:
                add(piece)
        return collector.result()

    def _pieces(self, call: Call) -> Generator[Reply]:
        """It raises a refusal at once, and starts the call when the first piece is asked for."""

        def read() -> Generator[Event]:
            events = queue.SimpleQueue[Event]()
            with naming_keywords(), call.running(events.put):
                while (event := events.get()) is not Signal.ENDED:
                    yield event
                    self._engine.check_process()  # a stream may be carried into a forked child
                    if event is Signal.ACCEPTED:
                        call.start()

        pieces = read()
        next(pieces)  # ACCEPTED
        return cast(Generator[Reply], pieces)


class AsyncLLM(_Client):
    """`LLM` for asyncio, with the same methods. Cancelling a call aborts its requests."""

    @overload
    async def chat(
        self, messages: PromptInput, sampling_params: Params = None, **options: Unpack[ChatKeywords]
    ) -> Reply: ...
    @overload
    async def chat(
        self, messages: Prompts, sampling_params: Params = None, **options: Unpack[ChatKeywords]
    ) -> list[Reply]: ...
    @spelled_out
    async def chat(
        self,
        messages: PromptInput | Prompts,
        sampling_params: Params = None,
        *,
        return_exceptions: bool = False,
        use_tqdm: bool = False,
        **options: Unpack[StreamKeywords],
    ) -> Reply | list[Reply]:
        call = self._new_call(
            messages,
            sampling_params,
            options,
            return_exceptions=return_exceptions,
            joins_pieces=True,
        )
        return await self._collect(call, use_tqdm)

    @spelled_out
    async def embed(
        self,
        inputs: Any,
        pooling_params: PoolingParams | None = None,
        *,
        use_tqdm: bool = False,
        **options: Unpack[PoolingKeywords],
    ) -> list[Embedding]:
        with naming_keywords():
            call = embedding_call(
                self._engine.pooling, inputs, *pooling_options(pooling_params, options)
            )
        return call.results(await self._collect(self._new_pooling_call(call), use_tqdm))

    @spelled_out
    async def score(
        self,
        queries: Any,
        documents: Any,
        pooling_params: PoolingParams | None = None,
        *,
        use_tqdm: bool = False,
        **options: Unpack[PoolingKeywords],
    ) -> list[Score]:
        with naming_keywords():
            call = scoring_call(
                self._engine.pooling, queries, documents, *pooling_options(pooling_params, options)
            )
        return call.results(await self._collect(self._new_pooling_call(call), use_tqdm))

    @spelled_out
    async def generate(
        self, prompts: Any, sampling_params: Params = None, **options: Unpack[ChatKeywords]
    ) -> list[Reply]:
        raw, keywords = raw_prompts(prompts)
        keywords.update(options)
        params = _clipping(len(raw), sampling_params)
        return with_prompts(await self.chat(raw, params, **keywords), raw) if raw else []

    @spelled_out
    async def stream(
        self,
        messages: PromptInput | Prompts,
        sampling_params: Params = None,
        **options: Unpack[StreamKeywords],
    ) -> AsyncGenerator[Reply]:
        async with aclosing(_bursts(self._new_call(messages, sampling_params, options))) as bursts:
            async for pieces in bursts:
                for piece in pieces:
                    yield piece

    @spelled_out
    async def tokenize(self, messages: PromptInput, **options: Unpack[PromptKeywords]) -> list[int]:
        with naming_keywords(), self._tokenizing(messages, options) as token_ids:
            # Awaiting it outright would pass a closing engine off as this task's own cancelling.
            await asyncio.gather(asyncio.wrap_future(token_ids), return_exceptions=True)
            return token_ids.result()

    def close(self) -> Awaitable[None]:
        """As `LLM.close`. Awaiting the result is allowed but not needed."""
        self._close()
        return _Closed()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._close)

    async def _collect(self, call: Call, use_tqdm: bool) -> Any:
        collector = Collector(call)
        with collector.collecting(shows_bar=use_tqdm) as add:
            async with aclosing(_bursts(call)) as bursts:
                async for pieces in bursts:
                    for piece in pieces:
                        add(piece)
        return collector.result()


def tokenizer_info(llm: AsyncLLM) -> dict[str, Any]:
    """For the server's /tokenizer_info."""
    return llm._engine.tokenizer.info


def image_sizer(llm: AsyncLLM) -> ImageSizer | None:
    """For a batch, which draws pages at the size that the model will use."""
    return llm._engine.image_sizer


def adapters_of(llm: AsyncLLM) -> Adapters:
    """For the server, whose requests name them as their model."""
    return llm._engine.adapters


def pooling_of(llm: AsyncLLM) -> Pooling | None:
    """For the server, which makes its own `PoolingCall`s."""
    return llm._engine.pooling


def pooling_bursts(llm: AsyncLLM, call: PoolingCall[Any]) -> AsyncGenerator[list[Reply]]:
    return _bursts(llm._new_pooling_call(call))


def stream_bursts(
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
    return _bursts(llm._new_call(messages, params, options, joins_pieces=True), patience_seconds)


async def _bursts(call: Call, patience_seconds: float | None = None) -> AsyncGenerator[list[Reply]]:
    inbox = Inbox[Event]()
    call.start()
    with naming_keywords(), call.running(partial(mailbox().post, inbox.put)):
        events = await inbox.take()
        if patience_seconds is not None and events == [Signal.ACCEPTED]:
            try:
                events = await asyncio.wait_for(inbox.take(), patience_seconds)
            except TimeoutError:
                yield []
        while True:
            if pieces := [event for event in events if isinstance(event, Reply)]:
                yield pieces
            if len(pieces) < len(events) and Signal.ENDED in events:
                break
            events = await inbox.take()


class _Closed:
    def __await__(self) -> Generator[None]:
        yield from ()


def _params_for_each(count: int, given: Params) -> list[SamplingParams]:
    listed = given if isinstance(given, Sequence) else [given] * count
    if len(listed) != count:
        raise RequestError(f"{count} conversations have {len(listed)} sampling_params.")
    unset = SamplingParams()
    params = [unset if each is None else each for each in listed]
    for each in params:
        if not isinstance(each, SamplingParams):
            kind = type(each).__name__
            raise RequestError(f"sampling_params must be a SamplingParams, not {kind}.")
    return params


def _clipping(count: int, given: Params) -> Params:
    """The same, with `clip_max_tokens`."""
    if isinstance(given, SamplingParams):
        return replace(given, clip_max_tokens=True)
    if given is None:
        return None
    return [replace(each, clip_max_tokens=True) for each in _params_for_each(count, given)]


def _is_list(messages: Any) -> bool:
    is_filled = isinstance(messages, list | tuple) and bool(messages)
    return is_filled and isinstance(messages[0], list | tuple | RawPrompt)
