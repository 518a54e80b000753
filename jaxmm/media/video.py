"""What a model family must say about videos: which frames it takes, how large, and their text."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from jaxmm.common.units import cdiv
from jaxmm.errors import RequestError
from jaxmm.media.clip import Footage
from jaxmm.media.parts import VIDEO
from jaxmm.media.processor import (
    VISION,
    Crop,
    CropSizes,
    ImageLayout,
    ImageProcessor,
    LargestImage,
    Processor,
)
from jaxmm.media.video_settings import MAX_FRAMES, VideoSettings

_MAX_CROP_EMBEDDINGS = 2048  # which holds a frame of 1920x1080, at Qwen3's 32 pixels an embedding
_THINNED_CROP_EMBEDDINGS = 128  # Qwen's own least. Below it, frames are dropped and not shrunk.


class FrameSampling(NamedTuple):
    """A family's defaults."""

    fps: float
    min_frames: int
    max_frames: int
    num_frames: int | None = None  # in place of the rate, unless the request sets one


class VideoLayout(NamedTuple):
    """What a video becomes: crops of one size, each from one frame or a few neighbours."""

    indices: np.ndarray  # of the frames that are taken
    fps: float  # of the video, which those count in
    total_frames: int
    frame: ImageLayout
    crops: int

    @property
    def embeddings(self) -> int:
        return self.crops * self.frame.embeddings

    @property
    def seconds(self) -> float:
        return self.total_frames / self.fps

    @property
    def sampled_fps(self) -> float:
        return len(self.indices) / self.total_frames * self.fps


class VideoProcessor(Processor):
    kind = VIDEO
    frames_per_crop: ClassVar[int] = 1  # with one, a crop is an image's, and needs no other encoder
    sampling: FrameSampling

    def __init__(self, images: ImageProcessor) -> None:
        self.images = images
        self.token = images.token
        self.merge = images.merge
        self.encoder = VIDEO if self.frames_per_crop > 1 else VISION
        self.pixel_type = images.pixel_type
        self.patch_size = images.patch_size
        self.channels = self.frames_per_crop * images.channels

    @abstractmethod
    def choose(self, total: int, count: int, fps: float, settings: VideoSettings) -> np.ndarray:
        """The numbers of `count` of a video's `total` frames, which it shows at `fps`."""

    @abstractmethod
    def frame_layout(
        self, footage: Footage, count: int, settings: VideoSettings, most_embeddings: int
    ) -> ImageLayout:
        """What each of `count` frames becomes, within `most_embeddings` a crop if it can be."""

    @abstractmethod
    def markup(self, layout: VideoLayout) -> str:
        """The text that replaces the placeholder, with one token for each embedding."""

    def crop(self, frames: Sequence[np.ndarray], layout: VideoLayout) -> Crop:
        return self.images.cut(frames[0])

    def offsets(self, layout: VideoLayout) -> list[np.ndarray]:
        """As `ImageProcessor.offsets`, for each run of embeddings that has a start of its own."""
        return []

    def markup_with_sound(self, is_sound: np.ndarray) -> str:
        """Given which of the embeddings are the sound track's. Only a model that hears has it."""
        raise NotImplementedError

    def crop_sizes(self, largest: LargestImage) -> CropSizes:
        most = min(largest.embeddings, _MAX_CROP_EMBEDDINGS) * self.merge**2
        return self.images.crop_sizes(largest)._replace(max_patches=most)

    def fixed_crop(self, still: Crop) -> Crop:
        frames = [np.roll(still.pixels, shift, axis=0) for shift in range(self.frames_per_crop)]
        return still._replace(pixels=np.concatenate(frames, axis=1))

    def layout(
        self, footage: Footage, settings: VideoSettings, max_image_tokens: int, room: float
    ) -> VideoLayout:
        """It is thinned towards `room` embeddings: first by smaller frames, then by fewer."""
        cap = min(max_image_tokens, _MAX_CROP_EMBEDDINGS)
        count = self._count(footage, settings)
        frame = self.frame_layout(footage, count, settings, cap)
        crops = cdiv(count, self.frames_per_crop)
        if crops * frame.embeddings > room:
            share = max(int(room // crops), min(_THINNED_CROP_EMBEDDINGS, int(room)), 1)
            frame = self.frame_layout(footage, count, settings, min(cap, share))
            count = min(count, max(1, int(room // frame.embeddings)) * self.frames_per_crop)
        if frame.embeddings > cap:
            raise RequestError(
                f"the request's settings make a frame {frame.embeddings} tokens, but memory was "
                f"planned for {cap} (--max-image-tokens, and at most {_MAX_CROP_EMBEDDINGS})"
            )
        fps = footage.fps or settings.sample_fps or settings.fps or self.sampling.fps
        if footage.fps is None and count == footage.frames:
            indices = np.arange(count)
        else:
            indices = self.choose(footage.frames, count, fps, settings)
        crops = cdiv(len(indices), self.frames_per_crop)
        return VideoLayout(indices, fps, footage.frames, frame, crops)

    def _count(self, footage: Footage, settings: VideoSettings) -> int:
        usual = self.sampling
        bound = min(filter(None, (settings.num_frames, settings.max_frames)), default=None)
        if settings.takes_every_frame or footage.fps is None:
            count = min(footage.frames, bound or footage.frames)
            if count > MAX_FRAMES:
                raise RequestError(f"it would take {count:,} frames; the limit is {MAX_FRAMES:,}")
            return count
        if not settings.fps and (asked := settings.num_frames or usual.num_frames):
            wanted = max(self._round_count(asked), settings.min_frames or 1)
            return min(wanted, footage.frames, settings.max_frames or MAX_FRAMES)
        least = settings.min_frames or usual.min_frames
        # Beside a rate, a count is the most, as in vLLM.
        most = bound or max(usual.max_frames, least)
        at_rate = self._frames_in(footage.frames / footage.fps, settings)
        return max(1, self._round_rate(min(max(at_rate, least), most, footage.frames)))

    def _frames_in(self, seconds: float, settings: VideoSettings) -> float:
        """What the rate comes to over a video of this length."""
        return seconds * (settings.fps or self.sampling.fps)

    def _round_count(self, asked: int) -> int:
        """The frames that it takes when it is asked for so many."""
        return asked

    def _round_rate(self, frames: float) -> int:
        """The frames that it takes when a rate comes to so many."""
        return int(frames)
