"""vLLM's /tokenize and /detokenize. Neither touches the device."""

import asyncio
from typing import Any

from fastapi import APIRouter, Response
from pydantic import StrictInt

from jaxmm.errors import RequestError
from jaxmm.params import RawPrompt
from jaxmm_serving.body import ModelBody
from jaxmm_serving.delivery import Json, json_response, send_result
from jaxmm_serving.options import NOT_OF_THE_PROMPT
from jaxmm_serving.parsing import JsonRoute
from jaxmm_serving.protocols.openai.chat import ChatFields
from jaxmm_serving.service import ServiceParameter

router = APIRouter(route_class=JsonRoute)


class TokenizeRequest(ChatFields):
    messages: list[dict[str, Any]] | None = None  # type: ignore[assignment]
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(ModelBody):
    tokens: list[StrictInt]


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, service: ServiceParameter) -> Response:
    service.check(body, needless=NOT_OF_THE_PROMPT)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.")
    embeds = service.pooling is not None and service.pooling.task == "embed"
    implied = (None,) if embeds else (None, False)  # an embedder's own files decide it
    if body.messages and body.add_special_tokens not in implied:
        raise RequestError("jaxmm does not support the option add_special_tokens with messages.")
    if body.prompt is not None and body.tools:
        raise RequestError("jaxmm does not support the option tools with prompt. Send messages.")

    def spell(ids: list[int]) -> list[str]:
        spelled = {token: service.detokenize([token]) for token in set(ids)}
        return [spelled[token] for token in ids]

    async def count() -> Json:
        if body.messages is None:
            prompt = RawPrompt(body.prompt or "", (), body.add_special_tokens is not False)
            ids = await service.tokenize(prompt)
        else:
            ids = await service.tokenize(body.messages, **body.options())
        return {
            "count": len(ids),
            "max_model_len": service.max_model_len,
            "tokens": ids,
            "token_strs": await asyncio.to_thread(spell, ids) if body.return_token_strs else None,
        }

    return await send_result(service, count())


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, service: ServiceParameter) -> Response:
    service.check(body)
    text = await asyncio.to_thread(service.detokenize, body.tokens)
    return json_response({"prompt": text})
