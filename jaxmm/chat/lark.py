"""Pieces of grammars, as text in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from jaxmm.chat.nesting import levels
from jaxmm.errors import RequestError
from jaxmm.isolation.children import shortage_as_overload

MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_NODES = 5000
_MAX_CHAIN = 2000  # a schema's depth times its distinct references
# With free white space a model can write it for ever. These are also the chat templates' spacings.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Marks(NamedTuple):
    """No text in a grammar matches a mark that is a token, so its id must stand there."""

    token_id: Callable[[str], int | None]

    def is_token(self, mark: str) -> bool:
        return self.token_id(mark) is not None

    def rule(self, mark: str) -> str:
        return f"<[{self.token_id(mark)}]>" if self.is_token(mark) else literal(mark)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def regex(pattern: str, ascii_classes: str = "d") -> str:
    """Matches a whole text. Of `\\d`, `\\w` and `\\s`, those in `ascii_classes` are only ASCII."""
    return f"/{import_llguidance().regex_to_lark(pattern, use_ascii=ascii_classes)}/"


def json_value(schema: Any) -> str:
    """Matches the JSON that keeps to a schema."""
    if not isinstance(schema, Mapping):
        raise RequestError("A JSON schema must be an object.")
    check_schema_size(schema)
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING}, allow_nan=False)


def check_schema_size(schema: Mapping[str, Any]) -> None:
    """Refuses at once the shapes that are known to overflow llguidance's stack."""
    nodes = 0
    references = set()
    for depth, level in enumerate(levels(schema), 1):
        references |= {str(node.get("$ref")) for node in level if isinstance(node, Mapping)}
        nodes += len(level)
        if (
            depth > MAX_SCHEMA_DEPTH
            or nodes > MAX_SCHEMA_NODES
            or depth * len(references) > _MAX_CHAIN
        ):
            raise RequestError(
                f"A JSON schema may nest {MAX_SCHEMA_DEPTH} deep and hold {MAX_SCHEMA_NODES:,} "
                f"objects and arrays, and its depth times its $refs may reach {_MAX_CHAIN:,}."
            )


def import_llguidance() -> ModuleType:
    """Only a request with a grammar needs the package."""
    try:
        with shortage_as_overload():
            import llguidance
    except ModuleNotFoundError:
        raise RequestError(
            "Structured output and enforced tool calls need the package llguidance, which is not "
            "installed."
        ) from None
    return llguidance
