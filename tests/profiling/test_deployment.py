"""The search for the fewest cards, over made-up cards with round figures."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from jaxmm.memory.workload import RequestShape, occupancy
from jaxmm.ops.paging import Paging
from jaxmm.options.settings import Settings
from jaxmm.profiling.deployment import deploy
from tests.memory.test_report import PLAN

WEIGHTS = 1600  # in units of one device's share of a page, when there is one device


class FakePlanner:
    """A card holds `size` units. Weights and pages divide evenly among the cards."""

    def __init__(self, size, settings):
        self.size = size
        self.settings = settings
        cards = settings.tensor_parallel_size
        self.blueprint = SimpleNamespace(device_counts=[1, 2, 4, 8, 16], devices=cards)
        self.target = SimpleNamespace(budget_bytes=8 * size, reserve_bytes=0)
        self.programs = SimpleNamespace(
            fixed_bytes=8 * WEIGHTS // cards,
            page_bytes=8 // cards,
            request_bytes=0,
            paging=Paging(),
        )
        self.pages = size * cards - WEIGHTS

    def changed(self, **change):
        return FakePlanner(self.size, replace(self.settings, **change))

    def should_fit(self):
        return self.pages > 0

    def plan(self):
        return replace(
            PLAN,
            fits=self.should_fit(),
            tensor_parallel_size=self.settings.tensor_parallel_size,
            kv_cache_tokens=64 * self.pages,
            kv_cache_bytes=self.pages * self.programs.page_bytes,
            max_num_seqs=self.settings.max_num_seqs or 256,
        )

    def occupancy(self, plan, shape):
        return occupancy(plan, shape, {}, {}, Paging(), 1)


def found(size, workload, **settings):
    planner = FakePlanner(size, Settings(**settings))
    return deploy(planner, planner.plan(), RequestShape.parse(workload))


@pytest.mark.parametrize("size", [300, 900, 1700, 2400, 9000])
@pytest.mark.parametrize("count", [1, 7, 50, 333])
def test_no_fewer_cards_would_hold_them(size, count):
    enough = [
        (cards * replicas, cards)
        for cards in (1, 2, 4, 8)
        for replicas in range(1, 400)
        if (size * cards - WEIGHTS) // 100 * replicas >= count
    ]
    deployment = found(size, f"in=6400,n={count}")
    assert (deployment.cards, deployment.plan.tensor_parallel_size) == min(enough)


def test_an_unset_limit_on_requests_is_raised_before_a_card_is_added():
    raised = found(9000, "in=64,n=300")
    assert (raised.cards, raised.planner.settings.max_num_seqs) == (1, 300)
    assert found(9000, "in=64,n=300", max_num_seqs=256).replicas == 2


def test_a_chosen_tensor_parallel_size_is_kept():
    deployment = found(1000, "in=6400,n=24", tensor_parallel_size=2)
    assert (deployment.plan.tensor_parallel_size, deployment.replicas) == (2, 6)


def test_what_no_count_holds_has_no_deployment():
    assert found(100, "in=64,n=1") is None and found(9000, "in=9000,n=1") is None
