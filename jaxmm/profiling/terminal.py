"""The answer of `jaxmm profile`, in a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from jaxmm.memory import report
from jaxmm.profiling import ranking
from jaxmm.profiling.ranking import Ranking, Row
from jaxmm.profiling.study import Study

MOST_SIDE_BY_SIDE = 4  # with more cards and precisions, each one's details are left to the JSON
_HEADING_WIDTH = 9  # with which a priced table fits 80 columns


def show(studies: Sequence[Study], console: Console) -> None:
    parts = _alone(studies[0]) if len(studies) == 1 else _compared(studies)
    console.print(Group(*parts), crop=False)  # a command to be copied must stay whole


def _alone(study: Study) -> Iterator[RenderableType]:
    yield report.render(study.plan, [outcome.occupancy for outcome in study.outcomes])
    for table in ranking.rankings([study]):
        (row,) = table.rows
        if row.outcome.speed or row.outcome.shape.asks_for_cards:
            yield Text(f"\n{table.title}", "bold")
        if row.outcome.shape.asks_for_cards:
            yield from _deployment(row)
        if row.outcome.speed:
            yield Text(f"Estimated: {ranking.estimate(row)}")
    if any(outcome.speed for outcome in study.outcomes):
        yield Text(ranking.ESTIMATES, "dim")
    if study.caveat:
        yield Text(study.caveat, "dim")


def _compared(studies: Sequence[Study]) -> Iterator[RenderableType]:
    plans = {study.name: study.plan for study in studies}
    is_few = len(studies) <= MOST_SIDE_BY_SIDE
    yield report.render_side_by_side(plans, details=is_few)
    for table in ranking.rankings(studies):
        yield Text(f"\n{table.title}", "bold")
        yield _table(table)
        yield from (Text(line, "dim") for line in table.legend())
        if table.rows[0].outcome.shape.asks_for_cards:
            yield from _deployment(table.rows[0])
    if any(outcome.speed for study in studies for outcome in study.outcomes):
        yield Text(f"\n~ {ranking.ESTIMATES}", "dim")
    if is_few:
        caveats = [f"{study.plan.device}: {study.caveat}" for study in studies if study.caveat]
        yield from (Text(caveat, "dim") for caveat in dict.fromkeys(caveats))
    else:
        yield Text("Name fewer cards, or add --html, for each one's parts and notes.", "dim")


def _table(ranked: Ranking) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("", overflow="fold")
    *figures, limit = ranked.estimated_headings
    for heading in [*ranked.exact_headings, *(f"~{each}" for each in figures)]:
        lines = textwrap.wrap(heading, _HEADING_WIDTH)
        table.add_column("\n".join(lines), justify="right", no_wrap=True)
    table.add_column(f"~{limit}", overflow="fold")
    for row in ranked.rows:
        table.add_row(Text(row.name), *ranked.cells(row))
    return table


def _deployment(row: Row) -> Iterator[RenderableType]:
    yield Text(ranking.deployment(row))
    if row.outcome.command:
        yield Text(f"  {row.outcome.command}", "cyan", no_wrap=True, overflow="ignore")
    for note in filter(None, (ranking.as_a_batch(row), ranking.memory(row))):
        yield Text(note, "dim")
