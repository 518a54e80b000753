"""Probe, solve, verify: finds the limits that fit, and gives what is left to the KV cache."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from jaxmm.config import Settings, flag
from jaxmm.errors import PlanError, SettingsError
from jaxmm.memory.plan import Footprint, Limits, Plan
from jaxmm.memory.target import Target, round_down, round_up
from jaxmm.units import GIB, MIB, PAGE, cdiv, format_bytes

_GOOD_CONTEXT = 32_768  # an unset image cap gives way before the context goes below this
_LEAST_CONTEXT = 2048
_NEARLY = 0.95
_CPU_ROOM = 2 * GIB  # the CPU's default budget, beyond the weights
_GPU_SEQS, _GPU_STEP_TOKENS = 256, 4096
_CPU_SEQS, _CPU_STEP_TOKENS = 8, 256
_VERIFY_ROUNDS = 3


class Measurable(Protocol):
    """What the solver needs to know of a model."""

    context_limit: int
    lowest_image_cap: int
    weights_bytes: int
    page_bytes: int
    request_bytes: int

    def image_tokens(self, cap: int | None) -> int:
        """The embeddings of the largest image under a cap."""

    def probe(self, limits: Limits) -> Footprint:
        """From the largest programs alone, compiled over a small pool."""

    def measure(self, limits: Limits, pages: int) -> Footprint:
        """From the programs compiled over the real pool."""

    def kernels(self) -> dict[str, str]: ...


class _Fit(NamedTuple):
    fits: bool
    limits: Limits
    pages: int  # if it does not fit, the fewest that would have been accepted
    footprint: Footprint


def solve(model: Measurable, settings: Settings, target: Target, name: str, dtype: str) -> Plan:
    solver = _Solver(model, settings, target)
    fit = solver.verify(solver.forecast())
    return Plan(
        fits=fit.fits,
        model=name,
        device=target.name,
        dtype=dtype,
        device_bytes=target.device_bytes,
        budget_bytes=solver.budget,
        weights_bytes=model.weights_bytes,
        kv_cache_bytes=fit.pages * model.page_bytes,
        image_cache_bytes=fit.footprint.image_cache_bytes,
        state_bytes=fit.footprint.state_bytes,
        activation_bytes=fit.footprint.activation_bytes,
        reserve_bytes=target.reserve_bytes,
        kv_cache_tokens=fit.pages * PAGE,
        kernels=model.kernels(),
        programs=list(fit.footprint.programs),
        suggestions=[] if fit.fits else solver.suggestions(fit),
        notes=[*target.notes, *solver.notes(fit)],
        **fit.limits._asdict(),
    )


def forecast_fits(model: Measurable, settings: Settings, target: Target) -> bool:
    solver = _Solver(model, settings, target)
    return solver.spare > 0 and solver.forecast().fits


def kv_by_image_cap(model: Measurable, settings: Settings, target: Target) -> dict[int, int]:
    """The KV tokens that the budget has room for at the model's own image cap, and each half."""
    solver, tokens = _Solver(model, settings, target), {}
    cap = model.image_tokens(None)
    while cap not in tokens:
        footprint = model.probe(solver.wanted._replace(max_image_tokens=cap))
        tokens[cap] = max(0, solver.spare - footprint.total_bytes) // model.page_bytes * PAGE
        cap = solver.halved(cap)
    return dict(reversed(tokens.items()))


