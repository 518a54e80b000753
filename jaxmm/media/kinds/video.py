"""Videos and recordings, as rows of crops that the scheduler takes for so many images.

A crop attends only within itself, so each is encoded when the prompt's chunks reach it. That is why
the length of a clip costs the device nothing but KV cache.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import batched
from operator import attrgetter
from typing import Self

import numpy as np

from jaxmm.errors import RequestError
from jaxmm.media.audio import AudioProcessor
from jaxmm.media.clip import NoSoundError, Sound
from jaxmm.media.frame_shape import Resizing
from jaxmm.media.measured import Decoded, MeasuredMedia, Run, digest_of, patch_bytes
from jaxmm.media.parts import AUDIO, VIDEO, ClipPart
from jaxmm.media.processor import Crop
from jaxmm.media.processors import Processors
from jaxmm.media.unit import MediaUnit
from jaxmm.media.video import VideoLayout, VideoProcessor
from jaxmm.media.video_settings import SHARED_KWARGS, VIDEO_KWARGS, VideoSettings
from jaxmm.params import PromptOptions

_STATED_SECONDS_SLACK = 2  # by which a sound may be shorter than its packets say

logger = logging.getLogger("jaxmm")


@dataclass(frozen=True)
class MeasuredAudio(MeasuredMedia):
    part: ClipPart
    sound: Sound
    processor: AudioProcessor
    count: int  # of its embeddings

    @classmethod
    def of(cls, part: ClipPart, sound: Sound, processor: AudioProcessor, context: int) -> Self:
        """A sound that is surely over `context` tokens is refused before any of it is decoded."""
        seconds = sound.stated_seconds
        least_samples = int((seconds - _STATED_SECONDS_SLACK) * processor.rate)
        if least_samples > processor.rate and processor.embeddings(least_samples) > context:
            tokens = processor.embeddings(int(seconds * processor.rate))
            raise RequestError(
                f"the sound lasts {seconds:,.0f} s, which is about {tokens} tokens, but this "
                f"model's maximum context length is {context} tokens. Shorten it, or raise "
                "--max-model-len"
            )
        return cls(part, sound, processor, processor.embeddings(sound.length(processor.rate)))

    @property
    def embeddings(self) -> int:
        return self.count

    @property
    def host_bytes(self) -> int:
        return self.count * patch_bytes(self.processor)

    def markup(self) -> str:
        return self.processor.token * self.count

    def decode(self, indices: np.ndarray) -> Decoded:
        images = []
        for crop in self.processor.crops(self.sound.decode(self.processor.rate)):
            rows = len(crop.pixels)
            own, indices = indices[:rows], indices[rows:]
            order = np.arange(len(own))
            window = MediaUnit(digest_of([crop], order), [crop], own, order, rows, AUDIO, AUDIO)
            images += _unbroken(window)
        return Decoded(images, [])


@dataclass(frozen=True)
class MeasuredVideo(MeasuredMedia):
    part: ClipPart  # whose source is a `Video` or a `FrameList`
    layout: VideoLayout
    processor: VideoProcessor
    settings: VideoSettings
    frame_tokens: int  # the most for a crop
    may_thin: bool
    unthinned: VideoLayout
    needs_sound: bool  # whether the request itself asks for it, and not the server's default
    sound: MeasuredAudio | None = None

    @property
    def embeddings(self) -> int:
        return self.layout.embeddings + (self.sound.embeddings if self.sound else 0)

    @property
    def host_bytes(self) -> int:
        patches = self.layout.embeddings * self.processor.images.merge**2
        return patches * patch_bytes(self.processor) + (self.sound.host_bytes if self.sound else 0)

    def thinned(self, room: int) -> Self:
        footage = self.part.source.footage
        layout = self.processor.layout(footage, self.settings, self.frame_tokens, room)
        return replace(self, layout=layout)

    def with_sound(self, processor: AudioProcessor, context: int) -> Self:
        try:
            sound = self.part.source.sound()
        except NoSoundError:
            if self.needs_sound:
                raise
            return self
        return replace(self, sound=MeasuredAudio.of(self.part, sound, processor, context))

    def markup(self) -> str:
        if self.sound is None:
            return self.processor.markup(self.layout)
        is_sound, _ = self._merged(self.sound)
        return self.processor.markup_with_sound(is_sound)

    def decode(self, indices: np.ndarray) -> Decoded:
        if self.layout.embeddings < self.unthinned.embeddings:
            logger.warning(
                f"Thinned a request's video from {_described(self.unthinned)} to "
                f"{_described(self.layout)}, to fit --max-model-len and --max-video-tokens."
            )
        if self.sound is None:
            runs = []
            done = 0
            for offsets in self.processor.offsets(self.layout):
                runs.append(Run(int(indices[done]), offsets))
                done += offsets.shape[1]
            return Decoded(self._frames(indices), runs)
        is_sound, offsets = self._merged(self.sound)
        images = self._frames(indices[~is_sound]) + self.sound.decode(indices[is_sound]).images
        return Decoded(sorted(images, key=attrgetter("start")), [Run(int(indices[0]), offsets)])

    def _frames(self, indices: np.ndarray) -> list[MediaUnit]:
        processor = self.processor
        layout = self.layout

        def cut(frames: Iterator[np.ndarray]) -> list[Crop]:
            groups = batched(frames, processor.frames_per_crop)
            return [processor.crop(group, layout) for group in groups]

        resizing = Resizing(layout.frame.sizes, processor.images.resample)
        crops = self.part.source.decode(layout.indices, resizing, cut)
        order = processor.images.order(layout.frame)
        encoder = processor.encoder
        return [
            MediaUnit(digest_of([crop], order), [crop], own, order, len(order), VIDEO, encoder)
            for crop, own in zip(crops, np.split(indices, len(crops)), strict=True)
        ]

    def _merged(self, sound: MeasuredAudio) -> tuple[np.ndarray, np.ndarray]:
        """Frames and sound in order of time, frames first: which are sound, and their offsets."""
        [of_frames] = self.processor.offsets(self.layout)
        offsets = np.concatenate([of_frames, np.tile(np.arange(sound.embeddings), (3, 1))], axis=1)
        order = np.argsort(offsets[0], kind="stable")
        return order >= of_frames.shape[1], offsets[:, order]


@dataclass(frozen=True)
class VideoSizer:
    processors: Processors
    frame_tokens: int
    max_video_tokens: int | None
    served: VideoSettings  # the server's, which fix nothing

    def draft(self, part: ClipPart, asked: VideoSettings) -> MeasuredVideo:
        """A video's own settings come before the request's, and those before the server's."""
        processor = self.processors.video
        assert processor
        footage = part.source.footage
        own = VideoSettings.parse(part.settings)
        if own.sets_size and not processor.images.part_areas():
            raise RequestError("this model makes each frame one tile, and takes no size for it")
        if own.sample_fps and footage.fps:
            raise RequestError("sample_fps is the rate of a list of frames. A file takes fps")
        asked = own.over(asked)
        settings = asked.over(self.served)
        # For a list of frames, fps only says how they were taken.
        is_fixed = asked.fixes_sampling if footage.fps else bool(asked.num_frames)
        limit = self.max_video_tokens or math.inf
        layout = unthinned = processor.layout(footage, settings, self.frame_tokens, math.inf)
        if not is_fixed:
            layout = processor.layout(footage, settings, self.frame_tokens, limit)
        if layout.embeddings > limit:
            raise RequestError(
                f"its {len(layout.indices)} frames are {layout.embeddings} tokens, and the limit "
                f"is {limit} (--max-video-tokens). Without fps and num_frames, a video is sampled "
                "as thinly as need be"
            )
        return MeasuredVideo(
            part,
            layout,
            processor,
            settings,
            self.frame_tokens,
            may_thin=not is_fixed,
            unthinned=unthinned,
            needs_sound=bool(asked.use_audio_in_video),
        )


