"""Checks the method of `jaxmm profile`'s speed forecast where it can be run: on this CPU.

    scripts/run python -m scripts.measurements.check_forecast

It times single operations, fits the cost model's constants to those as it does for a card, and
forecasts two workloads of SmolVLM. Then it runs them as `jaxmm bench throughput` does.
"""

import asyncio
import os
import time
from functools import partial

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np

from jaxmm import AsyncLLM
from jaxmm.bench.load import run_library
from jaxmm.bench.workloads import sessions
from jaxmm.common.units import PAGE
from jaxmm.cost.rates import Rates
from jaxmm.cost.simulation import Simulation
from jaxmm.cost.step_cost import StepModel
from jaxmm.engine.setup import open_model, set_up_planner
from jaxmm.memory.cards import CARDS
from jaxmm.ops import backends, samples
from jaxmm.ops.kernel import Load, Site
from jaxmm.ops.work import Work, least_work
from jaxmm.options.settings import DEFAULT_MODEL, Settings
from scripts.measurements.fit_rates import Timing, fit_from
from scripts.measurements.session_forecast import measured_prompts, tokens_per_second

LIMITS = {"max_image_tokens": 64, "max_model_len": 512}
WORKLOADS = ("captioning", "documents")
CLIENTS = 8
RUNS = 3  # of each workload, with other images
DTYPE = "bfloat16"
START = Rates(10, 0.1, 0.05, 0.05, 0.1, 0.1, 10, 10, 100, 100, 10, 10, 10, 1)
PAST_THE_CACHE_BYTES = 2**28


def seconds_of(op, calls, options):
    """The median time of one of these calls, when one program makes them all."""
    function = partial(backends.bind(op, backends.XLA, CARDS["h100"].chip, True), **options)

    program = jax.jit(lambda calls: [function(*arguments) for arguments in calls])
    calls = jax.tree.map(jnp.array, calls)
    times = []
    for _ in range(4):
        began = time.perf_counter()
        jax.block_until_ready(program(calls))
        times.append(time.perf_counter() - began)
    return np.median(times[1:]) / len(calls)


def products():
    for inputs, outputs in (512, 2048), (1024, 4096):
        matrix = np.ones((outputs, inputs), jnp.bfloat16)
        for rows in (1, 4, 8, 64, 256, 1024):
            x = np.ones((rows, inputs), jnp.bfloat16)
            count = min(32, PAST_THE_CACHE_BYTES // matrix.nbytes) if rows <= 8 else 3
            seconds = seconds_of("product", [(x, matrix.copy()) for _ in range(count)], {})
            work = Work(x.nbytes + matrix.nbytes + 2 * rows * outputs, 2 * rows * matrix.size)
            yield Timing("products", [("product", work)], seconds)


def other_operations():
    vit = Site("vit_attention", DTYPE, 64, 12, span=1024)
    prefill = Site("prefill_attention", DTYPE, 64, 3, 3)
    decode = prefill._replace(op="decode_attention")
    cases = [("vit", vit, samples.packed(vit, [1024], 1024), Load(crops=(1024,)), 1024)]
    for tokens in 80, 256:
        chunks = ((tokens, tokens),)
        sample = samples.paged(prefill, [], chunks, CLIENTS, tokens)
        cases.append(("attention", prefill, sample, Load(chunks=chunks), tokens))
    for count, length in (1, 128), (8, 128), (8, 384):
        sample = samples.paged(decode, [length] * count, [], count, count)
        cases.append(("attention", decode, sample, Load((length,) * count), count))
    for op in "rms_norm", "gated_silu":
        site = Site(op, DTYPE, 1024)
        cases.append(("small", site, samples.rowwise(site, 8, 8), Load(), 8))
    for kind, site, sample, load, rows in cases:
        calls = [sample.args] * (2 if kind == "vit" else 8)
        seconds = seconds_of(site.op, calls, sample.options)
        yield Timing(site.op, [(kind, least_work(site, rows, load))], seconds)


def simulation_of(plan, rates):
    """The CPU's own programs have loops, so the launches are read from those of a card."""
    settings = Settings(**plan.limits._asdict())
    blueprint = open_model(DEFAULT_MODEL, settings)
    here = set_up_planner(blueprint, settings).programs
    steps = StepModel(set_up_planner(blueprint, settings, "l4").programs, plan.limits, rates)
    limits = here.scheduler_limits(plan.limits, plan.kv_cache_tokens // PAGE)
    limits = limits._replace(prefix_caching=False)
    return blueprint, partial(Simulation, steps, here.buckets(plan.limits), limits, 0)


def main():
    rates = fit_from(START, [*products(), *other_operations()])
    print(rates, flush=True)
    with AsyncLLM(**LIMITS) as llm:
        blueprint, simulation = simulation_of(llm.plan, rates)
        for name in WORKLOADS:
            runs = [sessions(name, CLIENTS, seed, output_tokens=None) for seed in range(RUNS)]
            work = runs[0]
            prompts = asyncio.run(measured_prompts(llm, work))
            forecast = tokens_per_second(
                simulation(), blueprint, llm.plan, prompts, work[0].output_tokens, CLIENTS
            )
            each = [
                asyncio.run(run_library(llm, run, CLIENTS))["tokens_per_second"] for run in runs
            ]
            measured = np.median(each)
            print(
                f"{name}: forecast {forecast:.1f} tokens/s, measured {np.round(each, 1)}, "
                f"error {forecast / measured - 1:+.0%} from their median",
                flush=True,
            )


if __name__ == "__main__":
    main()
