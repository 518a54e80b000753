"""Estimates how fast a plan serves requests of one shape."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import islice
from statistics import mean, median
from typing import NamedTuple

import numpy as np

from jaxmm.common.units import PAGE
from jaxmm.cost.rates import Rates
from jaxmm.cost.simulation import (
    Answered,
    Simulation,
    arrival_times,
    blank_audio,
    blank_images,
    blank_prompt,
    blank_video,
)
from jaxmm.cost.step_cost import StepModel
from jaxmm.memory.plan import Plan
from jaxmm.memory.planner import Planner
from jaxmm.memory.workload import RequestShape
from jaxmm.scheduler.prompt import Prompt

# For each array that a step is given. docs/internals/performance.md has the measurement.
_LAUNCH_SECONDS_PER_ARRAY = 5e-6
# That page has the next two as well. Pixels count as they are sent.
_DECODING_SECONDS_PER_PIXEL = 25e-9  # of an image, or of a frame that is taken
_PASSING_SECONDS_PER_PIXEL = 1.5e-9  # of a frame that is decoded on the way to one
_KEY_FRAME_SECONDS = 2
_LEAST_ARRIVALS = 100
_MOST_ARRIVALS = 2000
_STEPS_OF_ARRIVALS = 30_000  # about so many are simulated, which takes a few seconds


class Speed(NamedTuple):
    at_once: int  # for arrivals, on average
    requests_per_second: float
    first_token_seconds: float  # in steady traffic
    burst_seconds: float | None  # until the last first token, if all of them arrive together
    token_seconds: float | None  # None for replies of one token
    limited_by: str  # the activity that takes most of the time
    share: float  # of the time that it takes
    first_token_p95_seconds: float | None = None  # only for arrivals

    @property
    def request_seconds(self) -> float:
        return self.at_once / self.requests_per_second

    def times(self, replicas: int) -> "Speed":
        return self._replace(
            at_once=replicas * self.at_once, requests_per_second=replicas * self.requests_per_second
        )


class SpeedModel:
    def __init__(self, planner: Planner, plan: Plan, rates: Rates) -> None:
        self._planner = planner
        self._plan = plan
        self._steps = StepModel(planner.programs, plan.limits, rates)
        self._seconds_for = cache(self._simulate_backlog)

    def simulation(self, *, prefix_caching: bool = False) -> Simulation:
        """Of an idle server."""
        programs = self._planner.programs
        plan = self._plan
        snapshots = plan.state_snapshots if prefix_caching else 0
        limits = programs.scheduler_limits(plan.limits, plan.kv_cache_tokens // PAGE, snapshots)
        weights = [name for name in programs.blueprint.names if name.startswith("decoder")]
        launch_seconds = (len(weights) + len(programs.blueprint.caches)) * _LAUNCH_SECONDS_PER_ARRAY
        buckets = programs.buckets(plan.limits)
        return Simulation(
            self._steps,
            buckets,
            limits._replace(prefix_caching=prefix_caching, drafting=None),
            launch_seconds,
        )

    def speed(self, shape: RequestShape, at_once: int) -> Speed:
        """All the clients start together. Their second requests stand for steady traffic."""
        simulation, prompts, tokens = self._warmed(shape)
        answered = list(islice(simulation.run(prompts, tokens, at_once), 2 * at_once))
        steady = answered[at_once:]
        per_second = at_once / mean(each.finished - each.arrived for each in steady)
        burst_seconds = max(each.first_token for each in answered[:at_once])
        speed = _speed_of(simulation, steady, tokens, at_once, per_second)
        return speed._replace(burst_seconds=burst_seconds)

    def backlog_seconds(self, shape: RequestShape, steady: Speed, count: int) -> float:
        """Its start and its end are simulated, and between them it goes at the `steady` speed."""
        simulated = min(count, 2 * steady.at_once)
        between = (count - simulated) / steady.requests_per_second
        return self._seconds_for(shape, steady.at_once, simulated) + between

    def arrivals(self, shape: RequestShape, rate: float) -> Speed:
        """So many a second, at random. The first tenth meet an idle server, and do not count."""
        side_by_side = max(1.0, rate * self._seconds_for(shape, 1, 1))  # at the least
        simulation, prompts, tokens = self._warmed(shape)
        count = min(_MOST_ARRIVALS, _STEPS_OF_ARRIVALS * side_by_side / tokens)
        times = arrival_times(rate, round(max(count, _LEAST_ARRIVALS, 10 * side_by_side)))
        answered = sorted(simulation.run_arrivals(prompts, tokens, times))[len(times) // 10 :]
        at_once = math.ceil(rate * mean(each.finished - each.arrived for each in answered))
        p95 = np.percentile([each.first_token - each.arrived for each in answered], 95)
        speed = _speed_of(simulation, answered, tokens, at_once, rate)
        decoding = self.decoding_seconds(shape)
        return speed._replace(
            first_token_seconds=speed.first_token_seconds + decoding,
            first_token_p95_seconds=float(p95) + decoding,
        )

    def decoding_seconds(self, shape: RequestShape) -> float:
        """For the host to prepare a request's images and video, even if they then hit the cache."""
        taken = sum(count * width * height for count, width, height in shape.images)
        passed = 0.0
        layouts = self._planner.video_layouts(self._plan, shape)
        for (width, height, _), layout in zip(shape.videos, layouts, strict=True):
            frames = len(layout.indices)
            decoded = min(layout.total_frames, frames * _KEY_FRAME_SECONDS * layout.fps)
            taken += frames * width * height
            passed += decoded * width * height
        return taken * _DECODING_SECONDS_PER_PIXEL + passed * _PASSING_SECONDS_PER_PIXEL

    def _simulate_backlog(self, shape: RequestShape, at_once: int, count: int) -> float:
        simulation, prompts, tokens = self._warmed(shape)
        answered = simulation.run(islice(prompts, count), tokens, at_once)
        return max(each.finished for each in answered)

    def _warmed(self, shape: RequestShape) -> tuple[Simulation, Iterator[Prompt], int]:
        """A server that holds any cached prefix, the prompts for it, and their replies' length."""
        cached = self._planner.occupancy(self._plan, shape).cached_tokens
        simulation = self.simulation(prefix_caching=cached > 0)
        prompts = self._prompts(shape, cached)
        if cached:  # a recurrent state or a window is kept where a second prompt leaves the first
            list(simulation.run(islice(prompts, 2), tokens=1, clients=1))
            simulation.seconds_by_activity.clear()
        return simulation, prompts, max(1, shape.output_tokens)

    def _prompts(self, shape: RequestShape, cached: int) -> Iterator[Prompt]:
        """What is cached is their text, and any more of it their first images."""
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
            yield blank_prompt(images, length, cached, text_first=min(cached, shape.input_tokens))


def _speed_of(
    simulation: Simulation, steady: list[Answered], tokens: int, at_once: int, per_second: float
) -> Speed:
    writing = mean(each.finished - each.first_token for each in steady)
    activities = simulation.seconds_by_activity
    limit = max(activities, key=activities.__getitem__)
    return Speed(
        at_once=at_once,
        requests_per_second=per_second,
        first_token_seconds=median(each.first_token - each.arrived for each in steady),
        burst_seconds=None,
        token_seconds=writing / (tokens - 1) if tokens > 1 else None,
        limited_by=limit,
        share=activities[limit] / sum(activities.values()),
    )
