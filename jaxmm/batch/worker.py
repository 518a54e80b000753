"""Answers a batch's questions with an engine in this process, as the server's routes would."""

import asyncio
import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from fastapi import HTTPException
from fastapi.exceptions import RequestValidationError

from jaxmm.batch import blank
from jaxmm.batch.inputs import CHAT_ROUTE, COMPLETION_ROUTE, EMBEDDING_ROUTE, Item, Question
from jaxmm.batch.loops import without_loops
from jaxmm.batch.results import OnResult, Record, result
from jaxmm.errors import EngineError, JaxmmError
from jaxmm.intake.backlog import Backlog
from jaxmm.llm import AsyncLLM, image_sizer
from jaxmm.media.decoders import KILLED
from jaxmm.media.kinds.image import ImageSizer
from jaxmm.params import SamplingParams
from jaxmm.reply import join
from jaxmm_serving.delivery import collect
from jaxmm_serving.errors import error_response
from jaxmm_serving.parsing import validated
from jaxmm_serving.protocols.openai.chat import ChatRequest
from jaxmm_serving.protocols.openai.completions import CompletionRequest
from jaxmm_serving.protocols.pooling import EmbeddingRequest
from jaxmm_serving.reply_memory import ReplyMemory
from jaxmm_serving.service import Service

_LOOK_AHEAD = 16  # questions that are prepared while others run, so the device never waits
_KINDS: dict[str, type] = {
    CHAT_ROUTE: ChatRequest,
    COMPLETION_ROUTE: CompletionRequest,
    EMBEDDING_ROUTE: EmbeddingRequest,
}

type Read = Callable[[Item, ImageSizer | None], Question]


class _PageRequest(ChatRequest):
    """Its max_tokens is lowered to what the page leaves of the context."""

    def sampling(self, **overrides: Any) -> SamplingParams:
        return super().sampling(**overrides, clip_max_tokens=True)


class Worker:
    def __init__(self, llm: AsyncLLM, model_name: str, weights: str | None = None) -> None:
        """`weights` is their fingerprint."""
        self._llm = llm
        self._model_name = model_name
        self._about_engine = {"max_image_tokens": llm.plan.max_image_tokens, "weights": weights}

    def run(self, items: Iterable[Item], read: Read, on_result: OnResult) -> None:
        """Answers the items, and reads them only as fast as it answers."""
        waiting = iter(items)
        room_for_pages = asyncio.Semaphore(_LOOK_AHEAD)

        async def client() -> None:
            for item in waiting:
                ask = partial(self._answer, item, read, room_for_pages)
                if record := await (without_loops(ask, item.retries) if item.retries else ask({})):
                    on_result(record | self._about_engine)

        async def clients() -> None:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._llm.plan.max_num_seqs + _LOOK_AHEAD):
                    group.create_task(client())

        try:
            asyncio.run(clients())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _answer(
        self, item: Item, read: Read, room: asyncio.Semaphore, options: dict[str, Any]
    ) -> Record | None:
        """`options` replace the request's own. None if the item has changed since it was listed."""
        while True:
            # A scan's pixels can be far larger than the model takes them. So only a few pages are
            # held, and each only until the engine has its own copy.
            with ExitStack() as page_held:
                if item.is_drawn:
                    await room.acquire()
                    page_held.callback(room.release)
                question = await asyncio.to_thread(read, item, image_sizer(self._llm))
                if question.has_changed or question.problem:
                    return None if question.has_changed else result(item, question)
                if question.page:
                    page_held.callback(question.page.close)
                kind = _KINDS[question.url]
                is_nearly_blank = False
                if item.retries and question.page:
                    kind = _PageRequest
                    if not await asyncio.to_thread(blank.ink_share, question.page):
                        return result(item, question, 200, blank.BLANK_ANSWER) | {"blank": True}
                    is_nearly_blank = await asyncio.to_thread(blank.is_nearly_blank, question.page)
                    if is_nearly_blank and item.retries.keeps_nearly_blank_short:
                        options = options | blank.for_a_nearly_blank_page(question.body)
                question = question._replace(body={**question.body, **options})
                status, body = await self._ask(kind, question, page_held.close)
            if error := self._llm.stats.error:  # not this request's fault, so it stays to be done
                raise EngineError(error)
            # A full queue passes, but a file may get its decoder killed every time.
            if status != 429 or KILLED in body["error"]["message"]:
                record = result(item, question, status, body)
                if kind is not _PageRequest or not blank.says_nothing(record):
                    return record
                if is_nearly_blank:
                    return record | {"blank": True}
                problem = "the model wrote nothing, although the page does not look blank"
                return result(item, question._replace(problem=problem))
            await asyncio.sleep(1)

    async def _ask(
        self, kind: type, question: Question, on_progress: Callable[[], None]
    ) -> tuple[int, Any]:
        """The status and the body of the response."""
        memory = ReplyMemory(Backlog(None))
        service = Service(
            self._llm, [self._model_name], question.url, memory, lambda _: on_progress()
        )
        try:
            envelope = validated(kind, question.body).translate(service)
            return 200, envelope.whole(join(await collect(envelope.bursts, memory)))
        except (JaxmmError, RequestValidationError, HTTPException) as error:
            response = error_response(error)
            return response.status_code, json.loads(bytes(response.body))
