"""The ranked table and the sentences that the terminal and the page share."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxmm.common.units import format_bytes
from jaxmm.memory.plan import Plan
from jaxmm.memory.planner import MOST_DEVICES
from jaxmm.memory.workload import RequestShape
from jaxmm.profiling.figures import duration, figure, long_duration, money, whole
from jaxmm.profiling.speed import Speed
from jaxmm.profiling.study import CardOutcome, PlannedReplica, Study

ESTIMATES = (
    "Speeds and costs are estimates, and none is measured: they assume kernels as fast as vLLM's "
    "published ones."
)
_SCALED = "*"
_CUT = "\N{DAGGER}"
_AMPLE_CONTEXT = 2  # times the workload's tokens; a cut that leaves so much is not marked


class Row(NamedTuple):
    study: Study
    outcome: CardOutcome

    @property
    def replica(self) -> PlannedReplica:
        return self.outcome.replica or PlannedReplica(self.study.plan, self.outcome.occupancy)

    @property
    def has_own_plan(self) -> bool:
        """Whether the advice is for another plan than the study's, such as one for two cards."""
        return self.replica.plan != self.study.plan

    @property
    def has_tight_context(self) -> bool:
        plan, occupancy = self.replica
        return self.outcome.context_cut and plan.max_model_len < _AMPLE_CONTEXT * occupancy.tokens

    @property
    def name(self) -> str:
        marks = _SCALED if self.outcome.image_scaled_down else ""
        marks += _CUT if self.has_tight_context else ""
        return f"{self.study.name} {marks}".strip()


def _of_speed(field: str, show: Callable[[Any], str]) -> Callable[[Row], str]:
    return lambda row: show(getattr(row.outcome.speed, field, None))


def _cost(row: Row, value: float | None, show: Callable[[float | None], str]) -> str:
    return "no price" if row.outcome.speed and value is None else show(value)


def _limit(row: Row) -> str:
    outcome = row.outcome
    if outcome.speed:
        return outcome.speed.limited_by
    if outcome.is_too_slow:
        return "latency"
    return "-" if outcome.cards or _lacks_speeds(row) else outcome.occupancy.limited_by


def _lacks_speeds(row: Row) -> bool:
    return row.outcome.shape.needs_speed and not row.study.has_speeds


_CELLS: dict[str, Callable[[Row], str]] = {
    "Cards": lambda row: whole(row.outcome.cards),
    "At once": lambda row: whole(row.outcome.occupancy.requests),
    "Hourly cost": lambda row: money(row.outcome.cost_per_hour),
    "Requests a second": _of_speed("requests_per_second", figure),
    "Items a second": _of_speed("requests_per_second", figure),
    "First token": _of_speed("first_token_seconds", duration),
    "Time for each": _of_speed("first_token_seconds", duration),
    "95th percentile": _of_speed("first_token_p95_seconds", duration),
    "Next tokens": _of_speed("token_seconds", duration),
    "Hours": lambda row: figure(row.outcome.hours),
    "Total cost": lambda row: _cost(row, row.outcome.total_cost, money),
    "Cost of 1,000 requests": lambda row: _cost(row, row.outcome.cost_per_1000_requests, figure),
    "Cost of 1,000 items": lambda row: _cost(row, row.outcome.cost_per_1000_requests, figure),
    "Limited by": _limit,
}


