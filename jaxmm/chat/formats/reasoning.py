"""A thought between two marks, before the answer. The prompt or the model opens it.

<think>
The thought.
</think>

The answer.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxmm.chat import lark
from jaxmm.chat.formats.gemma_marks import RESULT_END, TURN_START
from jaxmm.chat.messages import THINKING, Part, Turn, text_part

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")  # of thinking, least first
NO_EFFORT = ("none", "off")
_GAP = r"/\n{1,2}/?"  # between the closing mark and the answer


class ReasoningFormat(NamedTuple):
    opening: str
    closing: str
    answer_marks: tuple[str, ...] = ()  # two that may stand around the answer after a thought
    precedes_grammar: bool = False  # the model may open a thought before an output format binds it
    is_inline: bool = False  # the template takes an earlier thought only in its message's content
    is_off_by_default: bool = False  # the template asks for thoughts only with enable_thinking
    label: str = ""  # a word after the opening mark. Such a thought may come anywhere in a reply.
    may_lack_opening: bool = False  # the label alone, on its own line, opens the reply's thought

    @property
    def marks(self) -> set[str]:
        return {self.opening, self.closing, *self.answer_marks}

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening + self.label)

    def thought_in(self, reply: str) -> str | None:
        """What follows the opening mark, or None if the reply does not begin with the mark."""
        start = reply.lstrip()
        if self.may_lack_opening and start.startswith(f"{self.label}\n"):
            return start
        return start.removeprefix(self.opening) if start.startswith(self.opening) else None

    def may_yet_open(self, reply: str) -> bool:
        """Whether more text could make the reply begin with the opening mark."""
        start = reply.lstrip()
        may_be_label = self.may_lack_opening and self.label.startswith(start)
        return may_be_label or self.opening.startswith(start)

    def after(self, prompt: str) -> "ReasoningFormat":
        """For the reply to this prompt. After a tool's result, Gemma may leave out the mark."""
        if self.label and prompt.rfind(RESULT_END) > prompt.rfind(TURN_START):
            return self._replace(may_lack_opening=True)
        return self

    def with_thoughts_as_text(self, turn: Turn) -> Turn:
        """Writes a turn's thinking parts into its text, and its thought if that `is_inline`."""
        given = turn["content"]
        if self.is_inline and turn["role"] == "assistant" and turn.get("reasoning_content"):
            given = [{"type": THINKING, THINKING: turn["reasoning_content"]}, *given]
            turn = {key: value for key, value in turn.items() if key != "reasoning_content"}
        if not any(part["type"] == THINKING for part in given):
            return turn
        written = [
            text_part(self.opening + part[THINKING] + self.closing) if THINKING in part else part
            for part in given
        ]
        parts: list[Part] = []
        for part in written:  # some templates would put a blank line between two texts
            if parts and "text" in parts[-1] and "text" in part:
                part = text_part(parts.pop()["text"] + part["text"])
            parts.append(part)
        return {**turn, "content": parts}

    def start_rule(self, marks: lark.Marks, *, is_open: bool, may_open: bool) -> str:
        """Lark that matches a `reply` and what stands around it, but for a thought and its end."""
        after_thought = f"{_GAP} reply"
        if self.answer_marks:
            opening, closing = map(marks.rule, self.answer_marks)
            after_thought = f"{_GAP} ({opening} reply {closing}? | reply)"
        if is_open:
            return after_thought
        # Were the mark spelled, its last token could hold text that both would take for theirs.
        if may_open and marks.is_token(self.opening):
            return f"{marks.rule(self.opening)} {after_thought} | reply"
        return "reply"


def nearest_effort(effort: str, known: Sequence[str]) -> str:
    """The one of a template's efforts that is nearest. Of two as near, it is the higher."""
    rank = EFFORTS.index(effort)
    highest_first = sorted(known, key=EFFORTS.index, reverse=True)
    return min(highest_first, key=lambda other: abs(EFFORTS.index(other) - rank))


THINK_TAGS = ReasoningFormat("<think>", "</think>")
