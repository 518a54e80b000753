"""From a model's config and the settings to a memory plan, without the weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxmm.common.units import PAGE, format_bytes
from jaxmm.errors import ModelError, PlanError, SettingsError
from jaxmm.media.clip import Footage
from jaxmm.media.parts import AUDIO, IMAGE, VIDEO
from jaxmm.media.picture import padded_size
from jaxmm.media.processor import ImageLayout, ImageSizing
from jaxmm.media.video import VideoLayout
from jaxmm.memory import advice
from jaxmm.memory.plan import Plan
from jaxmm.memory.probing import ProbedPrograms
from jaxmm.memory.solver import Solver
from jaxmm.memory.target import Target
from jaxmm.memory.workload import Occupancy, RequestShape, occupancy
from jaxmm.models.families import Blueprint
from jaxmm.ops.selection import Selection
from jaxmm.options.settings import Settings, flag

MOST_DEVICES = 8  # that one machine usually has
_VIDEO_FPS = 30  # of a workload's videos


class Planner:
    """`setup.set_up_planner` makes one."""

    def __init__(
        self,
        blueprint: Blueprint,
        settings: Settings,
        target: Target,
        selection: Selection,
        trial_notes: Sequence[str] = (),
    ) -> None:
        self.blueprint = blueprint
        self.target = target
        self.programs = ProbedPrograms(blueprint, settings, target.devices, selection)
        self.settings = settings
        self._trial_notes = trial_notes

    @property
    def solver(self) -> Solver:
        return Solver(self.programs, self.settings, self.target)

    def check_kv_setting(self) -> None:
        """Refuses, before anything is compiled, a KV cache that is set too small for a request."""
        solver = self.solver
        if solver.kv_setting_is_too_small:
            cures = [item for cure in advice.kv_setting_cures(solver) for item in cure.items()]
            raise PlanError(
                f"A context of {solver.least_context:,} tokens does not fit: its KV cache needs "
                f"{format_bytes(solver.least_kv_bytes)}, which is more than "
                f"--kv-cache-memory-bytes. Pass {' or '.join(f'{flag(k)} {v}' for k, v in cures)}."
            )

    def should_fit(self) -> bool:
        """From the probes alone. `plan` goes on to compile every program, and then knows."""
        return self.solver.should_fit()

    def plan(self, reserve_bytes: int | None = None) -> Plan:
        """`reserve_bytes` replaces the target's estimate, when that has proved too small."""
        blueprint = self.blueprint
        target = replace(self.target, reserve_bytes=reserve_bytes or self.target.reserve_bytes)
        plan = solve(
            self.programs, self.settings, target, blueprint.folder.name, blueprint.dtype.name
        )
        speculation = blueprint.speculation
        video_tokens = min(self.settings.max_video_tokens or plan.max_model_len, plan.max_model_len)
        plan = replace(
            plan,
            max_video_tokens=video_tokens if blueprint.processors.video else 0,
            task=blueprint.pooling.task if blueprint.pooling else "generate",
            adapter=blueprint.folder.adapter_name,
            max_loras=blueprint.adapter_slots,
            max_lora_rank=blueprint.adapters.rank if blueprint.adapters else 0,
            takes_audio=blueprint.processors.audio is not None,
            tensor_parallel_size=blueprint.devices,
            quantization="+".join(blueprint.weight_kinds) or None,
            kv_cache_dtype="fp8" if blueprint.precision.fp8_kv else "auto",
            prefix_caching=self.programs.caches_prefixes(plan.state_snapshots),
            speculative_method=speculation.method if speculation else None,
            num_speculative_tokens=speculation.drafts if speculation else 0,
        )
        return replace(
            plan,
            suggestions=[] if plan.fits else [*plan.suggestions, *self._suggest_other_models()],
            notes=[*plan.notes, *self._trial_notes, *self._notes(plan), *self._precision_notes()],
        )

    def occupancy(self, plan: Plan, shape: RequestShape) -> Occupancy:
        """How many requests of this shape the plan holds at once."""
        processors = self.blueprint.processors
        tokens = {
            IMAGE: self.image_tokens(shape, plan.max_image_tokens),
            VIDEO: sum(layout.embeddings for layout in self.video_layouts(plan, shape)),
            AUDIO: self._audio_tokens(shape),
        }
        refused = dict.fromkeys(shape.counts.keys() - processors.by_kind.keys(), 0)
        chunk = self.programs.least_chunk(plan.limits)
        max_parts = self.settings.max_parts | refused
        return occupancy(plan, shape, tokens, max_parts, self.programs.paging, chunk)

    def video_layouts(self, plan: Plan, shape: RequestShape) -> list[VideoLayout]:
        """What the shape's videos become, once they are thinned to fit the context."""
        processor = self.blueprint.processors.video
        if processor is None or not shape.videos:
            return []
        others = self.image_tokens(shape, plan.max_image_tokens) + self._audio_tokens(shape)
        left = plan.max_model_len - others - shape.input_tokens - shape.output_tokens
        room = min(left // len(shape.videos), plan.max_video_tokens)
        return [
            processor.layout(
                Footage(*padded_size(width, height), seconds * _VIDEO_FPS, _VIDEO_FPS),
                self.programs.video_settings,
                plan.max_image_tokens,
                room,
            )
            for width, height, seconds in shape.videos
        ]

    def image_layouts(self, shape: RequestShape, cap: int | None) -> list[tuple[int, ImageLayout]]:
        """How many images there are of each of the shape's sizes, and what they become."""
        processor = self.blueprint.processors.image
        if processor is None:
            return []
        sizing = ImageSizing(cap, self.programs.image_kwargs)
        return [
            (count, processor.layout(*padded_size(width, height), sizing))
            for count, width, height in shape.images
        ]

    def image_tokens(self, shape: RequestShape, cap: int | None) -> int:
        return sum(count * layout.embeddings for count, layout in self.image_layouts(shape, cap))

    def changed(self, **change: Any) -> "Planner | None":
        """A planner for the same card with other settings. None if those cannot be had."""
        settings = replace(self.settings, **change)
        target: Target | None = self.target
        if settings.tensor_parallel_size != self.settings.tensor_parallel_size:
            target = self.target.with_count(settings.tensor_parallel_size)
        if target is None:
            return None
        try:
            blueprint = self.blueprint.variant(settings)
        except (ModelError, SettingsError):  # this model cannot be quantised or divided so
            return None
        # Trials measured the sites of the model as it is, and the changed one has others.
        selection = replace(self.programs.selection, measured={})
        return Planner(blueprint, settings, target, selection)

    def _audio_tokens(self, shape: RequestShape) -> int:
        processor = self.blueprint.processors.audio
        if processor is None:
            return 0
        return sum(processor.embeddings(each * processor.rate) for each in shape.audio_seconds)

    def _notes(self, plan: Plan) -> Iterator[str]:
        settings = self.settings
        if adapter := self.blueprint.folder.adapter_name:
            yield f"The adapter {adapter} is merged into the weights."
        if pooling := self.blueprint.pooling:
            tokens = "the mean over all tokens" if pooling.takes_mean else "the last token"
            yield f"It {'reranks' if pooling.scored_tokens else 'embeds'}, by {tokens}."
        if drafting := self.programs.drafting(plan.limits):
            yield (
                f"While at most {drafting.most_requests} requests run, {plan.speculative_method} "
                f"drafts up to {plan.num_speculative_tokens} tokens for each. Their memory is "
                "counted, but forecasts of speed leave them out."
            )
        if not self.target.attached and settings.kernels == "auto":
            yield (
                "The kernels are assumed: Pallas attention on Hopper, and Triton otherwise. On the "
                "card itself they are chosen by measurement."
            )
        if self.target.chip is None and settings.kernels in ("pallas", "triton"):
            yield "With no GPU the kernels run in their interpreters, which is very slow."
        if self.blueprint.encoders and not self.blueprint.folder.image_settings:
            yield "There is no preprocessor_config.json, so the family's usual values apply."
        for kind, reason in self.blueprint.processors.why_not.items():
            if settings.max_parts.get(kind) != 0 and not settings.language_model_only:
                yield f"It takes no {kind}: {reason}."

    def _precision_notes(self) -> Iterator[str]:
        precision = self.blueprint.precision
        scheme = precision.scheme
        if scheme and scheme.static_inputs:
            yield (
                "The checkpoint's scales for activations are not needed: FP8 products scale each "
                "token, and four-bit ones leave it as it is."
            )
        if scheme and scheme.fp8_kv and not precision.fp8_kv:
            yield "The checkpoint was made for an FP8 KV cache. --kv-cache-dtype fp8 turns that on."

    def _suggest_other_models(self) -> list[str]:
        """Flags that change the model's arrays, with which it has been forecast to fit."""
        if self.solver.kv_setting_is_too_small:
            return []
        blueprint = self.blueprint
        precision = blueprint.precision
        counts = [n for n in blueprint.device_counts if blueprint.devices < n <= MOST_DEVICES]
        weights = [] if precision.scheme or precision.on_load else ["fp8", "int4"]
        if precision.on_load == "fp8":
            weights = ["int4"]
        fp8_kv = [] if precision.fp8_kv else [{"kv_cache_dtype": "fp8"}]
        lower = [{"quantization": kind} for kind in weights]
        # Of each list, which runs from the least change to the most, the first that fits.
        choices: list[list[dict[str, Any]]] = [
            [{"tensor_parallel_size": count} for count in counts],
            fp8_kv,
            [each | kv for each in lower for kv in ({}, *fp8_kv)],
        ]
        found = [next(filter(self._would_fit, changes), None) for changes in choices]
        return [" ".join(f"{flag(k)} {v}" for k, v in change.items()) for change in found if change]

    def _would_fit(self, change: dict[str, Any]) -> bool:
        planner = self.changed(**change)
        return planner is not None and planner.should_fit()


def solve(model: ProbedPrograms, settings: Settings, target: Target, name: str, dtype: str) -> Plan:
    """Runs the solver, and writes its outcome down as a plan."""
    solver = Solver(model, settings, target)
    fit = solver.verify(solver.forecast())
    return Plan(
        fits=fit.fits,
        model=name,
        device=target.name,
        dtype=dtype,
        device_bytes=target.device_bytes,
        budget_bytes=solver.budget,
        weights_bytes=model.weights_bytes,
        adapters_bytes=model.adapters_bytes,
        kv_cache_bytes=fit.pages * model.page_bytes,
        image_cache_bytes=fit.footprint.image_cache_bytes,
        state_bytes=fit.footprint.state_bytes + fit.snapshots * model.request_bytes,
        state_snapshots=fit.snapshots,
        activation_bytes=fit.footprint.activation_bytes,
        reserve_bytes=target.reserve_bytes,
        kv_cache_tokens=fit.pages * PAGE,
        window_kv_tokens=model.paging.bands * model.paging.window_pages(1) * PAGE,
        kernels=model.kernels(),
        programs=list(fit.footprint.programs),
        suggestions=[] if fit.fits else advice.suggestions(solver, fit),
        notes=[*target.notes, *advice.notes(solver, fit)],
        **fit.limits._asdict(),
    )
