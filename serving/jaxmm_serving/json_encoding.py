"""Encodes a large reply in parts, because one long call of `json.dumps` would hold the GIL."""

import json
from collections.abc import Iterator
from typing import Any

_CHUNK_BYTES = 2**18
_SCALARS_AT_ONCE = 4096
_SPLIT_DEPTH = 5  # as deep as one token's entry: choices[i].logprobs.content[j]


def encode_in_chunks(value: Any) -> Iterator[bytes]:
    """The same text as `json.dumps` gives. `JSONEncoder.iterencode` takes five times as long."""
    parts = []
    size = 0
    for part in _parts(value, 0):
        parts.append(part)
        size += len(part)
        if size >= _CHUNK_BYTES:
            yield "".join(parts).encode()
            parts = []
            size = 0
    yield "".join(parts).encode()


def _parts(value: Any, depth: int) -> Iterator[str]:
    if depth == _SPLIT_DEPTH or not value or not isinstance(value, dict | list):
        yield json.dumps(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield ", " if index else "{"
            yield f"{json.dumps(str(key))}: "
            yield from _parts(item, depth + 1)
        yield "}"
    elif isinstance(value[0], dict | list):
        for index, item in enumerate(value):
            yield ", " if index else "["
            yield from _parts(item, depth + 1)
        yield "]"
    else:
        for start in range(0, len(value), _SCALARS_AT_ONCE):
            yield ", " if start else "["
            yield json.dumps(value[start : start + _SCALARS_AT_ONCE])[1:-1]
        yield "]"
