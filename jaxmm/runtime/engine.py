"""Starts an engine: plan, compile, load, warm up. Then turns conversations into its jobs."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxmm.config import SamplingParams, Settings
from jaxmm.engine.detokenizer import Detokenizer
from jaxmm.engine.request import Request, Sampling
from jaxmm.engine.scheduler import Scheduler
from jaxmm.errors import ModelError, PlanError, RequestError
from jaxmm.folder import ModelFolder
from jaxmm.inputs.messages import Messages
from jaxmm.inputs.prompt import PromptBuilder
from jaxmm.inputs.tokenizer import Tokenizer
from jaxmm.memory.plan import Plan
from jaxmm.memory.report import refusal
from jaxmm.memory.solver import solve
from jaxmm.memory.target import attached_gpu, find_target
from jaxmm.models.families import Blueprint
from jaxmm.ops.selection import Selection
from jaxmm.runtime.checkpoint import dummy_reader, load_weights, open_checkpoint
from jaxmm.runtime.loop import Job, StepLoop
from jaxmm.runtime.programs import sites_of
from jaxmm.runtime.runner import Runner
from jaxmm.runtime.workload import Workload
from jaxmm.tuning.tuner import Tuned, tune
from jaxmm.units import PAGE


def open_model(model: Any, settings: Settings) -> Blueprint:
    return Blueprint(ModelFolder(model), settings.dtype)


def make_plan(blueprint: Blueprint, settings: Settings, gpu: str | None) -> tuple[Plan, Workload]:
    # Kernels are tried first, while the card's memory is still free. Finding the target takes it.
    tuned = Tuned({}, [])
    driver = attached_gpu() if gpu is None and settings.kernels != "xla" else None
    if driver:
        selection = Selection(settings.kernels, driver.chip(), gpu=True)
        tuned = tune(sites_of(blueprint), selection, f"{driver.name()}, {driver.cuda_version()}")
    workload = Workload(blueprint, settings, find_target(settings, gpu))
    if workload.target.chip:
        workload.selection.measured = tuned.choices
    plan = solve(workload, settings, workload.target, blueprint.folder.name, blueprint.dtype.name)

    notes = [*plan.notes, *tuned.notes]
    if gpu and settings.kernels == "auto":
        notes.append(
            "The kernels are assumed: Pallas attention on Hopper, and Triton otherwise. On the "
            "card itself they are chosen by measurement."
        )
    if workload.target.chip is None and settings.kernels in ("pallas", "triton"):
        notes.append("With no GPU the kernels run in their interpreters, which is very slow.")
    if not blueprint.folder.image_processor:
        notes.append("There is no preprocessor_config.json, so the family's usual values apply.")
    return replace(plan, notes=notes), workload


class Engine:
    def __init__(self, model: Any, settings: Settings) -> None:
        blueprint = open_model(model, settings)
        folder, dummy = blueprint.folder, settings.load_format == "dummy"
        if folder.fetch_tokenizer():
            self._tokenizer = Tokenizer.load(folder, blueprint.rule)
        elif dummy:
            self._tokenizer = Tokenizer.of_bytes(blueprint.rule)
        else:
            raise ModelError(f"{folder.name} has no tokenizer. --load-format dummy needs none.")
        # A local checkpoint's faults show before the wait for compiling. A download waits until
        # the model is known to fit.
        check_early = not (dummy or folder.on_hub)
        read = open_checkpoint(blueprint) if check_early else None

        plan, workload = make_plan(blueprint, settings, gpu=None)
        target = workload.target
        if not plan.fits:
            raise PlanError(refusal(plan))
        build = workload.build(plan.limits, plan.kv_cache_tokens // PAGE)
        read = read or (dummy_reader(blueprint.dtype) if dummy else open_checkpoint(blueprint))
        runner = Runner(build, load_weights(blueprint, read, target.replicated), target.replicated)
        try:
            runner.warm_up()
        except BaseException:
            runner.close()
            raise
        self.plan = replace(plan, reserve_measured_bytes=target.used_outside_pool())

        self._prompts = PromptBuilder(
            self._tokenizer,
            blueprint.rule,
            plan.max_model_len,
            plan.max_image_tokens,
            workload.processor_kwargs,
        )
        self._generation = folder.read("generation_config.json")
        eos = self._generation.get("eos_token_id")
        self._eos: set[Any] = {
            *(eos if isinstance(eos, list) else [eos]),
            *self._tokenizer.stop_ids,
        }
        self.loop = StepLoop(Scheduler(build.capacity), runner)

    def prepare(
        self,
        messages: Messages,
        params: SamplingParams | None,
        max_image_tokens: int | None,
        mm_processor_kwargs: Mapping[str, Any] | None,
    ) -> Job:
        """All of a request's checks and host work, on the caller's thread."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {type(params).__name__}.")
        prompt = self._prompts.build(
            messages, params.max_tokens, max_image_tokens, mm_processor_kwargs
        )
        room = self.plan.max_model_len - len(prompt.token_ids)
        max_length = len(prompt.token_ids) + (params.max_tokens or room)
        request = Request(prompt, max_length, self._sampling(params))
        return Job(request, Detokenizer(request, params, self._tokenizer, self._eos))

    def _sampling(self, params: SamplingParams) -> Sampling:
        def option(name: str, default: float) -> Any:
            given = getattr(params, name), self._generation.get(name), default
            return next(value for value in given if value is not None)

        return Sampling(
            temperature=option("temperature", 1.0),
            top_p=option("top_p", 1.0),
            top_k=option("top_k", 0),
            seed=secrets.randbits(64) if params.seed is None else int(params.seed),
            top_logprobs=params.logprobs or 0,
        )
