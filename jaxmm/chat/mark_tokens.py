"""Tells a mark that is a token from the same characters in ordinary tokens, for a reply's parser.

A message's marks reach the model spelled out, so that is how the model quotes them.
"""

from collections.abc import Mapping

# Each such mark begins with "<". No token decodes to half of a surrogate pair.
_SPELLED = "\udc3c"


def marked(token: int, text: str, marks: Mapping[int, str]) -> str:
    """A token's text for the parser: with its mark if it is one, and unable to spell any."""
    mark = marks.get(token, "")
    return text.removesuffix(mark).replace("<", _SPELLED) + mark


def unmarked(text: str) -> str:
    return text.replace(_SPELLED, "<")
