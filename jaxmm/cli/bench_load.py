"""`jaxmm bench throughput` and `jaxmm bench serve`: seeded workloads, timed."""

import asyncio
import json
from collections.abc import Iterator
from enum import Enum
from typing import Annotated, Any

import rich
import typer
from rich import box
from rich.table import Table

from jaxmm.cli.options import AsJson, ModelArgument, with_engine_flags
from jaxmm.common.progress import console
from jaxmm.errors import SettingsError
from jaxmm.options.settings import DEFAULT_MODEL

# The table's rows: each title with its key in a result.
_RATES = {
    "Images/s": "images_per_second",
    "Clips/s": "clips_per_second",
    "Output tokens/s": "tokens_per_second",
}
_LATENCIES = {
    "First token": "first_token_seconds",
    "Between tokens": "between_tokens_seconds",
    "Per token": "per_token_seconds",
}
_PADDINGS = {"Padding of tokens": "padding_of_tokens", "Padding of patches": "padding_of_patches"}


class WorkloadName(Enum):
    captioning = "captioning"
    documents = "documents"
    many_images = "many-images"
    screenshots = "screenshots"
    videos = "videos"
    audio = "audio"


_OF_CLIPS = (WorkloadName.videos, WorkloadName.audio)  # which not every model takes

Workloads = Annotated[
    list[WorkloadName] | None, typer.Option(help="Repeat for several. Default: those of images.")
]
Sessions = Annotated[int, typer.Option(min=1, help="Conversations in each workload.")]
Concurrency = Annotated[int, typer.Option(min=1, help="Conversations at once.")]
OutputTokens = Annotated[int | None, typer.Option(min=1, help="Default: the workload's own.")]
Seed = Annotated[int, typer.Option(help="Change it to miss a running server's caches.")]
Temperature = Annotated[
    float | None, typer.Option(min=0, help="0 is greedy. Default: the model's own sampling.")
]


@with_engine_flags
def throughput(
    model: ModelArgument = DEFAULT_MODEL,
    workload: Workloads = None,
    sessions: Sessions = 16,
    concurrency: Concurrency = 8,
    output_tokens: OutputTokens = None,
    seed: Seed = 0,
    temperature: Temperature = None,
    as_json: AsJson = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Time the library on seeded workloads."""
    from jaxmm.bench.load import run_library
    from jaxmm.llm import AsyncLLM

    if "lora_modules" in settings:
        raise SettingsError("The workloads do not choose among --lora-modules. Use --adapter.")
    with AsyncLLM(model, **settings) as llm:
        results = {
            name: asyncio.run(run_library(llm, work, concurrency, temperature))
            for name, work in _workloads(workload, sessions, seed, output_tokens)
        }
    about = {"model": model, "device": llm.plan.device, "seed": seed, "temperature": temperature}
    _show(about, results, as_json)


def serve(
    url: Annotated[
        str, typer.Argument(help="Any OpenAI-compatible server.")
    ] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="Default: the server's first.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Sent as a bearer token.")] = None,
    workload: Workloads = None,
    sessions: Sessions = 16,
    concurrency: Concurrency = 8,
    output_tokens: OutputTokens = None,
    seed: Seed = 0,
    temperature: Temperature = None,
    as_json: AsJson = False,
) -> None:
    """Time a running server, of any make, on the same workloads."""
    from jaxmm.bench.load import run_server

    results = {
        name: asyncio.run(run_server(url, model, api_key, work, concurrency, temperature))
        for name, work in _workloads(workload, sessions, seed, output_tokens)
    }
    _show({"url": url, "seed": seed, "temperature": temperature}, results, as_json)


def _workloads(
    names: list[WorkloadName] | None, count: int, seed: int, output_tokens: int | None
) -> Iterator[tuple[str, list[Any]]]:
    """Each one's name and sessions, which are drawn when its turn comes."""
    from jaxmm.bench.workloads import sessions

    for name in dict.fromkeys(names or [each for each in WorkloadName if each not in _OF_CLIPS]):
        console.print(f"Running {name.value}...")
        yield name.value, sessions(name.value, count, seed, output_tokens)


def _show(about: dict[str, Any], results: dict[str, dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"format_version": 1, **about, "workloads": results}, indent=2))
    else:
        rich.print(_table(results))


def _table(results: dict[str, dict[str, Any]]) -> Table:
    """A column for each workload."""
    table = Table("", *results, box=box.SIMPLE_HEAD)
    columns = list(results.values())
    for title, key in _RATES.items():
        table.add_row(title, *(f"{result[key]:,.2f}" for result in columns))
    for title, key in _LATENCIES.items():
        for statistic in ("median", "p99"):
            cells = [_milliseconds(result[key], statistic) for result in columns]
            table.add_row(f"{title}, {statistic}, ms", *cells)
    for title, key in _PADDINGS.items():
        if key in columns[0]:  # only the library knows its padding
            table.add_row(title, *(f"{result[key]:.1%}" for result in columns))
    for column in table.columns[1:]:
        column.justify = "right"
    return table


def _milliseconds(seconds: dict[str, float] | None, statistic: str) -> str:
    return f"{1000 * seconds[statistic]:,.1f}" if seconds else "-"
