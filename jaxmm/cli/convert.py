"""`jaxmm convert`: a checkpoint in jaxmm's own layout."""

from pathlib import Path
from typing import Annotated

import typer

from jaxmm.cli.options import ModelArgument, from_json, help_for
from jaxmm.options.settings import Settings


def convert(
    model: ModelArgument,
    out: Annotated[Path, typer.Argument(help="A new or an empty folder.")],
    quantization: Annotated[
        str | None, typer.Option("--quantization", "-q", help="fp8 or int4: quantise the decoder.")
    ] = None,
    adapter: Annotated[str | None, typer.Option(help=help_for("adapter"))] = None,
    revision: Annotated[str | None, typer.Option(help=help_for("revision"))] = None,
    hf_overrides: Annotated[str | None, typer.Option(help=help_for("hf_overrides"))] = None,
) -> None:
    """Write an Orbax checkpoint that every command takes as MODEL, on any number of devices."""
    from jaxmm.common.progress import console
    from jaxmm.compat import keep_to_the_cpu
    from jaxmm.engine.setup import open_model
    from jaxmm.loading.checkpoint import OwnHeadError, open_weights, untied
    from jaxmm.loading.converted import check_destination, write_converted

    keep_to_the_cpu()
    check_destination(out)
    overrides = from_json("hf_overrides", hf_overrides)
    settings = Settings(
        quantization=quantization, adapter=adapter, revision=revision, hf_overrides=overrides
    )
    blueprint = open_model(model, settings)
    blueprint.folder.fetch_tokenizer()
    try:
        weights = open_weights(blueprint)
    except OwnHeadError:  # which only the download has shown
        blueprint = untied(blueprint)
        weights = open_weights(blueprint)
    write_converted(blueprint, weights, out)
    console.print(f"Wrote {out}.", soft_wrap=True)
