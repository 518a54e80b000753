"""scripts/gpu_check.py, rehearsed on the CPU and the stand-in, so that it works on a card."""

import csv
import json
import math
import os
import re
import subprocess
import sys
import threading
import zipfile
from importlib import metadata
from types import SimpleNamespace

import pytest

from jaxmm import Reply, TokenLogprob
from jaxmm.bench import kernels, published
from jaxmm.bench.lines import timing_line
from jaxmm.bench.machine import Machine
from jaxmm.common.units import GIB
from jaxmm.engine.stats import Stats
from jaxmm.memory.cards import CARDS
from jaxmm.memory.target import ALLOCATOR_BYTES
from jaxmm.ops.backends import REFERENCES
from jaxmm.tuning.trial import TrialTiming
from tests.absent import NOT_ON_THE_GPU_MACHINE, hide_packages
from tests.standin import Standin
from tests.standin.build import can_build
from tests.support import QUANTISED, ROOT, SHARED, TINY, needs_gpu_compiler, needs_shared, tiny_copy

sys.path.insert(0, str(ROOT / "scripts"))

from gpu_check import CARD_SECONDS, DEFAULT_PARTS, PARTS
from gpu_parts import answers, budget, features, plan_checks, sharing
from gpu_parts.compare import compare

needs_standin = pytest.mark.skipif(not can_build(), reason="needs a C compiler and the plan extra")
CPU = Machine("cpu", False, CARDS["h100"].chip, {}, [])


class Outcome:
    """Of one run of the script."""

    def __init__(self, done, out):
        self.status = done.returncode
        self.report = done.stdout
        self.files = sorted(file.name for file in out.rglob("*"))
        assert "results.jsonl" in self.files, done.stderr
        self._rows = list(map(json.loads, (out / "results.jsonl").read_text().splitlines()))
        self.statuses = {row["name"]: row["status"] for row in self.rows("summary")}

    def rows(self, part):
        return [row for row in self._rows if row["part"] == part]

    def figures(self, part):
        return {row.get("what"): row for row in self.rows(part)}


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """A folder with a wheel of jax-triton, made from the installed one to need no network."""
    folder = tmp_path_factory.mktemp("wheels")
    package = metadata.distribution("jax-triton")
    with zipfile.ZipFile(folder / f"jax_triton-{package.version}-py3-none-any.whl", "w") as wheel:
        for file in package.files:
            if file.suffix != ".pyc":
                wheel.write(file.locate(), file)
    return folder


@pytest.fixture(scope="module")
def standin_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("standin-cache")


