"""SmolVLM2's videos: an introduction, then each frame as one tile after its time."""

from datetime import timedelta

import numpy as np

from jaxmm.media.clip import Footage
from jaxmm.media.processor import ImageLayout, ImageSizing
from jaxmm.media.video import FrameSampling, VideoLayout, VideoProcessor
from jaxmm.media.video_settings import VideoSettings
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.idefics3.processor import Idefics3Processor

_TRIMMED_SECONDS = 1  # from each end of a long video
_UNITS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
).split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()  # noqa: SIM905


class SmolVLMVideo(VideoProcessor):
    placeholder = "<video>"

    def __init__(self, folder: ModelFolder, images: Idefics3Processor) -> None:
        super().__init__(images)
        stated = folder.video_settings or folder.image_settings
        older = stated.get("video_sampling", {})
        most = older.get("max_frames") or stated.get("num_frames") or 64
        self.sampling = FrameSampling(older.get("fps") or stated.get("fps") or 1, 1, most)
        # The reference takes an image's `size` here, although the file has one for video.
        self._first_size = {"longest_edge": stated["size"]["longest_edge"]} if stated else {}

    def choose(self, total: int, count: int, fps: float, settings: VideoSettings) -> np.ndarray:
        most = settings.num_frames or settings.max_frames or self.sampling.max_frames
        first = 0
        last = total - 1
        if total / fps - 2 * _TRIMMED_SECONDS > most * (settings.fps or self.sampling.fps):
            first = int(_TRIMMED_SECONDS * fps)
            last = min(last, int(total - _TRIMMED_SECONDS * fps))
        return np.unique(np.linspace(first, last, count, dtype=int))

    def frame_layout(
        self, footage: Footage, count: int, settings: VideoSettings, most_embeddings: int
    ) -> ImageLayout:
        whole = ImageSizing(None, {**self._first_size, "do_image_splitting": False})
        return self.images.layout(footage.width, footage.height, whole)

    def markup(self, layout: VideoLayout) -> str:
        """The words are those that the model was trained on."""
        duration = timedelta(seconds=int(layout.seconds))
        text = (
            f"You are provided the following series of {in_words(layout.crops)} frames from a "
            f"{duration} [H:MM:SS] video.\n"
        )
        frame = self.images.markup(layout.frame)
        for time in layout.indices / layout.fps:
            minutes, seconds = divmod(int(time), 60)
            text += f"\nFrame from {minutes:02}:{seconds:02}:{frame}"
        return text + "\n\n"

    def _round_rate(self, frames: float) -> int:
        return round(frames)


def in_words(number: int) -> str:
    """Below a million, as the package num2words has it."""
    if number < 20:
        return _UNITS[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return _TENS[tens - 2] + (f"-{_UNITS[rest]}" if rest else "")
    size, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, size)
    if rest == 0:
        return f"{in_words(count)} {name}"
    return f"{in_words(count)} {name}{' and' if rest < 100 else ','} {in_words(rest)}"
