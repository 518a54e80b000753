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
from jaxmm.ops.paging import Paging
from jaxmm.profiling import terminal
from jaxmm.profiling.page import render_page
from jaxmm.profiling.ranking import rankings
from jaxmm.profiling.speed import Speed
from jaxmm.profiling.study import CardOutcome, PlannedReplica, Study
from tests.memory.test_report import PLAN, REFUSED
from tests.support import TINY

SHAPE = RequestShape.parse("image=1654x2339,in=300,out=600,n=50")
COMMAND = "jaxmm serve " + "a-long-name/" * 9 + " --data-parallel-size 2"
# Words that lie on two lines though one would hold them, and boxes that cut their text off.
BROKEN_WORDS = """
const broken = [], nodes = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
while (nodes.nextNode()) {
  for (const word of nodes.currentNode.data.matchAll(/\\S+/g)) {
    const range = new Range();
    range.setStart(nodes.currentNode, word.index);
    range.setEnd(nodes.currentNode, word.index + word[0].length);
    if (range.getClientRects().length > 1 && word[0].length < 30) broken.push(word[0]);
  }
}
const boxes = [...document.querySelectorAll("td, th, .bar span")];
return [...broken, ...boxes.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText)];
"""


def served(device, cards, rate, price=None, context=8192, **marks):
    speed = Speed(50, rate, 0.65, 9.0, 0.057, "encoding images", 0.4)
    curve = [speed._replace(at_once=2, requests_per_second=rate / 4), speed]
    outcome = CardOutcome(SHAPE, occupancy(PLAN, SHAPE, {"image": 1000}, {}, Paging(), 1), **marks)
    outcome = outcome._replace(tensor_parallel_size=1, replicas=cards, command=COMMAND)
    cost = price and price * cards / rate / 3.6
    outcome = outcome._replace(speed=speed, cost_per_1000_requests=cost, curve=curve)
    outcome = outcome._replace(card_price_per_hour=price)
    kv_tokens = {2**power: 1_470_000 - 2**power for power in range(8, 15)}
    plan = replace(PLAN, device=device, max_model_len=context)
    return Study(plan, [outcome], kv_by_image_cap=kv_tokens)


def on_a_pair():
    """The study is of one card, and its advice is for two together."""
    study = served("l40s", 1, 2.0, 1.0)
    (outcome,) = study.outcomes
    plan = replace(
        study.plan, tensor_parallel_size=2, weights_bytes=10 * GIB, kv_cache_bytes=40 * GIB
    )
    outcome = outcome._replace(
        tensor_parallel_size=2, replica=PlannedReplica(plan, outcome.occupancy)
    )
    return study._replace(outcomes=[outcome])


UNSERVED = Study(
    REFUSED,
    [CardOutcome(SHAPE, occupancy(REFUSED, SHAPE, {"image": 1000}, {}, Paging(), 1))],
    kv_by_image_cap={256: 0},
)
STUDIES = [
    UNSERVED,
    served("shrunk", 1, 9.0, image_scaled_down=True),
    served("many", 4, 6.0, context=2048, context_cut=True),
    served("rtx-pro-6000", 2, 4.0),
]
PRICED = [served("rtx-pro-6000", 2, 4.0, 1.25), served("h100", 1, 9.0), served("l4", 3, 1.0, 0.455)]


def shown(studies):
    console = Console(width=80)
    with console.capture() as captured:
        terminal.show(studies, console)
    return captured.get()


def test_rows_rank_by_speed_on_each_card_with_shrunken_pages_after_whole_ones():
    (ranked,) = rankings(STUDIES)
    assert [row.name for row in ranked.rows] == ["rtx-pro-6000", "many †", "shrunk *", "tight"]


def test_a_price_outranks_speed():
    (ranked,) = rankings([served("a", 1, 9.0, 9.0), served("b", 1, 8.0), served("c", 1, 1.0, 0.2)])
    assert [row.name for row in ranked.rows] == ["c", "a", "b"]


def test_the_terminal_sets_estimates_apart_and_never_wraps_the_command():
    for text in shown(STUDIES), shown(STUDIES[-1:]):
        assert f"  {COMMAND}\n" in text and "use 2 x rtx-pro-6000 (2 replicas)" in text
        assert "none is measured" in " ".join(text.split())
    assert re.search(r"many † +4 +6\.00 +650 ms +57\.0 ms", shown(STUDIES))
    assert "No count of tight holds 50 at once" in shown([UNSERVED])


def test_the_terminal_gives_prices_and_costs_within_80_columns():
    table = shown(PRICED)
    assert re.search(r"rtx-pro-6000 +2 +2\.50 +4\.00 +650 ms +57\.0 ms +0\.174 +encoding", table)
    assert re.search(r"h100 +1 +- +9\.00 .* no price", table) and "no --price for h100" in table
    alone = " ".join(shown(PRICED[:1]).split())
    assert "1.25 for a card's hour, it costs 2.50 an hour, or 0.174 for 1,000 requests" in alone


def with_traffic(study, workload, **changes):
    (outcome,) = study.outcomes
    speed = outcome.speed._replace(first_token_p95_seconds=1.2)
    outcome = outcome._replace(shape=RequestShape.parse(workload), speed=speed, **changes)
    return study._replace(outcomes=[outcome])


