"""`jaxmm profile`: memory, speed, card count and cost, without the weights."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import rich
import typer

from jaxmm.cli.options import ModelArgument, with_engine_flags
from jaxmm.errors import SettingsError
from jaxmm.memory.workload import EXAMPLE, RequestShape
from jaxmm.options.parsers import split_list
from jaxmm.options.settings import DEFAULT_MODEL, Settings

if TYPE_CHECKING:
    from jaxmm.profiling.study import Study

_PRECISIONS = {
    "fp8": {"quantization": "fp8"},
    "int4": {"quantization": "int4"},
    "fp8-kv": {"kv_cache_dtype": "fp8"},
    "fp8+fp8-kv": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "int4+fp8-kv": {"quantization": "int4", "kv_cache_dtype": "fp8"},
}


def _several(help_text: str) -> Any:
    return typer.Option(help=help_text, show_default=False)


@with_engine_flags
def profile(
    model: ModelArgument = DEFAULT_MODEL,
    gpu: Annotated[
        list[str] | None, _several("A card that need not be here, like h100; several; or all.")
    ] = None,
    workload: Annotated[
        list[str] | None,
        _several(
            "A request's shape, and its traffic, like n=50, total=100000,hours=8 or "
            f"rate=2,first_token=1.5. Default: {EXAMPLE}."
        ),
    ] = None,
    price: Annotated[
        list[str] | None, _several("A card's price for an hour, like h100=2.50.")
    ] = None,
    precisions: Annotated[
        list[str] | None, _several(f"Compare these too: {', '.join(_PRECISIONS)}.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write the report as a web page.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object, or a list for several cards.")
    ] = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Show what a model needs and how fast it would be. Exits with 1 if it does not fit."""
    shapes = [RequestShape.parse(text) for text in workload or [EXAMPLE]]
    parsed = Settings.parse(settings)
    if html and not html.parent.is_dir():
        raise SettingsError(f"--html {html}: there is no folder {html.parent}.")
    cards = _cards(gpu or [])
    prices = _prices(price or [], cards)
    changes = {"": {}, **_precision_changes(precisions)}

    from jaxmm.compat import keep_to_the_cpu
    from jaxmm.engine.setup import open_model, set_up_planner
    from jaxmm.profiling import terminal
    from jaxmm.profiling.study import StudyInputs, study

    if gpu:  # a forecast takes nothing of a card that happens to be here
        keep_to_the_cpu()
    blueprint = open_model(model, parsed)
    for change in changes.values():  # a precision that this model cannot have is refused at once
        blueprint.variant(replace(parsed, **change))
    is_few = max(1, len(cards)) * len(changes) <= terminal.MOST_SIDE_BY_SIDE
    inputs = StudyInputs(model, settings, shapes, prices, with_curves=bool(html) and is_few)
    by_card = []
    for card, card_settings in _settings_by_card(list(cards.values()), parsed).items():
        planner = set_up_planner(blueprint, card_settings, card)
        planners = {
            name: planner.changed(**each) if each else planner for name, each in changes.items()
        }
        by_card.append([study(inputs, each, name) for name, each in planners.items() if each])

    studies = [each for own in by_card for each in own]
    if as_json:
        objects = [_to_json(*own) for own in by_card]
        print(json.dumps(objects if len(objects) > 1 else objects[0], indent=2))
    else:
        terminal.show(studies, rich.get_console())
    if html:
        _write_page(html, studies)
    raise typer.Exit(0 if all(own[0].plan.fits for own in by_card) else 1)


def _to_json(asked: "Study", *others: "Study") -> dict[str, Any]:
    by_precision = {other.precision: other.to_dict() for other in others}
    return {**asked.to_dict(), "other_precisions": by_precision}


def _write_page(path: Path, studies: Sequence["Study"]) -> None:
    from jaxmm.profiling.page import render_page

    try:
        path.write_text(render_page(studies), "utf-8")
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from None


def _cards(given: list[str]) -> dict[str, str]:
    """What --gpu says of each card, by the card's name."""
    from jaxmm.memory.cards import CARDS, find_card

    cards: dict[str, str] = {}
    for item in (item.strip().lower() for text in given for item in text.split(",")):
        for text in CARDS if item == "all" else [item]:
            name = find_card(text).name
            if cards.setdefault(name, text) != text:
                raise SettingsError(f"--gpu has two cards named {name}.")
    return cards


def _prices(given: list[str], cards: dict[str, str]) -> dict[str, float]:
    prices = {}
    for item in (item.strip().lower() for text in given for item in text.split(",")):
        name, _, number = item.rpartition("=")
        try:
            prices[name] = float(number)
        except ValueError:
            prices[name] = math.nan
        if not (name and 0 <= prices[name] < math.inf):
            raise SettingsError(
                f"--price is like h100=2.50, for an hour. It cannot be {item!r:.40}."
            )
        if name not in cards:
            raise SettingsError(f"--price names {name}, which --gpu does not.")
    return prices


def _precision_changes(given: list[str] | None) -> dict[str, dict[str, Any]]:
    names = [name.lower() for name in split_list(given)]
    for name in names:
        if name not in _PRECISIONS:
            raise SettingsError(f"--precisions are {', '.join(_PRECISIONS)}, not {name!r:.40}.")
    return {name: _PRECISIONS[name] for name in names}


def _settings_by_card(cards: list[str], settings: Settings) -> dict[str | None, Settings]:
    """The card None is this machine. In a comparison, --memory narrows only the larger cards."""
    from jaxmm.memory.cards import find_card

    if not cards:
        return {None: settings}
    if len(cards) < 2 or not settings.memory:
        return dict.fromkeys(cards, settings)
    return {
        card: replace(settings, memory=min(settings.memory, find_card(card).memory_bytes))
        for card in cards
    }
