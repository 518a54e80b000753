"""The plan as people read it."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from jaxmm.memory.plan import Plan
from jaxmm.units import format_bytes


def render(plan: Plan) -> RenderableType:
    peak = max(plan.programs, key=lambda program: program.temp_bytes)
    reserve = "outside XLA's buffers (an estimate)"
    if plan.reserve_measured_bytes is not None:
        reserve += f"; {format_bytes(plan.reserve_measured_bytes)} measured"
    parts = [
        ("Weights", plan.weights_bytes, plan.dtype),
        ("KV cache", plan.kv_cache_bytes, f"{plan.kv_cache_tokens:,} tokens"),
        ("Image cache", plan.image_cache_bytes, "embeddings of recent images"),
        ("Request state", plan.state_bytes, f"{plan.max_num_seqs} running requests"),
        ("Activations", plan.activation_bytes, f"the peak is {peak.name}"),
        ("Reserve", plan.reserve_bytes, reserve),
    ]
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column()
    table.add_column(justify="right")
    table.add_column(style="dim")
    for name, size, remark in parts:
        if size:
            table.add_row(name, format_bytes(size), remark)
    total = format_bytes(plan.total_bytes), f"of {format_bytes(plan.budget_bytes)}"
    table.add_row("Total", *total, style="bold")

    by_backend: dict[str, list[str]] = {}
    for op, backend in plan.kernels.items():
        by_backend.setdefault(backend, []).append(op)
    kernels = "; ".join(
        f"{backend} for {'everything' if len(by_backend) == 1 else ', '.join(ops)}"
        for backend, ops in by_backend.items()
    )
    limits = f"{plan.max_model_len:,} tokens of context, and {plan.max_image_tokens:,} an image"
    return Group(
        Text(f"{plan.model} on {plan.device}", style="bold"),
        table,
        Text(f"It fits: {limits}.", "green") if plan.fits else Text(refusal(plan), "red"),
        Text(f"Kernels: {kernels}."),
        *(Text(note, style="dim") for note in plan.notes),
    )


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
        f"{plan.model} does not fit on {plan.device} with a context of {plan.max_model_len:,} "
        f"tokens: {cause}.{advice}"
    )
