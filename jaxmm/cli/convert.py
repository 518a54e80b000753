"""`jaxmm convert`: a checkpoint in jaxmm's own layout."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxmm.cli.options import ModelArgument, with_engine_flags
from jaxmm.common.progress import console
from jaxmm.options.settings import Settings


@partial(with_engine_flags, only=("quantization", "adapter", "revision", "hf_overrides"))
def convert(
    model: ModelArgument,
    out: Annotated[Path, typer.Argument(help="A new or an empty folder.")],
    *,
    settings: dict[str, Any],
) -> None:
    """Write an Orbax checkpoint that every command takes as MODEL, on any number of devices."""
    from jaxmm.compat import keep_to_the_cpu
    from jaxmm.engine.setup import open_model
    from jaxmm.loading.checkpoint import OwnHeadError, open_weights, untied
    from jaxmm.loading.converted import check_destination, write_converted

    keep_to_the_cpu()
    check_destination(out)
    blueprint = open_model(model, Settings(**settings))
    blueprint.folder.fetch_tokenizer()
    try:
        weights = open_weights(blueprint)
    except OwnHeadError:  # which only the download has shown
        blueprint = untied(blueprint)
        weights = open_weights(blueprint)
    write_converted(blueprint, weights, out)
    console.print(f"Wrote {out}.", soft_wrap=True)