def test_a_backlog_is_priced_in_all_and_arrivals_by_the_hour():
    backlog = [with_traffic(each, "in=1,total=100000,hours=8", hours=6.0) for each in PRICED]
    assert re.search(r"l4 +3 +1\.3\d +1\.00 +6\.00 +8\.19 .*\n(.*\n)*.*rtx-pro", shown(backlog))
    alone = " ".join(shown(backlog[:1]).split())
    assert "For 100,000 in all within 8 h, use 2 x" in alone and "--ray-workers 2" in alone
    assert "takes 6.00 hours" in alone and "2.50 an hour, or 15.00 in all" in alone
    arrivals = [with_traffic(each, "in=1,rate=2,first_token=1.5") for each in PRICED]
    assert re.search(r"rtx-pro-6000 +2 +2\.50 +650 ms +1\.20 s +57\.0 ms", shown(arrivals))
    assert "2.50 an hour, busy or not" in " ".join(shown(arrivals[:1]).split())
    assert "Total cost" in render_page(backlog) and "95th percentile" in render_page(arrivals)


def test_the_terminal_says_which_cards_its_memory_is_for():
    pair = " ".join(shown([on_a_pair()]).split())
    assert "above is for 1 x l40s" in pair and "10.00 GiB of weights and 40.00 GiB of KV" in pair
    assert "1 x rtx-pro-6000, which is one replica" in shown(STUDIES)


def test_the_page_stands_alone_and_escapes_names():
    page = render_page(STUDIES)
    assert "&lt;b&gt;[red]model" in page and "<b>" not in page
    assert not re.search(r"<script|https?:|src=|url\(", page)
    assert "width: 27.778%" in page


def test_a_refusal_is_red_only_for_its_shortfall_and_has_no_chart_of_zeros():
    page = render_page([UNSERVED])
    assert "left: 55.556%; width: 27.778%" in page  # from 40 GiB to 60, of 72
    assert "<svg" not in page


@pytest.fixture
def texts(browser, tmp_path):
    """Shows the studies' page with everything unfolded, and reads the elements of a selector."""

    def texts(studies, selector):
        (tmp_path / "page.html").write_text(render_page(studies), "utf-8")
        browser.get((tmp_path / "page.html").as_uri())
        script = """
            document.querySelectorAll("details").forEach(each => each.open = true);
            return [...document.querySelectorAll(arguments[0])].map(each => each.innerText);
        """
        return [" ".join(text.split()) for text in browser.execute_script(script, selector)]

    return texts


@pytest.mark.slow
def test_costs_have_a_unit_and_come_with_their_prices(texts):
    costs = texts(PRICED, "[data-heading='Cost of 1,000 requests']")
    assert costs == ["0.174", "0.379", "no price"]
    assert texts(PRICED, "[data-heading='Hourly cost']")[0] == "2.50"
    (page,) = texts(PRICED, "body")
    assert "currency of your prices for a card's hour: rtx-pro-6000 at 1.25, l4 at 0.455." in page


@pytest.mark.slow
def test_a_card_with_no_price_is_told_why_it_ranks_last(texts):
    (page,) = texts(PRICED, "body")
    assert "no price" in page and "no --price for h100. A card with no price ranks after" in page


@pytest.mark.slow
def test_advice_stands_beside_the_memory_of_the_cards_that_it_names(texts):
    one, pair, replicas = texts([on_a_pair(), STUDIES[-1]], "details")
    assert "For 50 at once" not in one and "Weights 20.00 GiB" in one
    assert pair.startswith("2 x l40s") and "Weights 10.00 GiB" in pair and "use 2 x l40s" in pair
    assert replicas.startswith("1 x rtx-pro-6000") and "Each replica has the memory" in replicas


@pytest.mark.slow
def test_a_cut_context_is_marked_only_if_it_is_near_the_workload(texts):
    ample = served("ample", 1, 9.0, context=37 * 1900, context_cut=True)
    (page,) = texts([ample, STUDIES[2]], "body")
    assert "ample †" not in page and "many †" in page
    assert "limits a request to 2,048 tokens. This workload needs 1,900." in page


@pytest.mark.slow
def test_no_word_is_broken_nothing_is_clipped_and_no_label_shrinks(texts, browser):
    plan = replace(PLAN, weights_bytes=7 * GIB, state_bytes=15 * GIB)
    studies = [*STUDIES, PRICED[0]._replace(plan=plan, precision="int4+fp8-kv")]
    assert " ".join(COMMAND.split()) in texts(studies, "pre")
    assert browser.execute_script(BROKEN_WORDS) == []
    labels, cells, width = browser.execute_script("""
        const boxes = query => [...document.querySelectorAll(query)]
            .map(each => each.getBoundingClientRect().toJSON()).filter(box => box.width);
        return [boxes("svg text"), boxes("td, th, pre, .word"), innerWidth];
    """)
    assert len(labels) > 50 and min(box["height"] for box in labels) >= 11
    assert all(box["left"] >= 0 and box["right"] <= width for box in labels + cells)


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
