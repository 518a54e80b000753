"""One model's programs under given limits: their buckets, their pools and their executables."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax

from jaxmm.common.units import PAGE, cdiv
from jaxmm.errors import RequestError, SettingsError
from jaxmm.media.processor import ImageSizing
from jaxmm.media.video_settings import VideoSettings
from jaxmm.models.families import Blueprint
from jaxmm.ops.backends import kernels_of
from jaxmm.ops.kernel import Site
from jaxmm.ops.selection import Selection
from jaxmm.options.settings import Settings
from jaxmm.runtime.addresses import count_holes
from jaxmm.runtime.compiler import Compiler, Executable
from jaxmm.runtime.device_state import DeviceState
from jaxmm.runtime.devices import Devices
from jaxmm.runtime.limits import Limits
from jaxmm.runtime.program import Program
from jaxmm.runtime.program_memory import ProgramMemory
from jaxmm.runtime.programs import fitted, program_list
from jaxmm.runtime.resident import PoolSizes, byte_size, resident_shapes
from jaxmm.runtime.runner import Runner
from jaxmm.runtime.sites import sites_of
from jaxmm.scheduler.buckets import Buckets, choose_buckets
from jaxmm.scheduler.drafter import Drafting
from jaxmm.scheduler.limits import SchedulerLimits

_MIN_SPARE_IMAGE_ROWS = 4096  # beyond the largest image, so that recent ones stay cached
_EFFICIENT_CHUNK = 512  # a GPU spends most of a shorter one's time on reading weights
# The share of drafts that must be right to repay checking them. It is small where a step's time
# goes on reading weights that all its tokens share. On a CPU, or with experts, each token costs.
_BREAK_EVEN_IF_SHARED = 0.1
_BREAK_EVEN = 0.25


class ModelPrograms:
    def __init__(
        self, blueprint: Blueprint, settings: Settings, devices: Devices, selection: Selection
    ) -> None:
        self.blueprint = blueprint
        self.selection = selection
        self.compiler = Compiler(blueprint, selection, devices)
        self._settings = settings
        self._devices = devices
        self._processor = blueprint.processors.image
        self.image_kwargs, self.video_settings = self._checked_processor_kwargs()

        self.paging = blueprint.paging
        self.has_spans = blueprint.has_spans
        self.context_limit = blueprint.model.decoder.spec.context
        if blueprint.pooling and blueprint.pooling.context:
            self.context_limit = min(self.context_limit, blueprint.pooling.context)
        self.lowest_image_cap = self._processor.low_detail_embeddings if self._processor else 0
        self.least_image_tokens = self._processor.min_embeddings if self._processor else 0
        self.weights_bytes = self._resident_bytes("weights")
        self.adapters_bytes = self._resident_bytes("adapters")
        self.page_bytes = self._resident_bytes("caches", pages=1)
        self.request_bytes = self._resident_bytes("caches", requests=1)

    @property
    def fixed_bytes(self) -> int:
        """What no limit changes."""
        return self.weights_bytes + self.adapters_bytes

    def caches_prefixes(self, snapshots: int) -> bool:
        """Pages alone cannot bring back a recurrent state, or the tokens that a mean needs."""
        if self.blueprint.pooling and self.blueprint.pooling.takes_mean:
            return False
        return self._settings.enable_prefix_caching and (snapshots > 0 or not self.request_bytes)

    def drafting(self, limits: Limits) -> Drafting | None:
        speculation = self.blueprint.speculation
        if speculation is None:
            return None
        is_shared = self._devices.chip and not self.blueprint.model.decoder.spec.has_experts
        return Drafting(
            speculation,
            most_requests=self.buckets(limits).verifies[-1].requests,
            break_even=_BREAK_EVEN_IF_SHARED if is_shared else _BREAK_EVEN,
        )

    def image_tokens(self, cap: int | None) -> int:
        """The embeddings of the largest image under a cap."""
        if self._processor is None:
            return 0
        return self._processor.largest(ImageSizing(cap, self.image_kwargs)).embeddings

    def least_chunk(self, limits: Limits) -> int:
        """A prefill's chunks may shrink to this, if pages for its window are short."""
        span = limits.max_image_tokens if self.has_spans else 0
        return min(max(span, _EFFICIENT_CHUNK), limits.max_num_batched_tokens)

    def pages_for(self, tokens: int, limits: Limits) -> int:
        """The most that one request of this length needs."""
        return self.paging.pages_for(tokens, self.least_chunk(limits))

    def longest(self, pages: int, limits: Limits) -> int:
        """The longest request within the limits that so many pages hold."""
        return self.paging.longest(pages, self.least_chunk(limits), limits.max_model_len)

    def scheduler_limits(self, limits: Limits, pages: int, snapshots: int = 0) -> SchedulerLimits:
        return SchedulerLimits(
            requests=limits.max_num_seqs,
            step_tokens=limits.max_num_batched_tokens,
            step_patches=self._step_patches(limits, self.buckets(limits)),
            pages=pages,
            image_rows=self.sizes(limits, pages).image_rows,
            prefix_caching=self.caches_prefixes(snapshots),
            short_context=self.blueprint.model.decoder.spec.rotary.short_context,
            snapshots=snapshots,
            drafting=self.drafting(limits),
            adapter_slots=self.blueprint.adapter_slots,
            paging=self.paging,
            least_chunk=self.least_chunk(limits),
        )

    def executables(self, limits: Limits, pages: int, snapshots: int) -> list[Executable]:
        # An executable from disk finds its kernels only if their back end has been imported.
        for backend in {self.selection.choice(site).backend for site in self.sites} - {"xla"}:
            kernels_of(backend)
        return self.compiler.compile(*self.programs(limits, pages, snapshots))

    def runner(
        self, limits: Limits, pages: int, snapshots: int, weights: list[jax.Array]
    ) -> Runner:
        executables = self.executables(limits, pages, snapshots)
        holes = self.holes(in_flight_bytes([(each.program, each.memory) for each in executables]))
        vocab = self.blueprint.model.decoder.spec.vocab
        state = DeviceState(executables, weights, self._devices.mesh, holes, vocab)
        scheduler_limits = self.scheduler_limits(limits, pages, snapshots)
        return Runner(state, self.buckets(limits), scheduler_limits, self.blueprint.adapters)

    def holes(self, in_flight_bytes: int) -> int:
        """To leave in the pool. The CPU has no pool, and no graphs."""
        return count_holes(in_flight_bytes) if self._devices.chip else 0

    def programs(
        self, limits: Limits, pages: int, snapshots: int = 0
    ) -> tuple[list[Program], dict[str, Any]]:
        sizes = self.sizes(limits, pages, snapshots)
        programs = program_list(self.blueprint, self.selection, self.buckets(limits), sizes)
        return programs, resident_shapes(self.blueprint, sizes)

    def kernels(self) -> dict[str, str]:
        return self.selection.by_operation(self.sites)

    @cached_property
    def sites(self) -> list[Site]:
        return sites_of(self.blueprint)

    def _checked_processor_kwargs(self) -> tuple[Mapping[str, Any], VideoSettings]:
        if self._processor is None:
            return {}, VideoSettings()
        settings = self._settings
        try:
            sizing, video = self.blueprint.processors.read_kwargs(
                settings.max_image_tokens, settings.mm_processor_kwargs
            )
        except RequestError as error:
            raise SettingsError(str(error)) from None
        return sizing.kwargs, video

    def _resident_bytes(self, name: str, pages: int = 0, requests: int = 0) -> int:
        sizes = PoolSizes(pages, image_rows=0, requests=requests, pages_per_request=0)
        return byte_size(resident_shapes(self.blueprint, sizes)[name])

    def buckets(self, limits: Limits) -> Buckets:
        sizing = ImageSizing(limits.max_image_tokens, self.image_kwargs)
        speculation = self.blueprint.speculation
        buckets = choose_buckets(
            gpu=self._devices.chip is not None,
            requests=limits.max_num_seqs,
            step_tokens=limits.max_num_batched_tokens,
            crops=self.blueprint.crop_sizes(sizing),
            experts=self.blueprint.model.decoder.spec.has_experts,
            drafts=speculation.drafts if speculation else 0,
        )
        return fitted(buckets, self.blueprint)

    def _step_patches(self, limits: Limits, buckets: Buckets) -> int:
        """A step encodes one full vision batch, or one largest image."""
        if self._processor is None:
            return 0
        return max(buckets.most_patches, limits.max_image_tokens * self._processor.merge**2)

    def sizes(self, limits: Limits, pages: int, snapshots: int = 0) -> PoolSizes:
        image_rows = 1  # with no encoder, the decoder still needs a row to point at
        if self.blueprint.encoders:
            spare_rows = max(limits.max_num_batched_tokens, _MIN_SPARE_IMAGE_ROWS)
            image_rows = limits.max_image_tokens + spare_rows
        buckets = self.buckets(limits)
        return PoolSizes(
            pages,
            image_rows,
            requests=limits.max_num_seqs,
            pages_per_request=cdiv(limits.max_model_len, PAGE),
            ban_rows=(*buckets.samples, *(bucket.requests for bucket in buckets.verifies)),
            snapshots=snapshots,
            step_tokens=limits.max_num_batched_tokens,
        )


def in_flight_bytes(costs: list[tuple[Program, ProgramMemory]]) -> int:
    """The size of the uploads and results of two steps."""
    largest: dict[str, int] = {}
    for program, memory in costs:
        size = program.calls_a_step * memory.io_bytes
        largest[program.stage] = max(largest.get(program.stage, 0), size)
    return 2 * sum(largest.values())
