"""The ranked table and the page, over round figures."""

import re
from dataclasses import replace

import pytest
from rich.console import Console
from typer.testing import CliRunner

from jaxmm import SettingsError
from jaxmm.cli import app
from jaxmm.common.units import GIB
from jaxmm.memory.cards import CARDS, find_card
from jaxmm.memory.workload import RequestShape, occupancy
from jaxmm.profiling import terminal
from jaxmm.profiling.page import render_page
from jaxmm.profiling.ranking import rankings
from jaxmm.profiling.speed import Speed
from jaxmm.profiling.study import CardOutcome, Study
from tests.memory.test_report import PLAN, REFUSED
from tests.serving.test_page import browser  # noqa: F401
from tests.support import TINY

SHAPE = RequestShape.parse("image=1654x2339,in=300,out=600,n=50")
COMMAND = "jaxmm serve " + "a-long-name/" * 9 + " --data-parallel-size 2"


def served(device, cards, rate, cost=None, **marks):
    speed = Speed(50, rate, 0.65, 9.0, 0.057, "encoding images", 0.4)
    curve = [speed._replace(at_once=2, requests_per_second=rate / 4), speed]
    outcome = CardOutcome(SHAPE, occupancy(PLAN, SHAPE, {"image": 1000}, {}), **marks)
    outcome = outcome._replace(tensor_parallel_size=1, replicas=cards, command=COMMAND)
    outcome = outcome._replace(speed=speed, cost_per_1000_requests=cost, curve=curve)
    kv_tokens = {2**power: 1_470_000 - 2**power for power in range(8, 15)}
    return Study(replace(PLAN, device=device), [outcome], kv_by_image_cap=kv_tokens)


UNSERVED = Study(
    REFUSED,
    [CardOutcome(SHAPE, occupancy(REFUSED, SHAPE, {"image": 1000}, {}))],
    kv_by_image_cap={256: 0},
)
STUDIES = [
    UNSERVED,
    served("shrunk", 1, 9.0, image_scaled_down=True),
    served("many", 4, 6.0, context_cut=True),
    served("rtx-pro-6000", 2, 4.0),
]


def shown(studies):
    console = Console(width=80)
    with console.capture() as captured:
        terminal.show(studies, console)
    return captured.get()


def test_rows_rank_by_speed_on_each_card_with_shrunken_pages_after_whole_ones():
    (ranked,) = rankings(STUDIES)
    assert [row.name for row in ranked.rows] == ["rtx-pro-6000", "many †", "shrunk *", "tight"]


def test_a_price_outranks_speed():
    (ranked,) = rankings([served("a", 1, 9.0, 0.5), served("b", 1, 8.0), served("c", 1, 1.0, 0.2)])
    assert [row.name for row in ranked.rows] == ["c", "a", "b"]


def test_the_terminal_sets_estimates_apart_and_never_wraps_the_command():
    for text in shown(STUDIES), shown(STUDIES[-1:]):
        assert f"  {COMMAND}\n" in text and "use 2 x rtx-pro-6000 (2 replicas)" in text
        assert "none is measured" in " ".join(text.split())
    assert re.search(r"many † +4 +6\.00 +650 ms +57\.0 ms", shown(STUDIES))
    assert "No count of tight holds 50 at once" in shown([UNSERVED])


def test_the_page_stands_alone_and_escapes_names():
    page = render_page(STUDIES)
    assert "&lt;b&gt;[red]model" in page and "<b>" not in page
    assert not re.search(r"<script|https?:|src=|url\(", page)
    assert "width: 27.778%" in page


def test_a_refusal_is_red_only_for_its_shortfall_and_has_no_chart_of_zeros():
    page = render_page([UNSERVED])
    assert "left: 55.556%; width: 27.778%" in page  # from 40 GiB to 60, of 72
    assert "<svg" not in page


@pytest.mark.slow
def test_a_phone_clips_nothing_and_shrinks_no_label(browser, tmp_path):  # noqa: F811
    (tmp_path / "page.html").write_text(render_page(STUDIES), "utf-8")
    phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    browser.get((tmp_path / "page.html").as_uri())
    labels, cells = browser.execute_script("""
        document.querySelectorAll("details").forEach(each => each.open = true);
        const boxes = query => [...document.querySelectorAll(query)]
            .map(each => each.getBoundingClientRect().toJSON()).filter(box => box.width);
        return [boxes("svg text"), boxes("td, th, pre")];
    """)
    assert len(labels) > 50 and min(box["height"] for box in labels) >= 11
    assert all(box["left"] >= 0 and box["right"] <= 390 for box in labels + cells)


def test_a_card_of_ones_own_keeps_its_models_chip():
    card = find_card("H100:memory=94GiB:bandwidth=3900:name=nvl")
    assert card == CARDS["h100"]._replace(name="nvl", memory_bytes=94 * GIB, bandwidth_gb_s=3900)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu h100:bandwidth=0", "cannot hold 'bandwidth=0'"),
        ("--gpu h100:sms=3", "cannot hold 'sms=3'"),
        ("--gpu h100:name=h200", "no known card has"),
        ("--gpu h100:memory=lots", "must be a size"),
        ("--gpu l4:name=a,h100:name=a", "two cards named a"),
        ("--gpu h100 --price 2.50", "is like h100=2.50"),
        ("--gpu h100 --price h100=nan", "is like h100=2.50"),
        ("--gpu h100 --price l4=1", "names l4, which --gpu does not"),
        ("--gpu h100 --precisions fp6", "not 'fp6'"),
        ("--workload in=5,n=0", "cannot hold 'n=0'"),
    ],
)
def test_a_wrong_flag_is_named(flags, message):
    with pytest.raises(SettingsError, match=message):
        CliRunner().invoke(app, ["profile", str(TINY), *flags.split()], catch_exceptions=False)
