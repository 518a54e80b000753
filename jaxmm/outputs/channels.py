"""Sorts text into thought and answer, for a model that may open a thought anywhere in its reply."""

from collections.abc import Mapping, Sequence

from jaxmm.chat.formats.reasoning import ReasoningFormat
from jaxmm.chat.mark_tokens import unmarked
from jaxmm.outputs.stop_strings import StopStrings
from jaxmm.reply import ToolCall


class Channels:
    """No mark comes out, and no thought's label. Thoughts are trimmed, and joined by a newline."""

    def __init__(
        self, form: ReasoningFormat, strays: Mapping[str, str], *, in_thought: bool
    ) -> None:
        """`strays` are the other marks, each with the text that takes its place."""
        self._form = form
        self._strays = strays
        self._marks = StopStrings([form.opening, form.closing, *strays])
        self._in_thought = in_thought
        self._label: str | None = None  # the text since an opening mark, while it may be the label
        self.is_past_label = in_thought  # of the first thought
        self._has_thought = False  # whether any has been given out
        self._is_new = True  # whether this thought has given none
        self._space = ""  # that ends this thought so far

    def sort(self, items: Sequence[str | ToolCall], last: bool) -> tuple[str, list[str | ToolCall]]:
        """The thought among these texts and calls, and the rest. The last item is always text."""
        thoughts = ""
        rest: list[str | ToolCall] = []
        for number, item in enumerate(items, 1):
            if isinstance(item, str):
                thought, answer = self.feed(item, ends=last and number == len(items))
                rest.append(answer)
            else:
                thought, answer = self.feed("", ends=True)
                rest += [answer, ToolCall(unmarked(item.name), unmarked(item.arguments), item.id)]
            thoughts += thought
        return thoughts, rest

    def feed(self, text: str, ends: bool) -> tuple[str, str]:
        """The new thought and answer. The reply's end or a call `ends` a thought too."""
        thought = answer = ""
        while True:
            before, mark, text = self._marks.feed(text)
            if mark:
                before += self._strays.get(mark, "")
            elif ends:
                before += self._marks.flush()
            if self._in_thought:
                thought += self._trimmed(self._after_label(before, ends or bool(mark)))
            else:
                answer += before
            if not mark:
                self._in_thought = self._in_thought and not ends
                return unmarked(thought), unmarked(answer)
            if mark not in self._strays:
                self._in_thought = mark == self._form.opening
                self._label = ""
                self._is_new = True

    def _after_label(self, text: str, is_whole: bool) -> str:
        if self._label is None:
            return text
        text = self._label + text
        label = self._form.label
        if label.startswith(text) and not is_whole:
            self._label = text
            return ""
        self._label = None
        self.is_past_label = True
        is_a_word = not text[len(label) : len(label) + 1].strip()
        return text.removeprefix(label) if is_a_word else text

    def _trimmed(self, text: str) -> str:
        if self._is_new:
            text = text.lstrip()
            self._space = "\n" if self._has_thought else ""
        shown = text.rstrip()
        if not shown:
            self._space += text
            return ""
        earlier_space = self._space
        self._space = text[len(shown) :]
        self._has_thought = True
        self._is_new = False
        return earlier_space + shown
