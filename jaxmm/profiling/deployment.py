"""Finds the fewest cards that hold a count of requests: by tensor parallelism, replicas or both."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxmm.common.units import cdiv
from jaxmm.memory.plan import Plan
from jaxmm.memory.planner import MOST_DEVICES, Planner
from jaxmm.memory.workload import Occupancy, RequestShape, shared_pages

_MOST_REQUESTS = 1024  # to which an unset --max-num-seqs is raised; one host streams no more


class Deployment(NamedTuple):
    planner: Planner  # of one replica
    plan: Plan
    replicas: int
    at_once: int  # on all of them together

    @property
    def cards(self) -> int:
        return self.plan.tensor_parallel_size * self.replicas


def deploy(planner: Planner, plan: Plan, shape: RequestShape) -> Deployment | None:
    """With no count in the shape, it is the plan itself, full. None if nothing holds them.

    Among equals the least tensor parallelism wins, since replicas need no all-reduces.
    """
    if shape.at_once is None:
        held = planner.occupancy(plan, shape).requests
        return Deployment(planner, plan, 1, held) if held else None
    best = _replicated(planner, plan, shape, shape.at_once)
    for divided in divided_planners(planner):
        if best and divided.blueprint.devices >= best.cards:
            break
        if not (_may_beat(best, divided, shape, shape.at_once) and divided.should_fit()):
            continue
        found = _replicated(divided, divided.plan(), shape, shape.at_once)
        if found and (best is None or found.cards < best.cards):
            best = found
    return best


def divided_planners(planner: Planner) -> Iterator[Planner]:
    """Over ever more cards, unless the user has chosen how many."""
    if planner.blueprint.devices == 1:
        for size in planner.blueprint.device_counts[1:]:
            if size <= MOST_DEVICES and (divided := planner.changed(tensor_parallel_size=size)):
                yield divided


def _replicated(planner: Planner, plan: Plan, shape: RequestShape, count: int) -> Deployment | None:
    """The fewest replicas of this plan, or of the same with a higher --max-num-seqs."""
    held = planner.occupancy(plan, shape)
    if held.requests == 0:
        return None
    replicas = cdiv(count, held.requests)
    if planner.settings.max_num_seqs is None:
        room = plan.kv_cache_bytes + plan.max_num_seqs * planner.programs.request_bytes
        most = room // _request_bytes(planner, held)
        most = min(most, plan.max_num_batched_tokens, _MOST_REQUESTS)
        while most > held.requests and (fewer := cdiv(count, most)) < replicas:
            each = cdiv(count, fewer)
            roomier = planner.changed(max_num_seqs=each)
            if roomier is None or not roomier.should_fit():
                break
            roomier_plan = roomier.plan()
            most = roomier.occupancy(roomier_plan, shape).requests
            if most == each:
                return Deployment(roomier, roomier_plan, fewer, count)
    return Deployment(planner, plan, replicas, count)


def _may_beat(best: Deployment | None, planner: Planner, shape: RequestShape, count: int) -> bool:
    """By arithmetic alone, as if activations took nothing. It spares most compilations."""
    if best is None:
        return True
    target = planner.target
    room = (target.budget_bytes or 0) - planner.programs.fixed_bytes - target.reserve_bytes
    most = room // _request_bytes(planner, planner.occupancy(best.plan, shape))
    return most > 0 and planner.blueprint.devices * cdiv(count, most) < best.cards


def _request_bytes(planner: Planner, held: Occupancy) -> int:
    programs = planner.programs
    pages = programs.paging.pages_for(held.tokens) - shared_pages(
        programs.paging, held.cached_tokens
    )
    return pages * programs.page_bytes + programs.request_bytes
