"""Joins a call's streamed pieces into one result for each of its prompts."""

from dataclasses import replace
from typing import Self

from jaxmm.errors import JaxmmError
from jaxmm.intake.call import Feed
from jaxmm.reply import Reply, join


class Collector:
    """An error that leaves its `with` block carries the replies that had finished."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._pieces: list[Reply] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, JaxmmError):
            error.replies = self._finished()

    def add(self, piece: Reply) -> None:
        self._pieces.append(piece)

    def results(self) -> list[Reply | JaxmmError]:
        """Once the call has ended: each prompt's reply, or the error that was kept for it."""
        replies = enumerate(self._finished())
        return [reply or self._feed.failures[number] for number, reply in replies]

    def _finished(self) -> list[Reply | None]:
        """A prompt's reply is its first choice, and carries the others."""
        ended = {whole.index: whole for whole in join(self._pieces) if whole.finish_reason}
        replies: list[Reply | None] = []
        first_index = 0
        for count in self._feed.choices:
            indices = range(first_index, first_index + count)
            if all(index in ended for index in indices):
                first, *others = (replace(ended[i], index=i - first_index) for i in indices)
                replies.append(replace(first, others=tuple(others)))
            else:
                replies.append(None)
            first_index += count
        return replies
