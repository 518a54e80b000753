"""What scripts/run installs for a command. A mock of uv notes what it is asked for."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the plan extra is for Linux")


@pytest.fixture
def installs(tmp_path):
    """Runs a command, and returns the extras that were installed for it, or None."""
    tools = tmp_path / "tools"
    tools.mkdir()
    log = tmp_path / "log"
    scripts = {"uv": f'echo "$@" >> {log}', "jaxmm": "", "pytest": "", "nvidia-smi": "echo $DRIVER"}
    for name, body in scripts.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)

    def run(line, driver=""):
        log.write_text("")
        variables = {"JAXMM_VENV": str(tmp_path / "venv"), "JAXMM_PYTHON": sys.executable}
        variables |= {"PATH": f"{tools}:{os.defpath}", "DRIVER": driver}
        command = [ROOT / "scripts/run", *line.split()]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
        assert done.stdout == ""
        words = log.read_text().split()
        return words[words.index("--editable") + 1].removeprefix(str(ROOT)) if words else None

    return run


def test_a_command_gets_what_it_needs_when_it_first_needs_it(installs):
    assert installs("jaxmm generate --gpu-memory-utilization 0.5 Hello") == ""
    assert installs("jaxmm serve") is None
    assert installs("jaxmm profile --gpu h100") == "[plan]"
    assert installs("jaxmm doctor") is None
    assert installs("jaxmm batch in out --ray=local") == "[ray]"
    assert installs("jaxmm batch in out --markdown md") == "[docling]"
    assert installs("jaxmm serve --otlp-traces-endpoint localhost:4317") == "[otel]"
    assert installs("pytest") == "[dev,plan]"
    assert installs("pytest") is installs("jaxmm serve") is None


@pytest.mark.parametrize(("driver", "extra"), [("575.1", "[cuda12]"), ("580.2", "[cuda13]")])
def test_a_machine_with_a_gpu_gets_the_extra_for_its_driver(installs, driver, extra):
    assert installs("jaxmm profile --gpu h100", driver) == extra
