"""Splits a reply's text, as it is written, into reasoning, the answer and tool calls."""

from collections import deque
from typing import NamedTuple

from jaxmm.chat.expectation import Expectation
from jaxmm.chat.formats.table import TOKEN_MARKS
from jaxmm.outputs.call_finder import CallFinder
from jaxmm.outputs.channels import Channels
from jaxmm.outputs.stop_strings import Stopper
from jaxmm.outputs.thought import Thought
from jaxmm.outputs.unwrapper import Unwrapper
from jaxmm.params import SamplingParams
from jaxmm.reply import ToolCall

_NO_STOPS = SamplingParams()


class Parsed(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple[ToolCall, ...] = ()


class _Trimmer:
    """Passes text on, without the white space that only sets it apart from marks."""

    def __init__(self) -> None:
        self.after_mark = False
        self._held_space = ""

    def mark(self) -> None:
        """Drops the white space on both sides of this place."""
        self.after_mark = True
        self._held_space = ""

    def feed(self, text: str, *, mark_may_follow: bool) -> str:
        if self.after_mark:
            text = text.lstrip()
            self.after_mark = not text
        shown = text.rstrip() if mark_may_follow else text
        if mark_may_follow and not shown:
            self._held_space += text
            return ""
        earlier_space = self._held_space
        self._held_space = text[len(shown) :]
        return earlier_space + shown


class ReplyParser:
    """Is fed each token's text. What it gives adds up to the same reply however the text is cut."""

    def __init__(
        self,
        expected: Expectation,
        params: SamplingParams = _NO_STOPS,
        *,
        has_grammar: bool = False,
    ) -> None:
        self._expected = expected
        self.thinking = expected.thinking
        self.thought_tokens = 0  # how many of the reply's first tokens are known to be its thought
        self.call_count = 0
        # After the token at which a call ends the thought: the call's text so far.
        self.call_after_thought = ""

        # The reply so far, while it is unclear whether it opens a thought.
        self._start = "" if expected.may_think and not expected.thinking else None
        self._thought = Thought(expected, has_grammar=has_grammar)
        self._calls = CallFinder(expected.call_format, expected.tools) if expected.tools else None
        self._allows_parallel_calls = expected.tools is not None and expected.tools.parallel
        self._unwrapper: Unwrapper | None = None  # of the answer after a thought
        self._channels = _channels_of(expected, params)
        self._cut_off = False
        self._trimmer = _Trimmer()
        if self.thinking:
            self._trimmer.mark()
        self._length = 0  # of all the text so far
        self._uncounted: deque[int] = deque()  # where each token starts that may be thought

        # A stop string that holds a mark could never be found in the answer, which has none.
        with_marks = [stop for stop in params.stop_strings if _holds_mark(stop, expected)]
        plain = [stop for stop in params.stop_strings if stop not in with_marks]
        self._reply_stopper = Stopper(with_marks, params)
        self._answer_stopper = Stopper(plain, params)
        self._looks_for_marks = bool(params.stop_strings or expected.tools)
        # Whether, from here on, all text is the answer as it stands. Such text need not be fed.
        self.is_plain = self._has_become_plain()

    @property
    def may_think(self) -> bool:
        """Whether the reply is in its thought, or could still open one."""
        return self.thinking or self._start is not None

    @property
    def is_in_thought_text(self) -> bool:
        """Whether the reply is in its thought, and past any label that opens it."""
        return self.thinking and (self._channels is None or self._channels.is_past_label)

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the reply."""
        return self._answer_stopper.found or self._reply_stopper.found

    def feed(
        self, text: str, last: bool, *, may_stop: bool = True, cut_off: bool = False
    ) -> Parsed:
        """Stop strings count only in text that comes with `may_stop`.

        `cut_off` says of the `last` text that a limit ended the reply, and not the model.
        """
        self.call_after_thought = ""
        if may_stop:
            text = self._reply_stopper.feed(text, last)
            last = last or self.stop is not None
        self._cut_off = cut_off and self.stop is None
        if self.may_think:
            self._uncounted.append(self._length)
        self._length += len(text)

        reasoning = ""
        rest = self._read_start(text, last)
        if rest is not None and self.thinking:
            reasoning, rest = self._read_thought(rest, last)
        if rest is None:
            return Parsed(reasoning)
        if self._unwrapper:
            rest = self._unwrapper.feed(rest, last)
        later_reasoning, answer, calls = self._read_answer(rest, last, may_stop)
        self.is_plain = self._has_become_plain()
        return Parsed(reasoning + later_reasoning, answer, calls)

    def _has_become_plain(self) -> bool:
        if self._channels or (self._unwrapper and not self._unwrapper.is_idle):
            return False
        return not (self._looks_for_marks or self.may_think or self._trimmer.after_mark)

    def _read_start(self, text: str, last: bool) -> str | None:
        """Holds text back, and returns None, until it is clear whether a thought comes first."""
        if self._start is None:
            return text
        text = self._start + text
        self._start = None
        thought = self._expected.reasoning_format.thought_in(text)
        if thought is not None:
            self.thinking = True
            self._trimmer.mark()
            if self._channels:
                self._channels.feed(self._expected.reasoning_format.opening, ends=False)
            return thought
        if self._expected.reasoning_format.may_yet_open(text) and not last:
            self._start = text
            return None
        return text

    def _read_thought(self, text: str, last: bool) -> tuple[str, str | None]:
        """The new reasoning and, once the thought has ended, the text that follows it."""
        thought, rest = self._thought.feed(text, last, self._cut_off)
        if self._channels:
            thought = self._channels.feed(thought, ends=last or rest is not None)[0]
        if rest is None and last:
            self.thought_tokens += len(self._uncounted)
            return self._trimmer.feed(thought, mark_may_follow=False), None
        reasoning = self._trimmer.feed(thought, mark_may_follow=True)
        if rest is None:
            self._count_thought_tokens(self._length - self._thought.undecided)
            return reasoning, None
        self._count_thought_tokens(self._length - len(rest))
        self.thinking = False
        self._trimmer.mark()
        if self._thought.ended_by_call:
            self.call_after_thought = rest
        elif answer_marks := self._expected.reasoning_format.answer_marks:
            self._unwrapper = Unwrapper(*answer_marks)
        return reasoning, rest

    def _count_thought_tokens(self, thought_length: int) -> None:
        while self._uncounted and self._uncounted[0] < thought_length:
            self._uncounted.popleft()
            self.thought_tokens += 1

    def _read_answer(self, text: str, last: bool, may_stop: bool) -> Parsed:
        items = self._calls.feed(text, last, cut_off=self._cut_off) if self._calls else [text]
        reasoning = answer = ""
        calls = []
        if self._channels:
            reasoning, items = self._channels.sort(items, last)
        for number, item in enumerate(items, 1):
            ends_reply = last and number == len(items)  # the last item is always text
            if isinstance(item, str):
                mark_may_follow = self._calls is not None and not ends_reply
                shown = self._trimmer.feed(item, mark_may_follow=mark_may_follow)
                answer += self._answer_stopper.feed(shown, ends_reply) if may_stop else shown
                if self._answer_stopper.found:
                    break
            else:
                self._trimmer.mark()
                self.call_count += 1
                if self.call_count == 1 or self._allows_parallel_calls:
                    calls.append(item)
        return Parsed(reasoning, answer, tuple(calls))


def _channels_of(expected: Expectation, params: SamplingParams) -> Channels | None:
    if not (expected.may_think and expected.reasoning_format.label):
        return None
    strays = {}
    if params.skip_special_tokens is not False:
        strays = {
            mark: TOKEN_MARKS[mark] for mark in expected.call_format.marks & TOKEN_MARKS.keys()
        }
    return Channels(expected.reasoning_format, strays, in_thought=expected.thinking)


def _holds_mark(stop: str, expected: Expectation) -> bool:
    marks = set()
    if expected.thinking or expected.may_think:
        marks |= expected.reasoning_format.marks
    if expected.tools:
        marks |= {expected.call_format.opening, expected.call_format.closing} - {""}
    return any(mark in stop for mark in marks)
