"""Launches scheduled steps on the device. It calls nothing but compiled executables."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmm.common.progress import progress
from jaxmm.common.units import cdiv
from jaxmm.ops.sampling_rows import SAMPLING
from jaxmm.runtime.compiler import Executable
from jaxmm.runtime.device_state import DeviceState
from jaxmm.runtime.launched import Forward, Launched
from jaxmm.runtime.programs import HISTORIES_IN_FLIGHT, Program
from jaxmm.runtime.vision import VisionRunner, Work
from jaxmm.scheduler.buckets import Buckets
from jaxmm.scheduler.packing import TextCall, TextPacker, pack_history
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.scheduler import SchedulerLimits, Step
from jaxmm.scheduler.wire import empty_text


class Build(NamedTuple):
    """All that a runner needs, but for the weights."""

    buckets: Buckets
    limits: SchedulerLimits
    resident: Mapping[str, Any]  # the shapes
    executables: list[Executable]
    mesh: Mesh
    holes: int  # to leave in the pool


def all_but(token: int, vocab: int) -> np.ndarray:
    """The bans that leave a row no other token."""
    bits = np.full(cdiv(vocab, 32), ~np.uint32(0))
    word, bit = divmod(token, 32)
    bits[word] ^= np.uint32(1 << bit)
    return bits


class Runner:
    def __init__(self, build: Build, weights: list[jax.Array]) -> None:
        self.limits = build.limits
        self.vocab: int = build.resident["history"].counts.shape[1]
        self.work = Work()
        self.buckets = build.buckets
        self._packer = TextPacker(build.buckets)
        self._table_width = build.resident["page_table"].shape[1]
        self._has_graphs = build.mesh.devices.flat[0].platform == "gpu"
        self._state = DeviceState(build.executables, weights, build.mesh, build.holes)
        self.vision = VisionRunner(self._state, build.buckets, self.work)

    def forward(self, step: Step) -> Forward:
        """Launches all of a step that does not depend on which tokens are banned."""
        self._map_cached_pages(step.prefix_hits)
        self._send_histories(step.admitted)
        for state_copy in step.state_copies:
            self._state.call("copy_state", np.array(state_copy, np.int32))
        vision_calls = self.vision.encode(step.encodes)
        text = self._packer.pack(step)
        self.work.tokens += step.tokens
        self.work.padded_tokens += sum(call.bucket.tokens for call in text.calls)
        if step.drafts:  # one program computes, samples and judges them
            return Forward(step, text.sampling, text.calls[0], vision_calls)
        for bucket, buffer in text.calls:
            receipt = self._state.call(bucket.name, buffer)
        return Forward(step, text.sampling, receipt, vision_calls)

    def sample(self, forward: Forward, bans: Mapping[int, np.ndarray]) -> Launched:
        """`bans` has the bits of those rows that may not take every token."""
        step = forward.step
        live = len(forward.requests) + len(step.scores)
        if isinstance(forward.text, TextCall):
            bucket, buffer = forward.text
            result = self._state.call(
                bucket.name, buffer, self._bans(bucket.requests, forward, bans)
            )
        elif live > 0:
            rows = self.buckets.sample_for(live)
            result = self._state.call(f"sample_{rows}", self._bans(rows, forward, bans))
        else:
            result = forward.text
        result.copy_to_host_async()
        return Launched(step, forward.requests, result, forward.vision_calls)

    def with_buckets(self, buckets: Buckets) -> "Runner":
        """A runner over the same pools that uses only some of the programs, and counts apart."""
        other = copy.copy(self)
        other.buckets = buckets
        other.work = Work()
        other.vision = VisionRunner(self._state, buckets, other.work)
        other._packer = TextPacker(buckets)
        return other

    def warm_up(self, watch: Callable[[str], AbstractContextManager[Any]] = nullcontext) -> None:
        """Allocates the pools and runs every program, to load its code and prove its memory.

        A program's memory follows from its shapes alone, so any call is its worst case. Each
        program runs inside `watch(its name)`.
        """
        with progress("Warming up", len(self._state.programs)) as advance:
            self.rebuild()
            for program in self._state.programs:
                with watch(program.name):
                    if program.stage == "sample":
                        self._warm_up_sampler(program)
                    elif program.stage != "allocate":
                        self._run_on_zeros(program)
                advance(1)

    def rebuild(self) -> None:
        """Replaces all that is mutable with empty pools."""
        self.release_pools()
        self._state.allocate_pools()

    def reload(self) -> None:
        """Loads every program anew and warms up. XLA cannot build a graph that once failed to."""
        self.release_pools()
        self._state.reload_programs()
        self.warm_up()

    def release_pools(self) -> None:
        self.vision.forget_pending()
        self._state.release_pools()

    def close(self) -> None:
        self.vision.forget_pending()
        self._state.close()

    def _bans(self, rows: int, forward: Forward, bans: Mapping[int, np.ndarray]) -> Any:
        """The sampler's input. A row that scores a prompt's token may take no other."""
        if not bans and not forward.step.scores:
            return self._state.resident["no_bans"][rows]
        banned = np.zeros((rows, cdiv(self.vocab, 32)), np.uint32)
        for row, bits in bans.items():
            banned[row] = bits
        for row, (request, index, _) in enumerate(forward.step.scores, len(forward.requests)):
            banned[row] = all_but(request.token_ids[index + 1], self.vocab)
        return banned

    def _map_cached_pages(self, requests: list[Request]) -> None:
        for request in requests:
            row = np.zeros(1 + self._table_width, np.int32)
            row[: 1 + len(request.pages)] = request.slot, *request.pages
            self._state.call("map_pages", row)

    def _send_histories(self, admitted: list[Request]) -> None:
        adjusting = [request for request in admitted if request.sampling.adjusts]
        for count, request in enumerate(adjusting):
            if count > 0 and count % HISTORIES_IN_FLIGHT == 0:
                jax.block_until_ready(self._state.resident["history"])
            self._state.call("set_history", *pack_history(request, self.vocab))

    def _run_on_zeros(self, program: Program) -> None:
        inputs = [np.zeros(shape.shape, shape.dtype) for shape in program.inputs]
        for bucket in (*self.buckets.decodes, *self.buckets.mixed, *self.buckets.verifies):
            if bucket.name == program.name:
                inputs[0] = empty_text(self.buckets.text_layout(bucket))
        # XLA builds a graph that holds a kernel of ours only when it runs for the second time.
        for _ in range(2 if self._has_graphs else 1):
            result = self._state.call(program.name, *inputs)
            jax.block_until_ready((result, self._state.resident))

    def _warm_up_sampler(self, program: Program) -> None:
        """Takes its greedy branches, then the others. Its options come through the decoder."""
        bucket = self.buckets.decodes[0]
        layout = self.buckets.text_layout(bucket)
        for value in (0, 1):
            buffer = empty_text(layout)
            options = layout.split(buffer)["sampling"].view(SAMPLING)
            for field in ("temperature", "top_k", "top_logprobs", "adjusts"):
                options[field] = value
            self._state.call(bucket.name, buffer)
            self._run_on_zeros(program)
