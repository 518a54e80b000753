"""A route's only way to the engine. It refuses local paths, and records what a request used."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from PIL.Image import Image
from starlette.requests import empty_receive

from jaxmm.chat.messages import Messages, parse_prompt
from jaxmm.errors import RequestError
from jaxmm.intake.pooling_call import PoolingCall
from jaxmm.llm import AsyncLLM, adapters_of, pooling_bursts, pooling_of, stream_bursts
from jaxmm.media.fetch import is_url
from jaxmm.media.kinds import KINDS
from jaxmm.media.parts import sources_of
from jaxmm.media.picture import SizeOnly
from jaxmm.media.sources import is_data_url
from jaxmm.model_files.pooling import Pooling
from jaxmm.params import RawPrompt, SamplingParams
from jaxmm.reply import Reply
from jaxmm.scheduler.request import Adapter
from jaxmm_serving.body import Body, ModelBody
from jaxmm_serving.gate import KEY_NUMBER_HEADER
from jaxmm_serving.options import check_options
from jaxmm_serving.outbox import PING_SECONDS
from jaxmm_serving.protocols.billing_line import without_billing_line
from jaxmm_serving.reply_memory import ReplyMemory
from jaxmm_serving.reporting.metrics import Observer
from jaxmm_serving.reporting.record import RequestRecord
from jaxmm_serving.usage import Usage

type ClientPrompts = Messages | RawPrompt | list[RawPrompt]
# Each has the pieces that were ready together. The first is empty if the engine is slow to begin.
type Bursts = AsyncGenerator[list[Reply]]


class Service:
    """The engine, as one request sees it.

    The library reads any source that is not a URL as a path on this machine, which a client must
    never make it do. So the engine is private here, and each method that takes a prompt refuses
    such paths first.
    """

    def __init__(
        self,
        llm: AsyncLLM,
        names: Sequence[str],  # of the model
        path: str,
        reply_memory: ReplyMemory,
        observe: Callable[[list[Reply]], None],  # is told of each burst
        request: Request | None = None,  # a batch has none
    ) -> None:
        self._llm = llm
        self._names = names
        self._path = path
        self._adapter: Adapter | None = None
        self._priority: int | None = None
        self._observe = observe
        self._is_small = request is None or request.state.upload.is_small
        self._key_number = request.headers.get(KEY_NUMBER_HEADER) if request else None
        self._record: RequestRecord | None = request.state.record if request else None
        self.receive = request.receive if request else empty_receive
        self.reply_memory = reply_memory
        self.model_name = names[0]
        self.usage = Usage()

    @property
    def max_model_len(self) -> int:
        return self._llm.plan.max_model_len

    @property
    def generation_config(self) -> Mapping[str, Any]:
        return self._llm.generation_config

    @property
    def pooling(self) -> Pooling | None:
        return pooling_of(self._llm)

    def check(self, body: Body, needless: Collection[str] = ()) -> None:
        """Takes a body's adapter and priority. It refuses other models, and ignored options."""
        if isinstance(body, ModelBody):
            self._priority = body.priority
        if isinstance(body, ModelBody) and body.model and body.model not in self._names:
            self._adapter = adapters_of(self._llm).get(body.model)
            if self._adapter is None:
                raise no_such_model(self._llm, self._names, body.model)
            self.model_name = body.model
            if self._record:
                self._record.adapter = body.model
        check_options(body, self._path, needless)

    def stream(self, prompts: ClientPrompts, params: SamplingParams, **options: Any) -> Bursts:
        async def start() -> Bursts:
            vetted = await self._on_any_thread(_vet, prompts)
            return stream_bursts(self._llm, vetted, params, self._completed(options), PING_SECONDS)

        return self._recorded(start, params.n or 1)

    def pool(self, call: PoolingCall[Any]) -> Bursts:
        async def start() -> Bursts:
            await self._on_any_thread(_refuse_local_paths, call.prompts)
            return pooling_bursts(self._llm, call._replace(options=self._completed(call.options)))

        return self._recorded(start, choices=1)

    async def tokenize(self, prompt: Messages | RawPrompt, **options: Any) -> list[int]:
        return await self._llm.tokenize(await self._on_any_thread(_vet, prompt), **options)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        text = self._llm.detokenize(token_ids)
        self.reply_memory.add(len(text))
        return text

    def _completed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        options = {**given, "lora_request": self._adapter, "priority": self._priority}
        salt = given.get("cache_salt")
        if self._key_number and salt != "":  # which the engine refuses
            # Otherwise a cache hit would tell one key's holder what another has sent.
            options["cache_salt"] = repr((self._key_number, salt))
        return options

    async def _on_any_thread(self, work: Callable[[Any], Any], prompts: Any) -> Any:
        return work(prompts) if self._is_small else await asyncio.to_thread(work, prompts)

    async def _recorded(self, start: Callable[[], Awaitable[Bursts]], choices: int) -> Bursts:
        async with aclosing(await start()) as bursts:
            async for pieces in bursts:
                self.usage.add(pieces, choices)
                self._observe(pieces)
                yield pieces


def no_such_model(llm: AsyncLLM, names: Sequence[str], wanted: str) -> HTTPException:
    adapters = " Its adapters are at /v1/models." if adapters_of(llm).names else ""
    return HTTPException(
        404, f"This server has the model {names[0]!r}, not {wanted!r:.200}.{adapters}"
    )


async def _service(request: Request) -> Service:  # async, or FastAPI would take a thread for it
    app, state = request.app.state, request.state
    observe = Observer(app.metrics, state.record).see
    service = Service(
        app.llm, app.names, request.scope["path"], state.reply_memory, observe, request
    )
    state.record.usage = service.usage
    return service


ServiceParameter = Annotated[Service, Depends(_service)]


def _vet(prompts: Any) -> Any:
    is_list = isinstance(prompts, list) and prompts and isinstance(prompts[0], RawPrompt)
    _refuse_local_paths(prompts if is_list else [prompts])
    return without_billing_line(prompts) if isinstance(prompts, list) else prompts


def _refuse_local_paths(prompts: Any) -> None:
    """A file URL passes, because the fetcher holds it to --allowed-local-media-path."""
    for prompt in prompts:
        if isinstance(prompt, RawPrompt) and not (prompt.images or prompt.videos):
            continue  # parsing it would check each of its token ids a second time
        for part in parse_prompt(prompt).media:
            if not all(map(_client_may_send, sources_of(part))):
                noun = KINDS[part.kind].noun
                raise RequestError(
                    f"{part.where}: {noun} must be an http, https, file or data URL."
                )


def _client_may_send(source: Any) -> bool:
    if isinstance(source, str):
        return is_url(source) or is_data_url(source)
    return isinstance(source, SizeOnly | bytes | Image | Path)  # JSON holds none, so they are ours
