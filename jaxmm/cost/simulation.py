"""Runs the real scheduler with no device, on the cost model's clock."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple
from uuid import uuid4

import numpy as np
from PIL import Image

from jaxmm.common.units import PAGE, cdiv
from jaxmm.cost.program_cost import Cost
from jaxmm.cost.step_cost import ProgramCall, StepModel, calls_of, encoder_calls
from jaxmm.media.audio import AudioProcessor
from jaxmm.media.parts import AUDIO, VIDEO
from jaxmm.media.processor import VISION, ImageLayout, ImageProcessor, text_positions
from jaxmm.media.unit import unit_of
from jaxmm.media.video import VideoLayout, VideoProcessor
from jaxmm.ops.kernel import Load
from jaxmm.scheduler.buckets import Buckets
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.prompt import MediaUnit, Prompt
from jaxmm.scheduler.request import Request, Sampling
from jaxmm.scheduler.scheduler import Scheduler
from jaxmm.scheduler.step import Step

_ENCODING = {VISION: "encoding images", VIDEO: "encoding video", AUDIO: "encoding audio"}
_ACTIVITIES = {
    "adapters": "adapters",
    "attention": "attention",
    "collectives": "all-reduces",
    "delta rule": "the delta rule",
}


class Answered(NamedTuple):
    """One request's times, in seconds from the start."""

    arrived: float
    first_token: float
    finished: float


def blank_images(
    processor: ImageProcessor, layouts: Sequence[tuple[int, ImageLayout]]
) -> list[MediaUnit]:
    """So many of each layout. `blank_prompt` gives them their places."""
    images = []
    for count, layout in layouts:
        crops = processor.crops(Image.new("RGB", layout.sizes[0]), layout)
        rows = sum(len(crop.pixels) for crop in crops) // processor.patches_per_row
        order = processor.order(layout)
        images += [unit_of(processor, b"", crops, order, order, rows)] * count
    return images


def blank_video(processor: VideoProcessor, layout: VideoLayout) -> list[MediaUnit]:
    width, height = layout.frame.sizes[-1]
    crop = processor.crop([np.zeros((height, width, 3), np.uint8)], layout)
    order = processor.images.order(layout.frame)
    frame = unit_of(processor, b"", [crop], order, order, len(order))
    return [frame] * layout.crops


def blank_audio(processor: AudioProcessor, seconds: int) -> list[MediaUnit]:
    windows = []
    for crop in processor.crops(np.zeros(seconds * processor.rate, np.float32)):
        order = np.arange(len(crop.pixels))
        windows.append(unit_of(processor, b"", [crop], order, order, len(order)))
    return windows


def blank_prompt(
    images: Sequence[MediaUnit], length: int, cached: int = 0, text_first: int = 0
) -> Prompt:
    """All after its first `cached` tokens passes for new, so that no cache holds it.

    Its images stand side by side, after `text_first` tokens.
    """
    placed = []
    start = text_first
    for image in images:
        indices = start + np.arange(len(image.order))
        start += len(indices)
        digest = start.to_bytes(8) if start <= cached else uuid4().bytes
        placed.append(replace(image, digest=digest, indices=indices))
    token_ids = [0] * length
    token_ids[cached] = uuid4().int % 2**31
    return Prompt(token_ids, text_positions(length), placed)


def arrival_times(rate: float, count: int) -> list[float]:
    """As if at random. The gaps are an exponential's quantiles, shuffled, so the rate is exact."""
    gaps = -np.log1p(-(np.arange(count) + 0.5) / count)
    shuffled = np.random.default_rng(0).permutation(gaps / gaps.mean())
    return (np.cumsum(shuffled) / rate).tolist()


