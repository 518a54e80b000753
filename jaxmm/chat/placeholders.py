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
        self._images = processors.image
        by_kind = processors.by_kind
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

    def normalize_raw(self, text: str, images: int) -> str:
        """A raw prompt with the usual placeholder for each image, and all other text escaped."""
        if self._images is None or not images:
            return self.escape(text)
        placeholder = self._images.placeholder
        stretches = re.split(self._images.raw_placeholder or re.escape(placeholder), text)
        places = len(stretches) - 1
        if places != images:
            raise RequestError(
                f"The prompt has {places} places for {images} images. Mark each with {placeholder}."
            )
        return placeholder.join(self.escape(stretch) for stretch in stretches)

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
