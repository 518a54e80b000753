"""Probe, solve, verify: finds the limits that fit, and gives what is left to the KV cache."""

from typing import NamedTuple

from jaxmm.common.units import MIB, PAGE, format_bytes
from jaxmm.errors import PlanError, SettingsError
from jaxmm.memory.plan import Footprint
from jaxmm.memory.probing import CPU_ROOM_BYTES, SNAPSHOTS_FOR_FEW_REQUESTS, ProbedPrograms
from jaxmm.memory.target import Target, round_down, round_up
from jaxmm.options.settings import Settings
from jaxmm.runtime.limits import Limits

_GOOD_CONTEXT = 32_768  # an unset image cap is lowered before the context goes below this
_LEAST_CONTEXT = 2048
_NEARLY = 0.95
_GPU_REQUESTS = 256
_GPU_STEP_TOKENS = 4096
_CPU_REQUESTS = 8
_CPU_STEP_TOKENS = 256
_VERIFY_ROUNDS = 3
_FEWEST_SNAPSHOTS = 2  # one prompt's and one reply's


class Fit(NamedTuple):
    fits: bool
    limits: Limits
    pages: int  # if it does not fit, the fewest that would have been accepted
    footprint: Footprint
    snapshots: int = 0


class Solver:
    def __init__(self, model: ProbedPrograms, settings: Settings, target: Target) -> None:
        if (settings.max_model_len or 0) > model.context_limit:
            raise SettingsError(
                f"--max-model-len {settings.max_model_len} is above the model's own limit of "
                f"{model.context_limit} tokens."
            )
        self.model = model
        self.settings = settings
        self.target = target
        self.budget = target.budget_bytes or self._default_cpu_budget()
        self.spare = self.budget - model.fixed_bytes - target.reserve_bytes
        self.wanted = self._wanted_limits()

    @property
    def good_kv_bytes(self) -> int:
        """What the KV cache must have before an unset image cap is left alone."""
        if self.settings.kv_cache_memory_bytes:
            return self.settings.kv_cache_memory_bytes
        context = self.settings.max_model_len or min(self.wanted.max_model_len, _GOOD_CONTEXT)
        return self.model.pages_for(context, self.wanted) * self.model.page_bytes

    @property
    def affordable_requests(self) -> int:
        """How many requests' recurrent states fit in a third of what the weights leave."""
        return max(1, self.spare // 3 // max(1, self.model.request_bytes))

    @property
    def least_context(self) -> int:
        return self.settings.max_model_len or min(self.wanted.max_model_len, _LEAST_CONTEXT)

    @property
    def least_kv_bytes(self) -> int:
        return self.model.pages_for(self.least_context, self.wanted) * self.model.page_bytes

    @property
    def kv_setting_is_too_small(self) -> bool:
        """Whether --kv-cache-memory-bytes cannot hold one request. That needs no probe."""
        return 0 < (self.settings.kv_cache_memory_bytes or 0) < self.least_kv_bytes

    def should_fit(self) -> bool:
        return self.spare > 0 and self.forecast().fits

    def forecast(self) -> Fit:
        """Lowers the limits that the user left unset. docs/guides/plan.md gives the rule."""
        limits = self.wanted
        tried = []
        while True:
            footprint = self.model.probe(limits)
            tried.append(self._fit(limits, footprint))
            if self.spare <= 0 or footprint.total_bytes + self.good_kv_bytes <= self.spare:
                return tried[-1]
            lower_cap = self._halved(limits.max_image_tokens)
            if self.settings.max_image_tokens or lower_cap == limits.max_image_tokens:
                return _largest_worthwhile_cap(tried)
            limits = limits._replace(max_image_tokens=lower_cap)

    def verify(self, fit: Fit) -> Fit:
        """Compiles the final programs, and solves again if they need more than the probes did."""
        probed = fit.footprint
        for _ in range(_VERIFY_ROUNDS):
            if not fit.fits:
                return fit
            footprint = self.model.measure(fit.limits, fit.pages, fit.snapshots)
            if not self._is_interpreted:
                _refuse_growth(probed, footprint)
            pools = fit.pages * self.model.page_bytes + fit.snapshots * self.model.request_bytes
            if footprint.total_bytes + pools <= self.spare:
                return fit._replace(footprint=footprint)
            fit = self._fit(fit.limits, footprint)
        raise PlanError(f"The programs' memory did not settle in {_VERIFY_ROUNDS} compilations.")

    def kv_by_image_cap(self) -> dict[int, int]:
        """The KV tokens that there is room for at the model's own image cap, and at each half."""
        tokens = {}
        cap = self.model.image_tokens(None)
        while cap not in tokens:
            footprint = self.model.probe(self.wanted._replace(max_image_tokens=cap))
            tokens[cap] = max(0, self._room(self.wanted, footprint)) * PAGE
            cap = self._halved(cap)
        return dict(reversed(tokens.items()))

    def _room(self, limits: Limits, footprint: Footprint) -> int:
        """The pages that the budget has left."""
        snapshot_bytes = self._snapshots(limits, footprint) * self.model.request_bytes
        return (self.spare - footprint.total_bytes - snapshot_bytes) // self.model.page_bytes

    def _halved(self, image_tokens: int) -> int:
        lower = self.model.image_tokens(max(image_tokens // 2, self.model.lowest_image_cap))
        return min(lower, image_tokens)

    @property
    def _is_interpreted(self) -> bool:
        """On the CPU a kernel is a callback, which returns a copy of any pool that it updates."""
        return self.target.chip is None and self.settings.kernels in ("pallas", "triton")

    def _default_cpu_budget(self) -> int:
        kv_bytes = self.settings.kv_cache_memory_bytes or 0
        wanted = round_up(self.model.fixed_bytes + CPU_ROOM_BYTES + kv_bytes)
        return min(wanted, round_down(self.target.ceiling_bytes))

    def _wanted_limits(self) -> Limits:
        settings = self.settings
        requests = _GPU_REQUESTS if self.target.chip else _CPU_REQUESTS
        usual_tokens = _GPU_STEP_TOKENS if self.target.chip else _CPU_STEP_TOKENS
        image_tokens = self._wanted_image_tokens()
        if self.model.has_spans:  # a step holds the largest, beside every other request's decode
            usual_tokens = max(usual_tokens, image_tokens + (settings.max_num_seqs or requests) - 1)
        tokens = settings.max_num_batched_tokens or max(usual_tokens, settings.max_num_seqs or 0)
        if self.model.request_bytes:
            requests = min(requests, self.affordable_requests)
        return Limits(
            max_model_len=settings.max_model_len or self.model.context_limit,
            max_image_tokens=image_tokens,
            max_num_seqs=settings.max_num_seqs or min(requests, tokens),
            max_num_batched_tokens=tokens,
        )

    def _wanted_image_tokens(self) -> int:
        """An image whose tokens attend to each other must fit in one step."""
        model = self.model
        cap = self.settings.max_image_tokens
        step_tokens = self.settings.max_num_batched_tokens
        tokens = model.image_tokens(cap)
        if not (model.has_spans and step_tokens and step_tokens < tokens):
            return tokens
        lowered = model.image_tokens(max(step_tokens, model.least_image_tokens))
        if cap or lowered > step_tokens:
            raise SettingsError(
                f"This model computes an image in one step, so --max-num-batched-tokens must be at "
                f"least {tokens if cap else lowered}, and not {step_tokens}."
            )
        return lowered

    def _fit(self, limits: Limits, footprint: Footprint) -> Fit:
        """Gives the KV cache its pages, and shortens an unset context to what they hold."""
        room = self._room(limits, footprint)
        if self.settings.kv_cache_memory_bytes:
            pages = self.settings.kv_cache_memory_bytes // self.model.page_bytes
        elif self.target.budget_bytes is None:  # take no more of the host than requests can fill
            longest = self.model.pages_for(limits.max_model_len, limits)
            pages = min(room, limits.max_num_seqs * longest)
        else:
            pages = room
        least_pages = self.model.pages_for(self.least_context, limits)
        if not least_pages <= pages <= room:
            limits = limits._replace(max_model_len=self.least_context)
            return Fit(False, limits, max(pages, least_pages), footprint)
        context = self.model.longest(pages, limits)
        snapshots = self._snapshots(limits, footprint)
        return Fit(True, limits._replace(max_model_len=context), pages, footprint, snapshots)

    def _snapshots(self, limits: Limits, footprint: Footprint) -> int:
        """How many recurrent states the prefix cache keeps. docs/internals/memory.md says why."""
        state_bytes = self.model.request_bytes
        if not state_bytes or not self.settings.enable_prefix_caching:
            return 0
        useful = max(4 * limits.max_num_seqs, SNAPSHOTS_FOR_FEW_REQUESTS)
        share = max(self.spare // 8 // state_bytes, _FEWEST_SNAPSHOTS)
        room = (self.spare - footprint.total_bytes - self.good_kv_bytes) // state_bytes
        return max(0, min(useful, share, room))


def _largest_worthwhile_cap(tried: list[Fit]) -> Fit:
    """When no image cap reaches a good context, gives up no more of the cap than buys something."""
    smallest = tried[-1]
    for fit in tried:
        holds_an_image = fit.limits.max_image_tokens < fit.limits.max_model_len
        if fit.fits and holds_an_image and fit.pages >= _NEARLY * smallest.pages:
            return fit
    return smallest


def _refuse_growth(probed: Footprint, final: Footprint) -> None:
    # A larger pool may move a few buffers about. A copy of it, or of a part, is far more.
    before = {program.name: program.temp_bytes for program in probed.programs}
    for program in final.programs:
        if program.name in before and program.temp_bytes > before[program.name] * 1.02 + MIB:
            raise PlanError(
                f"The temporaries of {program.name} grow with the KV pool, from "
                f"{format_bytes(before[program.name])} to {format_bytes(program.temp_bytes)}: "
                "XLA is copying it."
            )
