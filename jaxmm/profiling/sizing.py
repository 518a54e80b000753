"""Finds the fewest cards that end a backlog in time, or that answer arriving requests in time."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from jaxmm.common.units import cdiv
from jaxmm.cost.rates import Rates
from jaxmm.memory.plan import Plan
from jaxmm.memory.planner import Planner
from jaxmm.memory.workload import RequestShape
from jaxmm.profiling.deployment import Deployment, divided_planners
from jaxmm.profiling.speed import Speed, SpeedModel

HOUR = 3600
_MOST_LOAD = 0.8  # of a replica's full speed, above which its queue would take very long to settle
_MOST_SPARE = 16  # times the replicas that would just keep up


class Sized(NamedTuple):
    deployment: Deployment
    speed: Speed  # of all its replicas together
    hours: float | None = None  # for a backlog


class Search(NamedTuple):
    best: Sized | None  # None if no count of cards would do
    has_room: bool  # whether any of the plans that were tried holds such a request


def size(planner: Planner, plan: Plan, shape: RequestShape, rates: Rates) -> Search:
    """Each tensor-parallel size must be compiled, so the search ends at one that saves nothing."""
    on_replicas = _for_arrivals if shape.rate else _for_a_backlog
    has_room = False

    def sized(planner: Planner, plan: Plan) -> Sized | None:
        nonlocal has_room
        held = planner.occupancy(plan, shape).requests
        has_room |= held > 0
        one = Deployment(planner, plan, 1, held)
        return on_replicas(one, SpeedModel(planner, plan, rates), shape) if held else None

    best = sized(planner, plan)
    for divided in divided_planners(planner):
        if best and divided.blueprint.devices >= best.deployment.cards:
            break
        if not divided.should_fit():
            continue
        found = sized(divided, divided.plan())
        if best and not (found and found.deployment.cards < best.deployment.cards):
            break
        best = found
    return Search(best, has_room)


def _for_a_backlog(one: Deployment, model: SpeedModel, shape: RequestShape) -> Sized | None:
    total = shape.total
    assert total
    speed = model.speed(shape, min(one.at_once, total))

    def hours(replicas: int) -> float:
        return model.backlog_seconds(shape, speed, cdiv(total, replicas)) / HOUR

    replicas = 1
    if deadline := shape.deadline_hours:
        if hours(total) > deadline:
            return None
        replicas = _fewest(lambda count: hours(count) <= deadline, 1, total)
    deployment = one._replace(replicas=replicas, at_once=replicas * speed.at_once)
    return Sized(deployment, speed.times(replicas), hours(replicas))


def _for_arrivals(one: Deployment, model: SpeedModel, shape: RequestShape) -> Sized | None:
    rate = shape.rate
    assert rate
    target = shape.first_token_seconds
    alone = model.speed(shape, 1).first_token_seconds + model.decoding_seconds(shape)
    if target and alone > target:
        return None

    @cache
    def speed(replicas: int) -> Speed:
        return model.arrivals(shape, rate / replicas)

    def is_enough(replicas: int) -> bool:
        return not target or (speed(replicas).first_token_p95_seconds or 0) <= target

    most_rate = _MOST_LOAD * model.speed(shape, one.at_once).requests_per_second
    least = int(rate / most_rate) + 1
    replicas = _fewest(is_enough, least, _MOST_SPARE * least)
    if not is_enough(replicas):
        return None
    deployment = one._replace(replicas=replicas, at_once=replicas * one.at_once)
    return Sized(deployment, speed(replicas).times(replicas))


def _fewest(is_enough: Callable[[int], bool], least: int, most: int) -> int:
    """Or else `most`. Each try is a simulation, so it starts from the least, in growing strides."""
    tried = least
    stride = 1
    while tried < most and not is_enough(tried):
        least = tried + 1
        tried = min(most, tried + stride)
        stride *= 2
    return least + bisect_left(range(least, tried), True, key=is_enough)
