"""Answers a batch's requests through the server's own routes, in this process, with no socket."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

import httpx

from jaxmm.batch.inputs import Call, Item
from jaxmm.batch.results import result
from jaxmm.errors import EngineError
from jaxmm.llm import AsyncLLM
from jaxmm_serving.app import create_app


class Worker:
    def __init__(self, model: str, name: str, settings: dict[str, Any]) -> None:
        self.llm = AsyncLLM(model, **settings)
        self._transport = httpx.ASGITransport(create_app(self.llm, name))

    def run(
        self, calls: Iterable[tuple[Item, Call]], done: Callable[[dict[str, Any]], Any]
    ) -> None:
        """It takes calls only as fast as it answers them."""
        waiting = iter(calls)

        async def client() -> None:
            for item, call in waiting:
                done(result(item, call) if call.problem else await self._answer(item, call))

        async def clients() -> None:
            async with asyncio.TaskGroup() as group:
                # Beyond those that run, some are being prepared, so the device never waits.
                for _ in range(self.llm.plan.max_num_seqs + 16):
                    group.create_task(client())

        try:
            asyncio.run(clients())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _answer(self, item: Item, call: Call) -> dict[str, Any]:
        while True:
            request = httpx.Request("POST", f"http://batch{call.url}", content=call.body)
            response = await self._transport.handle_async_request(request)
            await response.aread()
            if error := self.llm.stats.error:  # not this request's fault, so it stays to be done
                raise EngineError(error)
            if response.status_code != 429:
                return result(item, call, response.status_code, response.json())
            await asyncio.sleep(1)