class Simulation:
    def __init__(
        self, steps: StepModel, buckets: Buckets, limits: SchedulerLimits, launch_seconds: float
    ) -> None:
        """No step is quicker than `launch_seconds`, which the host needs to launch the next."""
        self.seconds_by_activity: dict[str, float] = defaultdict(float)
        self._steps = steps
        self._buckets = buckets
        self._scheduler = Scheduler(limits)
        self._launch_seconds = launch_seconds
        self._decode_times = cache(self._times_of_decodes)

    def run(self, prompts: Iterable[Prompt], tokens: int, clients: int) -> Iterator[Answered]:
        """Each client sends the next prompt as soon as it has `tokens` of reply to its last."""
        due = deque([0.0] * clients)
        for answered in self._answers(iter(prompts), tokens, due):
            due.append(answered.finished)
            yield answered

    def run_arrivals(
        self, prompts: Iterable[Prompt], tokens: int, times: Iterable[float]
    ) -> Iterator[Answered]:
        """The prompts arrive at these times, however busy the server is."""
        return self._answers(iter(prompts), tokens, deque(times))

    def _answers(
        self, prompts: Iterator[Prompt], tokens: int, due: deque[float]
    ) -> Iterator[Answered]:
        scheduler = self._scheduler
        now = 0.0
        arrived: dict[Request, float] = {}
        first_token: dict[Request, float] = {}

        def send_those_due() -> None:
            while due and due[0] <= now:
                time = due.popleft()
                if prompt := next(prompts, None):
                    request = Request(prompt, len(prompt.token_ids) + tokens, Sampling())
                    arrived[request] = time
                    scheduler.add(request)

        in_flight: list[Request] = []
        while arrived or due:
            if not arrived:
                now = max(now, due[0])
                send_those_due()
            # As in the engine, a step is scheduled before the tokens of the last are read.
            step = scheduler.schedule()
            for request in in_flight:
                scheduler.append(request, 0)
                first_token.setdefault(request, now)
                if len(request.token_ids) == request.max_length:
                    scheduler.finish(request)
                    yield Answered(arrived.pop(request), first_token.pop(request), now)
            send_those_due()
            in_flight = step.sampling
            for activity, seconds in self._times(step, len(in_flight)).items():
                self.seconds_by_activity[activity] += seconds
                now += seconds

    def _times(self, step: Step, sampling: int) -> dict[str, float]:
        if not step.tokens:
            return {}
        lengths = tuple(step.lengths[: len(step.decodes)])
        if not step.chunks:  # nearly every step, so those that are much alike share one costing
            return self._decode_times(len(lengths), cdiv(sum(lengths), len(lengths) * PAGE) * PAGE)
        chunks = tuple((chunk.end - chunk.start, chunk.end) for chunk in step.chunks)
        calls = list(calls_of(Load(lengths, chunks), sampling, self._buckets))
        for encoder in self._buckets.encoders:
            images = [placed.image for placed in step.encodes if placed.image.encoder == encoder]
            crops = tuple(len(crop.pixels) for image in images for crop in image.crops)
            calls += encoder_calls(encoder, crops, self._buckets)
        return self._times_of(calls)

    def _times_of_decodes(self, count: int, length: int) -> dict[str, float]:
        return self._times_of(calls_of(Load(decodes=(length,) * count), count, self._buckets))

    def _times_of(self, calls: Iterable[ProgramCall]) -> dict[str, float]:
        times: dict[str, float] = defaultdict(float)
        for call in calls:
            for cost in self._steps.scaled_costs(call):
                activity = _ENCODING.get(call.kind) or self._activity(cost)
                times[activity] += cost.seconds
        if sum(times.values()) < self._launch_seconds:
            return {"launching steps": self._launch_seconds}
        return times

    def _activity(self, cost: Cost) -> str:
        if cost.part not in ("products", "experts"):
            return _ACTIVITIES.get(cost.part, "small kernels")
        rates = self._steps.rates
        is_reading = cost.bytes / rates.memory_gb_s > cost.flops / rates.product_tflops / 1000
        return "reading weights" if is_reading else "multiplying"
