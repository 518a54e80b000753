"""Drives a server that is short of memory with the mix of requests in soak_mix.py.

First a server with no prefix cache and no overlap answers each distinct valid request alone. The
load then comes in four rounds. After each, the server is checked for leaks, and for whether a short
request gets its turn beside a long one. It prints one JSON object, and exits with 1 on any fault.

Usage: scripts/run python scripts/measurements/soak.py [--requests 10000] [--concurrency 256]
           [--seed 0] [--health-seconds 1] [--without KIND]
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import httpx
from loopback import CHAT, COMPLETIONS, chat, is_running, serve
from soak_mix import KINDS, case, pick

SLOTS = 8
FLAGS = (
    f"--max-num-seqs={SLOTS}",
    "--max-num-batched-tokens=32",
    "--max-model-len=1024",
    "--max-image-tokens=80",
    "--max-request-bytes=1MiB",
    "--kv-cache-memory-bytes=2MiB",
)
ROUNDS = 4
STATUSES = {"invalid_request_error": 400, "rate_limit_error": 429}  # by the type of an error
TOLERANCE = 1e-4  # of a log-probability: float32 sums differ this little between batch shapes
FLAT = 1.02  # the most that memory may grow over the second half
LONG_RUN = 5000  # with fewer requests, memory is still warming up, and no client waits for a 408
MOST_CHILDREN = 64  # idle decoders and cached grammars, whose numbers are capped
MUST_BE_ZERO = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "jaxmm_queued_bytes",
    "jaxmm_body_bytes",
    "jaxmm_reply_bytes",
    "jaxmm_compilations_after_ready_total",
)
MUST_HAPPEN = "vllm:num_preemptions_total", "vllm:prefix_cache_hits_total"


@dataclass
class Answer:
    """One choice, whether it came whole or streamed."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    text: str = ""
    calls: list = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, choice):
        logprobs = choice["logprobs"] or {}
        self.tokens += logprobs.get("tokens", [])
        self.logprobs += logprobs.get("token_logprobs", [])
        for entry in logprobs.get("content", []):
            self.tokens.append(entry["bytes"])
            self.logprobs.append(entry["logprob"])
        message = choice.get("message") or choice.get("delta") or {"content": choice["text"]}
        self.text += message.get("content") or ""
        self.calls += [call["function"] for call in message.get("tool_calls", [])]
        self.finish_reason = choice["finish_reason"]


def read_answers(text, streams):
    """The status that the reply amounts to, and its choices."""
    events = text.split("\n\n")[:-1] if streams else [text]
    answers = {}
    for event in events:
        if event == "data: [DONE]":
            break
        if event.startswith(":"):  # a ping
            continue
        content = json.loads(event.removeprefix("data:"))
        if "error" in content:
            return STATUSES.get(content["error"]["type"], 500), []
        for choice in content["choices"]:
            answers.setdefault(choice["index"], Answer()).add(choice)
    return 200, [answers[index] for index in sorted(answers)]


def verdict(got, alone):
    pairs = zip(got.tokens, got.logprobs, alone.tokens, alone.logprobs, strict=False)
    for token, logprob, token_alone, logprob_alone in pairs:
        if abs(logprob - logprob_alone) > TOLERANCE:
            return "wrong"
        if token != token_alone:
            return "tied"  # another token was as likely, and the two go their own ways from here
    names = "tokens", "text", "calls", "finish_reason"
    is_same = all(getattr(got, name) == getattr(alone, name) for name in names)
    return "same" if is_same else "wrong"


async def plain(soak, client, request, rng):
    response = await client.post(request.kind.path, content=request.content)
    return response.status_code, response.text


async def slow_sender(soak, client, request, rng):
    async def trickle():
        step = len(request.content) // 3
        for start in range(0, len(request.content), step):
            yield request.content[start : start + step]
            await asyncio.sleep(rng.uniform(0, 0.5))

    response = await client.post(request.kind.path, content=trickle())
    return response.status_code, response.text


async def slow_reader(soak, client, request, rng):
    async with client.stream("POST", request.kind.path, content=request.content) as response:
        await asyncio.sleep(rng.uniform(1, 3))
        await response.aread()
    return response.status_code, response.text


