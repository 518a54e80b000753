"""The engine's statistics: what it counts as it runs, and the snapshot that callers get."""

from dataclasses import dataclass, replace

from jaxmm.runtime.compiler import compilations
from jaxmm.runtime.runner import Runner
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.scheduler import Scheduler


@dataclass
class Stats:
    error: str | None = None  # why the engine has stopped
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0  # the share of pages that running requests hold
    queued_bytes: int = 0  # of host memory, in fetched images and prepared prompts
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    images: int = 0
    encoded_images: int = 0  # those that were not in the cache
    preemptions: int = 0
    tokens: int = 0  # that the decoder has computed
    padded_tokens: int = 0  # the same with their buckets' padding
    patches: int = 0
    padded_patches: int = 0
    rebuilds: int = 0  # of the device's state, after memory ran short
    vision_batch_patches: int = 0  # the most that are packed; it falls if memory runs short
    compilations_after_ready: int = 0
    drafts: int = 0  # times that a request's token was followed by drafts
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()  # how often the first draft was right, and so on

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)

    @property
    def cached_images(self) -> int:
        return self.images - self.encoded_images


class StatsRecorder:
    """The engine's thread counts. Any thread may take a snapshot."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self.counts = Stats()
        self._compilations_when_ready = compilations.value

    def count_token(self, request: Request) -> None:
        """Call it before the token is appended. A prompt is counted with its first token."""
        if not request.has_output:
            self.count_prompt(request)
        self.counts.generated_tokens += 1

    def count_prompt(self, request: Request) -> None:
        self.counts.prompt_tokens += request.prompt_length
        self.counts.cached_tokens += request.cached_tokens or 0

    def snapshot(self) -> Stats:
        scheduler = self._scheduler
        runner = self._runner
        encoded_images = scheduler.image_encodes  # read once, or `cached_images` could fall
        counts = self.counts
        if drafter := scheduler.drafter:
            counts = replace(
                counts,
                accepted_by_position=tuple(drafter.accepted_by_position),
                drafts=drafter.verdicts,
                draft_tokens=drafter.drafted,
            )
        return replace(
            counts,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_usage=scheduler.kv_usage,
            images=scheduler.image_hits + encoded_images,
            encoded_images=encoded_images,
            preemptions=scheduler.preemptions,
            tokens=runner.tokens,
            padded_tokens=runner.padded_tokens,
            patches=runner.vision.patches,
            padded_patches=runner.vision.padded_patches,
            vision_batch_patches=runner.vision.batch_patches,
            compilations_after_ready=compilations.value - self._compilations_when_ready,
        )
