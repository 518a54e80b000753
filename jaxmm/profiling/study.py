"""One card at one precision: its exact plan, and an estimate for each workload."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxmm.common.units import cdiv
from jaxmm.cost.rates import rates_of, timed_card
from jaxmm.errors import SettingsError
from jaxmm.media.video import VideoLayout
from jaxmm.memory.plan import Plan
from jaxmm.memory.planner import Planner
from jaxmm.memory.workload import Occupancy, RequestShape
from jaxmm.ops.backends import LOOPED_IN_XLA
from jaxmm.options.declaration import declared
from jaxmm.options.settings import Settings, as_flags
from jaxmm.profiling.deployment import Deployment, deploy
from jaxmm.profiling.sizing import HOUR, size
from jaxmm.profiling.speed import Speed, SpeedModel

_CURVE_FACTOR = 4  # between the counts of requests at which a curve has points


class StudyInputs(NamedTuple):
    model: str
    given: Mapping[str, Any]  # the engine's flags, as the user wrote them
    shapes: Sequence[RequestShape]
    prices: Mapping[str, float]  # of a card for an hour, by its name
    with_curves: bool = False


class PlannedReplica(NamedTuple):
    """One server of a deployment. To hold a count, its plan may differ from the one asked for."""

    plan: Plan
    occupancy: Occupancy


class CardOutcome(NamedTuple):
    """One workload on one card. All after `occupancy` is of the deployment that holds it."""

    shape: RequestShape
    occupancy: Occupancy
    image_scaled_down: bool = False
    context_cut: bool = False
    tensor_parallel_size: int | None = None
    replicas: int | None = None
    command: str | None = None
    speed: Speed | None = None  # of all its replicas together
    cost_per_1000_requests: float | None = None
    curve: Sequence[Speed] = ()  # with fewer requests at once, and then `speed`
    replica: PlannedReplica | None = None
    card_price_per_hour: float | None = None
    hours: float | None = None  # for a backlog
    is_too_slow: bool = False  # if cards could hold it, but none were found that meet its target

    @property
    def cards(self) -> int | None:
        if self.tensor_parallel_size is None or self.replicas is None:
            return None
        return self.tensor_parallel_size * self.replicas

    @property
    def cost_per_hour(self) -> float | None:
        if self.cards is None or self.card_price_per_hour is None:
            return None
        return self.cards * self.card_price_per_hour

    @property
    def total_cost(self) -> float | None:
        if self.hours is None or self.cost_per_hour is None:
            return None
        return self.hours * self.cost_per_hour

    def to_dict(self) -> dict[str, Any]:
        speed = self.speed._asdict() if self.speed else {}
        estimates = ("requests_per_second", "first_token_seconds", "token_seconds", "burst_seconds")
        return {
            **self.occupancy._asdict(),
            "n": self.shape.at_once,
            "total": self.shape.total,
            "rate": self.shape.rate,
            "image_scaled_down": self.image_scaled_down,
            "context_cut": self.context_cut,
            "cards": self.cards,
            "tensor_parallel_size": self.tensor_parallel_size,
            "data_parallel_size": self.replicas,
            "command": self.command,
            **{name: speed.get(name) for name in estimates},
            "first_token_p95_seconds": speed.get("first_token_p95_seconds"),
            "speed_limited_by": speed.get("limited_by"),
            "cost_per_1000_requests": self.cost_per_1000_requests,
            "cost_per_hour": self.cost_per_hour,
            "hours": self.hours,
            "total_cost": self.total_cost,
        }


class Study(NamedTuple):
    plan: Plan
    outcomes: Sequence[CardOutcome]
    precision: str = ""  # as --precisions names it; empty for that of the command itself
    caveat: str | None = None  # about this card's estimates, or why it has none
    kv_by_image_cap: Mapping[int, int] = {}
    has_speeds: bool = True

    @property
    def name(self) -> str:
        return f"{self.plan.device} {self.precision}".strip()

    def to_dict(self) -> dict[str, Any]:
        return {**self.plan.to_dict(), "workloads": [each.to_dict() for each in self.outcomes]}


class _Found(NamedTuple):
    deployment: Deployment | None
    curve: Sequence[Speed] = ()  # of which the last is at its full load
    hours: float | None = None  # for a backlog
    is_too_slow: bool = False


def study(inputs: StudyInputs, planner: Planner, precision: str = "") -> Study:
    plan = planner.plan()
    shapes = inputs.shapes
    if planner.blueprint.pooling:
        shapes = [shape._replace(output_tokens=0) for shape in shapes]
    outcomes = [_outcome(inputs, planner, plan, shape) for shape in shapes]
    curve = planner.solver.kv_by_image_cap() if inputs.with_curves else {}
    has_speeds = planner.target.card is not None and not _has_loops(plan)
    return Study(plan, outcomes, precision, _caveat(planner, plan), curve, has_speeds)


def _outcome(inputs: StudyInputs, planner: Planner, plan: Plan, shape: RequestShape) -> CardOutcome:
    occupancy = planner.occupancy(plan, shape)
    _check_cached(planner, plan, shape, occupancy)
    deployment, curve, hours, is_too_slow = _deployed(inputs, planner, plan, shape)
    served = deployment.plan if deployment else plan
    image_tokens = planner.image_tokens(shape, served.max_image_tokens)
    is_scaled_down = image_tokens < planner.image_tokens(shape, None)
    wanted_context = planner.settings.max_model_len or planner.programs.context_limit
    outcome = CardOutcome(
        shape,
        occupancy,
        image_scaled_down=served.fits and (is_scaled_down or _is_thinned(planner, served, shape)),
        context_cut=served.fits and served.max_model_len < wanted_context,
        card_price_per_hour=inputs.prices.get(plan.device),
        is_too_slow=is_too_slow,
    )
    if deployment is None:
        return outcome
    outcome = outcome._replace(
        tensor_parallel_size=served.tensor_parallel_size,
        replicas=deployment.replicas,
        command=_command(inputs, deployment),
        replica=PlannedReplica(served, deployment.planner.occupancy(served, shape)),
    )
    if not curve:
        return outcome
    cost = None
    if outcome.cost_per_hour is not None:
        cost = 1000 / curve[-1].requests_per_second / HOUR * outcome.cost_per_hour
    outcome = outcome._replace(speed=curve[-1], cost_per_1000_requests=cost, hours=hours)
    return outcome if shape.rate else outcome._replace(curve=curve)


def _check_cached(planner: Planner, plan: Plan, shape: RequestShape, held: Occupancy) -> None:
    """Media count at their full size, since only some of the cards may have to shrink them."""
    video = sum(layout.embeddings for layout in _whole_videos(planner, plan, shape))
    prompt = shape.input_tokens + planner.image_tokens(shape, None) + video + held.audio_tokens
    if shape.cached_tokens > prompt:
        raise SettingsError(
            f"In --workload, cached={shape.cached_tokens} is more than the prompt's {prompt:,} "
            "tokens. Count the cached text in in= too."
        )


def _deployed(inputs: StudyInputs, planner: Planner, plan: Plan, shape: RequestShape) -> _Found:
    card = planner.target.card
    if card is None or _has_loops(plan):  # then there can be no estimate
        return _Found(None if shape.needs_speed else deploy(planner, plan, shape))
    if shape.asks_for_cards and not shape.at_once:
        sized, has_room = size(planner, plan, shape, rates_of(card))
        if sized is None:
            return _Found(None, is_too_slow=has_room)
        return _Found(sized.deployment, [sized.speed], sized.hours)
    deployment = deploy(planner, plan, shape)
    if deployment is None:
        return _Found(None)
    model = SpeedModel(deployment.planner, deployment.plan, rates_of(card))
    curve = _speeds(model, deployment, shape, inputs.with_curves)
    if shape.total is None:
        return _Found(deployment, curve)
    of_one = model.speed(shape, cdiv(deployment.at_once, deployment.replicas))
    seconds = model.backlog_seconds(shape, of_one, cdiv(shape.total, deployment.replicas))
    return _Found(deployment, curve, seconds / HOUR)


def _is_thinned(planner: Planner, plan: Plan, shape: RequestShape) -> bool:
    """Whether the plan's limits take anything from the shape's videos."""
    served, wanted = planner.video_layouts(plan, shape), _whole_videos(planner, plan, shape)
    return any(
        each.embeddings < whole.embeddings for each, whole in zip(served, wanted, strict=True)
    )


def _whole_videos(planner: Planner, plan: Plan, shape: RequestShape) -> list[VideoLayout]:
    """What the shape's videos would become if memory set no limit."""
    context = planner.programs.context_limit
    whole = replace(
        plan,
        max_model_len=context,
        max_video_tokens=planner.settings.max_video_tokens or context,
        max_image_tokens=planner.programs.image_tokens(None),
    )
    return planner.video_layouts(whole, shape)


