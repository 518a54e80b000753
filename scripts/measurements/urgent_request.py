"""An urgent request's time to first token, alone and behind a backlog, on the stand-in driver.

    scripts/standin --step-ms 8 python -m scripts.measurements.urgent_request MODEL

The weights are dummies. Every request has a photo, and its own connection to `jaxmm serve`.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from jaxmm.bench.workloads import photo_part
from jaxmm_serving.open_files import raise_soft_limit
from scripts.measurements.loopback import Server
from scripts.measurements.server_speed import LIMITS, Reader, http_request
from tests.standin import map_state
from tests.support import flags_of, serving

TRIES = 20
BACKLOG_TOKENS = 2500  # so that none ends meanwhile


async def ask(server, request):
    totals = {"events": 0, "tokens": 0}
    transport, reader = await asyncio.get_running_loop().create_connection(
        lambda: Reader(request, totals), "127.0.0.1", server.port
    )
    try:
        await reader.ended
    finally:
        transport.close()


async def urgent_times(server, rng):
    """In milliseconds. Each asks for one token."""
    times = []
    for _ in range(TRIES):
        request = http_request([photo_part(rng, 640, 480)], 1, priority=-1)
        began = time.monotonic()
        await ask(server, request)
        times.append(1000 * (time.monotonic() - began))
        await asyncio.sleep(0.1 + rng.random() / 10)
    return f"median {statistics.median(times):.0f} ms, longest {max(times):.0f} ms"


async def measure(server, count):
    def gauge(name):
        return int(server.metrics()[f"vllm:num_{name}"])

    rng = random.Random(0)
    await urgent_times(server, rng)  # which starts the decoders
    print(f"Alone: {await urgent_times(server, rng)}", flush=True)
    requests = [http_request([photo_part(rng, 320, 240)], BACKLOG_TOKENS) for _ in range(count)]
    backlog = []
    for request in requests:
        backlog.append(asyncio.create_task(ask(server, request)))
        await asyncio.sleep(0.001)
    for _ in range(2):
        prepared = gauge("requests_running") + gauge("requests_waiting")
        times = await urgent_times(server, rng)
        print(f"Behind {count:,}, of which {prepared:,} had been prepared: {times}", flush=True)
        await asyncio.sleep(10)
    print(f"Preemptions: {gauge('preemptions_total')}")
    for task in backlog:
        if task.done():
            task.result()
        task.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--backlog", type=int, default=2000)
    arguments = parser.parse_args()
    if not map_state().step_microseconds:
        sys.exit("Give scripts/standin a --step-ms.")
    raise_soft_limit()
    flags = flags_of({**LIMITS, "max_num_seqs": 64, "scheduling_policy": "priority"})
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder, "log"), arguments.model, *flags) as process,
    ):
        uvloop.run(measure(Server(process, process.url), arguments.backlog))


if __name__ == "__main__":
    main()
