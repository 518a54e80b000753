"""From a request to /v1/responses to the library's messages and options."""

from typing import Any, ClassVar

from jaxmm.chat.messages import Placed
from jaxmm.errors import RequestError
from jaxmm.params import SamplingParams
from jaxmm_serving.body import Body, Unsupported
from jaxmm_serving.delivery import Json
from jaxmm_serving.protocols.openai.fields import OneReplyRequest, PromptFields
from jaxmm_serving.protocols.openai.responses_tools import ResponsesTools, earlier_call

_STORED = ("previous_response_id", "conversation", "prompt", "store", "background")
_LOGPROBS = "message.output_text.logprobs"


class Reasoning(Body):
    unsupported: ClassVar[Unsupported] = {
        "context": ("auto",),
        "experimental": ({},),
        "mode": ("standard",),
    }

    effort: str | None = None


class Text(Body):
    unsupported: ClassVar[Unsupported] = {"verbosity": ("medium",)}

    format: dict[str, Any] | None = None


class ResponsesRequest(OneReplyRequest, PromptFields):
    """As in vLLM, it takes the options of the other routes too."""

    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(_STORED, (False, "", {})),
        "access_programs": ({},),
        "background_options": ({},),
        "context_management": ([],),
        "enable_response_messages": (False,),
        "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
        "max_tool_calls": (),
        "moderation": (),
        "previous_input_messages": ([],),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: str | list[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: Text | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None

    def refuse_unsupported(self) -> None:
        for name in _STORED:
            if (self.model_extra or {}).get(name):
                raise RequestError(
                    f"jaxmm stores nothing, so it does not support {name}. Send the whole "
                    "conversation as input."
                )
        super().refuse_unsupported()
        if _LOGPROBS in (self.include or ()):
            raise RequestError("A response cannot include logprobs. Use /v1/chat/completions.")

    def all_tools(self) -> ResponsesTools:
        added = []
        for item in self.input if isinstance(self.input, list) else ():
            match item:
                case {"type": "additional_tools", "tools": list(tools)}:
                    added += tools
                case {"type": "additional_tools"}:
                    raise RequestError("An additional_tools item must have a list of tools.")
        return ResponsesTools(self.tools or [], added)

    def turns(self) -> list[Json]:
        """The thought, the text and the calls of one reply are items apart, and become one turn."""
        turns: list[Json] = []
        if self.instructions:
            turns.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*turns, {"role": "user", "content": self.input}]
        for index, item in enumerate(self.input):
            if item.get("type") == "additional_tools":
                continue
            where = f"input[{index}]"
            turn = Placed(where, _turn(item, where))
            if turn["role"] == "assistant" and turns and turns[-1]["role"] == "assistant":
                turns[-1]["content"] += turn["content"]
                turns[-1]["tool_calls"] += turn["tool_calls"]
            else:
                turns.append(turn)
        return turns

    def options(self, tools: ResponsesTools) -> Json:
        options = self.given("parallel_tool_calls", "cache_salt", *PromptFields.model_fields)
        if self.reasoning and self.reasoning.effort:
            options["reasoning_effort"] = self.reasoning.effort
        return {
            **options,
            "tools": tools.functions(),
            "tool_choice": tools.choice(self.tool_choice),
        }

    def params(self) -> SamplingParams:
        output_format = self.text.format if self.text else None
        if output_format and output_format.get("type") == "json_schema":
            output_format = {"type": "json_schema", "json_schema": output_format}
        return self.sampling(max_tokens=self.max_output_tokens, response_format=output_format)


def _turn(item: Json, where: str) -> Json:
    match {"type": "message", **item}:
        case {"type": "message", "role": role, "content": content}:
            return {"role": role, "content": _parts(content, where), "tool_calls": []}
        case {"type": "function_call", "call_id": _, "name": str(), "arguments": _} | {
            "type": "custom_tool_call",
            "call_id": _,
            "name": str(),
            "input": str(),
        }:
            return {"role": "assistant", "content": [], "tool_calls": [earlier_call(item)]}
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": call_id,
            "output": output,
        }:
            return {"role": "tool", "tool_call_id": call_id, "content": _parts(output, where)}
        case {"type": "reasoning"}:
            thoughts = _parts(item.get("content") or item.get("summary") or [], where)
            return {"role": "assistant", "content": thoughts, "tool_calls": []}
    raise RequestError(
        f"{where} has type {item.get('type')!r:.40}; jaxmm takes whole messages, reasoning, and "
        "the calls and outputs of function and custom tools. It stores no items."
    )


def _parts(content: Any, where: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise RequestError(f"The content of {where} must be a string or a list of parts.")
    return [_part(part, where) for part in content]


def _part(part: Any, where: str) -> Any:
    match part:
        case {"file_id": str()}:
            raise RequestError(f"{where} has a file_id, but jaxmm stores no files.")
        case {"type": "input_text" | "output_text"}:
            return {"type": "text", "text": part.get("text")}
        case {"type": "reasoning_text" | "summary_text"}:
            return {"type": "thinking", "thinking": part.get("text")}
        case {"type": "input_image"}:
            return {**part, "type": "image_url"}
        case {"type": "input_file"}:
            file = {key: part.get(key) for key in ("file_data", "file_url")}
            return {"type": "file", "file": file, "detail": part.get("detail")}
    return part  # the library takes its own kinds of part, and names any other
