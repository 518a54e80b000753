"""The memory plan, and the figures that it is made from. All bytes are per device."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from jaxmm.runtime.limits import Limits
from jaxmm.runtime.program_memory import ProgramMemory

FORMAT_VERSION = 1


class Footprint(NamedTuple):
    """What a set of limits costs, beside the weights, the KV pages and any snapshots."""

    image_cache_bytes: int
    state_bytes: int
    activation_bytes: int
    programs: tuple[ProgramMemory, ...]

    @property
    def total_bytes(self) -> int:
        return self.image_cache_bytes + self.state_bytes + self.activation_bytes


@dataclass(frozen=True, kw_only=True)
class Plan:
    """When it does not fit, the parts are those of the least that would have been accepted."""

    fits: bool
    model: str
    device: str
    task: str = "generate"  # or embed, or score
    adapter: str | None = None  # the name of the one that is merged into it
    tensor_parallel_size: int = 1
    dtype: str
    quantization: str | None = None  # of the decoder: fp8, int4, nvfp4, or like fp8+nvfp4
    kv_cache_dtype: str = "auto"  # which is `dtype`, or fp8
    device_bytes: int  # all that it has
    budget_bytes: int
    weights_bytes: int
    adapters_bytes: int = 0  # the slots of unmerged LoRA adapters
    kv_cache_bytes: int
    image_cache_bytes: int
    state_bytes: int
    activation_bytes: int
    reserve_bytes: int  # an estimate of what lies outside XLA's pool; the other parts are exact
    reserve_measured_bytes: int | None = None  # on a GPU, once every program has run
    peak_measured_bytes: int | None = None  # likewise: the allocator's own figure for `peak_bytes`
    kv_cache_tokens: int
    # The most of those that a request's sliding windows hold as it decodes, beside any that its
    # full layers need.
    window_kv_tokens: int = 0
    max_model_len: int
    max_image_tokens: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_video_tokens: int = 0  # 0 if it takes no video
    takes_audio: bool = False
    prefix_caching: bool = True
    state_snapshots: int = 0  # of recurrent state, for the prefix cache; they are in `state_bytes`
    max_loras: int = 0
    max_lora_rank: int = 0
    speculative_method: str | None = None
    num_speculative_tokens: int = 0
    kernels: dict[str, str]
    programs: list[ProgramMemory]
    suggestions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def limits(self) -> Limits:
        return Limits(*(getattr(self, name) for name in Limits._fields))

    @property
    def resident_bytes(self) -> int:
        """What stays allocated between steps."""
        caches = self.kv_cache_bytes + self.image_cache_bytes
        return self.weights_bytes + self.adapters_bytes + caches + self.state_bytes

    @property
    def peak_bytes(self) -> int:
        """The most that XLA's buffers ever hold."""
        return self.resident_bytes + self.activation_bytes

    @property
    def total_bytes(self) -> int:
        return self.peak_bytes + self.reserve_bytes

    @property
    def peak_program(self) -> ProgramMemory:
        return max(self.programs, key=lambda program: program.temp_bytes)

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}
