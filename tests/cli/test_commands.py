import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections import Counter

import pytest

from jaxmm.bench.checks import SITES
from tests.support import ROOT, TINY, jaxmm, jaxmm_in_process, needs_gpu_compiler

SMALL = ["--max-num-seqs", "1", "--max-num-batched-tokens", "32", "--max-image-tokens", "16"]
PARTS = ["weights", "kv_cache", "image_cache", "state", "activation", "reserve"]


@pytest.mark.matrix  # CI runs the same command from the wheel, in test_release.py
def test_the_readmes_first_command_shows_the_plan_and_answers_rightly(smolvlm, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    command = re.search("^scripts/run jaxmm (generate .*)$", (ROOT / "README.md").read_text(), re.M)
    done = jaxmm(*shlex.split(command[1]))
    assert done.returncode == 0 and "KV cache" in done.stderr
    assert re.search(r"\bred\b", done.stdout.lower()) and len(done.stdout.splitlines()) == 1


@pytest.mark.parametrize("gpu", [None, pytest.param("l4", marks=needs_gpu_compiler)])
@pytest.mark.slow
def test_profile_prints_one_json_object_from_a_config_alone(tmp_path, gpu):
    shutil.copy(TINY / "config.json", tmp_path)
    where = ["--gpu", gpu] if gpu else []
    done = jaxmm(
        "profile", tmp_path, "--json", *where, "--max-model-len", 9, *SMALL, "--max-model-len", 512
    )
    plan = json.loads(done.stdout)
    assert (done.returncode, plan["fits"], plan["device"]) == (0, True, gpu or "cpu")
    assert sum(plan[f"{part}_bytes"] for part in PARTS) <= plan["budget_bytes"]
    assert (plan["max_model_len"], plan["max_image_tokens"]) == (512, 16)
    assert plan["kernels"]["decode_attention"] == ("triton" if gpu else "xla")
    assert plan["activation_bytes"] > max(program["temp_bytes"] for program in plan["programs"]) > 0


@needs_gpu_compiler
@pytest.mark.matrix
def test_profile_compares_cards_counts_workloads_and_writes_a_page(tmp_path):
    flags = [*SMALL, "--memory", "30GiB", "--workload", "2x640x480,in=10,out=22", "--json"]
    page = tmp_path / "plan.html"
    done = jaxmm("profile", TINY, "--gpu", "L4,a6000", "--kernels=xla", *flags, "--html", page)
    plans = json.loads(done.stdout)
    assert [plan["device"] for plan in plans] == ["l4", "a6000"]
    assert [plan["budget_bytes"] / 2**30 for plan in plans] == [21.75, 30]
    [workload] = plans[0]["workloads"]
    assert (workload["image_tokens"], workload["tokens"], workload["requests"]) == (32, 64, 1)
    assert page.read_text().count("<svg") == 2


@pytest.mark.slow
def test_profile_exits_with_1_and_a_suggestion_that_fits():
    command = ["profile", TINY, *SMALL, "--memory", "3MiB", "--max-model-len", 2048]
    refused = jaxmm_in_process(*command, "--json")
    assert refused.returncode == 1
    accepted = jaxmm_in_process(*command, *json.loads(refused.stdout)["suggestions"][0].split())
    assert accepted.returncode == 0 and "It fits" in accepted.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["profile", TINY, "--gpu", "h1000"], "Choose from a100-40gb"),
        (["profile", "./nowhere"], "is not a folder"),
        (["profile", TINY, "--mm-processor-kwargs", "{size"], "not JSON"),
        (["profile", TINY, "--limit-mm-per-prompt", "10"], "is like image=10"),
        (["profile", TINY, "--html", "nowhere/plan.html"], "no folder nowhere"),
        (["generate", TINY, "--image", "nothing.png", "Hi"], "nothing.png"),
        (["generate", "what", "is", "this"], "in quotes"),
        (["generate", TINY], "looks like a model"),
        (["generate", "Qwen/Qwen3-VL-8B-Instruct", "--image", "a.png"], "looks like a model"),
        (["generate", "yes/no", "--image", "nothing.png"], "nothing.png"),
        (["generate", "Why? " * 100, "--image", "nothing.png"], "nothing.png"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, message):
    done = jaxmm_in_process(*arguments)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


def test_a_port_in_use_is_reported_before_the_model_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = jaxmm("serve", TINY, "--port", taken.getsockname()[1])
    assert done.returncode == 2 and done.stderr.startswith("jaxmm: Cannot listen")


def test_help_imports_nothing_heavy():
    code = (
        "import sys, jaxmm.cli; sys.exit(bool({'jax', 'fastapi', 'transformers'} & {*sys.modules}))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@needs_gpu_compiler
@pytest.mark.matrix
def test_doctor_checks_every_kernel_in_the_interpreters():
    done = jaxmm("doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["gpu"]) == (0, True, False)
    assert {"jax", "triton", "python"} <= report["versions"].keys()
    counts = Counter(
        row["backend"]
        for row in report["checks"]
        if 0 < row["error"] < (2**-4 if row["variant"] == "fp8 result" else 0.016)  # one rounding
    )
    # XLA's sampler and routing work in float32 and are their own references, so have no error.
    pallas = 0 if report["unavailable"] else 7
    assert counts == Counter(xla=len(SITES) - 2, triton=len(SITES), pallas=pallas)


@needs_gpu_compiler
def test_bench_kernels_claims_no_speed_without_a_gpu():
    done = jaxmm_in_process("bench", "kernels", "--only", "gelu", "--all-tiles")
    assert done.returncode == 0 and "says nothing of speed" in done.stdout
    assert done.stdout.count("  triton") > 1 and "of the limit" not in done.stdout


def test_bench_throughput_prints_a_table():
    flags = "--workload=captioning", "--workload=many-images", "--sessions=2", "--output-tokens=3"
    done = jaxmm_in_process("bench", "throughput", TINY, *SMALL, "--dtype=float32", *flags)
    for row in ("Images/s", "First token, p99, ms", "Padding of patches"):
        assert re.search(rf"{row} +[\d.,%]+ +[\d.,%]+", done.stdout), done.stdout
