"""The Qwen models' videos. Two frames make a patch, and each family tells time in its own way."""

import numpy as np

from jaxmm.media.clip import Footage
from jaxmm.media.grid import stated_areas
from jaxmm.media.grid_video import Areas, GridVideo
from jaxmm.media.video import FrameSampling, VideoLayout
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


class QwenVideo(GridVideo):
    placeholder = _START + _PAD + _END

    def __init__(
        self, folder: ModelFolder, images: QwenProcessor, published_size: tuple[int, int]
    ) -> None:
        stated = folder.video_settings
        super().__init__(images, stated_areas(stated, *published_size))
        self.token = _PAD
        self.sampling = FrameSampling(
            stated.get("fps") or 2, stated.get("min_frames") or 4, stated.get("max_frames") or 768
        )


class Qwen2Video(QwenVideo):
    """Qwen2-VL: one run of embeddings, in which a pair's time is its number."""

    def __init__(self, folder: ModelFolder, images: QwenProcessor) -> None:
        least, most = _PAIR_RANGE
        super().__init__(folder, images, (least * images.cell**2, most * images.cell**2))

    def choose(self, total: int, count: int, fps: float, settings: VideoSettings) -> np.ndarray:
        return np.arange(count) * total // count

    def markup(self, layout: VideoLayout) -> str:
        return _START + _PAD * layout.embeddings + _END

    def offsets(self, layout: VideoLayout) -> list[np.ndarray]:
        offsets = np.tile(self.images.grid(layout.frame), layout.crops).astype(np.float64)
        offsets[0] = np.repeat(self._times(layout), layout.frame.embeddings)
        return [offsets]

    def _times(self, layout: VideoLayout) -> np.ndarray:
        return np.arange(layout.crops)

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


class Qwen3Video(QwenVideo):
    """Qwen3-VL and Qwen3.5: each pair is placed like an image, after its time in words."""

    def __init__(self, folder: ModelFolder, images: QwenProcessor) -> None:
        super().__init__(folder, images, (4096, 25_165_824))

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


def video_processor(folder: ModelFolder, images: QwenProcessor) -> QwenVideo | None:
    """None unless the tower takes two frames at once, as every published one does."""
    config = read_config(folder)
    if config.vision_config.temporal_patch_size != 2:
        return None
    kinds = {"qwen2_vl": Qwen2Video, "qwen2_5_vl": Qwen25Video, "qwen3_omni_moe_thinker": OmniVideo}
    return kinds.get(config.model_type, Qwen3Video)(folder, images)
