"""The `jaxmm` command. Each subcommand imports JAX only when it runs, so that help is quick."""

import sys

import typer

from jaxmm.cli.bench import bench
from jaxmm.cli.doctor import doctor
from jaxmm.cli.generate import generate
from jaxmm.cli.profile import profile
from jaxmm.cli.serve import serve
from jaxmm.errors import EngineError, JaxmmError, KernelError, PlanError

app = typer.Typer(
    help="Vision-language models on JAX, with memory planned exactly before they serve.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (generate, profile, serve, doctor):
    app.command()(command)
app.add_typer(bench, name="bench")


def main() -> None:
    """Exits with 1 if the model does not fit or the engine fails, and 2 for a wrong call."""
    try:
        app(prog_name="jaxmm")
    except JaxmmError as error:
        print(f"jaxmm: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, PlanError | KernelError | EngineError) else 2)