def _speeds(
    model: SpeedModel, deployment: Deployment, shape: RequestShape, with_fewer: bool
) -> list[Speed]:
    replicas = deployment.replicas
    counts = [deployment.at_once]
    while with_fewer and counts[0] > replicas:
        counts.insert(0, max(replicas, counts[0] // _CURVE_FACTOR))
    speeds = []
    for count in counts:
        # Where the count does not divide, all go at the pace of the fullest replica.
        one = model.speed(shape, cdiv(count, replicas))
        speeds.append(one._replace(at_once=count, requests_per_second=count / one.request_seconds))
    return speeds


def _has_loops(plan: Plan) -> bool:
    """XLA's own versions of these loop, and only a run would show how often."""
    return any("xla" in backend for op, backend in plan.kernels.items() if op in LOOPED_IN_XLA)


def _caveat(planner: Planner, plan: Plan) -> str | None:
    card = planner.target.card
    if card is None:
        return "Speed is estimated only for the cards that --gpu knows."
    if _has_loops(plan):
        return "Speed is not estimated for XLA's own attention, experts or sampler."
    timed = timed_card(card)
    if timed != card:
        return f"It has no published timings, so its speed is scaled from the {timed.name}'s."
    return None


def _command(inputs: StudyInputs, deployment: Deployment) -> str:
    """The user's own flags, with what the search has changed."""
    asked = Settings.parse(inputs.given)
    flags = dict(inputs.given)
    for name in declared(Settings):
        value = getattr(deployment.planner.settings, name)
        if value != getattr(asked, name):
            flags[name] = value
    if deployment.replicas > 1:
        flags["data_parallel_size"] = deployment.replicas
    return shlex.join(["jaxmm", "serve", inputs.model, *as_flags(flags)])
