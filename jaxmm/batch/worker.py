"""Answers a batch's requests through the server's own routes, in this process, with no socket."""

import asyncio
from collections.abc import Callable, Iterable

import httpx

from jaxmm.batch.inputs import Item, Question
from jaxmm.batch.results import OnResult, Record, result
from jaxmm.errors import EngineError
from jaxmm.llm import AsyncLLM, image_sizer
from jaxmm.media.decoders import KILLED
from jaxmm.media.kinds.image import ImageSizer
from jaxmm_serving.app import create_app

_EXTRA_CLIENTS = 16  # their requests are prepared while others run, so the device never waits

type Read = Callable[[Item, ImageSizer | None], Question]


class Worker:
    def __init__(self, llm: AsyncLLM, model_name: str, weights: str | None = None) -> None:
        """`weights` is their fingerprint."""
        self._llm = llm
        self._about_engine = {"max_image_tokens": llm.plan.max_image_tokens, "weights": weights}
        self._transport = httpx.ASGITransport(create_app(llm, model_name))

    def run(self, items: Iterable[Item], read: Read, on_result: OnResult) -> None:
        """Answers the items, and reads them only as fast as it answers."""
        waiting = iter(items)
        sizer = image_sizer(self._llm)

        async def client() -> None:
            for item in waiting:
                question = await asyncio.to_thread(read, item, sizer)  # which may draw a page
                if not question.has_changed:
                    record = await self._answer(item, question)
                    on_result(record | self._about_engine)

        async def clients() -> None:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._llm.plan.max_num_seqs + _EXTRA_CLIENTS):
                    group.create_task(client())

        try:
            asyncio.run(clients())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _answer(self, item: Item, question: Question) -> Record:
        if question.problem:
            return result(item, question)
        while True:
            request = httpx.Request("POST", f"http://batch{question.url}", content=question.body)
            response = await self._transport.handle_async_request(request)
            await response.aread()
            error = self._llm.stats.error
            if error:  # not this request's fault, so it stays to be done
                raise EngineError(error)
            # A full queue passes, but a file may get its decoder killed every time.
            if response.status_code != 429 or KILLED in response.text:
                return result(item, question, response.status_code, response.json())
            await asyncio.sleep(1)
