"""An option is a field of a frozen dataclass. Flags, request bodies and records derive from it."""

from collections.abc import Callable, Mapping
from dataclasses import field, fields
from functools import cache
from typing import Any, NamedTuple

from jaxmm.options.parsers import Parser


class Option(NamedTuple):
    help: str
    parser: Parser
    default: Any = None
    short: str | None = None  # another spelling of a setting's flag, like -tp
    # With another value of the setting, a batch's new answers would not belong beside its old.
    shapes_answers: bool = False
    is_path: bool = False  # the setting may name a file or a folder
    in_bodies: bool = True  # OpenAI's and Anthropic's routes take a request's option as it is


def option(help: str, parser: Parser, **traits: Any) -> Any:
    """Declares a field. `traits` are the other fields of `Option`."""
    declaration = Option(help, parser, **traits)
    return field(default=declaration.default, metadata={"option": declaration})


@cache
def declared(owner: type) -> Mapping[str, Option]:
    """The options of `Settings`, `SamplingParams` or `PromptOptions`, by name."""
    return {each.name: each.metadata["option"] for each in fields(owner)}


def parse_fields(options: object, spell: Callable[[str], str] = str) -> None:
    """Gives each field of a new object what its parser reads. Errors `spell` the field's name."""
    owner: type = type(options)
    for name, declaration in declared(owner).items():
        value = getattr(options, name)
        if value is not None:
            object.__setattr__(options, name, declaration.parser.read(spell(name), value))
