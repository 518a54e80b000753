"""The `jaxmm` command. Each subcommand imports JAX only when it runs, so that help is quick."""

import os
import signal
import sys
import threading
from typing import Annotated

import typer

from jaxmm import __version__
from jaxmm.cli.batch import batch
from jaxmm.cli.bench import bench
from jaxmm.cli.convert import convert
from jaxmm.cli.doctor import doctor
from jaxmm.cli.generate import generate
from jaxmm.cli.options import EngineCommand
from jaxmm.cli.profile import profile
from jaxmm.cli.serve import serve
from jaxmm.cli.vllm_line import ServeCommand
from jaxmm.errors import (
    DeviceFaultError,
    EngineError,
    JaxmmError,
    KernelError,
    PlanError,
    PoolTooLargeError,
)
from jaxmm.options.settings import flag

_MAX_RESTARTS = 3

app = typer.Typer(
    help="Vision-language models on JAX, with memory planned exactly before they serve.",
    add_completion=False,
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's tables cut long flags short in a narrow terminal
)
for command in (generate, profile, serve, batch, convert, doctor):
    app.command(cls=ServeCommand if command is serve else EngineCommand)(command)
app.add_typer(bench, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"jaxmm {__version__}")
        raise typer.Exit


@app.callback()
def _own_flags(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Declares the flags that come before a subcommand."""


def main() -> None:
    """Exits with 1 if the model does not fit or the engine fails, and 2 for a wrong call."""
    sys.unraisablehook = _repeat_a_lost_interrupt
    try:
        try:
            app(prog_name="jaxmm")
        finally:
            sys.stdout.flush()
    except OSError as error:  # such as a full disk, where nothing nearer has named it
        place = f": {error.filename}" if error.filename else ""
        print(f"jaxmm: {error.strerror or error}{place}.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try to flush it again
        sys.exit(1)
    except JaxmmError as error:
        print(f"jaxmm: {error}", file=sys.stderr)
        if isinstance(error, PoolTooLargeError):
            _restart(error.settings, error.variables)
        if isinstance(error, DeviceFaultError):
            _restart({}, {})
        sys.exit(1 if isinstance(error, PlanError | KernelError | EngineError) else 2)


def _repeat_a_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that lands in a finaliser, or in JAX's garbage collection callback."""
    if lost.exc_type is KeyboardInterrupt:
        # Sent at once, it would land in this hook and be dropped again.
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    else:
        sys.__unraisablehook__(lost)


def _restart(settings: dict[str, str], variables: dict[str, str]) -> None:
    """Runs this command again in this process's place, unless that has been tried too often."""
    count = int(os.environ.get("JAXMM_RESTARTS", 0)) + 1
    if count > _MAX_RESTARTS:
        return
    print(
        f"jaxmm: Starting again ({count} of {_MAX_RESTARTS}).",
        file=sys.stderr,
        flush=True,
    )
    flags = [f"{flag(name)}={value}" for name, value in settings.items()]
    command = [sys.executable, *sys.orig_argv[1:]]
    end = command.index("--") if "--" in command else len(command)
    command = [*command[:end], *flags, *command[end:]]  # of a repeated flag, the last wins
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the driver frees memory as its files close
    environment = {**os.environ, **variables, "JAXMM_RESTARTS": str(count)}
    os.execve(command[0], command, environment)
