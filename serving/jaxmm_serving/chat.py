"""Answers one chat request, streamed or whole, for as long as its client stays."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncGenerator, Coroutine
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from jaxmm.errors import EngineError
from jaxmm.llm import AsyncLLM
from jaxmm.reply import Reply, join
from jaxmm_serving.protocol import ChatRequest, choice, error_body, usage

_CLIENT_LEFT = 499


async def complete(llm: AsyncLLM, name: str, body: ChatRequest, receive: Receive) -> Response:
    body.check()
    pieces = llm.stream(
        body.messages,
        body.sampling(),
        max_image_tokens=body.max_image_tokens,
        mm_processor_kwargs=body.mm_processor_kwargs,
    )
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}

    async def respond() -> Response:
        if body.stream:  # headers wait for the first token, so that a refusal gets its own status
            with_usage = bool(body.stream_options and body.stream_options.include_usage)
            return _EventStream(_events(head, await anext(pieces), pieces, with_usage), pieces)
        reply = join([piece async for piece in pieces])
        answer = choice(reply, message={"role": "assistant", "content": reply.text})
        content = {"choices": [answer], "usage": usage(reply, len(reply.token_ids))}
        return JSONResponse({**head, "object": "chat.completion", **content})

    return await _while_connected(respond(), receive) or Response(status_code=_CLIENT_LEFT)


async def _events(
    head: dict[str, Any], piece: Reply, rest: AsyncGenerator[Reply], with_usage: bool
) -> AsyncGenerator[str]:
    def event(data: dict[str, Any]) -> str:
        return f"data: {json.dumps(data)}\n\n"

    head = {**head, "object": "chat.completion.chunk", **({"usage": None} if with_usage else {})}
    delta = {"role": "assistant", "content": piece.text}
    yield event({**head, "choices": [choice(piece, delta=delta)]})
    tokens = len(piece.token_ids)
    try:
        async for piece in rest:
            tokens += len(piece.token_ids)
            yield event({**head, "choices": [choice(piece, delta={"content": piece.text})]})
        if with_usage:
            yield event({**head, "choices": [], "usage": usage(piece, tokens)})
    except EngineError as error:
        yield event(error_body(500, str(error)))
    yield "data: [DONE]\n\n"


class _EventStream(StreamingResponse):
    """Ends the request as soon as its client leaves. Starlette leaves that to the collector."""

    def __init__(self, events: AsyncGenerator[str], pieces: AsyncGenerator[Reply]) -> None:
        super().__init__(
            events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _while_connected(self.stream_response(send), receive)
        finally:
            await self._pieces.aclose()


async def _while_connected[T](work: Coroutine[Any, Any, T], receive: Receive) -> T | None:
    """The work's result, or None if the client left first, which cancels it."""

    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = asyncio.create_task(work), asyncio.create_task(departure())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return None if tasks[0].cancelled() else tasks[0].result()
