"""Runs sessions against the library or a server, so many at once, and times their tokens."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import httpx
import numpy as np

from jaxmm.bench.workloads import Session
from jaxmm.errors import EngineError
from jaxmm.params import SamplingParams

if TYPE_CHECKING:
    from jaxmm.llm import AsyncLLM

_STREAMED = {
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}


class Piece(NamedTuple):
    """One event of a streamed reply."""

    text: str | None  # None if it carries no token
    tokens_so_far: int


# Sends messages, with the reply's length in tokens, and streams the reply.
type StreamReply = Callable[[list[dict[str, Any]], int], AsyncIterator[Piece]]


class _TimedReply(NamedTuple):
    text: str
    tokens: int
    waits: list[float]  # the seconds before each piece of text


async def _timed(pieces: AsyncIterator[Piece]) -> _TimedReply:
    times = [time.perf_counter()]
    texts = []
    tokens = 0
    async for piece in pieces:
        tokens = piece.tokens_so_far
        if piece.text is not None:
            times.append(time.perf_counter())
            texts.append(piece.text)
    waits = [after - before for before, after in pairwise(times)]
    return _TimedReply("".join(texts), tokens, waits)


async def run_load(ask: StreamReply, sessions: list[Session], concurrency: int) -> dict[str, Any]:
    waiting = iter(sessions)
    replies: list[_TimedReply] = []

    async def client() -> None:
        for session in waiting:
            messages: list[dict[str, Any]] = []
            for parts in session.turns:
                messages.append({"role": "user", "content": parts})
                reply = await _timed(ask(list(messages), session.output_tokens))
                messages.append({"role": "assistant", "content": reply.text})
                replies.append(reply)

    began = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(concurrency):
                group.create_task(client())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    seconds = time.perf_counter() - began

    kinds = Counter(part["type"] for each in sessions for turn in each.turns for part in turn)
    images = kinds["image_url"]
    tokens = sum(reply.tokens for reply in replies)
    first_waits = []
    later_waits = []
    token_times = []  # unlike the waits, these are the same however many tokens an event holds
    for reply in replies:
        first_waits += reply.waits[:1]
        later_waits += reply.waits[1:]
        if len(reply.waits) > 1 and reply.tokens > 1:
            token_times.append(sum(reply.waits[1:]) / (reply.tokens - 1))
    return {
        "requests": len(replies),
        "concurrency": concurrency,
        "seconds": seconds,
        "output_tokens": tokens,
        "images_per_second": images / seconds,
        "clips_per_second": (kinds["video_url"] + kinds["audio_url"]) / seconds,
        "tokens_per_second": tokens / seconds,
        "first_token_seconds": _spread(first_waits),
        "between_tokens_seconds": _spread(later_waits),
        "per_token_seconds": _spread(token_times),
    }


async def run_library(
    llm: "AsyncLLM", sessions: list[Session], concurrency: int, temperature: float | None = None
) -> dict[str, Any]:
    """The figures of `run_load`, and the shares of tokens and of patches that were padding.

    Replies are sampled as the model's own settings say, unless there is a `temperature`.
    """

    async def ask(messages: list[dict[str, Any]], length: int) -> AsyncIterator[Piece]:
        params = SamplingParams(max_tokens=length, temperature=temperature, ignore_eos=True)
        tokens = 0
        async for piece in llm.stream(messages, params):
            tokens += 1
            yield Piece(piece.text, tokens)

    before = llm.stats
    result = await run_load(ask, sessions, concurrency)
    after = llm.stats
    result["padding_of_tokens"] = _padding(
        after.tokens - before.tokens, after.padded_tokens - before.padded_tokens
    )
    result["padding_of_patches"] = _padding(
        after.patches - before.patches, after.padded_patches - before.padded_patches
    )
    return result


async def run_server(
    url: str,
    model: str | None,
    api_key: str | None,
    sessions: list[Session],
    concurrency: int,
    temperature: float | None = None,
) -> dict[str, Any]:
    """The figures of `run_load`, for an OpenAI-compatible server."""

    async def ask(messages: list[dict[str, Any]], length: int) -> AsyncIterator[Piece]:
        body = {"model": model, "messages": messages, "max_tokens": length, **_STREAMED}
        if temperature is not None:
            body["temperature"] = temperature
        tokens = 0
        async with client.stream("POST", "chat/completions", json=body) as response:
            await _check(response)
            async for line in response.aiter_lines():
                data = line.removeprefix("data:").strip()
                if not line.startswith("data:") or data == "[DONE]":
                    continue
                event = json.loads(data)
                if "error" in event:
                    raise EngineError(f"The server failed a request: {event['error']!s:.300}")
                text = _text_of(event)
                if text:
                    tokens += 1
                usage = event.get("usage") or {}
                tokens = usage.get("completion_tokens", tokens)  # the server's count is exact
                yield Piece(text, tokens)

    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    limits = httpx.Limits(max_connections=None)
    try:
        async with httpx.AsyncClient(
            base_url=base, headers=headers, timeout=3600, limits=limits
        ) as client:
            if not model:
                models = await client.get("models")
                await _check(models)
                model = models.json()["data"][0]["id"]
            return await run_load(ask, sessions, concurrency)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
        raise EngineError(f"{url} did not answer as an OpenAI server: {error!r:.200}") from None


async def _check(response: httpx.Response) -> None:
    if not response.is_success:
        text = (await response.aread()).decode(errors="replace")
        raise EngineError(f"The server answered {response.status_code}: {text:.300}")


def _text_of(event: dict[str, Any]) -> str | None:
    """An event's text, or None. Some servers send the role at once, before any token."""
    if not event.get("choices"):
        return None
    delta = event["choices"][0].get("delta", {})
    return delta.get("content") or delta.get("reasoning") or delta.get("reasoning_content") or None


def _padding(real: int, padded: int) -> float:
    return 1 - real / padded if padded else 0


def _spread(values: list[float]) -> dict[str, float] | None:
    return {"median": np.median(values), "p99": np.percentile(values, 99)} if values else None