class _Solver:
    def __init__(self, model: Measurable, settings: Settings, target: Target) -> None:
        if (settings.max_model_len or 0) > model.context_limit:
            raise SettingsError(
                f"--max-model-len {settings.max_model_len} is above the model's own limit of "
                f"{model.context_limit} tokens."
            )
        self.model, self.settings, self.target = model, settings, target
        default = round_up(model.weights_bytes + _CPU_ROOM + (settings.kv_cache_memory_bytes or 0))
        self.budget = target.budget_bytes or min(default, round_down(target.ceiling_bytes))
        self.spare = self.budget - model.weights_bytes - target.reserve_bytes
        self.wanted = self._wanted_limits()

    def forecast(self) -> _Fit:
        """Lowers the limits that the user left unset: the context, the image cap, the context."""
        limits, needed, tried = self.wanted, self._good_kv_bytes(), []
        while True:
            footprint = self.model.probe(limits)
            tried.append(self._fit(limits, footprint))
            if self.spare <= 0 or footprint.total_bytes + needed <= self.spare:
                return tried[-1]
            lower = self.halved(limits.max_image_tokens)
            if self.settings.max_image_tokens or lower == limits.max_image_tokens:
                break
            limits = limits._replace(max_image_tokens=lower)
        # No cap reaches a good context, so give up no more of it than buys something.
        enough = _NEARLY * tried[-1].pages
        usable = (f for f in tried if f.fits and f.limits.max_image_tokens < f.limits.max_model_len)
        return next((fit for fit in usable if fit.pages >= enough), tried[-1])

    def verify(self, fit: _Fit) -> _Fit:
        """Compiles the final programs, and solves again if they need more than the probes did."""
        probed = fit.footprint
        for _ in range(_VERIFY_ROUNDS):
            if not fit.fits:
                return fit
            footprint = self.model.measure(fit.limits, fit.pages)
            self._refuse_growth(probed, footprint)
            if footprint.total_bytes + fit.pages * self.model.page_bytes <= self.spare:
                return fit._replace(footprint=footprint)
            fit = self._fit(fit.limits, footprint)
        raise PlanError(f"The programs' memory did not settle in {_VERIFY_ROUNDS} compilations.")

    def suggestions(self, fit: _Fit) -> list[str]:
        """Flags with which the same command has been forecast to fit."""
        found = []
        for change in self._remedies(fit):
            settings, target = replace(self.settings, **change), self.target
            if "memory" in change:
                target = replace(target, budget_bytes=change["memory"])
            if forecast_fits(self.model, settings, target):
                found.append(" ".join(_spelled(*item) for item in change.items()))
        return found

    def notes(self, fit: _Fit) -> Iterator[str]:
        if self.target.budget_bytes is None:
            yield (
                f"On the CPU the default budget is the weights plus {format_bytes(_CPU_ROOM)}. "
                "--memory changes it."
            )
        if fit.fits:
            yield from self._lowerings(fit)
        if fit.limits.max_image_tokens >= fit.limits.max_model_len:
            yield "The largest images do not fit the context. --max-image-tokens scales them down."

    def _lowerings(self, fit: _Fit) -> Iterator[str]:
        wanted, got, page_bytes = self.wanted, fit.limits, self.model.page_bytes
        if got.max_image_tokens < wanted.max_image_tokens:
            left = max(0, self.spare - self.model.probe(wanted).total_bytes)
            yield (
                f"--max-image-tokens was lowered from {wanted.max_image_tokens:,} to "
                f"{got.max_image_tokens:,}: the larger images left {format_bytes(left)} for the KV "
                f"cache, which needs {format_bytes(self._good_kv_bytes())}."
            )
        if got.max_model_len < wanted.max_model_len:
            needed = cdiv(wanted.max_model_len, PAGE) * page_bytes
            yield (
                f"--max-model-len was lowered from {wanted.max_model_len:,} to "
                f"{got.max_model_len:,}: one request of the full length needs "
                f"{format_bytes(needed)} of KV cache, and there is "
                f"{format_bytes(fit.pages * page_bytes)}."
            )
        if not self.settings.max_num_seqs and got.max_num_seqs == self._affordable_requests():
            yield (
                f"--max-num-seqs was lowered to {got.max_num_seqs:,}: each request's state takes "
                f"{format_bytes(self.model.request_bytes)}, and together they get a third of what "
                "the weights leave."
            )

    def _good_kv_bytes(self) -> int:
        """What the KV cache must have before an unset image cap is left alone."""
        good = self.settings.max_model_len or min(self.wanted.max_model_len, _GOOD_CONTEXT)
        return self.settings.kv_cache_memory_bytes or cdiv(good, PAGE) * self.model.page_bytes

    def _affordable_requests(self) -> int:
        return max(1, self.spare // 3 // max(1, self.model.request_bytes))

    def _wanted_limits(self) -> Limits:
        settings, model = self.settings, self.model
        seqs, tokens = (
            (_GPU_SEQS, _GPU_STEP_TOKENS) if self.target.chip else (_CPU_SEQS, _CPU_STEP_TOKENS)
        )
        tokens = settings.max_num_batched_tokens or max(tokens, settings.max_num_seqs or 0)
        affordable = self._affordable_requests() if model.request_bytes else seqs
        return Limits(
            max_model_len=settings.max_model_len or model.context_limit,
            max_image_tokens=model.image_tokens(settings.max_image_tokens),
            max_num_seqs=settings.max_num_seqs or min(seqs, tokens, affordable),
            max_num_batched_tokens=tokens,
        )

    def _fit(self, limits: Limits, footprint: Footprint) -> _Fit:
        room = (self.spare - footprint.total_bytes) // self.model.page_bytes
        if self.settings.kv_cache_memory_bytes:
            pages = self.settings.kv_cache_memory_bytes // self.model.page_bytes
        elif self.target.budget_bytes is None:  # take no more of the host than requests can fill
            pages = min(room, limits.max_num_seqs * cdiv(limits.max_model_len, PAGE))
        else:
            pages = room
        least = self.settings.max_model_len or min(limits.max_model_len, _LEAST_CONTEXT)
        if not cdiv(least, PAGE) <= pages <= room:
            pages = max(pages, cdiv(least, PAGE))
            return _Fit(False, limits._replace(max_model_len=least), pages, footprint)
        context = min(limits.max_model_len, pages * PAGE)
        return _Fit(True, limits._replace(max_model_len=context), pages, footprint)

    def halved(self, image_tokens: int) -> int:
        lower = self.model.image_tokens(max(image_tokens // 2, self.model.lowest_image_cap))
        return min(lower, image_tokens)

    def _refuse_growth(self, probed: Footprint, final: Footprint) -> None:
        # A larger pool may move a few buffers about. A copy of it, or of a part, is far more.
        before = {program.name: program.temp_bytes for program in probed.programs}
        for program in final.programs:
            if program.name in before and program.temp_bytes > before[program.name] * 1.02 + MIB:
                raise PlanError(
                    f"The temporaries of {program.name} grow with the KV pool, from "
                    f"{format_bytes(before[program.name])} to {format_bytes(program.temp_bytes)}: "
                    "XLA is copying it."
                )

    def _remedies(self, fit: _Fit) -> Iterator[dict[str, Any]]:
        settings, page_bytes = self.settings, self.model.page_bytes
        # Leave a little, since the final programs may need more than the probes.
        pages = (self.spare - int(fit.footprint.total_bytes * 1.02) - MIB) // page_bytes
        if settings.kv_cache_memory_bytes:
            if pages > 0:
                yield {"kv_cache_memory_bytes": min(pages, fit.pages) * page_bytes}
            pages = min(pages, settings.kv_cache_memory_bytes // page_bytes)
        if 0 < pages * PAGE < fit.limits.max_model_len:
            yield {"max_model_len": pages * PAGE}
        if self.spare > 0 and fit.limits.max_image_tokens > self.model.lowest_image_cap:
            yield {"max_image_tokens": self.model.lowest_image_cap}
        if self.spare > 0 and fit.limits.max_num_batched_tokens > 512:
            yield {"max_num_batched_tokens": 512, "max_num_seqs": min(32, fit.limits.max_num_seqs)}
        needed = self.budget - self.spare + fit.footprint.total_bytes + fit.pages * page_bytes
        memory = round_up(int(needed * 1.02))
        if self.budget < memory <= self.target.ceiling_bytes:
            share = {"gpu_memory_utilization": 1} if settings.gpu_memory_utilization else {}
            yield {"memory": memory, **share}


def _spelled(name: str, value: int) -> str:
    return f"{flag(name)} {value // MIB}MiB" if name == "memory" else f"{flag(name)} {value}"
