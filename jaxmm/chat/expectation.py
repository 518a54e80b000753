"""What a prompt tells of the reply to it."""

from typing import NamedTuple

from jaxmm.chat.formats.calls import CallFormat
from jaxmm.chat.formats.json_calls import JsonCalls
from jaxmm.chat.formats.reasoning import THINK_TAGS, ReasoningFormat
from jaxmm.chat.tools import ToolUse


class Expectation(NamedTuple):
    thinking: bool = False  # the prompt has opened a thought
    may_think: bool = False  # the model may open one itself
    tools: ToolUse | None = None
    call_format: CallFormat = JsonCalls()
    reasoning_format: ReasoningFormat = THINK_TAGS
    continues: bool = False  # the reply goes on from the prompt's text, and is not a new turn
    may_think_first: bool = False  # it may open a thought even where a grammar binds the reply
    marks_are_tokens: bool = False  # the same characters in other tokens are only text
