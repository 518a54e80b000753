"""Mistral's tool calls, which have no closing mark. Mistral Small 3.1 writes a list of them:

[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "a1B2c3D4e"}]

Later models write each on its own, and Mistral Small 3.2 may put [CALL_ID] and an id after a name:

[TOOL_CALLS]f[ARGS]{"x": 1}

Both forms are read from any model, since a borrowed template may not be in the model's own.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmm.chat import lark
from jaxmm.chat.call_ids import SHORT_ID, new_short_id, with_short_ids
from jaxmm.chat.formats.calls import CallBody, CallFormat, read_json
from jaxmm.chat.formats.json_calls import function_in, function_rule
from jaxmm.chat.messages import Turn
from jaxmm.chat.tools import NAME, ToolUse

_ARGS = "[ARGS]"
_CALL_ID = "[CALL_ID]"
# An assistant's turn has no mark of its own, so those of calls count too.
TURN_MARKS = (
    *("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_CALLS]", _CALL_ID, _ARGS),
    *("[TOOL_RESULTS]", "[TOOL_CONTENT]", "[/TOOL_RESULTS]"),
)

_JSON_START = re.compile(r"\s*(?:\{|\[\s*(?:\{|\Z))")
_NAME_AND_ID = rf"\s*({NAME.pattern}?)\s*(?:{re.escape(_CALL_ID)}[\w-]*\s*)?"
_HEAD = re.compile(_NAME_AND_ID + re.escape(_ARGS))
_HEAD_WITH_NO_MARK = re.compile(_NAME_AND_ID + r"(?=\{)")
_WORDS = re.compile(r"\s*[^\s{\[]+\s+[^\s{\[]")  # a name is one word
# Mistral's seventh version of the format, with the tools before the last message of the user.
_LIST_TEMPLATE = (
    "{% macro content(turn) %}{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ part.get('text', '[IMG]') }}{% endfor %}"
    "{% endif %}{% endmacro %}"
    "{% set last = namespace(user=0) %}"
    "{% for turn in messages %}"
    "{% if turn.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}"
    "{% endfor %}"
    "{{ bos_token }}"
    "{% for turn in messages %}"
    "{% if tools and loop.index0 == last.user %}"
    "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]"
    "{% endif %}"
    "{% if turn.role == 'system' %}[SYSTEM_PROMPT]{{ content(turn) }}[/SYSTEM_PROMPT]"
    "{% elif turn.role == 'user' %}[INST]{{ content(turn) }}[/INST]"
    "{% elif turn.role == 'tool' %}"
    "[TOOL_RESULTS]{{ turn.tool_call_id }}[TOOL_CONTENT]{{ content(turn) }}[/TOOL_RESULTS]"
    "{% else %}{{ content(turn) }}"
    "{% for call in turn.tool_calls %}{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
    "{{ dict(call.function, id=call.id) | tojson }}{{ ']' if loop.last }}"
    "{% endfor %}{{ eos_token }}"
    "{% endif %}"
    "{% endfor %}"
)


class MistralCalls(CallFormat):
    opening = "[TOOL_CALLS]"
    closing = ""
    inner_marks = (_CALL_ID, _ARGS)

    def prompt(
        self, turns: list[Turn], tools: ToolUse | None
    ) -> tuple[list[Turn], Sequence[Mapping[str, Any]] | None]:
        return super().prompt(with_short_ids(turns), tools)

    def may_begin(self, text: str) -> bool:
        return not _WORDS.match(text)

    def new_id(self) -> str:
        return new_short_id()

    def read_body(self, body: str, tools: ToolUse) -> CallBody:
        if _JSON_START.match(body):
            value, end = read_json(body)
            calls = value if isinstance(value, list) else [value]
            return CallBody(list(map(function_in, calls)), length=end)
        head = _HEAD.match(body) or _HEAD_WITH_NO_MARK.match(body)
        if not head:
            raise ValueError("The call has no name.")
        arguments, end = read_json(body, head.end())
        return CallBody([(head[1], arguments)], length=end)

    def calls_rules(self, marks: lark.Marks, *, parallel: bool) -> list[str]:
        more = f"({marks.rule(self.opening)} function)*" if parallel else ""
        return [f"calls: function {more}"]

    def body_rules(
        self, rule: str, name: str, schema: Mapping[str, Any], marks: lark.Marks
    ) -> list[str]:
        head = f"{lark.literal(name)} ({marks.rule(_CALL_ID)} /{SHORT_ID.pattern}/)?"
        return [f"{rule}: {head} {marks.rule(_ARGS)} {lark.json_value(schema)}"]


class MistralListCalls(MistralCalls):
    def calls_rules(self, marks: lark.Marks, *, parallel: bool) -> list[str]:
        more = '(", " function)*' if parallel else ""
        return [f'calls: " "? "[" function {more} "]"']

    def body_rules(
        self, rule: str, name: str, schema: Mapping[str, Any], marks: lark.Marks
    ) -> list[str]:
        own_id = f'/, "id": "{SHORT_ID.pattern}"/'
        return [f'{rule}: {function_rule(name, schema)} {own_id}? "}}"']


class UntemplatedMistralCalls(MistralListCalls):
    """Mistral Small 3.1 was trained to call tools, but its chat template does not know them."""

    template = _LIST_TEMPLATE
