"""OpenAI's /v1/responses, with nothing stored."""

import itertools
import time
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from fastapi import APIRouter, Response

from jaxmm.reply import Reply
from jaxmm_serving.delivery import Json, named_event, send_stream, send_whole
from jaxmm_serving.parsing import JsonRoute
from jaxmm_serving.protocols.blocks import Blocks, Change, ContentBlock
from jaxmm_serving.protocols.openai.responses_request import ResponsesRequest
from jaxmm_serving.protocols.openai.responses_tools import ResponsesTools
from jaxmm_serving.service import Service, ServiceParameter

router = APIRouter(route_class=JsonRoute)

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_CUT_OFF_REASONS: dict[str | None, str] = {
    "length": "max_output_tokens",
    "repetition": "repetition",
}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text"}
_CALL_EVENTS = {  # by the type of the item: the name of its events, and the key of its text
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


@router.post("/v1/responses")
async def responses(body: ResponsesRequest, service: ServiceParameter) -> Response:
    service.check(body)
    tools = body.all_tools()
    bursts = service.stream(body.turns(), body.params(), **body.options(tools))
    writer = _Writer(service, body, tools)
    if body.stream:
        return await send_stream(
            service,
            bursts,
            writer.events,
            writer.last_events,
            error_event=writer.failure,
            ping=writer.ping,
        )
    return await send_whole(service, bursts, writer.whole)


class _Writer:
    def __init__(self, service: Service, body: ResponsesRequest, tools: ResponsesTools) -> None:
        self._usage = service.usage
        self._blocks = Blocks(with_reasoning=body.include_reasoning is not False)
        self._tools = tools
        self._numbers = itertools.count()
        self._has_begun = False
        self._head: Json = {
            "id": f"resp_{uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model_name,
            "status": "in_progress",
            "output": [],
        }
        self._unfinished: Json = {
            **self._head,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            **body.given("instructions", "max_output_tokens", "metadata", "temperature", "top_p"),
            **body.model_dump(include={"reasoning", "text"}, exclude_unset=True),
        }

    def whole(self, replies: list[Reply]) -> Json:
        list(self._blocks.take(replies[0]))
        return self._finished()

    def events(self, pieces: list[Reply]) -> Iterator[str]:
        if not self._has_begun:
            yield self._beginning()
        for piece in pieces:
            for change in self._blocks.take(piece):
                yield from self._events_of(change)

    def last_events(self) -> Iterator[str]:
        response = self._finished()
        yield self._event(response["status"], response=response)

    def ping(self) -> str:
        """An event, since Codex counts a stream with only comments as idle."""
        if not self._has_begun:
            return self._beginning()
        return self._event("in_progress", response=self._head)

    def failure(self, body: Json) -> str:
        given = body["error"]
        usual_code = "server_error" if given["type"] == "server_error" else "invalid_prompt"
        error = {"code": given["code"] or usual_code, "message": given["message"]}
        return self._event(
            "failed", response={**self._unfinished, "status": "failed", "error": error}
        )

    @property
    def _why_cut_off(self) -> str | None:
        last = self._blocks.last_piece
        return _CUT_OFF_REASONS.get(last.finish_reason) if last else None

    def _beginning(self) -> str:
        self._has_begun = True
        kinds = "created", "in_progress"
        return "".join(self._event(kind, response=self._unfinished) for kind in kinds)

    def _finished(self) -> Json:
        usage = self._usage
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        output = [self._item(block) for block in self._blocks.all]
        response = {**self._unfinished, "status": "completed", "output": output, "usage": counts}
        if reason := self._why_cut_off:
            response.update(status="incomplete", incomplete_details={"reason": reason})
        return response

    def _item(self, block: ContentBlock) -> Json:
        status = "completed" if block.pieces else "in_progress"
        if self._why_cut_off and block.pieces and block is self._blocks.all[-1] and not block.call:
            status = "incomplete"
        head = {"id": _id_of(block), "status": status}
        if block.call:
            item = self._tools.item(block.call)
            _, key = _CALL_EVENTS[item["type"]]
            return {**item, **head, key: item[key] if block.pieces else ""}
        content = [_part(block)] if block.pieces else []
        if block.kind == "reasoning":
            return {"type": "reasoning", **head, "summary": [], "content": content}
        return {"type": "message", **head, "role": "assistant", "content": content}

    def _events_of(self, change: Change) -> Iterator[str]:
        what, block, _ = change
        if what == "open":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block))
        yield from self._call_events(change) if block.call else self._text_events(change)
        if what == "close":
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _call_events(self, change: Change) -> Iterator[str]:
        """A call comes whole, so it has one delta."""
        what, block, _ = change
        item = self._item(block)
        name, key = _CALL_EVENTS[item["type"]]
        place = {"item_id": item["id"], "output_index": block.index}
        if what == "add":
            yield self._event(f"{name}.delta", **place, delta=item[key])
        elif what == "close":
            yield self._event(f"{name}.done", **place, name=item["name"], **{key: item[key]})

    def _text_events(self, change: Change) -> Iterator[str]:
        what, block, text = change
        name = _TEXT_EVENTS[block.kind]
        place = {"item_id": _id_of(block), "output_index": block.index, "content_index": 0}
        extra: Json = {"logprobs": []} if block.kind == "text" else {}
        if what == "open":
            yield self._event("content_part.added", **place, part=_part(block))
        elif what == "add":
            yield self._event(f"{name}.delta", **place, **extra, delta=text)
        else:
            yield self._event(f"{name}.done", **place, **extra, text=block.text)
            yield self._event("content_part.done", **place, part=_part(block))

    def _event(self, kind: str, /, **data: Any) -> str:
        return named_event(
            {"type": f"response.{kind}", "sequence_number": next(self._numbers), **data}
        )


def _id_of(block: ContentBlock) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
