"""Finds where a thought ends, in text that arrives in pieces."""

from jaxmm.chat.expectation import Expectation
from jaxmm.outputs.call_finder import CallFinder
from jaxmm.outputs.stop_strings import StopStrings


class Thought:
    """A thought ends at its closing mark or, if that never comes, at its first tool call.

    A model also drafts calls as it thinks. So the text from a call onwards is held back until the
    closing mark or the reply's end shows which it was. A grammar cannot wait for that: it must bind
    a call from its start. Under one, a call's opening mark ends the thought at once.
    """

    def __init__(self, expected: Expectation, *, has_grammar: bool) -> None:
        self._closing = expected.reasoning_format.closing
        marks = [self._closing]
        self._calls: CallFinder | None = None
        if expected.tools and has_grammar:
            marks.append(expected.call_format.opening)
        elif expected.tools:
            self._calls = CallFinder(expected.call_format, expected.tools)
        self._marks = StopStrings(marks)
        self._held = ""
        self._holds_call = False
        self.ended_by_call = False

    @property
    def undecided(self) -> int:
        """How many of the latest characters may yet turn out not to be thought."""
        return len(self._held) + len(self._marks.held)

    def feed(self, text: str, last: bool, cut_off: bool) -> tuple[str, str | None]:
        """The thought's new text and, once it has ended, the text that follows it."""
        text, mark, rest = self._marks.feed(text)
        if mark == self._closing:
            return self._held + text, rest
        if mark:
            self.ended_by_call = True
            return text, mark + rest
        if last:
            text += self._marks.flush()
        shown = self._before_first_call(text, last, cut_off)
        if last and self._holds_call:
            self.ended_by_call = True
            return shown, self._held
        return shown, None

    def _before_first_call(self, text: str, last: bool, cut_off: bool) -> str:
        if self._calls is None:
            return text
        self._held += text
        if self._holds_call:
            return ""
        shown = ""
        for item in self._calls.feed(text, last, cut_off=cut_off):
            if not isinstance(item, str):
                self._holds_call = True
                break
            shown += item
        self._held = self._held[len(shown) :]
        return shown
