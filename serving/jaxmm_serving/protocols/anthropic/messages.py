"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import json
from collections.abc import Iterator
from uuid import uuid4

from fastapi import APIRouter, Response

from jaxmm.reply import Reply
from jaxmm_serving.delivery import Json, named_event, send_result, send_stream, send_whole
from jaxmm_serving.options import NOT_OF_THE_PROMPT
from jaxmm_serving.parsing import JsonRoute
from jaxmm_serving.protocols.anthropic.request import CountRequest, MessagesRequest
from jaxmm_serving.protocols.blocks import Blocks, Change, ContentBlock
from jaxmm_serving.service import Service, ServiceParameter

router = APIRouter(route_class=JsonRoute)

_DELTAS = {  # by the kind of block: its delta's type, and the key of its text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@router.post("/v1/messages")
async def messages(body: MessagesRequest, service: ServiceParameter) -> Response:
    service.check(body)
    turns, options = body.chat()
    bursts = service.stream(turns, body.params(), cache_salt=body.cache_salt, **options)
    message = _Message(service, body)
    if body.stream:
        return await send_stream(
            service,
            bursts,
            message.events,
            message.last_events,
            error_event=lambda error: named_event({"type": "error", **error}),
            ping=lambda: named_event({"type": "ping"}),
        )
    return await send_whole(service, bursts, message.whole)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, service: ServiceParameter) -> Response:
    service.check(body, needless=NOT_OF_THE_PROMPT)
    turns, options = body.chat()

    async def count() -> Json:
        return {"input_tokens": len(await service.tokenize(turns, **options))}

    return await send_result(service, count())


class _Message:
    def __init__(self, service: Service, body: MessagesRequest) -> None:
        self._usage = service.usage
        self._max_tokens = body.max_completion_tokens or body.max_tokens
        self._context = service.max_model_len
        self._blocks = Blocks(with_reasoning=body.shows_thought)
        self._head = {
            "id": f"msg_{uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": service.model_name,
        }

    def whole(self, replies: list[Reply]) -> Json:
        list(self._blocks.take(replies[0]))
        content = [_block(block) for block in self._blocks.all]
        return {**self._head, "content": content, **self._ending(), "usage": self._counts()}

    def events(self, pieces: list[Reply]) -> Iterator[str]:
        if self._blocks.last_piece is None:
            unended: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = {**self._head, **unended, "usage": self._counts()}
            yield named_event({"type": "message_start", "message": message})
        for piece in pieces:
            yield from map(_event_of, self._blocks.take(piece))

    def last_events(self) -> Iterator[str]:
        yield named_event(
            {"type": "message_delta", "delta": self._ending(), "usage": self._counts()}
        )
        yield named_event({"type": "message_stop"})

    def _ending(self) -> Json:
        last = self._blocks.last_piece
        assert last
        if last.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if last.finish_reason == "repetition":
            # Clients know a closed list of reasons, in which this one says that a reply is cut off.
            ending = {"stop_reason": "max_tokens", "stop_sequence": None}
            return {**ending, "finish_reason": "repetition"}
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        reason = "end_turn"
        if last.finish_reason == "length":
            usage = self._usage
            is_capped = usage.prompt + usage.completion < self._context
            has_all = usage.completion == self._max_tokens or is_capped
            reason = "max_tokens" if has_all else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _counts(self) -> Json:
        """Here, `input_tokens` leaves out those that were cached."""
        usage = self._usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
        }


def _block(block: ContentBlock) -> Json:
    if block.call:
        arguments = json.loads(block.text or "{}")
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _event_of(change: Change) -> str:
    what, block, text = change
    if what == "open":
        data = {"type": "content_block_start", "content_block": _block(block)}
    elif what == "add":
        kind, key = _DELTAS[block.kind]
        data = {"type": "content_block_delta", "delta": {"type": kind, key: text}}
    else:
        data = {"type": "content_block_stop"}
    return named_event({**data, "index": block.index})
