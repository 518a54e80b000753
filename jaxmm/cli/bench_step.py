"""`jaxmm bench step`: where a step's time would go on a card, from the cost model."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import rich
import typer
from rich import box
from rich.table import Table

from jaxmm.cli.options import AsJson, ModelArgument, with_engine_flags
from jaxmm.errors import SettingsError
from jaxmm.options.settings import DEFAULT_MODEL, Settings

if TYPE_CHECKING:
    from jaxmm.cost.program_cost import Cost
    from jaxmm.cost.step_cost import StepCost

_USUAL_DECODES = (1, 32, 256)
_CAVEAT = (
    "Every time is modelled, and none is measured. The model assumes kernels as fast as vLLM's "
    "published ones."
)


def _counts(help_text: str) -> Any:
    return typer.Option(min=1, help=f"{help_text} Repeat for several.")


@with_engine_flags
def step(
    model: ModelArgument = DEFAULT_MODEL,
    gpu: Annotated[str, typer.Option(help="A card that need not be here.")] = "h100",
    decode: Annotated[list[int] | None, _counts("A step of this many decodes.")] = None,
    context: Annotated[int, typer.Option(min=1, help="Each decode's tokens so far.")] = 1000,
    prefill: Annotated[list[int] | None, _counts("A step of one prompt this long.")] = None,
    cached: Annotated[int, typer.Option(min=0, help="Tokens cached before each prefill.")] = 0,
    patches: Annotated[list[int] | None, _counts("The tower over one crop this large.")] = None,
    as_json: AsJson = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Model where a step's time would go, beside its physical floor. It needs only a config.

    By default the steps are decodes of 1, 32 and 256 requests, and a full prefill.
    """
    from jaxmm.compat import keep_to_the_cpu
    from jaxmm.cost.rates import rates_of
    from jaxmm.cost.step_cost import StepModel
    from jaxmm.engine.setup import open_model, set_up_planner
    from jaxmm.memory.cards import find_card
    from jaxmm.memory.solver import Solver
    from jaxmm.ops.kernel import Load

    parsed = Settings.parse(settings)
    keep_to_the_cpu()
    planner = set_up_planner(open_model(model, parsed), parsed, gpu)
    limits = Solver(planner.programs, parsed, planner.target).wanted
    if not (decode or prefill or patches):
        usual = () if planner.blueprint.pooling else _USUAL_DECODES
        decode = sorted({min(count, limits.max_num_seqs) for count in usual})
        prefill = [limits.max_num_batched_tokens]
    if decode and planner.blueprint.pooling:
        raise SettingsError("This model writes no text, so it has no step for --decode.")
    most_patches = planner.programs.buckets(limits).most_patches
    _check("--decode", decode, limits.max_num_seqs, "--max-num-seqs")
    _check("--prefill", prefill, limits.max_num_batched_tokens, "--max-num-batched-tokens")
    _check("--patches", patches, most_patches, "--max-image-tokens")

    loads = {}
    for count in decode or ():
        loads[f"decode, {count:,} x {context:,} tokens"] = Load(decodes=(context,) * count)
    for count in prefill or ():
        loads[f"prefill, {count:,} tokens after {cached:,}"] = Load(
            chunks=((count, cached + count),)
        )
    for count in patches or ():
        loads[f"tower, {count:,} patches"] = Load(crops=(count,))
    step_model = StepModel(planner.programs, limits, rates_of(find_card(gpu)))
    costs = {title: step_model.cost(load) for title, load in loads.items()}

    if as_json:
        steps = [_to_dict(title, cost) for title, cost in costs.items()]
        about = {"format_version": 1, "model": model, "device": gpu, "modelled": True}
        print(json.dumps({**about, "steps": steps}, indent=2))
        return
    for title, cost in costs.items():
        rich.print(_table(f"{title}, modelled for {gpu}", cost))
    print(_CAVEAT)


def _check(flag: str, values: list[int] | None, most: int, limit_flag: str) -> None:
    if values and max(values) > most:
        raise SettingsError(f"{flag} {max(values)} is over the {most} that {limit_flag} allows.")


def _to_dict(title: str, cost: "StepCost") -> dict[str, Any]:
    def figures(part: "Cost") -> dict[str, Any]:
        counts = {"launches": part.launches, "bytes": round(part.bytes), "flops": round(part.flops)}
        return {**counts, "modelled_seconds": part.seconds}

    return {
        "step": title,
        "programs": cost.programs,
        **figures(cost.total),
        "needed_bytes": round(cost.total.needed.bytes),
        "floor_seconds": cost.floor_seconds,
        "parts": {part.part: figures(part) for part in cost.parts},
    }


def _table(title: str, cost: "StepCost") -> Table:
    table = Table("", box=box.SIMPLE_HEAD, title=title, title_justify="left")
    for heading in ("Launches", "GB", "TFLOP", "Modelled ms", "Share"):
        table.add_column(heading, justify="right")
    rows = [
        (p.part, f"{p.launches:,}", p.bytes, p.flops, p.seconds) for p in (*cost.parts, cost.total)
    ]
    needed = cost.total.needed
    rows.append(("physical floor", "", needed.bytes, needed.flops, cost.floor_seconds))
    for name, launches, moved, flops, seconds in rows:
        figures = f"{moved / 1e9:,.2f}", f"{flops / 1e12:,.2f}", f"{1000 * seconds:,.2f}"
        table.add_row(name, launches, *figures, f"{seconds / cost.total.seconds:.0%}")
    return table
