"""`jaxmm doctor`: what is installed, and whether each kernel works here."""

import json

import typer
from rich.console import Console

from jaxmm.cli.options import AsJson


def doctor(as_json: AsJson = False) -> None:
    """Report versions and the device, and check every kernel. Exits with 1 on any failure."""
    from jaxmm.bench.checks import check_kernels
    from jaxmm.bench.machine import Machine
    from jaxmm.tuning.child import TrialProcess

    console = Console(stderr=as_json, highlight=False, markup=False, soft_wrap=True)
    with TrialProcess() as child:
        machine = Machine.find(child)
        report = machine.to_dict()
        console.print(", ".join(f"{name} {version}" for name, version in machine.versions.items()))
        capability = f"sm_{machine.chip.capability}, {machine.chip.sms} SMs"
        how = capability if machine.gpu else "no GPU, so kernels are interpreted at tiny sizes"
        console.print(f"Device: {machine.device} ({how})")
        for problem in machine.problems:
            console.print(problem, style="red")
        for backend, why in report["unavailable"].items():
            console.print(f"{backend} is not checked: {why}.", style="yellow")
        checks = []
        for row in check_kernels(child, machine):
            checks.append(row)
            failure = row["failure"]
            verdict = f"FAILED: {failure}" if failure else f"ok, error {row['error']:.1e}"
            line = f"  {row['op']:<18} {row['variant']:<10} {row['backend']:<7} {verdict}"
            console.print(line, style="red" if failure else None)
    healthy = not machine.problems and not any(row["failure"] for row in checks)
    if as_json:
        print(json.dumps({"ok": healthy, **report, "checks": checks}, indent=2))
    raise typer.Exit(0 if healthy else 1)
