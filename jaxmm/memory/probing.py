"""Reads a model's memory from its compiled programs, for the solver."""

from typing import Any

from jaxmm.common.units import GIB, cdiv
from jaxmm.errors import PlanError
from jaxmm.media.parts import VIDEO
from jaxmm.media.processor import VISION
from jaxmm.memory.plan import Footprint
from jaxmm.runtime.addresses import FENCE_BYTES, HOLE_BYTES
from jaxmm.runtime.limits import Limits
from jaxmm.runtime.model_programs import ModelPrograms, in_flight_bytes
from jaxmm.runtime.program import Program
from jaxmm.runtime.program_memory import ProgramMemory
from jaxmm.runtime.programs import program_list
from jaxmm.runtime.resident import PoolSizes, byte_size, resident_shapes
from jaxmm.scheduler.buckets import Buckets

CPU_ROOM_BYTES = 2 * GIB  # the CPU's default budget, beyond the weights
SNAPSHOTS_FOR_FEW_REQUESTS = 16
_PROBE_PAGES = 8
_VAST_ARRAY_BYTES = 32 * GIB  # one layer's pages, in a forecast


class ProbedPrograms(ModelPrograms):
    def probe(self, limits: Limits) -> Footprint:
        """From the last program of each stage and encoder, and the largest that only decodes."""
        buckets = self.buckets(limits)
        programs, resident = self._probes(limits)
        last_of_stage = {each.stage: each.name for each in programs if each.stage != "vision"}
        names = {*last_of_stage.values(), *_costly_encodes(buckets)}
        names.update(bucket.name for bucket in buckets.decodes[-1:])
        largest = [program for program in programs if program.name in names]
        memories = self.compiler.measure(largest, resident, "Probing")
        costs = list(zip(largest, memories, strict=True))
        for program, memory in costs:
            is_vast = "caches" in program.updates and not self._devices.attached
            if is_vast and memory.temp_bytes >= _VAST_ARRAY_BYTES:
                raise PlanError(f"The temporaries of {program.name} hold a copy of the KV pool.")
        return self._footprint(limits, costs)

    def measure(self, limits: Limits, pages: int, snapshots: int) -> Footprint:
        """A forecast needs only the worst cases. An engine measures all the code that will run."""
        if not self._devices.attached:
            return self.probe(limits)
        executables = self.executables(limits, pages, snapshots)
        return self._footprint(limits, [(entry.program, entry.memory) for entry in executables])

    def hlo_text(self, limits: Limits, name: str) -> str:
        """Of one program, over the probes' pools. A forecast has those of its probes already."""
        programs, resident = self._probes(limits)
        program = next(program for program in programs if program.name == name)
        return self.compiler.hlo_text(program, resident)

    def _probes(self, limits: Limits) -> tuple[list[Program], dict[str, Any]]:
        """The programs over pools that depend neither on the card nor on a lowered limit.

        So trying another image cap recompiles only the tower, whose first probe is usually a final
        program too. An engine goes on to compile over its real pool, and compares. A forecast does
        not, so its pool is vast: a copy of any of its arrays could not be mistaken. A pool whose
        size the settings fix is probed as it is, so that each program is compiled only once.
        """
        settings = self._settings
        first = limits._replace(
            max_image_tokens=self.image_tokens(settings.max_image_tokens),
            max_model_len=settings.max_model_len or self.context_limit,
        )
        pages = _PROBE_PAGES
        snapshots = 1
        if not self._devices.attached:
            one_page = resident_shapes(self.blueprint, PoolSizes(1, 0, 0, 0))["caches"]
            pages = cdiv(_VAST_ARRAY_BYTES, max(map(byte_size, one_page)))
        elif known_bytes := settings.kv_cache_memory_bytes or self._lone_request_bytes(first):
            pages = max(1, known_bytes // self.page_bytes)
            first = first._replace(max_model_len=max(1, self.longest(pages, first)))
            snapshots = SNAPSHOTS_FOR_FEW_REQUESTS  # the real count is known only after the probe
        sizes = self.sizes(first, pages, snapshots if self.request_bytes else 0)
        programs = program_list(self.blueprint, self.selection, self.buckets(limits), sizes)
        return programs, resident_shapes(self.blueprint, sizes)

    def _lone_request_bytes(self, limits: Limits) -> int:
        """On the CPU, the pool of a single request with a modest context is just that. Else 0."""
        size = self.pages_for(limits.max_model_len, limits) * self.page_bytes
        is_lone = self._devices.chip is None and limits.max_num_seqs == 1
        return size if is_lone and size <= CPU_ROOM_BYTES // 2 else 0

    def _footprint(self, limits: Limits, costs: list[tuple[Program, ProgramMemory]]) -> Footprint:
        resident = resident_shapes(self.blueprint, self.sizes(limits, pages=0))
        state = byte_size(resident) - self.fixed_bytes - byte_size(resident["images"])
        memories = tuple(memory for _, memory in costs)
        in_flight = in_flight_bytes(costs)
        holes = self.holes(in_flight)
        # Programs run one at a time, so temporaries never add up.
        activations = max(memory.temp_bytes for memory in memories)
        activations += max(in_flight, holes * HOLE_BYTES)
        state += holes * FENCE_BYTES
        return Footprint(byte_size(resident["images"]), state, activations, memories)


def _costly_encodes(buckets: Buckets) -> list[str]:
    """Each encoder's largest program, unless that of images is sure to need more.

    A video goes through the same tower, with twice the pixels in a patch.
    """
    most = {name: each.patches[-1] for name, each in buckets.encoders.items()}
    if VIDEO in most and 2 * most[VIDEO] <= most[VISION]:
        del most[VIDEO]
    return [f"{name}_{patches}" for name, patches in most.items()]
