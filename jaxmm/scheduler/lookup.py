"""Drafts by n-gram: what followed when a request's last few tokens came up before."""

from weakref import WeakKeyDictionary

from jaxmm.options.speculation import Speculation
from jaxmm.scheduler.request import Request


class Lookup:
    def __init__(self, speculation: Speculation) -> None:
        self._lengths = range(speculation.shortest_match, speculation.longest_match + 1)
        # Each request's tokens, one character for each, so that `str.rfind` can search them.
        self._texts: WeakKeyDictionary[Request, str] = WeakKeyDictionary()

    def __call__(self, request: Request, count: int) -> list[int]:
        """The tokens that the host has not read yet are taken to have followed the match too."""
        tokens = request.token_ids
        text = self._texts.get(request, "")
        text += "".join(map(chr, tokens[len(text) :]))
        self._texts[request] = text

        after = self._after_longest_match(text)
        if after is None:
            return []
        period = len(tokens) - after  # a match near the end is a loop, which goes round again
        first = request.computed - len(tokens)
        return [tokens[after + ahead % period] for ahead in range(first, first + count)]

    def _after_longest_match(self, text: str) -> int | None:
        """Where the latest of the longest earlier copies of the text's ending stops."""
        after = None
        for length in self._lengths:
            found = text.rfind(text[-length:], 0, after or len(text) - 1)
            if found < 0:
                break
            after = found + length
        return after
