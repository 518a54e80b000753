"""Checks the method of `jaxmm profile`'s speed forecast where it can be run: on this CPU.

    scripts/run python -m scripts.measurements.check_forecast

It times single operations, fits the cost model's constants to those as it does for a card, and
forecasts two workloads of SmolVLM. Then it runs them as `jaxmm bench throughput` does. It does the
same for a backlog, and for requests that arrive at random.
"""

import asyncio
import os
import random
import time
from functools import partial

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np

from jaxmm import AsyncLLM, SamplingParams
from jaxmm.bench.load import run_library
from jaxmm.bench.workloads import Session, photo_part, sessions
from jaxmm.common.units import PAGE
from jaxmm.cost.rates import Rates
from jaxmm.cost.simulation import Simulation, arrival_times
from jaxmm.cost.step_cost import StepModel
from jaxmm.engine.setup import open_model, set_up_planner
from jaxmm.memory.cards import CARDS
from jaxmm.memory.workload import RequestShape
from jaxmm.ops import backends, samples
from jaxmm.ops.kernel import Load, Site
from jaxmm.ops.work import Work, least_work
from jaxmm.options.settings import DEFAULT_MODEL, Settings
from jaxmm.profiling.speed import SpeedModel
from scripts.measurements.fit_rates import Timing, fit_from
from scripts.measurements.session_forecast import measured_prompts, tokens_per_second

LIMITS = {"max_image_tokens": 64, "max_model_len": 512}
WORKLOADS = ("captioning", "documents")
CLIENTS = 8
RUNS = 3  # of each workload, with other images
PHOTO = 640, 480
SHORT_REPLY = 16  # tokens, in the backlog and the arrivals
BACKLOG = 48
ARRIVALS = 60
ARRIVING_LOAD = 0.5  # of the backlog's measured speed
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


class CpuSpeedModel(SpeedModel):
    def __init__(self, plan, rates):
        self.blueprint, self._simulation = simulation_of(plan, rates)
        planner = set_up_planner(self.blueprint, Settings(**plan.limits._asdict()), "l4")
        super().__init__(planner, plan, rates)

    def simulation(self, *, prefix_caching=False):
        return self._simulation()


def photo_sessions(count, seed):
    rng = random.Random(seed)
    question = {"type": "text", "text": "Describe this image."}
    return [Session([[photo_part(rng, *PHOTO), question]], SHORT_REPLY) for _ in range(count)]


async def first_token_waits(llm, work, times):
    async def ask(session, due):
        await asyncio.sleep(due)
        began = time.perf_counter()
        messages = [{"role": "user", "content": session.turns[0]}]
        params = SamplingParams(max_tokens=session.output_tokens, ignore_eos=True)
        arrivals = [time.perf_counter() async for _ in llm.stream(messages, params)]
        return arrivals[0] - began

    return await asyncio.gather(*map(ask, work, times))


def compare(name, forecast, measured):
    error = forecast / measured - 1
    print(f"{name}: forecast {forecast:.2f} s, measured {measured:.2f}, {error:+.0%}", flush=True)


def check_jobs(llm, model):
    work = photo_sessions(BACKLOG, seed=0)
    [size] = asyncio.run(measured_prompts(llm, work[:1]))
    text_tokens = size.tokens - llm.plan.max_image_tokens
    shape = RequestShape(((1, *PHOTO),), text_tokens, SHORT_REPLY)
    steady = model.speed(shape, CLIENTS)
    measured = asyncio.run(run_library(llm, work, CLIENTS))["seconds"]
    forecast = model.backlog_seconds(shape, steady, BACKLOG)
    compare(f"A backlog of {BACKLOG}", forecast, measured)

    times = arrival_times(ARRIVING_LOAD * BACKLOG / measured, ARRIVALS)
    waits = asyncio.run(first_token_waits(llm, photo_sessions(ARRIVALS, seed=1), times))
    simulation, prompts, tokens = model._warmed(shape)
    answered = simulation.run_arrivals(prompts, tokens, times)
    decoding = model.decoding_seconds(shape)
    simulated = [each.first_token - each.arrived + decoding for each in answered]
    for percentile in (50, 95):
        name = f"First tokens of {ARRIVALS} arrivals, {percentile}th percentile"
        compare(name, np.percentile(simulated, percentile), np.percentile(waits, percentile))


def main():
    rates = fit_from(START, [*products(), *other_operations()])
    print(rates, flush=True)
    with AsyncLLM(**LIMITS) as llm:
        model = CpuSpeedModel(llm.plan, rates)
        for name in WORKLOADS:
            runs = [sessions(name, CLIENTS, seed, output_tokens=None) for seed in range(RUNS)]
            work = runs[0]
            prompts = asyncio.run(measured_prompts(llm, work))
            forecast = tokens_per_second(
                model.simulation(),
                model.blueprint,
                llm.plan,
                prompts,
                work[0].output_tokens,
                CLIENTS,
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
        check_jobs(llm, model)


if __name__ == "__main__":
    main()
