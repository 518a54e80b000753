"""From a model's name and the settings to a running engine."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.engine.adapters import Adapters
from jaxmm.engine.engine import Engine
from jaxmm.engine.loop import StepLoop
from jaxmm.engine.self_check import NewSuspects, SelfCheck
from jaxmm.engine.setup import open_model, planner_for, run_trials, trials_for
from jaxmm.engine.warmup import start_runner
from jaxmm.errors import ModelError
from jaxmm.intake.backlog import Backlog
from jaxmm.intake.defaults import Defaults
from jaxmm.intake.intake import Builder, Intake
from jaxmm.intake.job_builder import JobBuilder
from jaxmm.intake.pooling_builder import PoolingBuilder
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.loading.checkpoint import OwnHeadError, open_weights, untied
from jaxmm.media.fetch import Fetcher
from jaxmm.memory.plan import Plan
from jaxmm.memory.planner import Planner
from jaxmm.memory.target import find_target
from jaxmm.models.families import Blueprint
from jaxmm.options.environment import seconds_from
from jaxmm.options.settings import Settings
from jaxmm.runtime.runner import Runner
from jaxmm.tuning.model_trials import ModelTrials

logger = logging.getLogger("jaxmm")

# One largest image takes seconds on a GPU, and can take many minutes on a CPU.
_GPU_STEP_SECONDS = 120
_CPU_STEP_SECONDS = 3600


def start_engine(model: Any, settings: Settings) -> Engine:
    # Whatever can be refused from the files alone is refused before the wait for compiling.
    blueprint = open_model(model, settings)
    tokenizer = _load_tokenizer(blueprint, settings)
    defaults = Defaults(blueprint.folder.generation_config, settings.override_generation_config)
    weights = _weights_opener(blueprint, settings)
    adapters = Adapters(blueprint)
    for name, path in (settings.lora_modules or {}).items():
        adapters.load(name, path)

    trials = trials_for(blueprint, settings)
    tuned = run_trials(trials, settings)  # before this process takes the card's memory
    planner = planner_for(blueprint, settings, find_target(settings), tuned)
    usual_limit = _GPU_STEP_SECONDS if planner.target.chip else _CPU_STEP_SECONDS
    step_limit = seconds_from("JAXMM_STEP_SECONDS", usual_limit)
    try:
        plan, runner = _checked_runner(planner, weights, tokenizer, trials)
    except OwnHeadError:  # which only the download has shown
        blueprint = untied(blueprint)
        planner = Planner(blueprint, settings, planner.target, planner.programs.selection)
        plan, runner = _checked_runner(
            planner, _weights_opener(blueprint, settings), tokenizer, trials
        )

    prompts = PromptBuilder(
        tokenizer,
        blueprint.processors,
        plan.max_model_len,
        plan.max_image_tokens,
        settings.mm_processor_kwargs or {},
        settings.max_parts,
        settings.jpeg_draft,
        settings.max_video_tokens,
        _image_cap_origin(planner, plan),
        has_whole_context=plan.max_model_len == planner.programs.context_limit,
    )
    builder: Builder
    if pooling := blueprint.pooling:
        builder = PoolingBuilder(prompts, pooling, runner.vocab, blueprint.model.decoder.spec.width)
    else:
        builder = JobBuilder(prompts, defaults, runner.vocab, settings.seed)
    intake = Intake(
        builder,
        Fetcher(settings.allowed_media_domains, settings.allowed_local_media_path),
        Backlog(settings.max_queued_bytes, has_priorities=settings.scheduling_policy == "priority"),
    )
    loop = StepLoop(runner, step_limit, overlap=settings.async_scheduling)
    loop.start()
    intake.loop.start()
    return Engine(plan, pooling, adapters, defaults, intake, loop)


def _checked_runner(
    planner: Planner,
    weights: Callable[[], Iterable[np.ndarray]],
    tokenizer: Tokenizer,
    trials: ModelTrials | None,
) -> tuple[Plan, Runner]:
    """If warm-up casts doubt on some kernels, this tries them and starts over."""
    blueprint = planner.blueprint
    settings = planner.settings
    if trials is None:
        return start_runner(planner, weights, check=None)
    check = SelfCheck(blueprint, tokenizer, trials)
    while True:
        try:
            return start_runner(planner, weights, check)
        except NewSuspects as problem:
            logger.warning(f"{problem} Their kernels will be tried at those sizes.")
            cases = problem.cases
        planner.programs.compiler.release()
        planner = planner_for(blueprint, settings, planner.target, trials.run_in_process(cases))
        weights = _weights_opener(blueprint, settings)


def _image_cap_origin(planner: Planner, plan: Plan) -> str:
    settings = planner.settings
    largest_under = planner.programs.image_tokens
    if plan.max_image_tokens < largest_under(settings.max_image_tokens):
        return "--max-image-tokens was lowered to that, so that the model fits"
    if plan.max_image_tokens < largest_under(None):
        return f"the largest under --max-image-tokens {settings.max_image_tokens}"
    if settings.mm_processor_kwargs:
        return "the largest under the engine's --mm-processor-kwargs"
    return "the largest under the model's own settings, which --mm-processor-kwargs can raise"


def _load_tokenizer(blueprint: Blueprint, settings: Settings) -> Tokenizer:
    folder = blueprint.folder
    if folder.fetch_tokenizer():
        return Tokenizer.load(
            folder, blueprint.family_processors, settings.chat_template, blueprint.pooling
        )
    if settings.load_format == "dummy":
        return Tokenizer.of_bytes(blueprint.family_processors)
    raise ModelError(f"{folder.name} has no tokenizer. --load-format dummy needs none.")


def _weights_opener(blueprint: Blueprint, settings: Settings) -> Callable[[], Iterable[np.ndarray]]:
    """A local checkpoint is checked now. A download waits until the model is known to fit."""
    opener = partial(open_weights, blueprint, dummy=settings.load_format == "dummy")
    if blueprint.folder.is_remote:
        return opener
    weights = opener()
    return lambda: weights
