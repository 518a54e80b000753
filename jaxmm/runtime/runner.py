"""Owns the device's arrays, and launches steps. It calls nothing but compiled executables."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxmm.engine.packing import pack_text, pack_vision
from jaxmm.engine.request import Request
from jaxmm.engine.scheduler import Step
from jaxmm.engine.wire import SAMPLED, SAMPLING
from jaxmm.progress import progress
from jaxmm.runtime.workload import Build


class Launched(NamedTuple):
    """A step that the device may still be running."""

    requests: list[Request]  # those that sample
    result: jax.Array

    def read(self) -> np.ndarray:
        """Waits for the step, and returns a `wire.SAMPLED` row for each of `requests`."""
        if not self.requests:
            self.result.block_until_ready()
            return np.empty(0, SAMPLED)
        return np.array(self.result)[: len(self.requests)].view(SAMPLED)[:, 0]


class Runner:
    def __init__(self, build: Build, weights: list[jax.Array], sharding: Sharding) -> None:
        self._buckets = build.buckets
        self._executables = {entry.program.name: entry for entry in build.executables}
        self._table_width = build.resident["page_table"].shape[1]
        pools = {name: shapes for name, shapes in build.resident.items() if name != "weights"}
        self._resident = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=sharding), pools)
        self._resident["weights"] = weights

    def warm_up(self) -> None:
        """Runs every program once, so that its code is loaded and its memory is proven."""
        with progress("Warming up", len(self._executables)) as advance:
            for name, (program, *_) in self._executables.items():
                inputs = [np.zeros(x.shape, x.dtype) for x in program.inputs]
                if program.stage == "sample":  # zeros would take only its greedy branch
                    options = inputs[-1].view(SAMPLING)
                    for field in ("temperature", "top_k", "top_logprobs"):
                        options[field] = 1
                jax.block_until_ready((self._call(name, *inputs), self._resident))
                advance(1)

    def launch(self, step: Step) -> Launched:
        for request in step.prefix_hits:
            row = np.zeros(1 + self._table_width, np.int32)
            row[: 1 + len(request.pages)] = request.slot, *request.pages
            self._call("map_pages", row)
        for index, vision in enumerate(pack_vision(step.encodes, self._buckets)):
            if index:  # the plan counts one call's pixels for each step in flight
                self._resident["images"].block_until_ready()
            self._call(f"vision_{len(vision.pixels)}", *vision)
        text = pack_text(step.chunks, self._buckets)
        hidden, options = self._call(text.bucket.name, text.buffer)
        if not text.sampling:
            return Launched([], hidden)
        rows = next(size for size in self._buckets.samples if size >= len(text.sampling))
        sampled = self._call(f"sample_{rows}", hidden, options)
        sampled.copy_to_host_async()
        return Launched(text.sampling, sampled)

    def close(self) -> None:
        for array in jax.tree.leaves(self._resident):
            array.delete()
        self._resident.clear()
        self._executables.clear()

    def _call(self, name: str, *inputs: Any) -> Any:
        program, compiled, _ = self._executables[name]
        resident = (self._resident[key] for key in program.reads + program.updates)
        *updated, result = compiled(*resident, *inputs)
        self._resident.update(zip(program.updates, updated, strict=True))
        return result
