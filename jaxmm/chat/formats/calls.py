"""What the tool-call formats share: an opening mark, a body, and perhaps a closing mark."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxmm.chat import lark
from jaxmm.chat.messages import Turn
from jaxmm.chat.tools import ToolUse
from jaxmm.reply import ToolCall

_SPACE = re.compile(r"\s*")


class UnfinishedCallError(ValueError):
    """The body is no call yet, but more text could make it one."""


class CallBody(NamedTuple):
    functions: list[tuple[str, Any]]  # each one's name and arguments
    mended: bool = False  # its end had to be supplied, so more text could give a better reading
    length: int | None = None  # in a format with no closing mark: the characters that it took


class CallFormat(ABC):
    opening = "<tool_call>"
    closing = "</tool_call>"  # if it is empty, a body is read at the next opening mark or the end
    inner_marks: tuple[str, ...] = ()  # those in a body that may be tokens of their own
    body_start: str  # what each body begins with, after white space
    body_shows_its_end = True  # if not, a body that was cut off would pass for a whole one
    template: str | None = None  # for conversations with tools, if the model's own knows none

    @property
    def marks(self) -> set[str]:
        return {self.opening, self.closing, *self.inner_marks} - {""}

    def prompt(
        self, turns: list[Turn], tools: ToolUse | None
    ) -> tuple[list[Turn], Sequence[Mapping[str, Any]] | None]:
        """The messages and the tools to give the chat template, which writes the format itself."""
        return turns, tools.declared if tools else None

    def finished(self, prompt: str, placeholders: Collection[str]) -> str:
        """The prompt that the template wrote from those. The placeholders stand for media."""
        return prompt

    @abstractmethod
    def read_body(self, body: str, tools: ToolUse) -> CallBody:
        """It raises `UnfinishedCallError`, or another ValueError if the body is malformed."""

    @abstractmethod
    def body_rules(
        self, rule: str, name: str, schema: Mapping[str, Any], marks: lark.Marks
    ) -> list[str]:
        """Lark rules that define `rule` as the body of a call to one function."""

    def may_begin(self, text: str) -> bool:
        """Whether the text after an opening mark is, or may grow into, the start of a body."""
        return self.body_start.startswith(text.lstrip()[: len(self.body_start)])

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def read(self, text: str, tools: ToolUse) -> tuple[list[ToolCall], CallBody]:
        """The calls in the text after an opening mark. It raises as `read_body` does."""
        calls = []
        try:
            body = self.read_body(text, tools)
            for name, arguments in body.functions:
                if not isinstance(arguments, dict):
                    raise ValueError("The arguments are not an object.")
                as_json = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                calls.append(ToolCall(name, as_json, self.new_id()))
        except RecursionError:
            raise ValueError("The arguments are nested too deeply.") from None
        return calls, body

    def calls_rules(self, marks: lark.Marks, *, parallel: bool) -> list[str]:
        """Lark rules for `calls`, which follows the first opening mark. `function` is a body."""
        more = f'("\\n" {marks.rule(self.opening)} call)*' if parallel else ""
        return [f"calls: call {more}", f'call: "\\n" function "\\n" {marks.rule(self.closing)}']

    def grammar(self, tools: ToolUse, answer: str | None, marks: lark.Marks) -> list[str]:
        """Lark rules that define `reply`, which may call tools.

        `answer` matches a reply with no call, and is None if that is free text.
        """
        opening = marks.rule(self.opening)
        if tools.required:
            reply = f"{opening} calls"
        elif answer:
            reply = f"{opening} calls | answer"
        elif marks.is_token(self.opening):
            reply = f"TEXT? ({opening} calls)?"
        else:  # free text could spell the mark, so a lazy rule must stop at the first one
            reply = "TEXT? | preamble calls"
        functions = [f"f{index}" for index in range(len(tools.allowed))]
        rules = [
            f"reply: {reply}",
            f"answer: {answer or 'TEXT'}",
            *self.calls_rules(marks, parallel=tools.parallel),
            f"function: {' | '.join(functions)}",
            f"preamble[lazy]: /(?s:.*)/ {lark.literal(self.opening)}",
            "TEXT: /(?s:.+)/",
        ]
        for rule, (name, schema) in zip(functions, tools.allowed.items(), strict=True):
            rules += self.body_rules(rule, name, schema, marks)
        return rules


def has_calls(turns: list[Turn]) -> bool:
    """Whether the conversation has a call, or the result of one."""
    return any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)


def read_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The JSON value that stands there, after any white space, and where it ends."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, after_space(text, start))
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):  # the mark that ended the text is inside it
            raise UnfinishedCallError from None
        raise


def after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    assert space is not None
    return space.end()
