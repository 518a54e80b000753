"""Videos for a tower that takes a grid of patches, each of which spans two frames."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from jaxmm.common.units import cdiv
from jaxmm.media.clip import Footage
from jaxmm.media.grid import GridProcessor
from jaxmm.media.processor import Crop, ImageLayout, ImageSizing
from jaxmm.media.video import VideoLayout, VideoProcessor
from jaxmm.media.video_settings import VideoSettings

type Areas = tuple[float | Fraction, float | Fraction]  # the fewest and the most pixels of a frame


class GridVideo(VideoProcessor):
    """Unless a family says otherwise, each pair is placed like an image."""

    frames_per_crop = 2
    images: GridProcessor

    def __init__(self, images: GridProcessor, size: tuple[int, int]) -> None:
        """`size` is the model's setting of that name: its fewest pixels, and its most."""
        super().__init__(images)
        self._size = {"shortest_edge": size[0], "longest_edge": size[1]}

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

    def crop(self, frames: Sequence[np.ndarray], layout: VideoLayout) -> Crop:
        """A patch is its pixels in the first frame, and then in the second. A lone one repeats."""
        first, second = (self.images.cut_whole(frames[at], layout.frame) for at in (0, -1))
        return first._replace(pixels=np.concatenate([first.pixels, second.pixels], axis=1))

    def offsets(self, layout: VideoLayout) -> list[np.ndarray]:
        return [self.images.grid(layout.frame)] * layout.crops

    def _areas(self, count: int, settings: VideoSettings) -> Areas:
        """`size` bounds the pixels of all frames together."""
        size = {**self._size, **(settings.size or {})}
        frames = 2 * cdiv(count, 2)
        most = 2 * settings.total_pixels if settings.total_pixels else size["longest_edge"]
        return Fraction(size["shortest_edge"], frames), Fraction(most, frames)

    def _frame_size(self, footage: Footage) -> tuple[int, int]:
        return self.images.at_least_a_cell(footage.width, footage.height)
