"""Gemma 4's videos: evenly spaced frames, each a small image after its time."""

import numpy as np

from jaxmm.media.clip import Footage
from jaxmm.media.processor import ImageLayout, ImageSizing
from jaxmm.media.video import FrameSampling, VideoLayout, VideoProcessor
from jaxmm.media.video_settings import MAX_FRAMES, VideoSettings
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.gemma.processor import BUDGETS, Gemma4Processor, fenced, stated_budget

_FRAMES = 32


class Gemma4Video(VideoProcessor):
    placeholder = "<|video|>"

    def __init__(self, folder: ModelFolder, images: Gemma4Processor) -> None:
        super().__init__(images)
        self.token = self.placeholder
        self.attends_both_ways = images.attends_both_ways
        frames = folder.video_settings.get("num_frames") or _FRAMES
        self.sampling = FrameSampling(fps=1, min_frames=1, max_frames=MAX_FRAMES, num_frames=frames)
        self._budget = stated_budget(folder.video_settings, BUDGETS[0])

    def choose(self, total: int, count: int, fps: float, settings: VideoSettings) -> np.ndarray:
        return np.arange(count) * total // count

    def frame_layout(
        self, footage: Footage, count: int, settings: VideoSettings, most_embeddings: int
    ) -> ImageLayout:
        sizing = ImageSizing(most_embeddings, {"max_soft_tokens": self._budget})
        return self.images.layout(footage.width, footage.height, sizing)

    def markup(self, layout: VideoLayout) -> str:
        frame = fenced(self.token * layout.frame.embeddings)
        times = (divmod(int(time), 60) for time in layout.indices / layout.fps)
        return " ".join(f"{minutes:02}:{seconds:02} {frame}" for minutes, seconds in times)
