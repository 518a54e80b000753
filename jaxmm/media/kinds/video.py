"""A video in a request. It becomes a unit for each frame, or for each few neighbours.

A unit attends only within itself, so each is encoded when the prompt's chunks reach it. That is why
the length of a clip costs the device nothing but KV cache.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import batched
from operator import attrgetter
from typing import Any, Self

import numpy as np
from PIL import Image

from jaxmm.errors import RequestError
from jaxmm.media.clip import FrameList, NoSoundError, Video, clip_file
from jaxmm.media.decoders import Decoders
from jaxmm.media.frame_shape import Resizing
from jaxmm.media.kinds.audio import AudioSizer, MeasuredAudio
from jaxmm.media.measured import Decoded, MeasuredMedia, MediaLimits, Run, Sizer, decoded_bytes
from jaxmm.media.parts import AUDIO, VIDEO, MediaPart, OpenedPart, naming, read_part
from jaxmm.media.processor import Crop
from jaxmm.media.processors import Processors
from jaxmm.media.sources import bytes_or_path
from jaxmm.media.unit import MediaUnit
from jaxmm.media.video import VideoLayout, VideoProcessor
from jaxmm.media.video_settings import MAX_FRAMES, SHARED_KWARGS, VIDEO_KWARGS, VideoSettings
from jaxmm.params import PromptOptions

_JPEG_FRAMES = "data:video/jpeg;base64,"
_ADVICE = "Without fps and num_frames, a video is sampled as thinly as need be"

logger = logging.getLogger("jaxmm")


def read_video(part: Mapping[str, Any], where: str) -> MediaPart:
    video = read_part(part, where, VIDEO)
    with naming(video):
        VideoSettings.parse(video.settings)
    return video._replace(source=_file_or_frames(video.source, where))


def open_video(part: MediaPart, decoders: Decoders) -> Video | FrameList:
    if isinstance(part.source, list):
        return FrameList(part.source, decoders)
    return Video(clip_file(bytes_or_path(part.source, "a video"), VIDEO, decoders))


@dataclass(frozen=True)
class MeasuredVideo(MeasuredMedia):
    processor: VideoProcessor
    video: Video | FrameList
    sound: MeasuredAudio | None
    layout: VideoLayout
    unthinned: VideoLayout
    settings: VideoSettings
    frame_tokens: int  # the most for a crop

    @property
    def host_bytes(self) -> int:
        sound_bytes = self.sound.host_bytes if self.sound else 0
        return decoded_bytes(self.processor, self.layout.embeddings) + sound_bytes

    def thinned(self, kept_share: float) -> Self:
        if not self.flexible_embeddings:
            return self
        room = math.ceil(kept_share * self.flexible_embeddings) - 1
        layout = self.processor.layout(self.video.footage, self.settings, self.frame_tokens, room)
        embeddings = self.embeddings - self.layout.embeddings + layout.embeddings
        return replace(
            self, layout=layout, embeddings=embeddings, flexible_embeddings=layout.embeddings
        )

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
        units = self._frames(indices[~is_sound]) + self.sound.decode(indices[is_sound]).units
        return Decoded(sorted(units, key=attrgetter("start")), [Run(int(indices[0]), offsets)])

    def _frames(self, indices: np.ndarray) -> list[MediaUnit]:
        processor = self.processor
        layout = self.layout

        def cut(frames: Iterator[np.ndarray]) -> list[Crop]:
            groups = batched(frames, processor.frames_per_crop)
            return [processor.crop(group, layout) for group in groups]

        resizing = Resizing(layout.frame.sizes, processor.images.resample)
        crops = self.video.decode(layout.indices, resizing, cut)
        order = processor.images.order(layout.frame)
        return [
            self._unit([crop], own, order, len(order))
            for crop, own in zip(crops, np.split(indices, len(crops)), strict=True)
        ]

    def _merged(self, sound: MeasuredAudio) -> tuple[np.ndarray, np.ndarray]:
        """Frames and sound in order of time, frames first: which are sound, and their offsets."""
        [of_frames] = self.processor.offsets(self.layout)
        offsets = np.concatenate([of_frames, np.tile(np.arange(sound.embeddings), (3, 1))], axis=1)
        order = np.argsort(offsets[0], kind="stable")
        return order >= of_frames.shape[1], offsets[:, order]


class VideoSizer(Sizer):
    def __init__(self, limits: MediaLimits, options: PromptOptions, count: int) -> None:
        super().__init__(limits, options, count)
        _, self._served = limits.processors.read_kwargs(None, limits.processor_kwargs)
        self._asked = iter(_requested_settings(limits.processors, options, count))
        self._sounds = AudioSizer(limits, options, count)
        planned = limits.max_image_tokens
        self._frame_tokens = min(planned, options.max_image_tokens or planned)

    def measure(self, opened: OpenedPart) -> MeasuredVideo:
        """A video's own settings come before the request's, and those before the server's."""
        part, video = opened
        processor = self.limits.processors.video
        assert processor
        footage = video.footage
        own = VideoSettings.parse(part.settings)
        if own.sets_size and not processor.images.part_areas():
            raise RequestError("this model makes each frame one tile, and takes no size for it")
        if own.sample_fps and footage.fps:
            raise RequestError("sample_fps is the rate of a list of frames. A file takes fps")
        asked = own.over(next(self._asked))
        settings = asked.over(self._served)  # the server's fix nothing
        # For a list of frames, fps only says how they were taken.
        is_fixed = asked.fixes_sampling if footage.fps else bool(asked.num_frames)
        limit = self.limits.max_video_tokens or math.inf
        layout = unthinned = processor.layout(footage, settings, self._frame_tokens, math.inf)
        if not is_fixed:
            layout = processor.layout(footage, settings, self._frame_tokens, limit)
        if layout.embeddings > limit:
            raise RequestError(
                f"its {len(layout.indices)} frames are {layout.embeddings} tokens, and the limit "
                f"is {limit} (--max-video-tokens). {_ADVICE}"
            )
        sound = self._sound(opened, asked) if settings.use_audio_in_video else None
        return MeasuredVideo(
            part,
            processor,
            layout.embeddings + (sound.embeddings if sound else 0),
            video,
            sound,
            layout,
            unthinned,
            settings,
            self._frame_tokens,
            flexible_embeddings=0 if is_fixed else layout.embeddings,
            advice=f" {_ADVICE}." if is_fixed else "",
        )

    def _sound(self, opened: OpenedPart, asked: VideoSettings) -> MeasuredAudio | None:
        """A mute video is refused only if the request itself asks for its sound."""
        self.limits.check_taken(AUDIO, "use_audio_in_video asks for its sound")
        try:
            sound = opened.media.sound()
        except NoSoundError:
            if asked.use_audio_in_video:
                raise
            return None
        return self._sounds.measure(OpenedPart(opened.part, sound))


def _requested_settings(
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


def _file_or_frames(source: Any, where: str) -> Any:
    is_jpegs = isinstance(source, str) and source[: len(_JPEG_FRAMES)].lower() == _JPEG_FRAMES
    if is_jpegs:
        pieces = source[len(_JPEG_FRAMES) :].split(",", MAX_FRAMES)
        source = [f"data:image/jpeg;base64,{piece}" for piece in pieces]
    if not isinstance(source, list | tuple | np.ndarray):
        return source
    if not 0 < len(source) <= MAX_FRAMES:
        raise RequestError(f"{where} must have from 1 to {MAX_FRAMES:,} frames.")
    return [_frame(each, where) if isinstance(each, np.ndarray) else each for each in source]


def _frame(pixels: np.ndarray, where: str) -> Image.Image:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise RequestError(f"{where}: a frame as an array is uint8[height, width, 3].")
    return Image.fromarray(pixels)
