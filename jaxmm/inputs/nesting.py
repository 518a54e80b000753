"""Walks nested JSON values without recursion, so that their depth can be checked first."""

from collections.abc import Iterator, Mapping
from typing import Any


def levels(value: Any) -> Iterator[list[Any]]:
    """The objects and arrays at each depth in turn."""
    items = [value]
    while level := [item for item in items if isinstance(item, Mapping | list | tuple)]:
        yield level
        items = [
            item
            for each in level
            for item in (each.values() if isinstance(each, Mapping) else each)
        ]
