"""Brings a plan to life on the device, and settles for less if memory is shorter than planned."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

import jax
import numpy as np

from jaxmm.common.progress import console
from jaxmm.common.units import PAGE, format_bytes
from jaxmm.engine.self_check import SelfCheck
from jaxmm.errors import PlanError, PoolTooLargeError, first_line
from jaxmm.loading.loader import WeightLoader
from jaxmm.memory.plan import Plan
from jaxmm.memory.planner import Planner
from jaxmm.memory.report import refusal
from jaxmm.memory.target import ALLOCATOR_BYTES, Target
from jaxmm.runtime.runner import Runner
from jaxmm.runtime.shortage import shortage

logger = logging.getLogger("jaxmm")

_CUTS = (1 / 32, 1 / 8, 1 / 3)  # the share of the KV cache that each retry gives up


def start_runner(
    planner: Planner, open_weights: Callable[[], Iterable[np.ndarray]], check: SelfCheck | None
) -> tuple[Plan, Runner]:
    """A runner on which every program has run, and the plan that it holds to."""
    planner.check_kv_setting()
    target = planner.target
    loader = WeightLoader(planner.blueprint, open_weights, target.mesh)
    before = target.allocator_stats()
    try:
        if planner.should_fit():  # no weight is fetched for a model that does not
            loader.start()
        plan = planner.plan()
        if not plan.fits:
            raise PlanError(refusal(plan))
        plan, runner = _warm_runner(planner, plan, loader.wait(), check)
    except BaseException as error:
        loader.discard()
        if isinstance(error, PlanError) or not shortage(error):
            raise
        raise _explain_shortage(target, error) from error

    plan = replace(
        plan,
        peak_measured_bytes=_peak_since(before, target.allocator_stats()),
        reserve_measured_bytes=target.used_outside_pool(),
    )
    _log_peak(plan)
    return plan, runner


def _warm_runner(
    planner: Planner, plan: Plan, weights: list[jax.Array], check: SelfCheck | None
) -> tuple[Plan, Runner]:
    """Retries with fewer pages. That is no cure outside the pool, which never shrinks."""
    wanted_tokens = plan.kv_cache_tokens
    cuts = list(_CUTS)
    while True:
        pages = plan.kv_cache_tokens // PAGE
        runner = planner.programs.runner(plan.limits, pages, plan.state_snapshots, weights)
        try:
            if check:
                note = check.warm_up(runner, planner.programs.image_kwargs, plan.max_model_len)
                plan = replace(plan, notes=[*plan.notes, note])
            else:
                runner.warm_up()
            break
        except BaseException as error:
            runner.release_pools()
            if shortage(error) != "pool":
                raise
            failure = f"Warm-up with {plan.kv_cache_tokens:,} KV tokens failed: {first_line(error)}"
        if not cuts:
            raise PlanError(
                f"{failure} That was after {len(_CUTS)} retries with fewer pages. Set --memory "
                "to what is really free."
            )
        plan = _with_smaller_cache(planner, plan, cuts.pop(0))
        if not plan.fits:
            raise PlanError(f"{failure} With a larger reserve, {refusal(plan)}")
        logger.warning(f"{failure} Trying {plan.kv_cache_tokens:,}.")
    if plan.kv_cache_tokens < wanted_tokens:
        note = (
            f"The KV cache was lowered from {wanted_tokens:,} tokens, with which warm-up ran short."
        )
        plan = replace(plan, notes=[*plan.notes, note])
    return plan, runner


def _with_smaller_cache(planner: Planner, plan: Plan, share: float) -> Plan:
    """Moves that share of the KV cache, and what the plan left unused, into the reserve."""
    unused = plan.budget_bytes - plan.total_bytes
    cut = int(plan.kv_cache_bytes * share) + 1
    return planner.plan(reserve_bytes=plan.reserve_bytes + unused + cut)


def _explain_shortage(target: Target, error: BaseException) -> PlanError:
    cause = first_line(error)
    if shortage(error) == "pool":
        return PlanError(f"Memory ran out before the KV cache was made: {cause}")
    settings, variables = target.smaller_pool()
    cure = ", ".join(f"{name}={value}" for name, value in (variables or settings).items())
    if variables:
        cure += " in its environment"
    return PoolTooLargeError(
        f"Memory ran out outside XLA's pool ({cause}). The pool cannot shrink in a running "
        f"process, so start a new one with {cure}.",
        settings,
        variables,
    )


def _peak_since(before: dict[str, int], after: dict[str, int]) -> int | None:
    """None if the allocator keeps no figures, or if an earlier, higher peak hides this one."""
    if after.get("peak_bytes_in_use", 0) <= before.get("peak_bytes_in_use", 0):
        return None
    return after["peak_bytes_in_use"] - before.get("bytes_in_use", 0)


def _log_peak(plan: Plan) -> None:
    planned = format_bytes(plan.peak_bytes)
    measured = plan.peak_measured_bytes
    if measured is None:
        console.print(f"Peak memory: {planned} planned. It could not be measured here.")
        return
    console.print(f"Peak memory: {planned} planned, {format_bytes(measured)} measured in warm-up.")
    if measured > plan.peak_bytes + ALLOCATOR_BYTES:
        logger.warning(f"The peak was {format_bytes(measured - plan.peak_bytes)} above the plan.")
