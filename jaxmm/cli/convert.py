"""`jaxmm convert`: a checkpoint in jaxmm's own layout."""

from pathlib import Path
from typing import Annotated

import typer

from jaxmm.cli.options import ModelArgument
from jaxmm.config import Settings


def convert(
    model: ModelArgument,
    out: Annotated[Path, typer.Argument(help="A new or an empty folder.")],
) -> None:
    """Write an Orbax checkpoint that every command takes as MODEL, on any number of devices."""
    from jaxmm.compat import keep_to_the_cpu
    from jaxmm.progress import console
    from jaxmm.runtime.checkpoint import open_weights
    from jaxmm.runtime.converted import check_destination, write_converted
    from jaxmm.runtime.planner import open_model

    keep_to_the_cpu()
    check_destination(out)
    blueprint = open_model(model, Settings())
    blueprint.folder.fetch_tokenizer()
    write_converted(blueprint, open_weights(blueprint), out)
    console.print(f"Wrote {out}.", soft_wrap=True)
