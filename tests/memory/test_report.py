"""The reports, over a plan with round figures."""

import re
from dataclasses import replace

import pytest
from rich.console import Console

from jaxmm import Plan, SettingsError
from jaxmm.common.units import GIB
from jaxmm.memory.plan import ProgramMemory
from jaxmm.memory.report import render, render_side_by_side
from jaxmm.memory.workload import RequestShape, occupancy
from jaxmm.ops.paging import Paging

PLAN = Plan(
    fits=True,
    model="<b>[red]model",
    device="card",
    dtype="bfloat16",
    device_bytes=72 * GIB,
    budget_bytes=60 * GIB,
    weights_bytes=20 * GIB,
    kv_cache_bytes=30 * GIB,
    image_cache_bytes=GIB,
    state_bytes=2 * GIB,
    activation_bytes=4 * GIB,
    reserve_bytes=3 * GIB,
    kv_cache_tokens=64_000,
    max_model_len=8192,
    max_image_tokens=1000,
    max_num_seqs=256,
    max_num_batched_tokens=4096,
    kernels={"gelu": "triton"},
    programs=[ProgramMemory("small", GIB, 0), ProgramMemory("large", 3 * GIB, 0)],
)
REFUSED = replace(PLAN, fits=False, device="tight", budget_bytes=40 * GIB, suggestions=["--x 1"])


def text(renderable):
    console = Console(width=200)
    with console.capture() as captured:
        console.print(renderable)
    return captured.get()


def test_the_bar_is_to_scale_and_estimates_are_labelled():
    title, bar, *lines = text(render(PLAN)).splitlines()
    assert title.startswith("<b>[red]model on card")
    runs = [len(run[0]) for run in re.finditer(r"(.)\1*", bar)]
    assert runs == [20, 30, 1, 2, 4, 3, 12]
    assert [line.split()[1] for line in lines if " estimate " in line] == ["Reserve"]
    assert sum(" exact " in line for line in lines) == 5
    assert any("large sets the peak" in line for line in lines)


def test_one_request_is_singular_and_a_model_without_images_has_no_limit_for_them():
    assert "8,192 tokens of context and up to 1,000 for each image." in text(render(PLAN))
    report = text(render(replace(PLAN, max_num_seqs=1, max_image_tokens=0)))
    assert re.search(r" 1 request\b", report) and "with 8,192 tokens of context." in report


def test_a_refusal_marks_the_budget_and_gives_the_shortfall():
    report = text(render_side_by_side({"card": PLAN, "tight": REFUSED}, details=True))
    assert re.search(r"Fits +yes +no", report) and re.search(r"KV tokens +64,000 +-", report)
    assert "20.00 GiB more than the budget of 40.00 GiB. It fits with: --x 1" in report
    assert text(render(REFUSED)).splitlines()[1].index("|") == 40


@pytest.mark.parametrize(
    ("workload", "image_tokens", "requests", "limit"),
    [
        ("image=1920x1080,in=200,out=300", 1000, 41, "the KV cache"),  # 24 of 1,000 pages each
        ("in=6400,cached=6000,out=640", 0, 53, "the KV cache"),  # 93 pages once, and 17 each
        ("in=60, out=4", 0, 256, "--max-num-seqs"),
        ("9x640x480", 9000, 0, "the context"),
        ("image=6x64x64,image=5x32x32", 44, 0, "--limit-mm-per-prompt"),
    ],
)
def test_requests_at_once(workload, image_tokens, requests, limit):
    shape = RequestShape.parse(workload)
    found = occupancy(PLAN, shape, {"image": image_tokens}, {"image": 10}, Paging(), 1)
    assert (found.requests, found.limited_by) == (requests, limit)


@pytest.mark.parametrize("workload", ["", "big", "image=0x5", "in=-1", "1920x1080,200", "rate=0"])
def test_a_wrong_workload_gets_an_example(workload):
    with pytest.raises(SettingsError, match="is like image=1920x1080"):
        RequestShape.parse(workload)


def test_without_a_prefix_cache_nothing_is_shared():
    plan = replace(PLAN, prefix_caching=False)
    found = occupancy(plan, RequestShape.parse("in=6400,cached=6000"), {}, {}, Paging(), 1)
    assert (found.requests, found.cached_tokens) == (10, 0)


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("n=100000", "write total=100000"),
        ("total=9", "needs the size of a request"),
        ("hours=8", "hours= needs total="),
        ("first_token=1.5", "first_token= needs rate="),
        ("n=4,rate=2", "both n= and rate="),
        ("total=9,rate=2", "both total= and rate="),
        ("total=9,hours=.5,n=2", "both n= and hours="),
    ],
)
def test_traffic_that_makes_no_sense_is_refused(workload, message):
    with pytest.raises(SettingsError, match=message):
        RequestShape.parse(workload)
