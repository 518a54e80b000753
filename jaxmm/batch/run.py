"""Answers the requests that have no result yet, in this process or on a Ray cluster."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxmm.batch.as_markdown import MarkdownFolder
from jaxmm.batch.cluster import EngineArguments, run_on_ray
from jaxmm.batch.inputs import BatchInput, Item, Skipped
from jaxmm.batch.results import OnResult, Record, Results
from jaxmm.batch.weights import weights_of
from jaxmm.common.progress import progress, warn
from jaxmm.common.units import format_count
from jaxmm.options.declaration import declared
from jaxmm.options.settings import Settings

_PATH_SETTINGS = [name for name, setting in declared(Settings).items() if setting.is_path]
_MOST_PASSES = 3  # over input that keeps changing

type Answerer = Callable[[list[Item], OnResult], None]


class Outcome(NamedTuple):
    from_before: int
    skipped: int
    unsettled: int  # requests that have no result, because their input kept changing


def run(
    listed: list[Item | Skipped],
    inputs: BatchInput,
    results: Results,
    start: Callable[[], Answerer],
    *,
    retry_failed: bool,
    markdown: MarkdownFolder | None = None,
) -> Outcome:
    """`listed` is what the inputs held at the start. Whatever changes meanwhile is listed again.

    `start` is called only if something is left to answer.
    """
    skipped = [each for each in listed if isinstance(each, Skipped)]
    for name, reason in skipped:
        warn(f"Skipped {name}: {reason}.")
    items = _items(listed)
    pending = results.pending(items, retry_failed=retry_failed)
    from_before = len(results)
    for _ in range(_MOST_PASSES):
        before = len(results)
        if markdown:
            markdown.expect(items, pending)
        if pending:
            answer = start()
            with _recording(inputs, results, pending, markdown) as on_result:
                answer(pending, on_result)
        if len(results) - before == len(pending):
            return Outcome(from_before, len(skipped), 0)
        warn("The input has changed during the run, and is being read again.")
        items = _items(list(inputs.items()))
        pending = results.pending(items)
    return Outcome(from_before, len(skipped), len(pending))


@contextmanager
def answering_here(
    model: str, settings: dict[str, Any], inputs: BatchInput
) -> Iterator[Callable[[], Answerer]]:
    """The engine starts when it is first needed, so a finished batch does not even import JAX."""
    with ExitStack() as stack:

        @cache
        def start() -> Answerer:
            from jaxmm.batch.worker import Worker
            from jaxmm.llm import AsyncLLM

            llm = stack.enter_context(AsyncLLM(model, **settings))
            worker = Worker(llm, model, weights_of(model, settings))
            return lambda items, on_result: worker.run(items, inputs.question, on_result)

        yield start


def answering_on_ray(
    address: str, workers: int | None, model: str, settings: dict[str, Any], inputs: BatchInput
) -> Callable[[], Answerer]:
    paths: dict[str, Any] = {
        name: located(settings[name]) for name in _PATH_SETTINGS if settings.get(name)
    }
    if modules := Settings(**settings).lora_modules:
        paths["lora_modules"] = {name: located(path) for name, path in modules.items()}
    engine = EngineArguments(located(model), model, settings | paths)
    return lambda: partial(run_on_ray, address, workers, engine, inputs)


def located(name: str) -> str:
    """A path as it is from any working directory. Anything else, such as a hub name, as it is."""
    path = os.path.expanduser(name)  # noqa: PTH111 (pathlib raises for a template's long text)
    return str(Path(path).resolve()) if os.path.exists(path) else name  # noqa: PTH110


def _items(listed: list[Item | Skipped]) -> list[Item]:
    return [each for each in listed if isinstance(each, Item)]


@contextmanager
def _recording(
    inputs: BatchInput, results: Results, pending: list[Item], markdown: MarkdownFolder | None
) -> Iterator[OnResult]:
    """Yields a function that stores a result, advances the progress bar and shows any error."""
    by_source = {item.source: item for item in pending}
    with progress(f"Answering {format_count(len(pending), 'request')}", len(pending)) as advance:

        def on_result(record: Record) -> None:
            item = by_source[record["source"]]
            if inputs.has_changed(item) or not results.add(record):
                return
            advance(1)
            if record["error"]:
                warn(record["error"]["message"])
            if markdown:
                markdown.on_stored(item, record)

        yield on_result
