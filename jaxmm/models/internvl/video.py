"""InternVL's videos: the middles of equal stretches, each as one numbered tile."""

import numpy as np

from jaxmm.media.clip import Footage
from jaxmm.media.processor import ImageLayout, ImageSizing
from jaxmm.media.video import FrameSampling, VideoLayout, VideoProcessor
from jaxmm.media.video_settings import MAX_FRAMES, VideoSettings
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.internvl.processor import InternVLProcessor

_FRAMES = 8  # as its authors' example takes


class InternVLVideo(VideoProcessor):
    placeholder = "<video>"

    def __init__(self, folder: ModelFolder, images: InternVLProcessor) -> None:
        super().__init__(images)
        self.inline = f"{self.placeholder}\n"
        frames = folder.video_settings.get("num_frames") or _FRAMES
        self.sampling = FrameSampling(fps=1, min_frames=1, max_frames=MAX_FRAMES, num_frames=frames)

    def choose(self, total: int, count: int, fps: float, settings: VideoSettings) -> np.ndarray:
        return (2 * np.arange(count) + 1) * total // (2 * count)

    def frame_layout(
        self, footage: Footage, count: int, settings: VideoSettings, most_embeddings: int
    ) -> ImageLayout:
        return self.images.layout(1, 1, ImageSizing(None, {"max_dynamic_patch": 1}))

    def markup(self, layout: VideoLayout) -> str:
        frame = self.images.markup(layout.frame)
        return "\n".join(f"Frame{number + 1}: {frame}" for number in range(layout.crops))
