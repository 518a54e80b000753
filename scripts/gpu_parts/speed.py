"""A model of Qwen2.5-VL-7B's shape: a lone decode step, and throughput on captioning."""

import asyncio
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
from measurements.compare_transformers import dummy_qwen
from measurements.session_forecast import measured_prompts, tokens_per_second

from gpu_parts import plan_checks
from gpu_parts.run import Finding, model_folder
from jaxmm import AsyncLLM
from jaxmm.bench.baselines import copy_bytes_per_second
from jaxmm.bench.load import run_library
from jaxmm.bench.workloads import Session, sessions
from jaxmm.compat import keep_to_the_cpu
from jaxmm.cost.rates import rates_of
from jaxmm.engine.setup import open_model, set_up_planner
from jaxmm.memory.cards import CARDS
from jaxmm.options.settings import Settings
from jaxmm.profiling.speed import SpeedModel
from jaxmm.tuning.child import TrialProcess

STEP_TARGET = 1.3  # times the time to read the weights


class Captioning(NamedTuple):
    """The work that jaxmm and transformers both do."""

    model: Path
    sessions: list[Session]
    concurrency: int


def captioning(small):
    if small:
        model = dummy_qwen(model_folder("speed-toy"), real=False)
        return Captioning(model, sessions("captioning", 2, 0, 2), concurrency=2)
    model = dummy_qwen(model_folder("speed"), real=True)
    return Captioning(model, sessions("captioning", 256, 0, None), concurrency=128)


def check(run):
    work = captioning(run.small)
    with TrialProcess() as child:  # which is gone before the engine takes the card
        bandwidth = child.call(copy_bytes_per_second)
    settings = {"max_image_tokens": 1024}
    if run.small:
        settings = {"max_image_tokens": 16, "max_num_seqs": 2, "max_num_batched_tokens": 32}
    if run.small and run.machine.gpu:
        settings["memory"] = "4GiB"

    started = time.monotonic()
    with AsyncLLM(work.model, load_format="dummy", kernels=run.kernels, **settings) as llm:
        yield plan_checks.started(llm.plan, time.monotonic() - started)
        yield from plan_checks.after_start(llm.plan)
        before = llm.stats

        alone = [Session([[{"type": "text", "text": "Go on."}]], 4 if run.small else 256)]
        step = asyncio.run(run_library(llm, alone, 1))["between_tokens_seconds"]["median"]
        ratio = step / (decoder_bytes(work.model) / bandwidth)
        yield Finding(
            f"  a lone decode step: {step * 1e3:.2f} ms, {ratio:.2f}x the time to read the "
            f"weights (target: {STEP_TARGET}x)",
            {"what": "lone decode step", "seconds": step, "over_reading_weights": ratio},
        )

        result = asyncio.run(run_library(llm, work.sessions, work.concurrency))
        line = f"  captioning: {result['tokens_per_second']:,.0f} tokens/s"
        yield Finding(line, {"what": "captioning", **result})
        # Unlike the memory part's model, this one has its full depth.
        allocator = jax.devices()[0].memory_stats()
        yield from plan_checks.after_load(llm.plan, before, llm.stats, allocator)
        sizes = asyncio.run(measured_prompts(llm, work.sessions))

    if run.machine.card and run.kernels != "xla":
        with TrialProcess() as child:
            task = partial(forecast, work, llm.plan, sizes, run.machine.card)
            expected = child.set_up(task)  # which may take longer than a call
        ratio = expected / result["tokens_per_second"]
        yield Finding(
            f"  jaxmm profile's forecast of that: {expected:,.0f} tokens/s, or {ratio:.2f}x",
            {"what": "forecast", "tokens_per_second": expected, "over_measured": ratio},
        )


def forecast(work, plan, sizes, card):
    """In a process that keeps to the CPU, as `jaxmm profile --gpu` does."""
    keep_to_the_cpu()
    settings = Settings(**plan.limits._asdict())
    planner = set_up_planner(open_model(work.model, settings), settings, card)
    simulation = SpeedModel(planner, plan, rates_of(CARDS[card])).simulation()
    output_tokens = work.sessions[0].output_tokens
    return tokens_per_second(
        simulation, planner.blueprint, plan, sizes, output_tokens, work.concurrency
    )


def decoder_bytes(model):
    """What a step reads in 16 bits, which is neither the tower nor the embedding table."""
    blueprint = open_model(model, Settings())
    return sum(
        2 * weight.size
        for name, weight in zip(blueprint.names, blueprint.weights, strict=True)
        if name.startswith(("decoder-layers", "decoder-head"))
    )