def requested_settings(
    processors: Processors, options: PromptOptions, videos: int
) -> list[VideoSettings]:
    """What mm_processor_kwargs and media_io_kwargs say of each of a prompt's videos."""
    by_kind = options.media_io_kwargs or {}
    is_valid = isinstance(by_kind, Mapping) and by_kind.keys() <= {VIDEO}
    if not is_valid or not isinstance(by_kind.get(VIDEO, {}), Mapping):
        raise RequestError('media_io_kwargs is like {"video": {"fps": 1}}, with no other key.')
    if processors.video is None:
        if by_kind.get(VIDEO):
            raise RequestError("This model takes no video, but media_io_kwargs is about one.")
        return []
    names = VIDEO_KWARGS + (SHARED_KWARGS if processors.video.images.part_areas() else ())
    kwargs = {k: v for k, v in (options.mm_processor_kwargs or {}).items() if k in names}
    return VideoSettings.parse_each({**by_kind.get(VIDEO, {}), **kwargs}, videos)


def _described(layout: VideoLayout) -> str:
    width, height = layout.frame.sizes[-1]
    return f"{len(layout.indices)} frames of {width}x{height}"


def _unbroken(window: MediaUnit) -> list[MediaUnit]:
    """A window of sound, cut wherever frames lie among its tokens, as no two images may overlap."""
    breaks = np.flatnonzero(np.diff(window.indices) > 1) + 1
    pieces = zip(np.split(window.indices, breaks), np.split(window.order, breaks), strict=True)
    return [
        replace(window, indices=indices, order=order, continues=bool(order[0]))
        for indices, order in pieces
    ]
