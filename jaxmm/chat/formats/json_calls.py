"""Tool calls whose body is JSON, as Qwen3-VL and InternVL3 write them.

<tool_call>
{"name": "f", "arguments": {"x": 1}}
</tool_call>
"""

import json
from collections.abc import Mapping
from typing import Any

from jaxmm.chat import lark
from jaxmm.chat.formats.calls import CallBody, CallFormat, has_calls, read_json
from jaxmm.chat.messages import Part, Turn, text_part
from jaxmm.chat.tools import ToolUse

_INSTRUCTIONS = """These functions are at your disposal, one to a line:
<tools>
{tools}
</tools>
To call one, write the following, with its name and its arguments filled in:
{opening}
{{"name": "...", "arguments": {{...}}}}
{closing}"""


class JsonCalls(CallFormat):
    body_start = "{"

    def read_body(self, body: str, tools: ToolUse) -> CallBody:
        call, end = read_json(body)
        if body[end:].strip():
            raise ValueError("Text follows the call.")
        return CallBody([function_in(call)])

    def body_rules(
        self, rule: str, name: str, schema: Mapping[str, Any], marks: lark.Marks
    ) -> list[str]:
        return [f'{rule}: {function_rule(name, schema)} "}}"']


class PromptedJsonCalls(JsonCalls):
    """For a chat template that knows no tools: they are described in the messages' own text."""

    def prompt(self, turns: list[Turn], tools: ToolUse | None) -> tuple[list[Turn], None]:
        if not tools and not has_calls(turns):
            return turns, None
        plain = [self._plain_turn(turn) for turn in turns]
        if tools:
            if plain[0]["role"] != "system":
                plain.insert(0, {"role": "system", "content": []})
            instructions = _INSTRUCTIONS.format(
                tools="\n".join(map(_dumps, tools.declared)),
                opening=self.opening,
                closing=self.closing,
            )
            _append_text(plain[0]["content"], instructions, separator="\n\n")
        return plain, None

    def _plain_turn(self, turn: Turn) -> Turn:
        """The turn with its calls as text. A tool's result becomes a user's turn."""
        parts = list(turn["content"])
        for call in turn.get("tool_calls", ()):
            written = f"{self.opening}\n{_dumps(call['function'])}\n{self.closing}"
            _append_text(parts, written, separator="\n")
        if turn["role"] == "tool":
            parts = [text_part("<tool_response>\n"), *parts, text_part("\n</tool_response>")]
            return {"role": "user", "content": parts}
        return {"role": turn["role"], "content": parts}


def function_in(call: Any) -> tuple[str, Any]:
    """The name and the arguments of a call in JSON."""
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("The call has no name.")
    arguments = call.get("arguments") or {}
    return call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments


def function_rule(name: str, schema: Mapping[str, Any]) -> str:
    """Lark that matches a call in JSON, up to the end of its arguments."""
    head = lark.literal(f'{{"name": "{name}", "arguments": ')
    return f"{head} {lark.json_value(schema)}"


def _append_text(parts: list[Part], text: str, separator: str) -> None:
    parts.append(text_part(separator + text if parts else text))


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