@pytest.fixture
def gpu_check(tmp_path, monkeypatch, standin_cache):
    """Runs the script without the packages that the GPU machine lacks."""

    def run(*arguments, wheels=tmp_path, standin=None, plant=""):
        """`standin` holds its settings. Every process runs the code in `plant` as it starts."""
        hidden = [*NOT_ON_THE_GPU_MACHINE, "jax_triton"]
        hide_packages(monkeypatch, tmp_path / "site", hidden, then=plant)
        environment = None
        if standin is not None:
            environment = Standin(tmp_path, standin_cache, **standin).environment()
        out = tmp_path / "out"
        command = [sys.executable, ROOT / "scripts/gpu_check.py", "--out", out, "--wheels", wheels]
        done = subprocess.run(
            [*command, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        print(done.stdout)
        return Outcome(done, out)

    return run


@pytest.mark.slow
def test_without_jax_triton_it_says_so_and_checks_answers_on_xla(gpu_check):
    outcome = gpu_check("--parts", "answers", "--only", "idefics3 xla bfloat16")
    assert "The run is incomplete, as" in outcome.report and outcome.status == 1
    (row,) = outcome.rows("answers")
    assert row["right"] and row["tokens"] > 32 and 0 < row["error"] < row["tolerance"]
    assert outcome.files == ["log.txt", "report.txt", "results.jsonl"]


@pytest.mark.slow
def test_a_part_that_overruns_is_stopped_and_the_next_still_starts(gpu_check):
    outcome = gpu_check("--seconds", "0.01")
    assert outcome.status == 1
    assert list(outcome.statuses) == ["kernels", "answers", "first_start"]
    assert set(outcome.statuses.values()) == {"timed out"}


@pytest.mark.parametrize(
    ("seconds_left", "cores", "limit"),
    [(500, 16, 400), (500, 1, 500), (120, 16, 40), (30, 16, 30)],
    ids=["all that is spare", "one core", "twice its own", "all that is left"],
)
def test_a_parts_limit_follows_from_its_cpu_time_and_the_later_parts(seconds_left, cores, limit):
    costs = [budget.Cost(320, most_cores=16), budget.Cost(200, most_cores=2)]
    assert budget.limit_of_the_first(costs, seconds_left, cores) == limit


def test_each_documented_command_is_expected_to_end_in_time_on_16_cores():
    manual = (ROOT / "docs/internals/gpu.md").read_text()
    commands = re.findall(
        r"^python scripts/gpu_check.py --out DIR(?: --parts (.*))?$", manual, re.M
    )
    runs = [parts.split() or DEFAULT_PARTS for parts in commands]
    assert sorted(name for run in runs for name in run) == sorted(PARTS)
    for run in runs:
        assert sum(PARTS[name].cost.expected_seconds(16) for name in run) < CARD_SECONDS


@pytest.mark.parametrize(("free_gib", "processes"), [(139, 16), (24, 4), (3, 1)])
def test_no_more_processes_share_a_card_than_it_has_room_for(monkeypatch, free_gib, processes):
    card = SimpleNamespace(memory=lambda: (free_gib * GIB, 140 * GIB))
    monkeypatch.setattr(sharing, "attached_gpu", lambda: card)
    monkeypatch.setattr(sharing, "cores", lambda: 16)
    assert sharing.processes_at_once(CPU._replace(gpu=True), 4 * GIB) == processes


def test_a_slow_check_holds_back_no_other_result():
    others_are_known = threading.Event()

    def check(item):
        assert item != "slow" or others_are_known.wait(60)
        return item

    results = sharing.in_parallel(check, ["slow", "second", "third"], count=2)
    assert {next(results), next(results)} == {"second", "third"}
    others_are_known.set()
    assert list(results) == ["slow"]


@needs_standin
@pytest.mark.slow
def test_a_broken_driver_stops_the_run_and_is_no_reason_to_use_the_cpu(gpu_check):
    outcome = gpu_check("--seconds", "1", standin={"init_error": 803})
    assert outcome.status == 1 and not outcome.statuses
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in outcome.report


@needs_standin
@pytest.mark.slow
def test_a_true_plan_passes_on_the_stand_in_with_the_carried_wheel(gpu_check, wheels):
    outcome = gpu_check("--parts", "memory", "--small", wheels=wheels, standin={})
    assert outcome.status == 0 and outcome.statuses == {"memory": "rehearsed"}
    assert "Its values and times mean nothing." in outcome.report
    figures = outcome.figures("memory")
    plan = figures["start-up"]["plan"]
    assert {"pallas", "triton"} <= set(plan["kernels"].values())
    assert figures["peak bytes in XLA's pool"]["measured"] > plan["kv_cache_bytes"]
    assert figures["load"]["encoded_images"] == 8


# The plan takes a page for a tenth smaller than it is, and so asks for too many.
PAGES_TOO_SMALL = """
if "gpu_parts.process" in sys.orig_argv:
    from jaxmm.memory import planner

    class Mistaken(planner.ProbedPrograms):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.page_bytes = self.page_bytes * 9 // 10

    planner.ProbedPrograms = Mistaken
"""


@needs_standin
@pytest.mark.slow
def test_a_planted_error_in_the_plan_fails_though_the_engine_recovers(gpu_check, wheels):
    arguments = "--parts", "memory", "--small"
    outcome = gpu_check(*arguments, wheels=wheels, standin={}, plant=PAGES_TOO_SMALL)
    assert outcome.status == 1 and outcome.statuses == {"memory": "failed"}
    figures = outcome.figures("memory")
    assert "was lowered" in figures["KV cache"]["failure"]
    assert figures["load"]["encoded_images"] == 8


@pytest.mark.parametrize(
    ("after", "peak", "failed"),
    [
        ({}, 1000 + ALLOCATOR_BYTES, []),
        ({}, 1001 + ALLOCATOR_BYTES, ["peak bytes in XLA's pool"]),
        ({"rebuilds": 1}, 1000, ["rebuilds"]),
        ({"vision_batch_patches": 32}, 1000, ["patches cut from the vision batch"]),
        ({"compilations_after_ready": 1}, 1000, ["compilations after start-up"]),
    ],
)
def test_each_sign_of_a_wrong_plan_is_a_failure(after, peak, failed):
    before = {"vision_batch_patches": 64}
    findings = plan_checks.after_load(
        SimpleNamespace(peak_bytes=1000),
        Stats(**before),
        Stats(**before | after),
        {"peak_bytes_in_use": peak},
    )
    assert [finding.figures["what"] for finding in findings if finding.failure] == failed


CASE = {"prompt_ids": [0], "token_ids": [5] * 8, "logprobs": [-1.0] * 8}
RIGHT = {5: -1.01, 6: -3.0}


def reply_of(places):
    """Each place has its tokens' log-probabilities, the chosen one first."""
    entries = []
    for place in places:
        top = [TokenLogprob(token, b"", logprob) for token, logprob in place.items()]
        entries.append(TokenLogprob(top[0].token_id, b"", top[0].logprob, top))
    return Reply("", [entry.token_id for entry in entries], 1, "length", entries)


@pytest.mark.parametrize(
    ("places", "may_reroute", "right"),
    [
        ([RIGHT] * 8, False, True),
        ([RIGHT, {6: -0.99, 5: -1.02}, {7: -9.0}], False, True),  # a near tie ends the comparison
        ([RIGHT, {6: -0.5, 5: -1.0}], False, False),
        ([RIGHT, {6: -1.0, 5: -2.0}], False, False),
        ([RIGHT, {6: -1.0}], False, False),
        ([RIGHT, {5: math.nan}], False, False),
        ([], False, False),
        ([RIGHT] * 7 + [{5: -1.5}], False, False),
        ([RIGHT] * 7 + [{5: -1.5}], True, True),
        ([RIGHT] * 7 + [{5: math.nan}], True, False),
        ([RIGHT] * 6 + [{5: -1.5}] * 2, True, False),
        ([{6: -0.5, 5: -2.0}], True, False),
    ],
)
def test_only_rounding_is_forgiven(places, may_reroute, right):
    comparison = compare(reply_of(places), CASE, 0.1, may_reroute=may_reroute)
    assert (comparison.fault is None) == right


@pytest.mark.slow
def test_a_slightly_wrong_model_fails_even_in_bfloat16(tmp_path):
    def turn_too_slowly(config):
        config["text_config"]["rope_parameters"]["rope_theta"] *= 2

    trial = answers.Trial(tiny_copy(tmp_path, turn_too_slowly, TINY), "xla", "bfloat16")
    finding = answers.check_one(trial, CPU)
    assert finding.figures["right"] is False and "is off by" in finding.failure


def test_every_checkpoint_is_tried_in_float32_and_in_16_bits():
    trials = answers.all_trials(SimpleNamespace(kernels="auto"))
    for trial in trials:
        assert "two_images" in answers.expected_cases(trial), trial.title
    only_clips = {ROOT / "tests/data/tiny-qwen3-omni-audio"}
    for setting in ("triton", "float32"), ("auto", "float16"):
        tried = {trial.checkpoint for trial in trials if trial[1:3] == setting}
        refused = {ROOT / "tests/data/tiny-gemma3"} if "float16" in setting else set()
        assert tried > set(ROOT.glob("tests/data/tiny-*")) - refused - only_clips
    assert {trial.checkpoint for trial in trials} > set(QUANTISED.iterdir())


@pytest.mark.parametrize(
    ("feature", "change", "reason"),
    [
        ("fp8-kv", {"kv_cache_dtype": "auto"}, "the KV cache is auto"),
        ("ngram", {"accepted_tokens": 0}, "0 of 9 drafts were accepted"),
        ("mtp", {"accepted_tokens": 9}, "9 of 9 drafts were accepted"),
        ("snapshots", {"cached_tokens": 0}, "no snapshot was restored"),
        ("snapshots", {"state_snapshots": 0}, "no snapshot was restored"),
    ],
)
def test_a_feature_that_played_no_part_is_a_failure(feature, change, reason):
    def why_unused(**figures):
        plan = stats = reply = SimpleNamespace(**figures)
        return features.why_unused(feature, plan, stats, reply)

    used = {"kv_cache_dtype": "fp8", "state_snapshots": 4, "cached_tokens": 64}
    used |= {"draft_tokens": 9, "accepted_tokens": 5}
    assert why_unused(**used) is None
    assert why_unused(**used | change) == reason


@pytest.mark.matrix
@pytest.mark.parametrize("feature", ["fp8-kv", "ngram", "mtp", "snapshots"])
def test_each_feature_is_used_and_answers_as_transformers_does(monkeypatch, feature):
    monkeypatch.setenv("JAXMM_TRIAL_SECONDS", "600")
    trials = answers.all_trials(SimpleNamespace(kernels="xla"))
    finding = answers.check_one(next(each for each in trials if each.feature == feature), CPU)
    assert finding.failure is None and finding.figures["tokens"] > 32


@needs_gpu_compiler
def test_vllms_time_is_beside_ours_and_only_a_real_card_gets_a_ratio():
    def decode_row(device):
        machine = Machine(device, True, CARDS["h200"].chip, {}, [])
        results = iter([4e12, 8e14, TrialTiming(541.8e-6)])
        child = SimpleNamespace(call=lambda _: next(results), set_up=lambda _: None)
        rows = kernels.time_kernels(child, machine, only="attention group 4, 64 x 4096")
        return next(row for row in rows if row["op"] == "decode_attention")

    row = decode_row("NVIDIA H200")
    assert timing_line(row).endswith("50% of the limit  vLLM 270.9 us (this takes 2.00x)")
    assert "vllm_seconds" not in decode_row("NVIDIA H100 PCIe")
    assert not decode_row("NVIDIA H200 (stand-in)").keys() & {"rate", "time_over_vllm"}


def published_row(benchmark):
    """The file that has a benchmark's shape, and the columns that pick its row."""
    site, dense = benchmark.case.site, benchmark.dense
    dtype = site.dtype
    if site.weights or site.fp8_kv:
        dtype = "fp8_block" if site.weights and site.weights.group else "fp8"
    if site.op == "scaled_product":
        shape = {"m": benchmark.case.sizes[0], "k": site.width, "n": site.outputs}
        return "products", {"gemm_dtype": dtype, **shape}
    if dense:
        columns = {"num_heads": dense.kv_heads * dense.group, "head_dim": dense.head_dim}
        columns |= {"batch_size": dense.batch, "length": dense.keys}
        if site.op != "vit_attention":
            columns |= {"num_key_value_heads": dense.kv_heads, "kv_cache_dtype": dtype}
        return site.op, columns
    if site.op == "grouped_product":
        columns = {"moe_dtype": dtype, "hidden_size": site.width, "num_experts": site.heads}
        columns |= {"inter_size": site.outputs // 2, "topk": site.group, "distribution": "balanced"}
        return "experts", columns | {"num_tokens": benchmark.case.sizes[0]}
    *_, requests, tokens = benchmark.case.sizes
    columns = {"num_k_heads": site.heads, "num_v_heads": site.heads * site.group}
    return "delta_rule", columns | {"batch_size": requests, "seq_len": tokens // requests}


@needs_shared
def test_each_published_time_is_its_sources_at_the_benchmarks_own_shape():
    benchmarks = {(each.case.site.op, each.title): each for each in kernels.BENCHMARKS}
    for key, by_card in published.MICROSECONDS.items():
        name, columns = published_row(benchmarks[key])
        lines = (SHARED / f"peer-timings/{name}.csv").read_text().splitlines()
        found = {
            row["card"]: float(row["microseconds"])
            for row in csv.DictReader(lines)
            if all(row[column] == str(value) for column, value in columns.items())
            and "conv1d" not in row["kernel_source"]
        }
        assert by_card.items() <= found.items(), key


@needs_gpu_compiler
def test_one_command_gathers_the_wheels(tmp_path, wheels):
    pytest.importorskip("pip")
    offline = {**os.environ, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    command = [sys.executable, ROOT / "scripts/gather_wheels.py", tmp_path]
    subprocess.run(command, env=offline, check=True)
    assert [file.name for file in tmp_path.iterdir()] == [file.name for file in wheels.iterdir()]


def ops_on_triton(rows):
    return {row["op"] for row in rows if row["backend"] == "triton"}


@needs_gpu_compiler
@pytest.mark.matrix
def test_memory_kernels_and_timings_on_the_cpu(gpu_check, wheels):
    outcome = gpu_check("--parts", "memory", "kernels", "timings", wheels=wheels)
    assert outcome.status == 0 and len(outcome.files) == 3
    assert ops_on_triton(outcome.rows("kernels")) == set(REFERENCES) - {"product"}
    assert ops_on_triton(outcome.rows("timings")) == set(REFERENCES) - {"product"}
    live = outcome.figures("memory")["bytes of live arrays"]
    assert live["measured"] == live["planned"] > 0


@needs_gpu_compiler
@pytest.mark.matrix
def test_answers_through_the_interpreted_kernels(gpu_check, wheels):
    outcome = gpu_check("--parts", "answers", "--only", "qwen3-omni", wheels=wheels)
    assert outcome.status == 0
    rows = {row["dtype"]: row for row in outcome.rows("answers")}
    assert rows["float16"]["right"] and rows["float32"]["right"]
    assert set(rows["float32"]["backends"].values()) == {"triton"}


@needs_standin
@pytest.mark.matrix
def test_the_stand_in_judges_no_answer_and_no_kernel(gpu_check, wheels):
    gpu_check("--parts", "answers", "--only", "idefics3 triton", wheels=wheels, standin={})
    outcome = gpu_check("--parts", "kernels", wheels=wheels, standin={})
    assert outcome.statuses == {"answers": "rehearsed", "kernels": "rehearsed"}
    assert [row["right"] for row in outcome.rows("answers")] == [None]
    assert ops_on_triton(outcome.rows("kernels")) == set(REFERENCES) - {"product"}
    assert {row["error"] for row in outcome.rows("kernels")} == {None}


# The sampler's kernel fails its trial. Other sites keep to their default tiles, to save time.
BROKEN_SAMPLER = """
import os

os.environ["JAXMM_TUNE_SECONDS"] = "0.001"
is_child = any("jaxmm.isolation.server" in each for each in sys.orig_argv)
if is_child and os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == "false":  # that of the trials
    from jaxmm.ops import backends

    def bind(op, choice, *arguments, real=backends.bind, **options):
        if (op, choice.backend) == ("sample", "triton"):
            raise RuntimeError("a planted fault")
        return real(op, choice, *arguments, **options)

    backends.bind = bind
"""


@needs_standin
@pytest.mark.matrix
def test_a_kernel_that_a_first_start_drops_fails_the_run(gpu_check, wheels):
    arguments = "--parts", "first_start", "--small"
    outcome = gpu_check(*arguments, wheels=wheels, standin={}, plant=BROKEN_SAMPLER)
    assert outcome.status == 1 and outcome.statuses == {"first_start": "failed"}
    figures = outcome.figures("first_start")
    assert figures["trials"]["count"] > 10 and not figures["first reply"]["failure"]
    assert figures["start-up"]["plan"]["kernels"]["sample"] == "xla"
    failures = [row["failure"] for row in outcome.rows("first_start") if row["failure"]]
    assert "a planted fault" in failures[0]
    assert all("sample" in failure for failure in failures)


@needs_standin
@pytest.mark.matrix
def test_timings_at_their_real_shapes_on_the_stand_in(gpu_check, wheels):
    outcome = gpu_check("--parts", "timings", wheels=wheels, standin={})
    assert outcome.statuses == {"timings": "rehearsed"}
    rows = outcome.rows("timings")
    beside_vllm = {(row["op"], row["shape"]) for row in rows if "vllm_seconds" in row}
    assert beside_vllm == published.MICROSECONDS.keys()
    assert not any("rate" in row for row in rows)


BROKEN_TORCH = """
import types
from importlib.machinery import ModuleSpec

if "rival" in sys.orig_argv[-1:]:  # it seems to be installed, and its process finds that it is not
    import transformers

    sys.modules["torch"] = types.ModuleType("torch")
    sys.modules["torch"].__spec__ = ModuleSpec("torch", None)
if "--as-transformers" in sys.orig_argv:
    sys.modules["torch"] = None
"""


@needs_standin
@pytest.mark.matrix
@pytest.mark.parametrize("standin", [None, {}], ids=["cpu", "stand-in"])
def test_a_failure_in_transformers_loses_none_of_our_figures(gpu_check, wheels, standin):
    arguments = "--parts", "rival", "speed", "--small"
    outcome = gpu_check(*arguments, wheels=wheels, standin=standin, plant=BROKEN_TORCH)
    assert outcome.statuses["speed"] in ("ok", "rehearsed")
    assert outcome.statuses["rival"] == "crashed" and "--as-transformers" in outcome.report
    figures = outcome.figures("speed")
    assert figures["lone decode step"]["over_reading_weights"] > 0
    assert figures["captioning"]["output_tokens"] == 4


@needs_standin
@pytest.mark.matrix
def test_a_cards_measured_speed_is_set_beside_its_forecast(gpu_check, wheels):
    outcome = gpu_check("--parts", "speed", "--small", wheels=wheels, standin={})
    figures = outcome.figures("speed")
    forecast, measured = (figures[name]["tokens_per_second"] for name in ("forecast", "captioning"))
    assert figures["forecast"]["over_measured"] == pytest.approx(forecast / measured)
