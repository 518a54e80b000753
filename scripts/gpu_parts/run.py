"""One run of gpu_check.py: what its parts are told, and the three files that they add to."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jaxmm.bench.machine import Machine
from jaxmm.common.cache import DiskCache


class Finding(NamedTuple):
    line: str  # for a reader
    figures: dict  # for a program
    failure: str | None = None  # any failure fails its part, and so the run


@dataclass(frozen=True)
class Results:
    """Files are only ever appended to, so a part that is killed loses nothing that it found."""

    folder: Path
    started: str  # tells this run's rows from those of others in the same folder

    @property
    def log(self):
        return self.folder / "log.txt"

    def say(self, text):
        print(text, flush=True)
        with (self.folder / "report.txt").open("a") as report:
            print(text, file=report)

    def add(self, part, finding):
        row = {"run": self.started, "part": part, **finding.figures, "failure": finding.failure}
        with (self.folder / "results.jsonl").open("a") as rows:
            print(json.dumps(row), file=rows)
        self.say(f"{finding.line}  FAILED: {finding.failure}" if finding.failure else finding.line)

    def rows(self, part):
        """Those that a part has added in this run."""
        rows = map(json.loads, (self.folder / "results.jsonl").read_text().splitlines())
        return [row for row in rows if row["run"] == self.started and row["part"] == part]


@dataclass(frozen=True)
class Run:
    results: Results
    machine: Machine
    small: bool  # toy models and loads, in place of real sizes
    only: str  # text that the title of a kernel, an answer or a timing must hold

    @property
    def kernels(self):
        """The engine's --kernels. Every other setting needs jax-triton, for the norms at least."""
        return "xla" if self.machine.unavailable("triton") else "auto"


def model_folder(name):
    """For a dummy model. It lies beside the programs compiled for it, which later runs reuse."""
    folder = DiskCache("gpu-check").folder / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
