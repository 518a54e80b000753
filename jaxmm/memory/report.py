"""The plan as people read it in a terminal."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from jaxmm.common.units import format_bytes, format_count
from jaxmm.memory.plan import Plan
from jaxmm.memory.workload import Occupancy

_BAR_CELLS = 72
_FREE = "\N{MIDDLE DOT}"


class PlanPart(NamedTuple):
    name: str
    size: int
    remark: str
    colour: str
    glyph: str  # tells the parts of a bar apart where there is no colour
    source: str = "exact"


def parts(plan: Plan) -> list[PlanPart]:
    """Neighbours differ in glyph, and the colours stay distinct to the colour-blind."""
    peak = plan.peak_program
    sets_peak = f"{peak.name} sets the peak, with {format_bytes(peak.temp_bytes)}"
    reserve = "outside XLA's buffers"
    if plan.reserve_measured_bytes is not None:
        reserve += f"; {format_bytes(plan.reserve_measured_bytes)} measured"
    weights = f"{plan.quantization} and {plan.dtype}" if plan.quantization else plan.dtype
    tokens = f"{plan.kv_cache_tokens:,} tokens"
    if plan.kv_cache_dtype != "auto":
        tokens += f" in {plan.kv_cache_dtype}"
    if plan.window_kv_tokens:
        tokens += f"; a request's windows take up to {plan.window_kv_tokens:,}"
    states = format_count(plan.max_num_seqs, "request")
    if plan.state_snapshots:
        states += f", and {plan.state_snapshots} snapshots for the prefix cache"
    slots = f"{format_count(plan.max_loras, 'slot')} of rank {plan.max_lora_rank}"
    adapters = PlanPart("Adapters", plan.adapters_bytes, slots, "#d55e00", "▀")
    return [
        PlanPart("Weights", plan.weights_bytes, weights, "#0072b2", "█"),
        *([adapters] if plan.adapters_bytes else []),
        PlanPart("KV cache", plan.kv_cache_bytes, tokens, "#009e73", "▓"),
        PlanPart(
            "Image cache", plan.image_cache_bytes, "recent images' embeddings", "#cc79a7", "■"
        ),
        PlanPart("Request state", plan.state_bytes, states, "#56b4e9", "▄"),
        PlanPart("Activations", plan.activation_bytes, sets_peak, "#e69f00", "▒"),
        PlanPart("Reserve", plan.reserve_bytes, reserve, "#999999", "░", "estimate"),
    ]


def scale_bytes(plan: Plan) -> int:
    """What a bar's whole length stands for. A host's memory would dwarf a plan for its CPU."""
    return max(plan.total_bytes, plan.budget_bytes if plan.device == "cpu" else plan.device_bytes)


def render(plan: Plan, occupancies: Sequence[Occupancy] = ()) -> RenderableType:
    table = Table(box=None, show_header=False, padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(style="dim")
    for part in parts(plan):
        if part.size:
            table.add_row(_label(part), format_bytes(part.size), part.source, part.remark)
    each = ", and all figures are for each" if plan.tensor_parallel_size > 1 else ""
    budget = f"of a budget of {format_bytes(plan.budget_bytes)}"
    table.add_row("  Total", format_bytes(plan.total_bytes), "", budget, style="bold")
    return Group(
        Text(
            f"{plan.model} on {devices(plan)} ({format_bytes(plan.device_bytes)}{each})",
            style="bold",
        ),
        _bar(plan, scale_bytes(plan), _BAR_CELLS),
        table,
        Text(verdict(plan), "green" if plan.fits else "red"),
        *(Text(f"It holds {occupancy}") for occupancy in occupancies if plan.fits),
        Text(kernels(plan), "dim"),
        *(Text(note, "dim") for note in plan.notes),
    )


def render_side_by_side(plans: Mapping[str, Plan], *, details: bool) -> RenderableType:
    """A bar for each name. `details` adds a column of figures for each, and its notes."""
    scale = max(map(scale_bytes, plans.values()))
    margin = 1 + max(map(len, plans))
    cells = max(_BAR_CELLS - margin, _BAR_CELLS // 3)
    bars = [Text(name.ljust(margin)) + _bar(plan, scale, cells) for name, plan in plans.items()]
    first = next(iter(plans.values()))
    count = first.tensor_parallel_size
    title = Text(first.model + (f", on each of {count} cards" if count > 1 else ""), style="bold")
    if not details:
        refused = [name for name, plan in plans.items() if not plan.fits]
        verdicts = [Text(f"It does not fit on: {', '.join(refused)}.", "red")] if refused else []
        return Group(title, *bars, Text("  ").join(map(_label, parts(first))), *verdicts)

    shared = [note for note in first.notes if all(note in plan.notes for plan in plans.values())]
    own = [f"{name}: {note}" for name, p in plans.items() for note in p.notes if note not in shared]
    return Group(
        title,
        *bars,
        _comparison(plans),
        *(Text(refusal(plan), "red") for plan in plans.values() if not plan.fits),
        *(Text(note, "dim") for note in own + shared),
    )


def _comparison(plans: Mapping[str, Plan]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    for name in plans:
        table.add_column(Text(name), justify="right", overflow="fold")
    for same in zip(*map(parts, plans.values()), strict=True):
        label = _label(same[0]) + Text(f" ({same[0].source})", "dim")
        table.add_row(label, *(format_bytes(part.size) for part in same))
    columns = [_summary(plan) for plan in plans.values()]
    for title in columns[0]:
        table.add_row(title, *(column[title] for column in columns))
    return table


def _summary(plan: Plan) -> dict[str, str]:
    counts = {
        "KV tokens": plan.kv_cache_tokens,
        "Longest context": plan.max_model_len,
        "Tokens an image": plan.max_image_tokens,
    }
    return {
        "Budget": format_bytes(plan.budget_bytes),
        "Fits": "yes" if plan.fits else "no",
        "Peak program": plan.peak_program.name,
        **{title: f"{count:,}" if plan.fits else "-" for title, count in counts.items()},
    }


def devices(plan: Plan) -> str:
    count = plan.tensor_parallel_size
    return f"{count} x {plan.device}" if count > 1 else plan.device


def verdict(plan: Plan) -> str:
    limits = f"{plan.max_model_len:,} tokens of context"
    if plan.max_image_tokens:
        limits += f" and up to {plan.max_image_tokens:,} for each image"
    return f"It fits, with {limits}." if plan.fits else refusal(plan)


def kernels(plan: Plan) -> str:
    by_backend: dict[str, list[str]] = {}
    for op, backend in plan.kernels.items():
        by_backend.setdefault(backend, []).append(op)
    uses = (
        f"{backend} for {'everything' if len(by_backend) == 1 else ', '.join(ops)}"
        for backend, ops in by_backend.items()
    )
    return f"Kernels: {'; '.join(uses)}."


def refusal(plan: Plan) -> str:
    """Why a plan does not fit, and what would."""
    shortfall = plan.total_bytes - plan.budget_bytes
    if shortfall > 0:
        cause = (
            f"it needs {format_bytes(plan.total_bytes)}, which is {format_bytes(shortfall)} more "
            f"than the budget of {format_bytes(plan.budget_bytes)}"
        )
    else:
        cause = f"its KV cache needs {format_bytes(plan.kv_cache_bytes)}, which is more than "
        cause += "--kv-cache-memory-bytes"
    advice = f" It fits with: {', or '.join(plan.suggestions)}" if plan.suggestions else ""
    return (
        f"{plan.model} does not fit on {devices(plan)} with a context of {plan.max_model_len:,} "
        f"tokens: {cause}.{advice}"
    )


def _label(part: PlanPart) -> Text:
    return Text.assemble((part.glyph, part.colour), " ", part.name)


def _bar(plan: Plan, scale: int, cells: int) -> Text:
    """The parts, then what is unused. A mark shows where a budget that is too small ends."""
    drawn = [(part.glyph, part.colour, part.size) for part in parts(plan)]
    drawn.append((_FREE, "dim", scale_bytes(plan) - plan.total_bytes))
    bar = Text()
    bytes_so_far = 0
    for glyph, style, size in drawn:
        bytes_so_far += size
        end = round(cells * bytes_so_far / scale)
        bar.append(glyph * (end - len(bar)), style)
    if plan.total_bytes > plan.budget_bytes:
        at = min(round(cells * plan.budget_bytes / scale), max(0, len(bar) - 1))
        return bar[:at] + Text("|", "bold red") + bar[at + 1 :]
    return bar
