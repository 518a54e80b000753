"""scripts/gpu_check.py, rehearsed on the CPU so that it works when it first meets a card."""

import json
import subprocess
import sys

import pytest

from jaxmm.ops.backends import REFERENCES
from tests.support import ROOT, needs_gpu_compiler


def run(out, *arguments):
    command = [sys.executable, ROOT / "scripts/gpu_check.py", "--out", out, *arguments]
    status = subprocess.run(command, cwd=out).returncode
    return status, {file.stem: json.loads(file.read_text()) for file in out.glob("*.json")}


@needs_gpu_compiler
def test_every_part_runs_without_the_servers_packages_or_a_network(tmp_path, monkeypatch):
    (absent := tmp_path / "absent").mkdir()
    (absent / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(fastapi=None, pydantic=None, pillow_heif=None)"
    )
    monkeypatch.setenv("PYTHONPATH", str(absent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    status, results = run(tmp_path)
    assert status == 0, [log.read_text()[-2000:] for log in tmp_path.glob("*.log")]
    for part in ("kernels", "timings"):
        assert {r["op"] for r in results[part] if r.get("backend") == "triton"} == set(REFERENCES)
    live = next(row for row in results["memory"] if "live arrays" in row.get("what", ""))
    assert live["measured"] == live["planned"] > 0
    assert any(row.get("encoded_images") == 8 for row in results["memory"])


def test_a_part_that_overruns_is_stopped_and_the_next_still_starts(tmp_path):
    status, results = run(tmp_path, "--seconds", "0.01")
    assert status == 1
    assert [part["status"] for part in results["summary"].values()] == ["timed out"] * 3


@pytest.mark.matrix
def test_the_speed_part(tmp_path):
    status, results = run(tmp_path, "--parts", "speed")
    step, captioning = results["speed"]
    assert status == 0 and step["over_reading_weights"] > 0
    assert captioning["jaxmm"]["output_tokens"] == 4