class Ranking(NamedTuple):
    """One workload on every card and precision, the best first."""

    rows: list[Row]

    @property
    def shape(self) -> RequestShape:
        return self.rows[0].outcome.shape

    @property
    def title(self) -> str:
        return f"{self.shape}, {traffic(self.shape)}" if traffic(self.shape) else str(self.shape)

    @property
    def is_priced(self) -> bool:
        return any(row.outcome.card_price_per_hour is not None for row in self.rows)

    @property
    def exact_headings(self) -> list[str]:
        return [heading for heading, is_exact in self._columns() if is_exact]

    @property
    def estimated_headings(self) -> list[str]:
        return [heading for heading, is_exact in self._columns() if not is_exact]

    def cells(self, row: Row) -> list[str]:
        """Under the exact headings, and then the estimated ones."""
        return [_CELLS[heading](row) for heading, _ in self._columns()]

    def _columns(self) -> list[tuple[str, bool]]:
        """Each one's heading, and whether its figures are exact."""
        shape = self.shape
        generates = self.rows[0].study.plan.task == "generate"
        per_second = "Requests a second" if generates else "Items a second"
        waits = ["First token", "Next tokens"] if generates else ["Time for each"]
        if shape.total:
            estimates, cost = [per_second, "Hours"], ["Total cost"]
        elif shape.rate:
            estimates, cost = [waits[0], "95th percentile", *waits[1:]], []
        else:
            estimates = [per_second, *waits]
            cost = ["Cost of 1,000 requests" if generates else "Cost of 1,000 items"]
        size = ["Cards" if shape.asks_for_cards else "At once"]
        if self.is_priced:
            size.append("Hourly cost")
            estimates += cost
        is_size_exact = not shape.needs_speed
        estimates.append("Limited by")
        return [(each, is_size_exact) for each in size] + [(each, False) for each in estimates]

    def legend(self) -> Iterator[str]:
        if self.is_priced:
            cost = "cost of an hour" if self.shape.rate else "cost of 1,000 requests"
            cost = "total cost" if self.shape.total else cost
            yield f"Ranked by the {cost}, then by requests a second on each card."
            yield from self._prices()
        else:
            yield "Ranked by requests a second on each card."
        if any(row.outcome.image_scaled_down for row in self.rows):
            yield f"{_SCALED} The images are scaled down, so it does less work. These come last."
        for row in self.rows:
            if row.has_tight_context:
                plan, occupancy = row.replica
                yield (
                    f"{_CUT} On {row.study.name}, the KV cache limits a request to "
                    f"{plan.max_model_len:,} tokens. This workload needs {occupancy.tokens:,}."
                )

    def _prices(self) -> Iterator[str]:
        prices = {row.study.plan.device: row.outcome.card_price_per_hour for row in self.rows}
        given = (f"{card} at {money(price)}" for card, price in prices.items() if price is not None)
        yield f"Costs are in the currency of your prices for a card's hour: {', '.join(given)}."
        if missing := [card for card, price in prices.items() if price is None]:
            yield (
                f"There is no --price for {', '.join(missing)}. A card with no price ranks after "
                "those with one, even if it is faster."
            )


def rankings(studies: Sequence[Study]) -> list[Ranking]:
    """One for each workload."""
    by_study = [[Row(study, outcome) for outcome in study.outcomes] for study in studies]
    return [Ranking(sorted(rows, key=_rank)) for rows in zip(*by_study, strict=True)]


def _rank(row: Row) -> tuple[bool, bool, float, float]:
    outcome = row.outcome
    cost = outcome.total_cost if outcome.shape.total else outcome.cost_per_1000_requests
    per_card = outcome.speed.requests_per_second / (outcome.cards or 1) if outcome.speed else 0
    return (
        not outcome.cards,
        outcome.image_scaled_down,
        math.inf if cost is None else cost,
        -per_card,
    )


def traffic(shape: RequestShape) -> str:
    parts = []
    if shape.total:
        deadline = f" within {shape.deadline_hours:,g} h" if shape.deadline_hours else ""
        parts.append(f"{shape.total:,} in all{deadline}")
    if shape.at_once:
        parts.append(f"{shape.at_once:,} at once")
    if shape.rate:
        parts.append(f"{shape.rate:,g} a second")
    if shape.first_token_seconds:
        parts.append(f"95% started within {shape.first_token_seconds:,g} s")
    return ", ".join(parts)


