"""The results as a table for a spreadsheet: a row for each, and a column for each field."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from natsort import natsort_keygen

from jaxmm.batch.results import CUT_OFF, LOOPED, Record, Results, fault_of, text_of


class Number(str):
    """A number, as the model wrote it. A float would round 12.50 and long ones."""


type Cell = str | Number | bool | None
type _Column = tuple[str, ...] | str  # the path of a field, or one of the three names below

_ID = "custom_id"
_ANSWER = "answer"  # the whole of one that has no fields
_ERROR = "error"
_UNFINISHED = {CUT_OFF: "The answer was cut off.", LOOPED: "The answer looped."}


class Table:
    """It reads the results one at a time, once for its columns and again for its rows."""

    def __init__(self, results: Results, schema: Mapping[str, Any] | None) -> None:
        self._results = results
        self._has_fields = schema is not None
        columns: dict[_Column, None] = dict.fromkeys([_ID, *_declared(schema or {})])
        for row in self._contents():
            columns |= dict.fromkeys(row)
        columns.pop(_ERROR, None)
        self._columns = [*columns, _ERROR]
        self.names = _names(self._columns)

    def rows(self) -> Iterator[list[Cell]]:
        for row in self._contents():
            yield [row.get(column) for column in self._columns]

    def _contents(self) -> Iterator[dict[_Column, Cell]]:
        for record in self._results.records(natsort_keygen()):  # page 2 before page 10
            custom_id = _cell(_parsed(json.dumps(record["custom_id"])))
            yield {_ID: custom_id, **_content(record, has_fields=self._has_fields)}


def _content(record: Record, *, has_fields: bool) -> dict[_Column, Cell]:
    if record["error"]:
        return {_ERROR: record["error"]["message"]}
    text = text_of(record)
    fault = fault_of(record)
    cut: dict[_Column, Cell] = {_ERROR: _UNFINISHED[fault]} if fault else {}
    if not has_fields:
        return {_ANSWER: text, **cut}
    try:
        value = _parsed(text)
        return dict(_flattened(value)) if isinstance(value, dict) else {_ANSWER: _cell(value)}
    except ValueError:
        return {_ANSWER: text, **(cut or {_ERROR: "The answer is not JSON."})}
    except KeyError as key:
        return {_ANSWER: text, _ERROR: f"The answer has the field {key} twice."}
    except RecursionError:
        return {_ANSWER: text, _ERROR: "The answer is nested too deep."}


def _parsed(text: str) -> Any:
    def with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise KeyError(key)
        return dict(pairs)

    numbers: dict[str, Any] = {"parse_int": Number, "parse_float": Number}
    return json.loads(text, object_pairs_hook=with_unique_keys, **numbers)


def _cell(value: Any) -> Cell:
    return value if isinstance(value, str | bool | None) else _as_json(value)


def _as_json(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        fields = (f"{_as_json(key)}: {_as_json(inner)}" for key, inner in value.items())
        return f"{{{', '.join(fields)}}}"
    return str(value) if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)


def _flattened(
    fields: dict[str, Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[_Column, Cell]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, (*path, name))
        elif value is not None:
            yield _column((*path, name)), _cell(value)


def _declared(schema: Any, path: tuple[str, ...] = ()) -> Iterator[_Column]:
    """The columns that a schema names, in its order. Answers may add more."""
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    if isinstance(properties, Mapping):
        for name, inner in properties.items():
            yield from _declared(inner, (*path, name))
    elif path:
        yield _column(path)


def _column(path: tuple[str, ...]) -> _Column:
    """A row has fields or a whole answer, so a field of that name can share its column."""
    return _ANSWER if path == (_ANSWER,) else path


def _names(columns: list[_Column]) -> list[str]:
    """Like `address.city`. Where two would be alike, the keys that make them so are in quotes."""

    def plain(column: _Column) -> str:
        if isinstance(column, str):
            return column
        name = ".".join(column)
        return f"{_ANSWER}.{name}" if name in (_ID, _ERROR) else name

    def quoted(column: _Column) -> str:
        return ".".join(_as_json(key) if "." in key or len(column) == 1 else key for key in column)

    counts = Counter(map(plain, columns))
    return [plain(each) if counts[plain(each)] == 1 else quoted(each) for each in columns]
