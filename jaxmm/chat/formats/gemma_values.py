"""Reads the arguments of a Gemma 4 call. JSON is read too, since a model or a grammar uses it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxmm.chat.formats.calls import UnfinishedCallError, after_space, read_json
from jaxmm.chat.formats.gemma_marks import QUOTE
from jaxmm.chat.formats.xml_schemas import Schema, read_value, types_of

# A key may hold colons if a string follows it, as in xml:lang:<|"|>en<|"|>.
_KEY = re.compile(rf"[^,{{}}<]+(?=:{re.escape(QUOTE)})|[^,{{}}<:]+")
_KEYWORD = re.compile(r"[^,()<:=]+")
_QUOTES = (QUOTE, '"', "'")
_SINGLE_QUOTED = re.compile(r"'([^'\\]*)'")
_WORD = re.compile(r"[^,{}\[\]()<\"]+")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_NULLS = ("null", "None")  # the template writes the second
_TRUTHS = {"true": True, "false": False, "True": True, "False": False}
_NOT_STRINGS = {"integer", "number", "boolean", "array", "object", "null"}


def read_arguments(
    text: str, start: int, schemas: Mapping[str, Schema]
) -> tuple[dict[str, Any], int]:
    """The arguments in the braces or parentheses at `start`, and where those end.

    It raises `UnfinishedCallError` if the text ends in a string, or else ValueError.
    """
    reader = _Reader(text, start)
    if reader.take("("):
        return reader.members(")", schemas), reader.place
    if reader.take("{"):
        return reader.members("}", schemas), reader.place
    raise ValueError("The call has no arguments.")


class _Reader:
    def __init__(self, text: str, place: int) -> None:
        self._text = text
        self.place = place

    def take(self, sign: str) -> bool:
        """Steps over the sign, if it comes next."""
        is_next = self._is_next(sign)
        if is_next:
            self.place += len(sign)
        return is_next

    def members(self, closing: str, schemas: Mapping[str, Schema]) -> dict[str, Any]:
        """Between parentheses a model may write key=value."""
        is_python = closing == ")"
        members = {}
        for _ in self._items(closing):
            is_quoted = self._is_next(_QUOTES)
            key = self._string() if is_quoted else self._match(_KEYWORD if is_python else _KEY)
            if not (self.take(":") or (is_python and self.take("="))):
                raise ValueError("A key has no value.")
            members[key] = self._typed_value(schemas[key]) if key in schemas else self._value()
        return members

    def _items(self, closing: str) -> Iterator[None]:
        """Stops at the start of each item, up to the closing bracket."""
        while not self.take(closing):
            yield
            if not (self.take(",") or self._is_next(closing)):
                raise ValueError("Neither a comma nor a closing bracket follows a value.")

    def _typed_value(self, schema: Schema) -> Any:
        """A model may quote a number, or leave the quotes off a string that looks like one."""
        types = types_of(schema)
        start = self.place
        value = self._value()
        if isinstance(value, str) and types <= _NOT_STRINGS:
            return read_value(value, schema)
        if isinstance(value, int | float) and types - {"null"} == {"string"}:
            return self._text[start : self.place].strip()
        return value

    def _value(self) -> Any:
        if self._is_next(_QUOTES):
            return self._string()
        if self.take("{"):
            return self.members("}", {})
        if self.take("["):
            return [self._value() for _ in self._items("]")]
        word = self._match(_WORD)
        if word in _NULLS:
            return None
        return json.loads(word) if _NUMBER.fullmatch(word) else _TRUTHS.get(word, word)

    def _string(self) -> str:
        if self.take(QUOTE):
            start = self.place
            end = self._text.find(QUOTE, start)
            if end < 0:
                raise UnfinishedCallError
            self.place = end + len(QUOTE)
            return self._text[start:end]
        if self._is_next("'"):
            return self._match(_SINGLE_QUOTED)[1:-1]
        value, self.place = read_json(self._text, self.place)
        return value

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self.place)
        if not found:
            raise ValueError("A key or a value is missing.")
        self.place = found.end()
        return found[0].rstrip()

    def _is_next(self, signs: str | tuple[str, ...]) -> bool:
        self.place = after_space(self._text, self.place)
        return self._text.startswith(signs, self.place)
