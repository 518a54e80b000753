"""Spreads a batch over Ray Data's actors. Only the driver touches the input and the results."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any, NamedTuple

from jaxmm.batch.inputs import BatchInput, Item, Question
from jaxmm.batch.results import OnResult, Record
from jaxmm.batch.weights import weights_of
from jaxmm.errors import EngineError, SettingsError, first_line

_MAX_SHARE = 512  # the most requests that a worker takes at once, and that its loss repeats
_SHARES_PER_WORKER = 8  # at least, so that the workers end at about the same time


class EngineArguments(NamedTuple):
    """What each worker starts its engine with."""

    model: str
    model_name: str  # as results give it
    settings: dict[str, Any]


class _Reader:
    """Stays on the driver's machine, so that workers need no shared file system."""

    def __init__(self, inputs: BatchInput, shares: list[tuple[Item, ...]]) -> None:
        self._inputs = inputs
        self._shares = shares

    def items(self, share: int) -> tuple[Item, ...]:
        return self._shares[share]

    def question(self, item: Item, sizer: Any) -> Question:
        return self._inputs.question(item, sizer)


class _Actor:
    """One worker. Ray starts it by constructing it, so the constructor starts its engine."""

    def __init__(self, reader: Any, engine: EngineArguments) -> None:
        from jaxmm.batch.worker import Worker
        from jaxmm.llm import AsyncLLM

        self._reader = reader
        llm = AsyncLLM(engine.model, **engine.settings)
        self._worker = Worker(llm, engine.model_name, weights_of(engine.model, engine.settings))

    def __call__(self, batch: dict[str, Any]) -> Iterator[dict[str, list[str]]]:
        import ray

        def read(item: Item, sizer: Any) -> Question:
            return ray.get(self._reader.question.remote(item, sizer))

        for share in batch["id"].tolist():
            items = ray.get(self._reader.items.remote(share))
            records: list[Record] = []
            try:
                self._worker.run(items, read, records.append)
            except EngineError:
                os._exit(1)  # Ray then starts another actor, and gives the share out again
            yield {"record": [json.dumps(record) for record in records]}


def run_on_ray(
    address: str,
    workers: int | None,
    engine: EngineArguments,
    inputs: BatchInput,
    items: Iterable[Item],
    on_result: OnResult,
) -> None:
    """Joins the cluster, and has its workers answer the items in shares."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray.data
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
    except ImportError:
        raise SettingsError(
            '--ray needs the ray extra. In jaxmm\'s folder: pip install ".[ray]"'
        ) from None
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise SettingsError(f"Cannot join Ray at {address}: {first_line(error)}") from None

    gpus = 0  # of each worker
    if ray.cluster_resources().get("GPU"):
        gpus = engine.settings.get("tensor_parallel_size") or 1
    workers = _count_workers(workers, gpus)
    pending = list(items)
    share_size = min(_MAX_SHARE, len(pending) // (_SHARES_PER_WORKER * workers))
    shares = list(batched(pending, max(1, share_size)))
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    on_driver = ray.remote(num_cpus=0, scheduling_strategy=here, max_concurrency=os.cpu_count())
    reader = on_driver(_Reader).remote(inputs, shares)

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    numbers = ray.data.from_items(
        [{"id": n} for n in range(len(shares))], override_num_blocks=len(shares)
    )
    answered = numbers.map_batches(
        _Actor,
        batch_size=1,
        fn_constructor_args=(reader, engine),
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
        num_gpus=gpus,
        num_cpus=0 if gpus else 1,
        max_restarts=3,
        max_task_retries=3,
    )
    try:
        for batch in answered.iter_batches(batch_size=None, prefetch_batches=0):
            for record in batch["record"]:
                on_result(json.loads(record))
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise EngineError(f"The Ray workers failed: {cause:.500}") from error
    finally:
        ray.shutdown()


def _count_workers(asked: int | None, gpus_each: int) -> int:
    """The default is as many as the GPUs allow or, with no GPUs, one for each machine."""
    import ray

    resources = ray.cluster_resources()
    if gpus_each:
        most = int(resources["GPU"]) // gpus_each
        default = most
    else:
        most = int(resources.get("CPU", 0))
        default = len([node for node in ray.nodes() if node["Alive"]])
    workers = asked or default
    if not 0 < workers <= most:
        raise SettingsError(f"The Ray cluster has room for {most} workers, not {workers or 1}.")
    return workers
