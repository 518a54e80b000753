"""Spreads a batch over Ray Data's actors. Only the driver touches the input and the results."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from typing import Any

from jaxmm.batch.inputs import Call, Inputs, Item
from jaxmm.errors import EngineError, SettingsError, first_line

_SHARE = 512  # the most requests that a worker takes at once, and that its loss repeats


class _Reader:
    """Stays on the driver's machine, so that workers need no shared file system."""

    def __init__(self, inputs: Inputs, shares: list[tuple[Item, ...]]) -> None:
        self._inputs, self._shares = inputs, shares

    def items(self, share: int) -> tuple[Item, ...]:
        return self._shares[share]

    def call(self, item: Item) -> Call:
        return self._inputs.call(item)


class _Actor:
    def __init__(self, reader: Any, *engine: Any) -> None:
        from jaxmm.batch.worker import Worker

        self._reader, self._worker = reader, Worker(*engine)

    def __call__(self, batch: dict[str, Any]) -> Iterator[dict[str, list[str]]]:
        import ray

        for share in batch["id"].tolist():
            items, records = ray.get(self._reader.items.remote(share)), list[dict[str, Any]]()
            calls = ((item, ray.get(self._reader.call.remote(item))) for item in items)
            try:
                self._worker.run(calls, records.append)
            except EngineError:
                os._exit(1)  # Ray then starts another actor, and gives the share out again
            yield {"record": [json.dumps(record) for record in records]}


def run_on_ray(
    address: str,
    workers: int | None,
    engine: tuple[str, str, dict[str, Any]],
    inputs: Inputs,
    items: Iterable[Item],
    done: Callable[[dict[str, Any]], Any],
) -> None:
    """By default, as many workers as the GPUs allow. With no GPUs, one for each machine."""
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

    devices, resources = engine[2].get("tensor_parallel_size") or 1, ray.cluster_resources()
    gpus = devices if resources.get("GPU") else 0
    most = int(resources["GPU"]) // gpus if gpus else int(resources.get("CPU", 0))
    workers = workers or (most if gpus else sum(node["Alive"] for node in ray.nodes()))
    if not 0 < workers <= most:
        raise SettingsError(f"The Ray cluster has room for {most} workers, not {workers or 1}.")
    pending = list(items)
    shares = list(batched(pending, max(1, min(_SHARE, len(pending) // (8 * workers)))))
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    reader = ray.remote(num_cpus=0, scheduling_strategy=here)(_Reader).remote(inputs, shares)

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    numbers = ray.data.from_items(
        [{"id": n} for n in range(len(shares))], override_num_blocks=len(shares)
    )
    answered = numbers.map_batches(
        _Actor,
        batch_size=1,
        fn_constructor_args=(reader, *engine),
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
        num_gpus=gpus,
        num_cpus=0 if gpus else 1,
        max_restarts=3,
        max_task_retries=3,
    )
    try:
        for batch in answered.iter_batches(batch_size=None, prefetch_batches=0):
            for record in batch["record"]:
                done(json.loads(record))
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise EngineError(f"The Ray workers failed: {cause:.500}") from error
    finally:
        ray.shutdown()
