"""Joins a call's streamed pieces into one result for each of its prompts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from uuid import uuid4

from jaxmm.common.progress import console, progress
from jaxmm.errors import JaxmmError
from jaxmm.intake.call import Call
from jaxmm.options.spelling import name_keywords
from jaxmm.reply import Reply, join

_LONG_LIST = 4  # of conversations, from which a terminal shows a bar


class Collector:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._pieces: list[Reply] = []
        self._error: JaxmmError | None = None  # which ended the whole call

    @contextmanager
    def collecting(self, *, shows_bar: bool) -> Iterator[Callable[[Reply], None]]:
        """Yields what takes each piece. An error leaves with the replies that had finished."""

        def add(piece: Reply) -> None:
            self._pieces.append(piece)
            if piece.finish_reason:
                advance(1)

        try:
            with _bar(self._call.choices, shows_bar) as advance:
                yield add
        except JaxmmError as error:
            error.replies = self._finished()
            if not self._call.options.return_exceptions:
                raise
            self._error = error

    def result(self) -> Any:
        """Once the call has ended: its prompt's reply or error, or a list of those."""
        for error in self._call.failures.values():
            name_keywords(error)
        results = [
            reply or self._call.failures.get(number, self._error)
            for number, reply in enumerate(self._finished())
        ]
        return results if self._call.options.is_list else results[0]

    def _finished(self) -> list[Reply | None]:
        """A prompt's reply is its first choice, and carries the others."""
        ended = {whole.index: whole for whole in join(self._pieces) if whole.finish_reason}
        replies: list[Reply | None] = []
        first_index = 0
        for count in self._call.choices:
            indices = range(first_index, first_index + count)
            if all(index in ended for index in indices):
                first, *others = (replace(ended[i], index=i - first_index) for i in indices)
                replies.append(replace(first, others=tuple(others), request_id=uuid4().hex))
            else:
                replies.append(None)
            first_index += count
        return replies


def _bar(choices: list[int], is_wanted: bool) -> AbstractContextManager[Callable[[int], None]]:
    if is_wanted and console.is_terminal and len(choices) >= _LONG_LIST:
        return progress(f"Answering {len(choices):,} prompts", sum(choices))
    return nullcontext(lambda _: None)
