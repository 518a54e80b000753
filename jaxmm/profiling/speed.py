"""Estimates how fast a plan serves requests of one shape."""

from collections.abc import Iterator
from itertools import islice
from statistics import mean, median
from typing import NamedTuple

from jaxmm.common.units import PAGE
from jaxmm.cost.rates import Rates
from jaxmm.cost.simulation import Simulation, blank_audio, blank_images, blank_prompt, blank_video
from jaxmm.cost.step_cost import StepModel
from jaxmm.memory.plan import Plan
from jaxmm.memory.planner import Planner
from jaxmm.memory.workload import RequestShape
from jaxmm.scheduler.prompt import Prompt

# For each array that a step is given. docs/internals/performance.md has the measurement.
_LAUNCH_SECONDS_PER_ARRAY = 5e-6


class Speed(NamedTuple):
    at_once: int
    requests_per_second: float
    first_token_seconds: float  # in steady traffic
    burst_seconds: float  # until the last first token, if all of them arrive together
    token_seconds: float | None  # None for replies of one token
    limited_by: str  # the activity that takes most of the time
    share: float  # of the time that it takes

    @property
    def request_seconds(self) -> float:
        return self.at_once / self.requests_per_second


class SpeedModel:
    def __init__(self, planner: Planner, plan: Plan, rates: Rates) -> None:
        self._planner = planner
        self._plan = plan
        self._steps = StepModel(planner.programs, plan.limits, rates)

    def simulation(self) -> Simulation:
        """Of an idle server, whose requests share no prefix."""
        programs = self._planner.programs
        plan = self._plan
        limits = programs.scheduler_limits(plan.limits, plan.kv_cache_tokens // PAGE)
        weights = [name for name in programs.blueprint.names if name.startswith("decoder")]
        launch_seconds = (len(weights) + len(programs.blueprint.caches)) * _LAUNCH_SECONDS_PER_ARRAY
        buckets = programs.buckets(plan.limits)
        return Simulation(
            self._steps,
            buckets,
            limits._replace(prefix_caching=False, drafting=None),
            launch_seconds,
        )

    def speed(self, shape: RequestShape, at_once: int) -> Speed:
        """All the clients start together. Their second requests stand for steady traffic."""
        tokens = max(1, shape.output_tokens)
        simulation = self.simulation()
        answered = list(islice(simulation.run(self._prompts(shape), tokens, at_once), 2 * at_once))
        burst = answered[:at_once]
        steady = answered[at_once:]
        writing = mean(each.finished - each.first_token for each in steady)
        activities = simulation.seconds_by_activity
        limit = max(activities, key=activities.__getitem__)
        return Speed(
            at_once=at_once,
            requests_per_second=at_once / mean(each.finished - each.arrived for each in steady),
            first_token_seconds=median(each.first_token - each.arrived for each in steady),
            burst_seconds=max(each.first_token for each in burst),
            token_seconds=writing / (tokens - 1) if tokens > 1 else None,
            limited_by=limit,
            share=activities[limit] / sum(activities.values()),
        )

    def _prompts(self, shape: RequestShape) -> Iterator[Prompt]:
        processors = self._planner.blueprint.processors
        processor, video, audio = processors.image, processors.video, processors.audio
        layouts = self._planner.image_layouts(shape, self._plan.max_image_tokens)
        images = blank_images(processor, layouts) if processor else []
        if video:
            for layout in self._planner.video_layouts(self._plan, shape):
                images += blank_video(video, layout)
        if audio:
            for seconds in shape.audio_seconds:
                images += blank_audio(audio, seconds)
        length = max(1, sum(len(image.indices) for image in images) + shape.input_tokens)
        while True:
            yield blank_prompt(images, length)
