"""From a request in Anthropic's shape to the library's messages and options."""

import json
from typing import Any, ClassVar, Literal

from jaxmm.chat.messages import Placed
from jaxmm.errors import RequestError
from jaxmm.params import SamplingParams
from jaxmm_serving.body import Body, ModelBody, Unsupported
from jaxmm_serving.delivery import Json
from jaxmm_serving.protocols.anthropic.tools import MessagesTools
from jaxmm_serving.protocols.openai.fields import OneReplyRequest, PromptFields


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class OutputConfig(Body):
    unsupported: ClassVar[Unsupported] = {"task_budget": ()}

    effort: str | None = None
    format: dict[str, Any] | None = None


class ContextManagement(Body):
    edits: list[dict[str, Any]] | None = None

    def refuse_unsupported(self) -> None:
        for edit in self.edits or ():
            match edit:
                case {"type": "clear_thinking_20251015", "keep": "all" | {"type": "all"}}:
                    pass
                case _:
                    raise RequestError(
                        "jaxmm never edits a conversation, so it does not support the edit "
                        f"{edit.get('type')!r:.40} in context_management. Shorten the messages."
                    )


class CountRequest(ModelBody, PromptFields):
    unsupported: ClassVar[Unsupported] = {
        "compaction": (),
        "container": (),
        "fallbacks": ([],),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "server_timeout_minutes": (),
        "thread": (),
    }

    messages: list[dict[str, Any]]
    system: str | list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    context_management: ContextManagement | None = None

    def chat(self) -> tuple[list[Json], Json]:
        """The library's messages, and its keywords."""
        tools = MessagesTools(self.tools or [])
        turns: list[Json] = []
        for where, message in self._shown_messages():
            turns += [Placed(where, turn) for turn in _turns(message, where, tools)]
        options = self.given(*PromptFields.model_fields)
        if effort := self._effort():
            options["reasoning_effort"] = effort
        if self.thinking:
            thinks = {"enable_thinking": self.thinking.type != "disabled"}
            options["chat_template_kwargs"] = thinks | (self.chat_template_kwargs or {})
        ends_with_assistant = bool(turns) and turns[-1]["role"] == "assistant"
        options.setdefault("continue_final_message", ends_with_assistant)
        return turns, options | tools.options(self.tool_choice or {"type": "auto"})

    def _shown_messages(self) -> list[tuple[str, Json]]:
        """Each with its place. A system message may be empty, or ask to last only for its turn."""
        roles = [message.get("role") for message in self.messages]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
        shown = [("system", {"role": "system", "content": self.system})] if self.system else []
        for index, message in enumerate(self.messages):
            is_cleared = message.get("clear_at") == "next_user_message" and index < last_user
            if roles[index] != "system" or (message.get("content") and not is_cleared):
                shown.append((f"messages[{index}]", message))
        return shown

    def _effort(self) -> Any:
        """A system message may change the request's."""
        for message in reversed(self.messages):
            match message:
                case {"role": "system", "output_config": {"effort": effort}} if effort:
                    return effort
        return self.output_config.effort if self.output_config else None


class MessagesRequest(CountRequest, OneReplyRequest):
    """It takes the options of the other routes too."""

    max_tokens: int
    stop_sequences: list[str] | None = None
    output_format: dict[str, Any] | None = None  # the older place of output_config.format

    @property
    def shows_thought(self) -> bool:
        is_omitted = self.thinking is not None and self.thinking.display == "omitted"
        return self.include_reasoning is not False and not is_omitted

    def params(self) -> SamplingParams:
        output_format = None
        match (self.output_config and self.output_config.format) or self.output_format:
            case None:
                pass
            case {"type": "json_schema", "schema": schema}:
                output_format = {"type": "json_schema", "json_schema": {"schema": schema}}
            case _:
                raise RequestError("output_config.format has the type json_schema, and a schema.")
        return self.sampling(
            stop=self.stop_sequences,
            response_format=output_format,
            thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
            clip_max_tokens=True,  # its clients must send one, and send the most that Claude takes
        )


def _turns(message: Json, where: str, tools: MessagesTools) -> list[Json]:
    """Each tool result is a turn of its own, before whatever else its message holds."""
    content = message.get("content")
    if not isinstance(content, list):
        return [{"role": message.get("role"), "content": content}]
    results = []
    calls = []
    parts = []
    for index, block in enumerate(content):
        place = f"{where}.content[{index}]"
        match block:
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                function = {"name": name, "arguments": json.dumps(arguments)}
                calls.append({"id": call_id, "type": "function", "function": function})
            case {"type": "tool_result", "tool_use_id": call_id}:
                output = _result(block, place, tools)
                results.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case _:
                parts += _parts(block, place, tools)
    if results and not (parts or calls):
        return results
    return [*results, {"role": message.get("role"), "content": parts, "tool_calls": calls}]


def _result(block: Json, where: str, tools: MessagesTools) -> list[Json]:
    content = block.get("content") or ""
    blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
    has_failed = block.get("is_error") or block.get("status") == "failed"
    error = [{"type": "text", "text": "Error: "}] if has_failed else []
    return error + [part for each in blocks for part in _parts(each, where, tools)]


def _parts(block: Any, where: str, tools: MessagesTools) -> list[Json]:
    """A document's title and context go before it, as text."""
    match block:
        case {"type": "tool_reference" | "tool_addition" | "tool_removal"}:
            return [{"type": "text", "text": tools.text_of(block, where)}]
        case {"type": "document", "citations": {"enabled": True}}:
            raise RequestError(f"{where} asks for citations, which jaxmm does not support.")
        case {"type": "document"}:
            about = [block[key] for key in ("title", "context") if block.get(key)]
            return [*({"type": "text", "text": f"{text}\n"} for text in about), _part(block, where)]
    return [_part(block, where)]


def _part(block: Any, where: str) -> Json:
    match block:
        case {"type": "text" | "thinking"}:
            return Placed(where, block)
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return Placed(where, {"type": "text", "text": text})
        case {"type": "image" | "document" as kind, "source": source}:
            name = "image_url" if kind == "image" else "file"
            return Placed(where, {"type": name, name: {"url": _url(source, where)}})
    kind = block.get("type") if isinstance(block, dict) else None
    raise RequestError(
        f"{where} has type {kind!r:.40}; jaxmm takes whole text, image, document, thinking, "
        "tool_use, tool_result and tool_reference blocks."
    )


def _url(source: Any, where: str) -> str:
    match source:
        case {"type": "base64", "data": str(data)}:
            return f"data:;base64,{data}"
        case {"type": "url", "url": str(url)}:
            return url
    raise RequestError(f"{where}.source has the type base64 or url. jaxmm stores no files.")