async def leaving(soak, client, request, rng):
    """It leaves while it is sending or queued, or once its answer has begun."""
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(None if request.streams else 10 ** rng.uniform(-3, 0.5)),
            client.stream("POST", request.kind.path, content=request.content) as response,
        ):
            return response.status_code, None
    return None, None


async def silent(soak, client, request, rng):
    """It sends nothing, or half a request. Most then leave, and a few wait to be dismissed."""
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{{".encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", soak.server.port)
    with contextlib.closing(writer):
        writer.write(rng.choice([b"", head[:20], head]))
        if soak.options.requests >= LONG_RUN and rng.random() < 0.02:
            status_line = await asyncio.wait_for(reader.read(12), 120)
            return int(status_line[9:] or 0), None
        await asyncio.sleep(rng.uniform(0, 2))
    return None, None


# Each gives the status and the reply's text, or None for what it did not wait for.
CLIENTS = {
    "plain": plain,
    "slow sender": slow_sender,
    "slow reader": slow_reader,
    "leaving": leaving,
    "silent": silent,
}


async def answer_alone(server, options):
    """The answer to each body in the `alone` of any request that the run will send."""
    answers = {}
    picks = {pick(options.seed, index, options.kinds) for index in range(options.requests)}
    async with server.client(600) as client:
        for name, number in sorted(picks):
            request = case(options.seed, name, number)
            for body in request.alone:
                if body not in answers:
                    response = await client.post(request.kind.path, content=body)
                    if not response.is_success:
                        sys.exit(f"Alone, a request of the kind {name!r} got {response.text}")
                    _, [answers[body]] = read_answers(response.text, streams=False)
    return answers


class Soak:
    def __init__(self, server, options, answers_alone):
        self.server = server
        self.options = options
        self.answers_alone = answers_alone
        self.kinds = Counter()
        self.statuses = Counter()
        self.verdicts = Counter(same=0, tied=0, wrong=0)
        self.faults = Counter()
        self.rounds = []

    async def run(self):
        self.server.metrics()
        files_before = self.server.open_files()
        count = self.options.requests
        if "outgrowing" in self.options.kinds:
            # Alone it takes every slot, so even a short run is sure to preempt.
            await self.work([self.options.kinds.index("outgrowing")])
            self.kinds.clear()
        for number in range(ROUNDS):
            indices = iter(range(count * number // ROUNDS, count * (number + 1) // ROUNDS))
            await asyncio.gather(*(self.work(indices) for _ in range(self.options.concurrency)))
            long_requests = [{"prompt": ["a"] * 256}, {"prompt": "a", "n": 128}]
            passed = await self.finished_before_a_short_request(long_requests[number % 2])
            state = self.check_leaks(files_before)
            self.rounds.append({**state, "finished_before_a_short_request": passed})
            print(f"{self.kinds.total():,} sent: {self.rounds[-1]}", file=sys.stderr, flush=True)

    async def work(self, indices):
        async with self.server.client(600) as client:
            for index in indices:
                await self.send(client, index)

    async def send(self, client, index):
        name, number = pick(self.options.seed, index, self.options.kinds)
        request = case(self.options.seed, name, number)
        self.kinds[name] += 1
        try:
            send = CLIENTS[request.kind.client]
            status, text = await send(self, client, request, random.Random(index))
        except (httpx.TransportError, OSError) as error:
            status = type(error).__name__
            text = None
        if status == 200 and text is not None:
            status, answers = read_answers(text, request.streams)
            if status == 200 and request.alone:
                self.check_answers(answers, request, f"{name} {number}")
        self.statuses[str(status or "left")] += 1
        if status is not None and status not in request.kind.statuses:
            self.faults[f"Request '{name} {number}' got {status}: {text!s:.200}"] += 1

    def check_answers(self, answers, request, title):
        worst = "wrong"
        if len(answers) == len(request.alone):
            pairs = zip(answers, request.alone, strict=True)
            verdicts = [verdict(answer, self.answers_alone[body]) for answer, body in pairs]
            worst = max(verdicts, key=["same", "tied", "wrong"].index)
        self.verdicts[worst] += 1
        if worst == "wrong":
            self.faults[f"Request '{title}' got another answer alone."] += 1

    async def finished_before_a_short_request(self, long_request):
        """How many of a long request's choices end while a short request waits for its answer.

        Those in the slots end together, and it should get one of their places. It counts choices
        and not seconds, so a busy machine does not change the result.
        """
        body = {**long_request, "max_tokens": 120, "ignore_eos": True, "stream": True}
        finished = 0
        async with (
            self.server.client(600) as client,
            client.stream("POST", COMPLETIONS, json=body) as response,
        ):
            short = asyncio.create_task(client.post(CHAT, json=chat("b", max_tokens=2)))
            async for line in response.aiter_lines():
                if short.done():
                    break
                if '"finish_reason": "length"' in line:
                    finished += 1
            (await short).raise_for_status()
        if finished > SLOTS:
            self.faults[f"A short request waited for {finished} choices, with {SLOTS} slots."] += 1
        return finished

    def check_leaks(self, files_before):
        deadline = time.monotonic() + 30  # for the last clients' leaving to be noticed
        while (leaks := self.leaks(files_before)) and time.monotonic() < deadline:
            time.sleep(0.2)
        self.faults.update(leaks)
        return {
            "host_mib": round(self.server.mebibytes()),
            "live_mib": round(self.server.live_mebibytes(), 1),
            "open_files": self.server.open_files(),
            "child_processes": len(self.server.descendants()),
        }

    def leaks(self, files_before):
        metrics = self.server.metrics()
        found = [f"{name} is {metrics[name]}." for name in MUST_BE_ZERO if metrics[name]]
        children = len(self.server.descendants())
        if children > MOST_CHILDREN:
            found.append(f"There are {children} child processes.")
        files = self.server.open_files()
        if files > files_before + 4 + 2 * children:
            found.append(f"Open files rose from {files_before} to {files}.")
        return found

    def report(self, seconds, slowest_health):
        metrics = self.server.metrics()
        for name in MUST_HAPPEN:
            if not metrics[name]:
                self.faults[f"{name} is 0, so the soak was too gentle."] += 1
        _, half, *later = [each["live_mib"] for each in self.rounds]
        if self.options.requests >= LONG_RUN and max(later) > FLAT * half:
            self.faults["Host memory grew over the second half."] += 1
        if slowest_health > self.options.health_seconds:
            self.faults[f"/health took {slowest_health:.2f} s."] += 1
        server_errors = [count for status, count in self.statuses.items() if status[0] == "5"]
        return {
            "requests": dict(self.kinds),
            "statuses": dict(self.statuses),
            "5xx": sum(server_errors),
            "answers": dict(self.verdicts),
            "seconds": round(seconds),
            "slowest_health_seconds": round(slowest_health, 2),
            "after_each_round": self.rounds,
            **{name: metrics[name] for name in (*MUST_BE_ZERO, *MUST_HAPPEN)},
            "jaxmm_encoded_images_total": metrics["jaxmm_encoded_images_total"],
        }


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--health-seconds", type=float, default=1, help="Slower is a fault.")
    parser.add_argument("--without", action="append", default=[], choices=KINDS, metavar="KIND")
    options = parser.parse_args()
    options.kinds = [name for name in KINDS if name not in options.without]
    return options


def main():
    options = parse_options()
    with serve(*FLAGS, "--no-enable-prefix-caching", "--no-async-scheduling") as server:
        answers_alone = asyncio.run(answer_alone(server, options))
    with serve(*FLAGS) as server:
        soak = Soak(server, options, answers_alone)
        began = time.monotonic()
        cpu_before = time.process_time() + server.cpu_seconds()
        with server.polling_health() as health:
            asyncio.run(soak.run())
        report = soak.report(time.monotonic() - began, max(health))
        cpu_seconds = time.process_time() + server.cpu_seconds() - cpu_before
        report["cpu_ms_per_request"] = round(1000 * cpu_seconds / options.requests, 1)
        children = server.descendants()
    deadline = time.monotonic() + 10
    while any(map(is_running, children)) and time.monotonic() < deadline:
        time.sleep(0.1)
    if any(map(is_running, children)):
        soak.faults["A child process outlived the server."] += 1
    print(json.dumps({**report, "faults": dict(soak.faults.most_common(20))}, indent=2))
    return 1 if soak.faults else 0


if __name__ == "__main__":
    sys.exit(main())
