"""The ranked table and the sentences that the terminal and the page share."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxmm.common.units import format_bytes
from jaxmm.memory.plan import Plan
from jaxmm.memory.planner import MOST_DEVICES
from jaxmm.profiling.study import CardOutcome, Replica, Study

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
    def replica(self) -> Replica:
        return self.outcome.replica or Replica(self.study.plan, self.outcome.occupancy)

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


class Ranking(NamedTuple):
    """One workload on every card and precision, the best first."""

    rows: list[Row]

    @property
    def title(self) -> str:
        shape = self.rows[0].outcome.shape
        return f"{shape}, {shape.at_once:,} at once" if shape.at_once else str(shape)

    @property
    def is_priced(self) -> bool:
        return any(row.outcome.card_price_per_hour is not None for row in self.rows)

    @property
    def exact_headings(self) -> list[str]:
        count = "Cards" if self.rows[0].outcome.shape.at_once else "At once"
        return [count, "Hourly cost"] if self.is_priced else [count]

    @property
    def estimated_headings(self) -> list[str]:
        if self.rows[0].study.plan.task != "generate":
            cost = ["Cost of 1,000 items"] if self.is_priced else []
            return ["Items a second", "Time for each", *cost, "Limited by"]
        cost = ["Cost of 1,000 requests"] if self.is_priced else []
        return ["Requests a second", "First token", "Next tokens", *cost, "Limited by"]

    def cells(self, row: Row) -> list[str]:
        """Under the exact headings, and then the estimated ones."""
        outcome = row.outcome
        speed = outcome.speed
        count = outcome.cards if outcome.shape.at_once else outcome.occupancy.requests
        cells = [f"{count:,}" if count else "-"]
        if self.is_priced:
            cells.append(money(outcome.cost_per_hour))
        if speed is None:
            reason = "-" if outcome.cards else outcome.occupancy.limited_by
            return [*cells, *["-"] * (len(self.estimated_headings) - 1), reason]
        cells += [figure(speed.requests_per_second), duration(speed.first_token_seconds)]
        if row.study.plan.task == "generate":
            cells.append(duration(speed.token_seconds))
        if self.is_priced:
            cost = outcome.cost_per_1000_requests
            cells.append("no price" if cost is None else figure(cost))
        return [*cells, speed.limited_by]

    def legend(self) -> Iterator[str]:
        if self.is_priced:
            yield "Ranked by the cost of 1,000 requests, then by requests a second on each card."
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
    cost = outcome.cost_per_1000_requests
    per_card = outcome.speed.requests_per_second / (outcome.cards or 1) if outcome.speed else 0
    return (
        not outcome.cards,
        outcome.image_scaled_down,
        math.inf if cost is None else cost,
        -per_card,
    )


def deployment(row: Row) -> str:
    """How many cards hold a workload that has a count. That is exact."""
    outcome = row.outcome
    wanted = f"{outcome.shape.at_once:,} at once"
    if outcome.cards is None:
        return f"No count of {row.study.name} holds {wanted}, for {outcome.occupancy.limited_by}."
    text = f"For {wanted}, use {outcome.cards:,} x {row.study.name}"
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
    text = (
        f"With {speed.at_once:,} at once, about {figure(speed.requests_per_second)} {items} a "
        f"second. {wait} takes {duration(speed.first_token_seconds)}"
    )
    if speed.at_once > 1:
        text += f", or up to {duration(speed.burst_seconds)} if all arrive together"
    if speed.token_seconds is not None:
        text += f", and each next one {duration(speed.token_seconds)}"
    text += f". The limit is {speed.limited_by}, with {speed.share:.0%} of the time."
    if outcome.cost_per_1000_requests is not None:
        text += (
            f" At your price of {money(outcome.card_price_per_hour)} for a card's hour, it costs "
            f"{money(outcome.cost_per_hour)} an hour, or {figure(outcome.cost_per_1000_requests)} "
            f"for 1,000 {items}, in the same currency."
        )
    return text


def money(value: float | None) -> str:
    """With two decimals, or more if its first three digits need them."""
    if value is None:
        return "-"
    return f"{value:,.2f}" if value >= 1 or value == round(value, 2) else figure(value)


def figure(value: float | None) -> str:
    """To three digits, with no exponent."""
    if value is None:
        return "-"
    decimals = max(0, 2 - math.floor(math.log10(value))) if value else 0
    return f"{value:,.{decimals}f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(1000 * seconds)} ms"
