"""Gemma 4's tool calls. Keys have no quotes, and a string stands between two marks, unescaped.

<|tool_call>call:f{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxmm.chat import lark
from jaxmm.chat.formats import gemma_prompt
from jaxmm.chat.formats.calls import CallBody, CallFormat, after_space
from jaxmm.chat.formats.gemma_marks import CALL_END, CALL_START, QUOTE
from jaxmm.chat.formats.gemma_schemas import argument_rules
from jaxmm.chat.formats.gemma_values import read_arguments
from jaxmm.chat.formats.xml_schemas import parameter_schemas
from jaxmm.chat.messages import Turn
from jaxmm.chat.tools import ToolUse

_PREFIX = re.compile(r"\s*+(?:(?:call)?:\s*+)?+")  # models leave out the word, or all of it
_NAME = re.compile(r"[^\s<{(]{1,256}+")
_WORDS = re.compile(rf"{_PREFIX.pattern}{_NAME.pattern}\s++[^<{{(]")  # a name is one word
_SPARE_BRACES = re.compile(r"[\s}]*")


class GemmaCalls(CallFormat):
    opening = CALL_START
    closing = CALL_END
    inner_marks = (QUOTE,)
    body_shows_its_end = False  # a call with no arguments may lack its braces

    def prompt(
        self, turns: list[Turn], tools: ToolUse | None
    ) -> tuple[list[Turn], Sequence[Mapping[str, Any]] | None]:
        declared = list(map(gemma_prompt.tool_to_show, tools.declared)) if tools else None
        return gemma_prompt.turns_to_show(turns), declared

    def finished(self, prompt: str, placeholders: Collection[str]) -> str:
        return gemma_prompt.finished(prompt, placeholders)

    def may_begin(self, text: str) -> bool:
        return not _WORDS.match(text)

    def read_body(self, body: str, tools: ToolUse) -> CallBody:
        name, end = _read_name(body, tools.allowed)
        start = after_space(body, end)
        if start == len(body) and name in tools.allowed:
            return CallBody([(name, {})])
        schemas = parameter_schemas(tools.allowed.get(name, {}))
        arguments, end = read_arguments(body, start, schemas)
        end = _end_of(_SPARE_BRACES, body, end)
        if end == len(body):
            return CallBody([(name, arguments)])
        if body.startswith(self.opening, end):  # the next call, with no closing mark before it
            return CallBody([(name, arguments)], length=end)
        raise ValueError("Text follows the call.")

    def calls_rules(self, marks: lark.Marks, *, parallel: bool) -> list[str]:
        more = f"({marks.rule(self.opening)} call)*" if parallel else ""
        return [f"calls: call {more}", f"call: function {marks.rule(self.closing)}"]

    def body_rules(
        self, rule: str, name: str, schema: Mapping[str, Any], marks: lark.Marks
    ) -> list[str]:
        arguments = f"{rule}_arguments"
        return [
            f"{rule}: {lark.literal(f'call:{name}')} {arguments}",
            *argument_rules(arguments, schema, marks),
        ]


def _read_name(body: str, known: Collection[str]) -> tuple[str, int]:
    """The function's name, and where it ends. A known one may itself hold a bracket."""
    start = _end_of(_PREFIX, body, 0)
    name = max((each for each in known if body.startswith(each + "{", start)), key=len, default="")
    if not name:
        word = _NAME.match(body, start)
        if not word:
            raise ValueError("The call has no name.")
        name = word[0]
    return name, start + len(name)


def _end_of(optional: re.Pattern[str], text: str, start: int) -> int:
    found = optional.match(text, start)
    return found.end() if found else start
