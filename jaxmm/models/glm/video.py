"""The GLM models' videos: each pair of frames as an image, and then its time."""

from bisect import bisect_left

import numpy as np

from jaxmm.media.grid import stated_areas
from jaxmm.media.grid_video import GridVideo
from jaxmm.media.video import FrameSampling, VideoLayout
from jaxmm.media.video_settings import MAX_FRAMES, VideoSettings
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.glm.config import has_later_processor, is_ocr, read_config
from jaxmm.models.glm.processor import GlmProcessor

_PUBLISHED_SIZE = (12_544, 47_040_000)


class Glm41Video(GridVideo):
    """GLM-4.1V: frames at a steady rate. A long video gets as many as its first minutes would."""

    placeholder = "<|video|>"
    inline = "<|begin_of_video|><|video|><|end_of_video|>"

    def __init__(self, folder: ModelFolder, images: GlmProcessor) -> None:
        stated = folder.video_settings
        super().__init__(images, stated_areas(stated, *_PUBLISHED_SIZE))
        self.sampling = FrameSampling(stated.get("fps") or 2, 1, MAX_FRAMES)
        self._longest_seconds = stated.get("max_duration") or 300

    def choose(self, total: int, count: int, fps: float, settings: VideoSettings) -> np.ndarray:
        seconds = total / fps
        rate = settings.fps or self.sampling.fps
        if count == total:
            return np.arange(total)
        if seconds <= self._longest_seconds and count == int(seconds * rate):
            places = np.arange(count) * fps / rate
        else:
            places = np.linspace(0, seconds, count) * fps
        return np.unique(np.minimum(np.ceil(places), total - 1).astype(int))

    def markup(self, layout: VideoLayout) -> str:
        pair = f"<|begin_of_image|>{self.token * layout.frame.embeddings}<|end_of_image|>"
        return "".join(pair + self._time(first / layout.fps) for first in layout.indices[::2])

    def _time(self, seconds: float) -> str:
        return str(int(seconds))

    def _frames_in(self, seconds: float, settings: VideoSettings) -> float:
        return super()._frames_in(min(seconds, self._longest_seconds), settings)


class Glm46Video(Glm41Video):
    """GLM-4.6V: the longer the video, the lower the rate."""

    def __init__(self, folder: ModelFolder, images: GlmProcessor) -> None:
        super().__init__(folder, images)
        self.sampling = self.sampling._replace(max_frames=640)

    def choose(self, total: int, count: int, fps: float, settings: VideoSettings) -> np.ndarray:
        last = total - 1
        usual = min(int(self._frames_in(total / fps, settings)), self.sampling.max_frames)
        if count == usual and not settings.fixes_sampling:
            steady = _within_whole_seconds(total, fps, count + 1)
            if len(steady) == count:
                return np.array(steady)
            if len(steady) < count:
                last = steady[-1]
        return np.unique(np.linspace(0, last, count).astype(int))

    def _time(self, seconds: float) -> str:
        return f"{seconds:.1f} seconds"

    def _frames_in(self, seconds: float, settings: VideoSettings) -> float:
        return seconds * (settings.fps or _rate_for(seconds))


def _rate_for(seconds: float) -> int:
    """GLM-4.6V's frames a second, for a video of this length."""
    if seconds <= 30:
        return 6
    return 2 if seconds <= 300 else 1


def _within_whole_seconds(total: int, fps: float, most: int) -> list[int]:
    """Frames at that rate, up to the last whole second. Times round as the reference's do."""
    interval = 1 / _rate_for(total / fps)
    taken = [0]
    due = interval
    while due < int(total / fps) and len(taken) < most:
        index = bisect_left(range(total), due, taken[-1] + 1, key=lambda each: each * (1 / fps))
        if index == total:
            break
        taken.append(index)
        due += interval
    return taken


def video_processor(folder: ModelFolder, images: GlmProcessor) -> Glm41Video | None:
    if is_ocr(read_config(folder)):
        return None
    return (Glm46Video if has_later_processor(folder) else Glm41Video)(folder, images)
