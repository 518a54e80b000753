"""`jaxmm profile`: the memory plan, without the weights."""

import json
from typing import Annotated, Any

import rich
import typer

from jaxmm.cli.options import ModelArgument, with_engine_flags
from jaxmm.config import DEFAULT_MODEL


@with_engine_flags
def profile(
    model: ModelArgument = DEFAULT_MODEL,
    gpu: Annotated[
        str | None, typer.Option(help="Plan for this card, such as h100, which need not be here.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Show what a model needs, from its config alone. Exits with 1 if it does not fit."""
    from jaxmm.llm import plan
    from jaxmm.memory.report import render

    result = plan(model, gpu=gpu, **settings)
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        rich.print(render(result))
    raise typer.Exit(0 if result.fits else 1)
