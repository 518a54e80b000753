"""Tokens a second through two replicas beside two lone servers, on the stand-in driver.

    scripts/standin --gpus 2 --step-ms 8 python -m scripts.measurements.replica_speed MODEL

All four engines stay up, and the two arrangements take turns, so other work on the machine falls
on both alike. The weights are dummies. The client runs here, and counts the tokens that reach it.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
import uvloop

from scripts.measurements.server_speed import SETTLING_SECONDS, Reader, http_request
from tests.standin import map_state
from tests.support import flags_of, serving

# The stand-in puts all four engines on one card, so each takes a small part of it.
LIMITS = {
    "load_format": "dummy",
    "max_num_batched_tokens": 256,
    "max_num_seqs": 256,
    "max_model_len": 4096,
    "kv_cache_memory_bytes": "16GiB",
    "gpu_memory_utilization": 0.24,
}
# Linux shares busy cores by session, and each replica has its own. So must each lone server.
PROGRAM = ("-c", "import os, jaxmm.cli; os.setsid(); jaxmm.cli.main()")


class Round(NamedTuple):
    tokens_per_second: float
    tokens_per_event: float
    front_microseconds_per_token: float


async def measure(ports, streams, seconds, front, token_length):
    """Each of `ports` gets that many streams."""
    loop = asyncio.get_running_loop()
    totals = {"events": 0, "tokens": 0}  # a Reader counts characters as tokens
    transports = []
    for number, port in enumerate(ports * streams):
        request = http_request(f"{time.time()} {number}", 2500, skip_special_tokens=False)
        reader = Reader(request, totals)
        transport, _ = await loop.create_connection(lambda r=reader: r, "127.0.0.1", port)
        transports.append(transport)
    await asyncio.sleep(SETTLING_SECONDS)
    began, before, cpu_before = time.monotonic(), dict(totals), sum(front.cpu_times()[:2])
    await asyncio.sleep(seconds)
    elapsed = time.monotonic() - began
    cpu_seconds = sum(front.cpu_times()[:2]) - cpu_before
    tokens = (totals["tokens"] - before["tokens"]) / token_length
    events = totals["events"] - before["events"]
    for transport in transports:
        transport.close()
    return Round(tokens / elapsed, tokens / events, 1e6 * cpu_seconds / tokens)


def report(streams, lone, replicas):
    def median(rounds):
        return Round(*map(statistics.median, zip(*rounds, strict=True)))

    shares = [
        b.tokens_per_second / a.tokens_per_second for a, b in zip(lone, replicas, strict=True)
    ]
    print(f"{2 * streams} streams, load average {os.getloadavg()[0]:.1f}:")
    for name, middle in (("two lone servers", median(lone)), ("two replicas", median(replicas))):
        speed, size, _ = middle
        print(f"  {name}: {speed:,.0f} tokens/s, {size:.1f} tokens an event")
    print(f"  share: {statistics.median(shares):.1%}, from {min(shares):.1%} to {max(shares):.1%}")
    cost = median(replicas).front_microseconds_per_token
    print(f"  the front's CPU time: {cost:.1f} microseconds a token", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, nargs="+", default=[16, 64, 256], help="an engine's")
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not map_state().step_microseconds:
        sys.exit("Give scripts/standin a --step-ms.")
    flags = [*flags_of(LIMITS), "--language-model-only"]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        servers = []
        for name, size in (("first", 1), ("second", 1), ("front", 2)):
            line = arguments.model, *flags, f"-dp={size}"
            servers.append(stack.enter_context(serving(Path(folder, name), *line, program=PROGRAM)))
        first, second, both = (httpx.URL(server.url).port for server in servers)
        front = psutil.Process(servers[-1].pid)
        # Every token on the stand-in is 0.
        token = httpx.post(f"{servers[0].url}/detokenize", json={"tokens": [0]}).json()["prompt"]
        for streams in arguments.streams:
            lone, replicas = [], []
            for _ in range(arguments.rounds):
                for rounds, ports in ((lone, [first, second]), (replicas, [both, both])):
                    load = measure(ports, streams, arguments.seconds, front, len(token))
                    rounds.append(uvloop.run(load))
            report(streams, lone, replicas)


if __name__ == "__main__":
    main()