def deployment(row: Row) -> str:
    """How many cards a workload needs. For a count at once, that is exact."""
    outcome = row.outcome
    wanted = traffic(outcome.shape)
    name = row.study.name
    if _lacks_speeds(row):
        return f"With no estimate of its speed, {name} cannot be sized for {wanted}."
    if outcome.is_too_slow:
        return f"Even many of {name} would be too slow for {wanted}."
    if outcome.cards is None:
        held = wanted if outcome.shape.at_once else "such a request"
        return f"No count of {name} holds {held}, for {outcome.occupancy.limited_by}."
    text = f"For {wanted}, use {outcome.cards:,} x {name}"
    if outcome.replicas != 1:
        size = outcome.tensor_parallel_size
        each = f", each over {size}" if size != 1 else ""
        text += f" ({outcome.replicas:,} replicas{each})"
    elif outcome.cards > 1:
        text += " together"
    if outcome.image_scaled_down:
        text += ", with the images scaled down"
    if outcome.cards > MOST_DEVICES:
        text += ". Few machines have so many, so spread the replicas over several"
    return f"{text}:"


def as_a_batch(row: Row) -> str | None:
    if not (row.outcome.shape.total and row.outcome.replicas) or row.study.plan.task == "score":
        return None
    text = "For files on disk, give the same flags to jaxmm batch"
    if row.outcome.replicas > 1:
        text += f", with --ray auto --ray-workers {row.outcome.replicas} for --data-parallel-size"
    return f"{text}."


def cards_of(plan: Plan) -> str:
    return f"{plan.tensor_parallel_size} x {plan.device}"


def memory(row: Row) -> str | None:
    """How the advice's memory relates to the study's. None if they are the same."""
    plan = row.replica.plan
    shown = f"The memory above is for {cards_of(row.study.plan)}"
    if row.has_own_plan:
        return (
            f"{shown} with your flags. With this command, each card has "
            f"{format_bytes(plan.weights_bytes)} of weights and "
            f"{format_bytes(plan.kv_cache_bytes)} of KV cache."
        )
    return f"{shown}, which is one replica." if (row.outcome.replicas or 1) > 1 else None


def estimate(row: Row) -> str:
    outcome = row.outcome
    speed = outcome.speed
    assert speed
    generates = row.study.plan.task == "generate"
    items, wait = ("requests", "The first token") if generates else ("items", "Each")
    text = ""
    if not outcome.shape.rate:
        text += f"With {speed.at_once:,} at once, about {figure(speed.requests_per_second)} "
        text += f"{items} a second. "
    if outcome.hours is not None:
        text += f"The whole backlog takes {long_duration(outcome.hours)}"
    else:
        text += f"{wait} takes {_waits(speed)}"
    text += f". The limit is {speed.limited_by}, with {speed.share:.0%} of the time."
    if outcome.shape.cached_tokens and not row.replica.plan.prefix_caching:
        text += " This plan has no prefix cache, so every token is computed."
    if outcome.cost_per_hour is None:
        return text
    text += f" At your price of {money(outcome.card_price_per_hour)} for a card's hour, it costs "
    text += f"{money(outcome.cost_per_hour)} an hour, "
    if outcome.shape.rate:
        text += "busy or not"
    elif outcome.shape.total:
        text += f"or {money(outcome.total_cost)} in all"
    else:
        text += f"or {figure(outcome.cost_per_1000_requests)} for 1,000 {items}"
    return f"{text}, in the same currency."


def _waits(speed: Speed) -> str:
    text = duration(speed.first_token_seconds)
    if speed.first_token_p95_seconds:
        text += f", or {duration(speed.first_token_p95_seconds)} at the 95th percentile"
    elif speed.at_once > 1:
        text += f", or up to {duration(speed.burst_seconds)} if all arrive together"
    if speed.token_seconds is not None:
        text += f", and each next one {duration(speed.token_seconds)}"
    return text
