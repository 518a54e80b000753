"""How busy `jaxmm serve` keeps a device whose steps take a fixed time, on the stand-in driver.

    scripts/standin --step-ms 8 python -m scripts.measurements.server_speed MODEL

The weights are dummies. The client runs here, on the same cores, and parses every event. A server
that lacks CPU time leaves the device idle, so each figure comes with who used the cores meanwhile.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import psutil
import uvloop

from jaxmm import LLM, SamplingParams
from jaxmm.bench.workloads import photo_part
from jaxmm.runtime.runner import Runner
from tests.standin import map_state
from tests.support import flags_of, serving

# Lower limits leave fewer programs to compile. The loads here reach none of them.
LIMITS = {"load_format": "dummy", "max_num_batched_tokens": 640, "max_image_tokens": 320}
SETTLING_SECONDS = 3


class Reader(asyncio.Protocol):
    """Sends one streamed request, and counts its events and their tokens."""

    def __init__(self, request, totals):
        self.request = request
        self.totals = totals
        self.rest = b""
        self.ended = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        transport.write(self.request)

    def data_received(self, data):
        if data.startswith(b"HTTP/") and not data.startswith(b"HTTP/1.1 200"):
            self.ended.set_exception(RuntimeError(data.decode()))
        *lines, self.rest = (self.rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                delta = json.loads(line.removeprefix(b"data: "))["choices"][0]["delta"]
                self.totals["events"] += 1
                self.totals["tokens"] += len(delta["content"])  # each token is one character

    def connection_lost(self, error):
        if not self.ended.done():
            self.ended.set_result(None)


def http_request(content, max_tokens, **options):
    messages = [{"role": "user", "content": content}]
    options |= {"max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    body = json.dumps({"messages": messages, **options}).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: jaxmm\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class CpuSeconds(NamedTuple):
    server: float  # with its decoders' processes
    client: float
    others: float

    @classmethod
    def so_far(cls, pid):
        parent = psutil.Process(pid)
        server = sum(sum(each.cpu_times()[:4]) for each in (parent, *parent.children(True)))
        client = time.process_time()
        machine = psutil.cpu_times()
        used = machine.user + machine.nice + machine.system + machine.softirq + machine.steal
        return cls(server, client, used - server - client)

    def cores_since(self, earlier, seconds):
        used = zip(self._fields, self, earlier, strict=True)
        return ", ".join(f"{name} {(now - then) / seconds:.2f}" for name, now, then in used)


async def measure(server, streams, photos_per_second, seconds, seed):
    loop = asyncio.get_running_loop()
    port = int(server.url.rpartition(":")[2])
    totals = {"events": 0, "tokens": 0}
    rng = random.Random(seed)
    count = int(photos_per_second * (SETTLING_SECONDS + seconds))
    photos = [http_request([photo_part(rng, 640, 480)], 1) for _ in range(count)]
    photo_seconds = []

    async def ask(request):
        transport, reader = await loop.create_connection(
            lambda: Reader(request, totals), "127.0.0.1", port
        )
        try:
            await reader.ended
        finally:
            transport.close()

    async def ask_about_photo(number):
        await asyncio.sleep(number / photos_per_second)
        began = time.monotonic()
        await ask(photos[number])
        photo_seconds.append(time.monotonic() - began)

    readers = [asyncio.create_task(ask(http_request(f"{n}", 2500))) for n in range(streams)]
    photo_tasks = [asyncio.create_task(ask_about_photo(number)) for number in range(count)]
    await asyncio.sleep(SETTLING_SECONDS)
    card = map_state()
    began, steps, before = time.monotonic(), card.steps, dict(totals)
    cpu_before = CpuSeconds.so_far(server.pid)
    await asyncio.sleep(seconds)
    elapsed = time.monotonic() - began
    cores = CpuSeconds.so_far(server.pid).cores_since(cpu_before, elapsed)
    busy = (card.steps - steps) * card.step_microseconds / 1e6 / elapsed
    tokens, events = (totals[name] - before[name] for name in ("tokens", "events"))
    await asyncio.gather(*photo_tasks)
    for reader in readers:
        reader.cancel()
    await asyncio.gather(*readers, return_exceptions=True)

    line = f"{streams} streams, {photos_per_second} photos a second: busy {busy:.1%}, "
    line += f"{tokens / elapsed:,.0f} tokens/s, {tokens / events:.2f} tokens an event"
    if photo_seconds:
        line += f", a photo's first token in {1000 * statistics.median(photo_seconds):.0f} ms"
    return f"{line}\n  cores used: {cores}"


def measure_launches(llm, requests):
    """The median time to pack a decode step and launch its two programs, in the library."""
    began, times = [], []
    prepare, compute = Runner.prepare, Runner.compute

    def timed_prepare(runner, step):
        began[:] = time.perf_counter(), time.thread_time()
        return prepare(runner, step)

    def timed_compute(*arguments):
        launched = compute(*arguments)
        times.append((time.perf_counter() - began[0], time.thread_time() - began[1]))
        return launched

    conversations = [[{"role": "user", "content": f"{n}"}] for n in range(requests)]
    with patch.multiple(Runner, prepare=timed_prepare, compute=timed_compute):
        llm.chat(conversations, SamplingParams(max_tokens=300, ignore_eos=True))
    wall, cpu = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    return f"{wall:.2f} ms, and {cpu:.2f} ms of its thread's CPU time"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    card = map_state()
    if not card.step_microseconds:
        sys.exit("Give scripts/standin a --step-ms.")
    # The photos need slots beside the streams'.
    settings = {**LIMITS, "max_num_seqs": max(arguments.streams, 288)}
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder, "log"), arguments.model, *flags_of(settings)) as server,
    ):
        for seed, photos in enumerate((0, 30)):
            load = measure(server, arguments.streams, photos, arguments.seconds, seed)
            print(uvloop.run(load), flush=True)
    with LLM(arguments.model, **settings) as llm:
        # A launch is slower after a wait, in which its data leaves the CPU's caches.
        for microseconds in (card.step_microseconds, 0):
            card.step_microseconds = microseconds
            for requests in (1, arguments.streams):
                case = f"{requests} decodes, in steps of {microseconds / 1000:g} ms"
                print(f"Launching {case}: {measure_launches(llm, requests)}", flush=True)


if __name__ == "__main__":
    main()
