"""Where a prompt's media go. No text that a caller types can forge such a place."""

import re
import secrets
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from jaxmm.errors import RequestError
from jaxmm.media.parts import IMAGE
from jaxmm.media.processors import Processors


class Markup(NamedTuple):
    """The text that replaces one placeholder."""

    kind: str
    text: str


class Placeholders:
    """Finds the processors' placeholders. A model that takes only text has none."""

    def __init__(self, processors: Processors) -> None:
        self._processors = by_kind = processors.by_kind
        self._kinds = {processor.placeholder: kind for kind, processor in by_kind.items()}
        self._pattern = re.compile(f"({'|'.join(map(re.escape, self._kinds)) or '(?!)'})")
        self.reserved = set()
        for processor in by_kind.values():
            self.reserved.add(processor.token)
            if processor.token not in processor.placeholder:
                self.reserved.add(processor.placeholder)
        # It breaks up each of those that a caller typed, and is removed again for tokenising.
        self.escape_mark = secrets.token_hex(16)

    def escape(self, text: str, marks: Collection[str] = ()) -> str:
        """Typed text, in which nothing is then taken for the place of media, or for a mark."""
        for token in (*self.reserved, *marks):
            text = text.replace(token, token[0] + self.escape_mark + token[1:])
            # The message's next part could complete a token that this part begins.
            stripped = text.rstrip()
            if stripped.endswith(_beginnings(token)):
                text = stripped + self.escape_mark + text[len(stripped) :]
        return text

    def raw_kinds(self, text: str, given: Sequence[str]) -> list[str]:
        """The kinds of a raw prompt's media, in the order in which its text marks their places."""
        placed = [str(place.lastgroup) for place in self._raw_places(given).finditer(text)]
        for kind in dict.fromkeys(given):
            if placed.count(kind) != given.count(kind):
                raise RequestError(
                    f"The prompt has {placed.count(kind)} places for {given.count(kind)} {kind}s. "
                    f"Mark each with {self._processors[kind].placeholder}."
                )
        return placed

    def normalize_raw(self, text: str, given: Sequence[str]) -> str:
        """A raw prompt with the usual placeholder at each place, and all other text escaped."""
        pieces = []
        end = 0
        for place in self._raw_places(given).finditer(text):
            placeholder = self._processors[str(place.lastgroup)].placeholder
            pieces += [self.escape(text[end : place.start()]), placeholder]
            end = place.end()
        return "".join([*pieces, self.escape(text[end:])])

    def _raw_places(self, kinds: Sequence[str]) -> re.Pattern[str]:
        """Finds the places of these kinds, each as a group of its name."""
        groups = []
        for kind in sorted(set(kinds)):
            processor = self._processors[kind]
            groups.append(
                f"(?P<{kind}>{processor.raw_placeholder or re.escape(processor.placeholder)})"
            )
        return re.compile("|".join(groups) or "(?!)")

    def split(self, text: str, markups: Sequence[Markup]) -> list[str]:
        """The stretches of a prompt's text before, between and after its media."""
        pieces = self._pattern.split(text)
        placed = [self._kinds[placeholder] for placeholder in pieces[1::2]]
        given = [markup.kind for markup in markups]
        if placed == given:
            return pieces[::2]
        for kind in self._kinds.values():
            if placed.count(kind) != given.count(kind):
                noun = "images" if kind == IMAGE else f"{kind} parts"
                raise RequestError(
                    f"The model's chat template placed {placed.count(kind)} of the "
                    f"{given.count(kind)} {noun}. It may not take {noun} in messages of that role."
                )
        raise RequestError("The model's chat template changed the order of the media.")


@cache
def _beginnings(token: str) -> tuple[str, ...]:
    return tuple(token[:end] for end in range(1, len(token)))
