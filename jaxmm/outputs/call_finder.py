"""Finds the tool calls in text that arrives in pieces."""

from typing import NamedTuple

from jaxmm.chat.formats.calls import CallFormat, UnfinishedCallError
from jaxmm.chat.tools import ToolUse
from jaxmm.outputs.stop_strings import StopStrings
from jaxmm.reply import ToolCall

# Each failed reading may scan the whole reply, on the thread that all requests share.
MAX_FAILED_READINGS = 1000
_MAX_FAILED_CHARACTERS = 2**25  # that those readings scan in all


class _Decided(NamedTuple):
    items: list[str | ToolCall]  # what an opening mark began
    end: int  # how much of the text after the mark that takes


class CallFinder:
    """An opening mark that leads to no call is text, and the search goes on right after it."""

    def __init__(self, call_format: CallFormat, tools: ToolUse) -> None:
        self._format = call_format
        self._tools = tools
        self._opening = StopStrings([call_format.opening])
        self._failed_readings = 0
        self._failed_characters = 0
        self._body: str | None = None  # the text after the opening mark of an undecided call
        self._searched = 0  # characters of the body in which each closing mark has been tried
        # A call that needed mending. A well-formed reading would replace it.
        self._mended: _Decided | None = None

    def feed(self, text: str, last: bool, *, cut_off: bool = False) -> list[str | ToolCall]:
        """The text and the calls that are now certain, in the order in which they were written.

        `cut_off` says that a limit ended the text, and not the model.
        """
        found: list[str | ToolCall] = []
        while True:
            if self._body is None:
                if self._is_exhausted():
                    return [*found, text]
                before, mark, text = self._opening.feed(text)
                found.append(before + self._opening.flush() if last else before)
                if not mark:
                    return found
                self._body = ""
                self._searched = 0
                self._mended = None
            self._body += text
            decided = self._decide(self._body, last, cut_off)
            if decided is None:
                return found
            found += decided.items
            text = self._body[decided.end :]
            self._body = None

    def _decide(self, body: str, last: bool, cut_off: bool) -> _Decided | None:
        """None while it is not certain."""
        if not self._format.may_begin(body):
            self._failed_readings += 1
            return self._give_up()
        closing = self._format.closing or self._format.opening
        # A closing mark may stand inside an argument, so each is tried in turn.
        start = body.find(closing, max(0, self._searched - len(closing) + 1))
        while start >= 0:
            decided = self._read(body[:start], end=start + len(closing))
            if decided:
                return decided
            start = body.find(closing, start + 1)
        self._searched = len(body)
        if not last:
            return None
        if cut_off and not self._format.body_shows_its_end:
            return self._give_up()
        return self._read(body, end=len(body)) or self._give_up()  # it may stop short of the mark

    def _read(self, body: str, end: int) -> _Decided | None:
        try:
            calls, read = self._format.read(body, self._tools)
        except UnfinishedCallError:
            may_go_on = True
        except ValueError:
            may_go_on = False
        else:
            decided = _Decided([*calls], end if read.length is None else read.length)
            if not read.mended:
                return decided
            self._mended = self._mended or decided
            may_go_on = True
        self._failed_readings += 1
        self._failed_characters += len(body)
        if may_go_on and not self._is_exhausted():
            return None
        return self._give_up()

    def _is_exhausted(self) -> bool:
        return (
            self._failed_readings >= MAX_FAILED_READINGS
            or self._failed_characters >= _MAX_FAILED_CHARACTERS
        )

    def _give_up(self) -> _Decided:
        return self._mended or _Decided([self._format.opening], 0)
