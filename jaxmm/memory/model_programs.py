"""One model's programs under given limits: what the solver measures and the runner runs."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jaxmm.common.units import GIB, PAGE, cdiv
from jaxmm.errors import PlanError, RequestError, SettingsError
from jaxmm.media.parts import VIDEO
from jaxmm.media.processor import VISION, ImageSizing
from jaxmm.media.video_settings import VideoSettings
from jaxmm.memory.plan import Footprint, Limits
from jaxmm.memory.target import Target
from jaxmm.models.families import Blueprint
from jaxmm.ops.backends import kernels_of
from jaxmm.ops.kernel import Site
from jaxmm.ops.selection import Selection
from jaxmm.options.settings import Settings
from jaxmm.runtime.addresses import FENCE_BYTES, HOLE_BYTES, count_holes
from jaxmm.runtime.compiler import Compiler
from jaxmm.runtime.program_memory import ProgramMemory
from jaxmm.runtime.programs import HISTORIES_IN_FLIGHT, Program, program_list
from jaxmm.runtime.resident import PoolSizes, byte_size, resident_shapes
from jaxmm.runtime.runner import Build
from jaxmm.runtime.sites import sites_of
from jaxmm.scheduler.buckets import MOST_TEXT_CALLS, Buckets, choose_buckets
from jaxmm.scheduler.drafter import Drafting
from jaxmm.scheduler.scheduler import SchedulerLimits

_PROBE_PAGES = 8
_VAST_ARRAY_BYTES = 32 * GIB  # one layer's pages, in a forecast
_MIN_SPARE_IMAGE_ROWS = 4096  # beyond the largest image, so that recent ones stay cached
# The share of drafts that must be right to repay checking them. It is small where a step's time
# goes on reading weights that all its tokens share. On a CPU, or with experts, each token costs.
_BREAK_EVEN_IF_SHARED = 0.1
_BREAK_EVEN = 0.25


class ModelPrograms:
    def __init__(
        self, blueprint: Blueprint, settings: Settings, target: Target, selection: Selection
    ) -> None:
        self.blueprint = blueprint
        self.selection = selection
        self.compiler = Compiler(blueprint, selection, target.devices)
        self._settings = settings
        self._target = target
        self._processor = blueprint.processors.image
        self.image_kwargs, self.video_settings = self._checked_processor_kwargs()

        self.context_limit = blueprint.model.decoder.spec.context
        self.lowest_image_cap = self._processor.low_detail_embeddings if self._processor else 0
        self.weights_bytes = self._resident_bytes("weights")
        self.page_bytes = self._resident_bytes("caches", pages=1)
        self.request_bytes = self._resident_bytes("caches", requests=1)

    def caches_prefixes(self, snapshots: int) -> bool:
        """Pages alone cannot bring back a recurrent state."""
        return self._settings.enable_prefix_caching and (snapshots > 0 or not self.request_bytes)

    def drafting(self, limits: Limits) -> Drafting | None:
        speculation = self.blueprint.speculation
        if speculation is None:
            return None
        is_shared = self._target.chip and not self.blueprint.model.decoder.spec.has_experts
        return Drafting(
            speculation,
            most_requests=self.buckets(limits).verifies[-1].requests,
            break_even=_BREAK_EVEN_IF_SHARED if is_shared else _BREAK_EVEN,
        )

    def image_tokens(self, cap: int | None) -> int:
        if self._processor is None:
            return 0
        return self._processor.largest(ImageSizing(cap, self.image_kwargs)).embeddings

    def probe(self, limits: Limits) -> Footprint:
        """From the last program of each stage and encoder, and the largest that only decodes."""
        buckets = self.buckets(limits)
        programs, resident = self._probes(limits)
        last_of_stage = {each.stage: each.name for each in programs if each.stage != "vision"}
        names = {*last_of_stage.values(), buckets.decodes[-1].name, *_costly_encodes(buckets)}
        largest = [program for program in programs if program.name in names]
        memories = self.compiler.measure(largest, resident, "Probing")
        costs = list(zip(largest, memories, strict=True))
        for program, memory in costs:
            is_vast = "caches" in program.updates and not self._target.attached
            if is_vast and memory.temp_bytes >= _VAST_ARRAY_BYTES:
                raise PlanError(f"The temporaries of {program.name} hold a copy of the KV pool.")
        return self._footprint(limits, costs)

    def measure(self, limits: Limits, pages: int, snapshots: int) -> Footprint:
        """A forecast needs only the worst cases. An engine measures all the code that will run."""
        if not self._target.attached:
            return self.probe(limits)
        executables = self.build(limits, pages, snapshots).executables
        return self._footprint(limits, [(entry.program, entry.memory) for entry in executables])

    def hlo_text(self, limits: Limits, name: str) -> str:
        """Of one program, over the probes' pools. A forecast has those of its probes already."""
        programs, resident = self._probes(limits)
        program = next(program for program in programs if program.name == name)
        return self.compiler.hlo_text(program, resident)

    def scheduler_limits(self, limits: Limits, pages: int, snapshots: int = 0) -> SchedulerLimits:
        return SchedulerLimits(
            requests=limits.max_num_seqs,
            step_tokens=limits.max_num_batched_tokens,
            step_patches=self._step_patches(limits, self.buckets(limits)),
            pages=pages,
            image_rows=self._sizes(limits, pages).image_rows,
            prefix_caching=self.caches_prefixes(snapshots),
            short_context=self.blueprint.model.decoder.spec.rotary.short_context,
            snapshots=snapshots,
            drafting=self.drafting(limits),
        )

    def build(self, limits: Limits, pages: int, snapshots: int = 0) -> Build:
        programs, resident = self.programs(limits, pages, snapshots)
        buckets = self.buckets(limits)
        scheduler_limits = self.scheduler_limits(limits, pages, snapshots)
        # An executable from disk finds its kernels only if their back end has been imported.
        for backend in {self.selection.choice(site).backend for site in self.sites} - {"xla"}:
            kernels_of(backend)
        executables = self.compiler.compile(programs, resident)
        costs = [(entry.program, entry.memory) for entry in executables]
        holes = self._holes(_in_flight_bytes(limits, costs))
        return Build(buckets, scheduler_limits, resident, executables, self._target.mesh, holes)

    def programs(
        self, limits: Limits, pages: int, snapshots: int = 0
    ) -> tuple[list[Program], dict[str, Any]]:
        sizes = self._sizes(limits, pages, snapshots)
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
        return choose_buckets(
            gpu=self._target.chip is not None,
            requests=limits.max_num_seqs,
            step_tokens=limits.max_num_batched_tokens,
            crops=self.blueprint.crop_sizes(sizing),
            experts=self.blueprint.model.decoder.spec.has_experts,
            drafts=speculation.drafts if speculation else 0,
        )

    def _step_patches(self, limits: Limits, buckets: Buckets) -> int:
        """A step encodes one full vision batch, or one largest image."""
        if self._processor is None:
            return 0
        return max(buckets.most_patches, limits.max_image_tokens * self._processor.merge**2)

    def _sizes(self, limits: Limits, pages: int, snapshots: int = 0) -> PoolSizes:
        image_rows = 1  # with no encoder, the decoder still needs a row to point at
        if self.blueprint.encoders:
            spare_rows = max(limits.max_num_batched_tokens, _MIN_SPARE_IMAGE_ROWS)
            image_rows = limits.max_image_tokens + spare_rows
        return PoolSizes(
            pages,
            image_rows,
            requests=limits.max_num_seqs,
            pages_per_request=cdiv(limits.max_model_len, PAGE),
            verify_rows=tuple(bucket.requests for bucket in self.buckets(limits).verifies),
            snapshots=snapshots,
        )

    def _probes(self, limits: Limits) -> tuple[list[Program], dict[str, Any]]:
        """The programs over pools that depend neither on the card nor on a lowered limit.

        So trying another image cap recompiles only the tower, whose first probe is usually a final
        program too. An engine goes on to compile over its real pool, and compares. A forecast does
        not, so its pool is vast: a copy of any of its arrays could not be mistaken.
        """
        settings = self._settings
        first = limits._replace(
            max_image_tokens=self.image_tokens(settings.max_image_tokens),
            max_model_len=settings.max_model_len or self.context_limit,
        )
        pages = _PROBE_PAGES
        if not self._target.attached:
            one_page = resident_shapes(self.blueprint, PoolSizes(1, 0, 0, 0))["caches"]
            pages = cdiv(_VAST_ARRAY_BYTES, max(map(byte_size, one_page)))
        sizes = self._sizes(first, pages, snapshots=1 if self.request_bytes else 0)
        programs = program_list(self.blueprint, self.selection, self.buckets(limits), sizes)
        return programs, resident_shapes(self.blueprint, sizes)

    def _footprint(self, limits: Limits, costs: list[tuple[Program, ProgramMemory]]) -> Footprint:
        resident = resident_shapes(self.blueprint, self._sizes(limits, pages=0))
        state = byte_size(resident) - self.weights_bytes - byte_size(resident["images"])
        memories = tuple(memory for _, memory in costs)
        in_flight = _in_flight_bytes(limits, costs)
        holes = self._holes(in_flight)
        # Programs run one at a time, so temporaries never add up.
        activations = max(memory.temp_bytes for memory in memories)
        activations += max(in_flight, holes * HOLE_BYTES)
        state += holes * FENCE_BYTES
        return Footprint(byte_size(resident["images"]), state, activations, memories)

    def _holes(self, in_flight_bytes: int) -> int:
        """The CPU has no pool, and no graphs."""
        return count_holes(in_flight_bytes) if self._target.chip else 0


def _costly_encodes(buckets: Buckets) -> list[str]:
    """Each encoder's largest program, unless that of images is sure to need more.

    A video goes through the same tower, with twice the pixels in a patch.
    """
    most = {name: each.patches[-1] for name, each in buckets.encoders.items()}
    if VIDEO in most and 2 * most[VIDEO] <= most[VISION]:
        del most[VIDEO]
    return [f"{name}_{patches}" for name, patches in most.items()]


def _in_flight_bytes(limits: Limits, costs: list[tuple[Program, ProgramMemory]]) -> int:
    """The size of the uploads and results of two steps.

    A step sends rows for the requests that it admits, and may be cut into several text calls.
    """
    calls = {
        "text": MOST_TEXT_CALLS,
        "table": limits.max_num_seqs,
        "state": limits.max_num_seqs,
        "history": min(limits.max_num_seqs, HISTORIES_IN_FLIGHT),
    }
    largest: dict[str, int] = {}
    for program, memory in costs:
        size = calls.get(program.stage, 1) * memory.io_bytes
        largest[program.stage] = max(largest.get(program.stage, 0), size)
    return 2 * sum(largest.values())
