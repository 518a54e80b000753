"""The Qwen models' videos. Two frames make a patch, and each family tells time in its own way."""

from collections.abc import Sequence
from fractions import Fraction
from typing import ClassVar

import numpy as np

from jaxmm.common.units import cdiv
from jaxmm.media.clip import Footage
from jaxmm.media.processor import Crop, ImageLayout, ImageSizing
from jaxmm.media.video import FrameSampling, VideoLayout, VideoProcessor
from jaxmm.media.video_settings import VideoSettings
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.qwen.audio_processor import AUDIO_END, AUDIO_START, OmniAudioProcessor
from jaxmm.models.qwen.config import read_config
from jaxmm.models.qwen.processor import QwenProcessor

_START = "<|vision_start|>"
_PAD = "<|video_pad|>"
_END = "<|vision_end|>"
# Qwen's own sampler, in embeddings.
_PAIR_RANGE = (128, 768)
_VIDEO_EMBEDDINGS = int(0.9 * 128_000)

type Areas = tuple[float | Fraction, float | Fraction]  # the fewest and the most pixels of a frame


class Qwen2Video(VideoProcessor):
    """Qwen2-VL: one run of embeddings, in which a pair's time is its number."""

    placeholder = _START + _PAD + _END
    frames_per_crop = 2
    images: QwenProcessor

    def __init__(self, folder: ModelFolder, images: QwenProcessor) -> None:
        super().__init__(images)
        self.token = _PAD
        stated = folder.video_settings
        self.sampling = FrameSampling(
            stated.get("fps") or 2, stated.get("min_frames") or 4, stated.get("max_frames") or 768
        )
        least, most = self._published_size()
        size = stated.get("size") or {}
        self._size = {
            "shortest_edge": stated.get("min_pixels") or size.get("shortest_edge") or least,
            "longest_edge": stated.get("max_pixels") or size.get("longest_edge") or most,
        }

    def choose(self, total: int, count: int, fps: float, settings: VideoSettings) -> np.ndarray:
        return np.arange(count) * total // count

    def frame_layout(
        self, footage: Footage, count: int, settings: VideoSettings, most_embeddings: int
    ) -> ImageLayout:
        if settings.resized_width and settings.resized_height:
            asked = ImageSizing(None, self.images.part_areas())
            return self.images.layout(settings.resized_width, settings.resized_height, asked)
        if settings.do_resize is False:
            as_it_is = ImageSizing(None, {"do_resize": False})
            return self.images.layout(footage.width, footage.height, as_it_is)
        least, most = self._areas(count, settings)
        if settings.total_pixels:
            most = min(most, Fraction(settings.total_pixels, cdiv(count, 2)))
        most = min(most, settings.max_pixels or most)
        least = settings.min_pixels or min(least, most)
        areas = {"min_pixels": least, "max_pixels": max(least, most)}
        # A cap must not overrule the least size that the request asks for.
        is_asked = (settings.min_pixels or 0) > most_embeddings * self.images.cell**2
        sizing = ImageSizing(None if is_asked else most_embeddings, areas)
        return self.images.layout(*self._frame_size(footage), sizing)

    def markup(self, layout: VideoLayout) -> str:
        return _START + _PAD * layout.embeddings + _END

    def crop(self, frames: Sequence[np.ndarray], layout: VideoLayout) -> Crop:
        """A patch is its pixels in the first frame, and then in the second. A lone one repeats."""
        first, second = (self.images.cut_whole(frames[at], layout.frame) for at in (0, -1))
        return first._replace(pixels=np.concatenate([first.pixels, second.pixels], axis=1))

    def offsets(self, layout: VideoLayout) -> list[np.ndarray]:
        offsets = np.tile(self.images.grid(layout.frame), layout.crops).astype(np.float64)
        offsets[0] = np.repeat(self._times(layout), layout.frame.embeddings)
        return [offsets]

    def _times(self, layout: VideoLayout) -> np.ndarray:
        return np.arange(layout.crops)

    def _published_size(self) -> tuple[int, int]:
        least, most = _PAIR_RANGE
        return least * self.images.cell**2, most * self.images.cell**2

    def _areas(self, count: int, settings: VideoSettings) -> Areas:
        """`size` bounds a frame, within a budget for the whole video."""
        size = {**self._size, **(settings.size or {})}
        least = size["shortest_edge"]
        most = settings.max_pixels or size["longest_edge"]
        budget = settings.total_pixels or _VIDEO_EMBEDDINGS * self.images.cell**2
        return least, max(min(most, budget * 2 // count), int(least * 1.05))

    def _frame_size(self, footage: Footage) -> tuple[int, int]:
        return footage.width, footage.height

    def _round_count(self, asked: int) -> int:
        return max(1, round(asked / 2)) * 2

    def _round_rate(self, frames: float) -> int:
        return int(frames // 2) * 2


class Qwen25Video(Qwen2Video):
    """Qwen2.5-VL: time advances by whole steps, so many a second."""

    def __init__(self, folder: ModelFolder, images: QwenProcessor) -> None:
        super().__init__(folder, images)
        self._steps_per_second = folder.config.vision_config.tokens_per_second

    def _times(self, layout: VideoLayout) -> np.ndarray:
        # Where a time is nearly whole, float32's rounding decides, as it does in the reference.
        step = np.float32(self._steps_per_second) * np.float32(2 / layout.sampled_fps)
        return np.trunc(np.arange(layout.crops, dtype=np.float32) * step)


class OmniVideo(Qwen2Video):
    """Qwen3-Omni: time advances as the embeddings of sound do, and keeps its fractions."""

    def __init__(self, folder: ModelFolder, images: QwenProcessor) -> None:
        super().__init__(folder, images)
        self._steps_per_second = read_config(folder).position_id_per_seconds

    def markup_with_sound(self, is_sound: np.ndarray) -> str:
        tokens = "".join(OmniAudioProcessor.token if each else _PAD for each in is_sound)
        return _START + AUDIO_START + tokens + AUDIO_END + _END

    def _times(self, layout: VideoLayout) -> np.ndarray:
        return np.arange(layout.crops) * (2 / layout.sampled_fps) * self._steps_per_second


class Qwen3Video(Qwen2Video):
    """Qwen3-VL and Qwen3.5: each pair is placed like an image, after its time in words."""

    _PUBLISHED_SIZE: ClassVar = (4096, 25_165_824)

    def choose(self, total: int, count: int, fps: float, settings: VideoSettings) -> np.ndarray:
        return np.linspace(0, total - 1, count).round().astype(int)

    def markup(self, layout: VideoLayout) -> str:
        times = (layout.indices / layout.fps).tolist()
        pair = _START + _PAD * layout.frame.embeddings + _END
        text = ""
        for first in range(0, len(times), 2):
            pair_times = times[first : first + 2]
            text += f"<{(pair_times[0] + pair_times[-1]) / 2:.1f} seconds>{pair}"
        return text

    def offsets(self, layout: VideoLayout) -> list[np.ndarray]:
        return [self.images.grid(layout.frame)] * layout.crops

    def _published_size(self) -> tuple[int, int]:
        return self._PUBLISHED_SIZE

    def _areas(self, count: int, settings: VideoSettings) -> Areas:
        """`size` bounds the pixels of all frames together."""
        size = {**self._size, **(settings.size or {})}
        frames = 2 * cdiv(count, 2)
        most = 2 * settings.total_pixels if settings.total_pixels else size["longest_edge"]
        return Fraction(size["shortest_edge"], frames), Fraction(most, frames)

    def _frame_size(self, footage: Footage) -> tuple[int, int]:
        """A frame under one cell is first scaled up to that."""
        scale = max(1, self.images.cell / min(footage.width, footage.height))
        return int(footage.width * scale), int(footage.height * scale)

    def _round_count(self, asked: int) -> int:
        return asked

    def _round_rate(self, frames: float) -> int:
        return int(frames)


def video_processor(folder: ModelFolder, images: QwenProcessor) -> Qwen2Video | None:
    """None unless the tower takes two frames at once, as every published one does."""
    config = read_config(folder)
    if config.vision_config.temporal_patch_size != 2:
        return None
    kinds = {"qwen2_vl": Qwen2Video, "qwen2_5_vl": Qwen25Video, "qwen3_omni_moe_thinker": OmniVideo}
    return kinds.get(config.model_type, Qwen3Video)(folder, images)
