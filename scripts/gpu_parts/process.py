"""Runs one part in a process of its own, under a time limit."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from importlib import import_module

from gpu_parts.rehearsal import trials_accept_zeros
from gpu_parts.wheels import ROOT


def run_part(name, run, seconds, variables):
    """Returns ok, failed, crashed or timed out. `variables` are defaults for its environment."""
    paths = [str(ROOT), str(ROOT / "scripts"), os.environ.get("PYTHONPATH")]
    environment = {**variables, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with run.results.log.open("a") as log:
        print(f"==== {name}, in the run of {run.results.started}", file=log, flush=True)
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, name],
            stdin=subprocess.PIPE,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
        try:
            process.communicate(pickle.dumps(run), seconds)
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any child that hangs on the card
            process.wait()
    if process.returncode:
        return "crashed"
    return "failed" if any(row["failure"] for row in run.results.rows(name)) else "ok"


def main(name):
    run = pickle.load(sys.stdin.buffer)
    with trials_accept_zeros() if run.machine.stand_in else contextlib.nullcontext():
        for finding in import_module(f"gpu_parts.{name}").check(run):
            run.results.add(name, finding)


if __name__ == "__main__":
    main(sys.argv[1])
