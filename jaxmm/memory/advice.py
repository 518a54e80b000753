"""What a plan tells its user: which limits were lowered, and which flags would make it fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxmm.common.units import MIB, format_bytes
from jaxmm.memory.probing import CPU_ROOM_BYTES
from jaxmm.memory.solver import Fit, Solver
from jaxmm.memory.target import round_up
from jaxmm.options.settings import flag

_MARGIN = 1.02  # the final programs may need a little more than the probes
_SMALL_STEP_TOKENS = 512
_FEW_REQUESTS = 32


def notes(solver: Solver, fit: Fit) -> Iterator[str]:
    if solver.target.budget_bytes is None:
        yield (
            f"On the CPU the default budget is the weights plus {format_bytes(CPU_ROOM_BYTES)}. "
            "--memory changes it."
        )
    if fit.fits:
        yield from _lowered_limits(solver, fit)
    if fit.limits.max_image_tokens >= fit.limits.max_model_len:
        yield "The largest images do not fit the context. --max-image-tokens scales them down."


def suggestions(solver: Solver, fit: Fit) -> list[str]:
    """Flags with which the same command has been forecast to fit."""
    found = []
    for change in _remedies(solver, fit):
        target = solver.target
        if "memory" in change:
            target = replace(target, budget_bytes=change["memory"])
        if Solver(solver.model, replace(solver.settings, **change), target).should_fit():
            found.append(" ".join(_as_flag(name, value) for name, value in change.items()))
    return found


def kv_setting_cures(solver: Solver) -> Iterator[dict[str, Any]]:
    """For a --kv-cache-memory-bytes that cannot hold one request."""
    yield {"kv_cache_memory_bytes": solver.least_kv_bytes}
    pages = (solver.settings.kv_cache_memory_bytes or 0) // solver.model.page_bytes
    if context := solver.model.longest(pages, solver.wanted):
        yield {"max_model_len": context}


def _lowered_limits(solver: Solver, fit: Fit) -> Iterator[str]:
    model = solver.model
    wanted = solver.wanted
    got = fit.limits
    if wanted.max_image_tokens < (asked := model.image_tokens(solver.settings.max_image_tokens)):
        yield (
            f"--max-image-tokens was lowered from {asked:,} to {wanted.max_image_tokens:,}: this "
            "model computes an image in one step, which --max-num-batched-tokens limits."
        )
    if got.max_image_tokens < wanted.max_image_tokens:
        left = max(0, solver.spare - model.probe(wanted).total_bytes)
        yield (
            f"--max-image-tokens was lowered from {wanted.max_image_tokens:,} to "
            f"{got.max_image_tokens:,}: the larger images left {format_bytes(left)} for the KV "
            f"cache, which needs {format_bytes(solver.good_kv_bytes)}."
        )
    if got.max_model_len < wanted.max_model_len:
        needed = model.pages_for(wanted.max_model_len, got) * model.page_bytes
        yield (
            f"--max-model-len was lowered from {wanted.max_model_len:,} to "
            f"{got.max_model_len:,}: one request of the full length needs "
            f"{format_bytes(needed)} of KV cache, and there is "
            f"{format_bytes(fit.pages * model.page_bytes)}."
        )
    if model.request_bytes and solver.settings.enable_prefix_caching and not fit.snapshots:
        yield (
            "Prefix caching is off: it needs snapshots of this model's recurrent state, of "
            f"{format_bytes(model.request_bytes)} each. A lower --max-model-len makes room."
        )
    if not solver.settings.max_num_seqs and got.max_num_seqs == solver.affordable_requests:
        yield (
            f"--max-num-seqs was lowered to {got.max_num_seqs:,}: each request's state takes "
            f"{format_bytes(model.request_bytes)}, and together they get a third of what "
            "the weights leave."
        )


def _remedies(solver: Solver, fit: Fit) -> Iterator[dict[str, Any]]:
    """Changes of the settings that are worth a forecast."""
    settings = solver.settings
    limits = fit.limits
    page_bytes = solver.model.page_bytes
    lowest_image_cap = solver.model.lowest_image_cap

    if solver.kv_setting_is_too_small:
        yield from kv_setting_cures(solver)
        return
    pages = (solver.spare - int(fit.footprint.total_bytes * _MARGIN) - MIB) // page_bytes
    if settings.kv_cache_memory_bytes:
        if pages > 0:
            yield {"kv_cache_memory_bytes": min(pages, fit.pages) * page_bytes}
        pages = min(pages, settings.kv_cache_memory_bytes // page_bytes)
    if 0 < (context := solver.model.longest(pages, limits)) < limits.max_model_len:
        yield {"max_model_len": context}
    if solver.spare > 0 and limits.max_image_tokens > lowest_image_cap:
        yield {"max_image_tokens": lowest_image_cap}
    span = limits.max_image_tokens if solver.model.has_spans else 0
    if solver.spare > 0 and span <= _SMALL_STEP_TOKENS < limits.max_num_batched_tokens:
        requests = min(_FEW_REQUESTS, limits.max_num_seqs)
        yield {"max_num_batched_tokens": _SMALL_STEP_TOKENS, "max_num_seqs": requests}

    needed = solver.budget - solver.spare + fit.footprint.total_bytes + fit.pages * page_bytes
    memory = round_up(int(needed * _MARGIN))
    if solver.budget < memory <= solver.target.ceiling_bytes:
        if settings.gpu_memory_utilization:
            yield {"memory": memory, "gpu_memory_utilization": 1}
        else:
            yield {"memory": memory}


def _as_flag(name: str, value: int) -> str:
    return f"{flag(name)} {value // MIB}MiB" if name == "memory" else f"{flag(name)} {value}"
