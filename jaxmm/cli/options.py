"""Gives commands the engine's settings as flags."""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from jaxmm.options.declaration import declared
from jaxmm.options.settings import Settings, flag
from jaxmm.options.spelling import keeping_flags

_MODULES = flag("lora_modules")

type Command = Callable[..., None]

ModelArgument = Annotated[str, typer.Argument(help="A hub name or a folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


class EngineCommand(TyperCommand):
    """Takes several values after --lora-modules, as `jaxmm serve` does. Typer wants a flag each."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            follows_a_module = len(words) > 1 and words[-2].replace("_", "-") == _MODULES
            words += [_MODULES, word] if follows_a_module and is_module(word) else [word]
        return super().parse_args(ctx, words)


def is_module(word: str) -> bool:
    """Whether a word after --lora-modules is one of its values, and not a path such as MODEL."""
    if word.startswith("-") or "=" not in word:
        return word.startswith("{")
    # Such a path, like runs/lr=1e-4/out.jsonl, may not exist yet, but the part with the = does.
    name, _, value = word.partition("=")
    return not os.path.exists(f"{name}={value.partition('/')[0]}")  # noqa: PTH110 (never raises)


def with_engine_flags(command: Command, only: tuple[str, ...] = ()) -> Command:
    """The command's `settings` argument gets those that were given: checked, but as written.

    Typer reads flags from a signature, so the wrapper's has them in place of `settings`. A flag of
    the command's own, such as a request's --seed, hides the setting of that name.
    """
    signature = inspect.signature(command)
    own = [parameter for name, parameter in signature.parameters.items() if name != "settings"]
    names = [name for name in only or declared(Settings) if name not in signature.parameters]
    parameters = [*own, *map(_parameter, names)]

    @wraps(command)
    def run(**given: Any) -> None:
        settings = {name: value for name in names if (value := given.pop(name)) is not None}
        Settings(**settings)  # which checks them, before the command imports or touches anything
        with keeping_flags():
            command(**given, settings=settings)

    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str) -> inspect.Parameter:
    setting = declared(Settings)[name]
    spellings = (flag(name), setting.short) if setting.short else ()
    option = typer.Option(*spellings, help=setting.help, metavar=setting.parser.metavar)
    written_as = setting.parser.written_as
    annotation = Annotated[written_as | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
