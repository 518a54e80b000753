"""Launches scheduled steps on the device. It calls nothing but compiled executables."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np

from jaxmm.common.progress import progress
from jaxmm.models.adapter_layout import AdapterLayout
from jaxmm.ops.sampling_rows import SAMPLING
from jaxmm.runtime import adapter_pools
from jaxmm.runtime.device_state import DeviceState
from jaxmm.runtime.heads import verifying
from jaxmm.runtime.heads.head import FindBans
from jaxmm.runtime.heads.sampling import send_histories
from jaxmm.runtime.launched import Launched
from jaxmm.runtime.program import Program
from jaxmm.runtime.programs import heads_after_decoder
from jaxmm.runtime.vision import VisionRunner
from jaxmm.scheduler.buckets import Buckets
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.packing import TextPacker
from jaxmm.scheduler.step import Step
from jaxmm.scheduler.wire import empty_text


class Runner:
    def __init__(
        self,
        state: DeviceState,
        buckets: Buckets,
        limits: SchedulerLimits,
        adapters: AdapterLayout | None,
    ) -> None:
        self.buckets = buckets
        self.limits = limits
        self.vocab = state.vocab
        self.tokens = 0  # that have been launched
        self.padded_tokens = 0
        self.vision = VisionRunner(state, buckets)
        self._state = state
        self._adapters = adapters
        self._packer = TextPacker(buckets)

    def prepare(self, step: Step) -> None:
        """Launches all that comes before a step's decoder: changes to the caches, and encoders."""
        for slot, pages in step.cache.table_rows:
            row = np.zeros(self._state.programs["map_pages"].inputs[0].shape, np.int32)
            row[: 1 + len(pages)] = slot, *pages
            self._state.call("map_pages", row)
        for slot, first, bands in step.cache.window_rows:
            row = np.zeros(self._state.programs["map_window"].inputs[0].shape, np.int32)
            row[0] = slot
            rings = row[1:].reshape(len(bands), -1)
            rings[:, (first + np.arange(bands.shape[1])) % rings.shape[1]] = bands
            self._state.call("map_window", row)
        for state_copy in step.cache.state_copies:
            self._state.call("copy_state", np.array(state_copy, np.int32))
        send_histories(self._state, step.admitted)
        for adapter in step.cache.adapter_loads:
            assert self._adapters
            adapter_pools.send(self._state, self._adapters, adapter, step.cache.slot_of(adapter))
        self.vision.encode(step)

    def compute(self, step: Step, find_bans: FindBans) -> Launched:
        """Launches a prepared step's decoder, and then each head that has work in it."""
        self.tokens += step.tokens
        if step.drafts:  # the decoder is part of this head's program
            self.padded_tokens += self.buckets.verify_for(len(step.decodes)).tokens
            pending = verifying.launch(self._state, self.buckets, step, find_bans)
        else:
            for bucket, buffer in self._packer.pack(step):
                self.padded_tokens += bucket.tokens
                receipt = self._state.call(bucket.name, buffer)
            pending = []
            for head in heads_after_decoder(self.buckets):
                pending += head.launch(self._state, self.buckets, step, find_bans)
        for each in pending:
            each.result.copy_to_host_async()
        last_result = pending[-1].result if pending else receipt
        return Launched(pending, last_result, self.vision.newest_calls)

    def with_buckets(self, buckets: Buckets) -> "Runner":
        """A runner over the same pools that uses only some of the programs, and counts apart."""
        return Runner(self._state, buckets, self.limits, self._adapters)

    def warm_up(self, watch: Callable[[str], AbstractContextManager[Any]] = nullcontext) -> None:
        """Allocates the pools and runs every program, to load its code and prove its memory.

        A program's memory follows from its shapes alone, so any call is its worst case. Each
        program runs inside `watch(its name)`.
        """
        with progress("Warming up", len(self._state.programs)) as advance:
            self.rebuild()
            for program in self._state.programs.values():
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

    def _run_on_zeros(self, program: Program) -> None:
        inputs = [np.zeros(shape.shape, shape.dtype) for shape in program.inputs]
        for bucket in (*self.buckets.decodes, *self.buckets.mixed, *self.buckets.verifies):
            if bucket.name == program.name:
                inputs[0] = empty_text(self.buckets.text_layout(bucket))
        # XLA builds a graph that holds a kernel of ours only when it runs for the second time.
        for _ in range(2 if self._state.has_graphs else 1):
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
