"""Runs sessions against the library or a server, so many at once, and times their tokens."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import httpx
import numpy as np

from jaxmm.bench.workloads import Session
from jaxmm.errors import EngineError
from jaxmm.params import SamplingParams

if TYPE_CHECKING:
    from jaxmm.llm import AsyncLLM

# From messages and an output length to each piece's text, and the tokens so far, where known.
type Ask = Callable[[list[dict[str, Any]], int], AsyncIterator[tuple[str | None, int]]]
_STREAMED = {
    "temperature": 0,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}


async def run_load(ask: Ask, sessions: list[Session], concurrency: int) -> dict[str, Any]:
    waiting, firsts, gaps, counts = iter(sessions), list[float](), list[float](), list[int]()

    async def client() -> None:
        for session in waiting:
            messages: list[dict[str, Any]] = []
            for parts in session.turns:
                messages.append({"role": "user", "content": parts})
                times, texts, tokens = [time.perf_counter()], [], 0
                async for text, so_far in ask(list(messages), session.output_tokens):
                    tokens = so_far
                    if text is not None:
                        times.append(time.perf_counter())
                        texts.append(text)
                messages.append({"role": "assistant", "content": "".join(texts)})
                waits = [after - before for before, after in pairwise(times)]
                firsts.extend(waits[:1])
                gaps.extend(waits[1:])
                counts.append(tokens)

    began = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(concurrency):
                group.create_task(client())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    seconds = time.perf_counter() - began
    images = sum("image_url" in part for one in sessions for turn in one.turns for part in turn)
    return {
        "requests": len(counts),
        "concurrency": concurrency,
        "seconds": seconds,
        "output_tokens": sum(counts),
        "images_per_second": images / seconds,
        "tokens_per_second": sum(counts) / seconds,
        "first_token_seconds": _spread(firsts),
        "between_tokens_seconds": _spread(gaps),
    }


async def run_library(llm: "AsyncLLM", sessions: list[Session], concurrency: int) -> dict[str, Any]:
    """Also gives the share of computed tokens and patches that was padding."""

    async def ask(messages: list[dict[str, Any]], length: int) -> AsyncIterator[tuple[str, int]]:
        params, tokens = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True), 0
        async for piece in llm.stream(messages, params):
            yield piece.text, (tokens := tokens + 1)

    before = vars(llm.stats)
    result = await run_load(ask, sessions, concurrency)
    after = vars(llm.stats)
    for kind in ("tokens", "patches"):
        real, padded = (after[name] - before[name] for name in (kind, f"padded_{kind}"))
        result[f"padding_of_{kind}"] = 1 - real / padded if padded else 0
    return result


async def run_server(
    url: str, model: str | None, api_key: str | None, sessions: list[Session], concurrency: int
) -> dict[str, Any]:
    async def ask(messages: list[dict[str, Any]], length: int) -> AsyncIterator[tuple[Any, int]]:
        body = {"model": model, "messages": messages, "max_tokens": length, **_STREAMED}
        tokens = 0
        async with client.stream("POST", "chat/completions", json=body) as response:
            await _check(response)
            async for line in response.aiter_lines():
                if not line.startswith("data:") or line[5:].strip() == "[DONE]":
                    continue
                if "error" in (event := json.loads(line[5:])):
                    raise EngineError(f"The server failed a request: {event['error']!s:.300}")
                delta = event["choices"][0].get("delta", {}) if event.get("choices") else {}
                # Some servers send the role at once, before any token.
                text = (
                    delta.get("content") or delta.get("reasoning") or delta.get("reasoning_content")
                )
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens + bool(text))
                yield text or None, tokens

    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    base, limits = url.rstrip("/").removesuffix("/v1") + "/v1", httpx.Limits(max_connections=None)
    try:
        async with httpx.AsyncClient(
            base_url=base, headers=headers, timeout=3600, limits=limits
        ) as client:
            model = model or (await _check(await client.get("models"))).json()["data"][0]["id"]
            return await run_load(ask, sessions, concurrency)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
        raise EngineError(f"{url} did not answer as an OpenAI server: {error!r:.200}") from None


async def _check(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        text = (await response.aread()).decode(errors="replace")
        raise EngineError(f"The server answered {response.status_code}: {text:.300}")
    return response


def _spread(values: list[float]) -> dict[str, float] | None:
    return {"median": np.median(values), "p99": np.percentile(values, 99)} if values else None
