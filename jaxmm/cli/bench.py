"""`jaxmm bench`: measurements to repeat on your own hardware."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console

from jaxmm.cli import bench_load, bench_step
from jaxmm.cli.options import AsJson, EngineCommand
from jaxmm.errors import KernelError

bench = typer.Typer(
    help="Measure speed on this machine, or model it for a card.", no_args_is_help=True
)
bench.command(cls=EngineCommand)(bench_load.throughput)
bench.command()(bench_load.serve)
bench.command(cls=EngineCommand)(bench_step.step)


@bench.command()
def kernels(
    only: Annotated[str, typer.Option(help="Only operations and shapes with this text.")] = "",
    all_tiles: Annotated[bool, typer.Option("--all-tiles", help="Not only the defaults.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time each kernel at real shapes, beside XLA, cuDNN, PyTorch, vLLM and the card's limits."""
    from jaxmm.bench.kernels import time_kernels
    from jaxmm.bench.lines import timing_line
    from jaxmm.bench.machine import Machine
    from jaxmm.bench.published import CREDIT
    from jaxmm.isolation.children import ChildError
    from jaxmm.tuning.child import TrialProcess

    console = Console(stderr=as_json, highlight=False, markup=False, soft_wrap=True)
    rows: list[dict[str, Any]] = []
    with TrialProcess() as child:
        machine = Machine.find(child)
        console.print(machine.caveat or f"{machine.device}, bfloat16", style="bold")
        heading = None
        try:
            for row in time_kernels(child, machine, only=only, all_tiles=all_tiles):
                title = f"{row['op']} {row['shape']}"
                if title != heading:
                    console.print(title, style="bold")
                    heading = title
                console.print(timing_line(row), style="red" if "failure" in row else None)
                rows.append(row)
        except ChildError as error:
            raise KernelError(f"The device's limits could not be measured: {error}.") from None
    if any("vllm_seconds" in row for row in rows):
        console.print(CREDIT)
    if as_json:
        print(json.dumps({**machine.to_dict(), "timings": rows}, indent=2))
    ours = [row for row in rows if "tiles" in row]  # a rival's failure is no fault of jaxmm's
    raise typer.Exit(1 if any("failure" in row for row in ours) else 0)
