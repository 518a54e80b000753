"""Everything that needs a card, with no network or weights, in commands of under 10 minutes.

    python scripts/gpu_check.py --out DIR
    python scripts/gpu_check.py --out DIR --parts memory timings
    python scripts/gpu_check.py --out DIR --parts speed rival

With no GPU it rehearses the same code at tiny sizes. See docs/internals/gpu.md.
"""

import argparse
import os
import signal
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # jaxmm need not be installed

from gpu_parts import wheels
from gpu_parts.budget import Cost, limit_of_the_first
from gpu_parts.process import run_part
from gpu_parts.run import Finding, Results, Run
from gpu_parts.sharing import cores

from jaxmm import JaxmmError
from jaxmm.bench.machine import Machine
from jaxmm.common.cache import DiskCache
from jaxmm.tuning.child import TrialProcess


class Part(NamedTuple):
    cost: Cost
    call_seconds: int = 45  # on a card, for one call in a child: a hang leaves time for the rest


# In the order of what we most need to learn. Each is a module in gpu_parts. They never overlap, so
# nothing else uses the card while a time is taken. docs/internals/gpu.md has the costs' source.
PARTS = {
    "kernels": Part(Cost(cpu_seconds=200, most_cores=6)),
    "answers": Part(Cost(cpu_seconds=3000, most_cores=16), call_seconds=240),  # a whole engine
    "first_start": Part(Cost(cpu_seconds=440, most_cores=2), call_seconds=90),  # as a user has it
    "memory": Part(Cost(cpu_seconds=65, most_cores=2)),
    "timings": Part(Cost(cpu_seconds=390, most_cores=1)),
    "speed": Part(Cost(cpu_seconds=270, most_cores=2)),
    "rival": Part(Cost(cpu_seconds=160, most_cores=1)),
}
DEFAULT_PARTS = ["kernels", "answers", "first_start"]
CARD_SECONDS = 570  # so that a run ends by itself within a command of 10 minutes
REHEARSAL_SECONDS = 3600
LOG_LINES_SHOWN = 12


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=DEFAULT_PARTS)
    parser.add_argument("--seconds", type=float, help=f"for the run; {CARD_SECONDS} on a card")
    parser.add_argument(
        "--only", default="", help="only kernels, answers and timings with this text"
    )
    parser.add_argument("--small", action="store_true", help="toy models, as with no GPU")
    parser.add_argument(
        "--wheels", type=Path, help="the folder that gather_wheels.py filled; or else build/wheels"
    )
    arguments = parser.parse_args()
    if arguments.wheels and not arguments.wheels.is_dir():
        parser.error(f"--wheels {arguments.wheels} is not a folder")
    if arguments.seconds is not None and not arguments.seconds > 0:
        parser.error(f"--seconds must be above 0, not {arguments.seconds:g}")
    return arguments


def find_machine(results):
    """None if there is a GPU that JAX cannot use. A rehearsal would then only waste the time."""
    try:
        with TrialProcess() as child:
            machine = Machine.find(child)
    except JaxmmError as error:
        results.add("machine", Finding("Nothing was checked.", {}, str(error)))
        return None
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    problems = " ".join(machine.problems) or None
    results.add("machine", Finding(f"{machine.device}: {versions}", machine.to_dict(), problems))
    if problems:
        return None
    if machine.caveat:
        results.say(machine.caveat)
    if why := machine.unavailable("pallas"):
        results.say(f"Pallas is left out: {why}.")
    if why := machine.unavailable("triton"):
        line = "No Triton kernel is checked, and the engines run on XLA alone."
        cure = "scripts/gather_wheels.py fetches jax-triton's wheel to take along"
        results.add("machine", Finding(line, {}, f"{why} ({cure})"))
    return machine


def run_parts(names, run, deadline):
    """Time that a part leaves unused goes to those after it."""
    for index, name in enumerate(names):
        started = time.monotonic()
        costs = [PARTS[each].cost for each in names[index:]]
        limit = limit_of_the_first(costs, max(0, deadline - started), cores())
        run.results.say(f"\n{name}, within {limit:.0f} s")
        # Trials take minutes of a start, so only first_start turns them on.
        variables = {"JAXMM_TRIALS": "off", "HF_HUB_OFFLINE": "1"}
        call_seconds = limit if run.machine.caveat else PARTS[name].call_seconds
        variables["JAXMM_TRIAL_SECONDS"] = str(call_seconds)

        cpu_before = childrens_cpu_seconds()
        status = run_part(name, run, limit, variables)
        if status in ("crashed", "timed out"):
            last = run.results.log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
            run.results.say("\n".join(f"  | {line:.200}" for line in last))
        failure = None if status == "ok" else f"see {run.results.log.name} and the lines above"
        if status == "ok" and run.machine.stand_in:
            status = "rehearsed"
        seconds = round(time.monotonic() - started, 1)
        cpu_seconds = round(childrens_cpu_seconds() - cpu_before, 1)
        figures = {"name": name, "status": status, "seconds": seconds, "cpu_seconds": cpu_seconds}
        line = f"{name}: {status} after {seconds} s, with {cpu_seconds} s of CPU time"
        run.results.add("summary", Finding(line, figures, failure))


def childrens_cpu_seconds():
    """Of the processes that have ended, with their own children."""
    times = os.times()
    return times.children_user + times.children_system


def main():
    started = time.monotonic()
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # which also ends the running part
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = Results(arguments.out.resolve(), datetime.now(UTC).isoformat())
    unpack_into = DiskCache("gpu-check").folder.resolve()
    for wheel in wheels.use_carried(arguments.wheels or wheels.DEFAULT_FOLDER, unpack_into):
        results.say(f"Using {wheel.name}.")

    machine = find_machine(results)
    if machine is None:
        return 1
    run = Run(results, machine, small=arguments.small or not machine.gpu, only=arguments.only)
    seconds = arguments.seconds or (REHEARSAL_SECONDS if machine.caveat else CARD_SECONDS)
    run_parts([name for name in PARTS if name in arguments.parts], run, started + seconds)

    summary = results.rows("summary")
    results.say("\n" + ", ".join(f"{row['name']}: {row['status']}" for row in summary))
    if machine.caveat:
        results.say(machine.caveat)
    if machine.unavailable("triton"):
        results.say(f"The run is incomplete, as {machine.unavailable('triton')}.")
    return 1 if any(row["failure"] for row in results.rows("machine") + summary) else 0


if __name__ == "__main__":
    sys.exit(main())
