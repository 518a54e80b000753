"""The image processor of the Qwen models: one grid, which Qwen2.5-VL divides into windows."""

import numpy as np
from PIL import Image

from jaxmm.media.grid import GridProcessor, stated_areas
from jaxmm.media.processor import Crop, ImageLayout
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.qwen.config import published_embedding_range, read_config


class QwenProcessor(GridProcessor):
    placeholder = token = "<|image_pad|>"
    raw_placeholder = r"<\|image_pad\|>|(?<=<\|vision_start\|>)(?=<\|vision_end\|>)"
    inline = "<|vision_start|><|image_pad|><|vision_end|>"

    def __init__(self, folder: ModelFolder) -> None:
        vision = read_config(folder).vision_config
        settings = folder.image_settings
        cell = vision.patch_size * vision.spatial_merge_size
        if settings:
            areas = stated_areas(settings, 56 * 56, 1280 * 28 * 28)  # transformers' defaults
        else:
            least, most = published_embedding_range(folder)
            areas = least * cell**2, most * cell**2
        super().__init__(vision, settings, areas)
        self._window = getattr(vision, "window_size", 0) // cell

    def cut_whole(self, image: Image.Image | np.ndarray, layout: ImageLayout) -> Crop:
        """The patches of each window are neighbours."""
        crop = self.cut(image)
        if not self._window:
            return crop
        windows = self._windows(layout)
        cells = np.argsort(windows, kind="stable")

        def by_window(patches: np.ndarray) -> np.ndarray:
            return patches.reshape(len(cells), -1)[cells].reshape(patches.shape)

        window_patches = np.bincount(windows) * self.merge**2
        return Crop(by_window(crop.pixels), by_window(crop.places), window_patches)

    def order(self, layout: ImageLayout) -> np.ndarray:
        if not self._window:
            return super().order(layout)
        return np.argsort(np.argsort(self._windows(layout), kind="stable"))

    def _windows(self, layout: ImageLayout) -> np.ndarray:
        """The number of each cell's window. Those at the right and the bottom may be smaller."""
        row, column = np.indices(self._cells(layout)) // self._window
        return (row * (column.max() + 1) + column).ravel()
