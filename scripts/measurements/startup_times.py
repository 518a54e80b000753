"""Times `jaxmm profile` and `jaxmm serve` with an empty cache, and then again.

    scripts/run python scripts/measurements/startup_times.py [MODEL TO PROFILE]
    scripts/standin python scripts/measurements/startup_times.py --serve MODEL
    scripts/run python scripts/measurements/startup_times.py --gpu all [MODEL TO PROFILE]

The third form times only the profile. The second times only a server, with dummy weights.
`--against COMMIT` times that commit's code too, in the same environment.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    compilations: int

    def __str__(self):
        return (
            f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU, "
            f"{self.peak_bytes / 1e9:.2f} GB, {self.compilations} compilations"
        )


def run(tree, arguments, cache):
    """Runs a command from the code in `tree`, until it ends or serves."""
    paths = [str(tree), str(tree / "serving"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "JAXMM_CACHE_DIR": cache,
        "JAX_LOG_COMPILES": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    started = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "jaxmm", *arguments],
        env=environment,
        text=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    lines = []
    for line in process.stderr:
        lines.append(line)
        if line.startswith("Serving at"):
            process.terminate()
            break
    seconds = time.monotonic() - started
    _, status, usage = os.wait4(process.pid, 0)  # its usage includes that of ptxas
    if status and not lines[-1].startswith("Serving at"):
        sys.exit("".join(lines[-5:]))
    compilations = sum("Finished XLA compilation" in line for line in lines)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, compilations)


def cold_and_again(tree, name, command):
    """Prints the cost of both starts, and returns that of the first."""
    with tempfile.TemporaryDirectory() as cache:
        cold = run(tree, command, cache)
        print(f"{name}, cold: {cold}", flush=True)
        print(f"{name}, again: {run(tree, command, cache)}", flush=True)
    return cold


def cold_and_again_at(commit, command):
    with tempfile.TemporaryDirectory() as tree:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        return cold_and_again(Path(tree), commit, command)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="Qwen/Qwen3-VL-8B-Instruct")
    parser.add_argument("--serve", action="store_true", help="serve MODEL with dummy weights")
    parser.add_argument("--gpu", help="profile these cards, and start no server")
    parser.add_argument("--against", metavar="COMMIT", help="time this commit too")
    arguments = parser.parse_args()
    commands = [["profile", arguments.model, "--gpu", "h100"], ["serve", "--port", "0"]]
    if arguments.gpu:
        commands = [["profile", arguments.model, "--gpu", arguments.gpu]]
    if arguments.serve:
        commands = [["serve", arguments.model, "--port", "0", "--load-format", "dummy"]]
    for command in commands:
        print("jaxmm", *command, flush=True)
        ours = cold_and_again(ROOT, "This checkout", command)
        if arguments.against:
            theirs = cold_and_again_at(arguments.against, command)
            print(f"A cold start takes {ours.cpu_seconds / theirs.cpu_seconds:.2f}x the CPU time.")


if __name__ == "__main__":
    main()
