"""The image processor of the Qwen models: the whole image, near its own size, on a patch grid."""

import math
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from jaxmm.media.picture import MAX_ASPECT_RATIO, MAX_PIXELS
from jaxmm.media.processor import (
    Crop,
    ImageLayout,
    ImageProcessor,
    ImageSizing,
    LargestImage,
    size_edges,
)
from jaxmm.model_files.folder import ModelFolder, require
from jaxmm.models.qwen.config import published_embedding_range, read_config

_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # both are areas


class QwenProcessor(ImageProcessor):
    placeholder = token = "<|image_pad|>"
    raw_placeholder = r"<\|image_pad\|>|(?<=<\|vision_start\|>)(?=<\|vision_end\|>)"
    inline = "<|vision_start|><|image_pad|><|vision_end|>"
    options: ClassVar = {"min_pixels": MAX_PIXELS, "max_pixels": math.inf, "do_resize": bool}
    min_embeddings = 4
    low_detail_embeddings = 256

    def __init__(self, folder: ModelFolder) -> None:
        vision = read_config(folder).vision_config
        settings = folder.image_settings
        self.patch_size = vision.patch_size
        self.merge = vision.spatial_merge_size
        self.min_crop_patches = self.merge**2
        self.cell = self.patch_size * self.merge  # an embedding's side, in pixels
        self._window = getattr(vision, "window_size", 0) // self.cell
        self.resample = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC))
        require(
            "an image processor",
            settings,
            do_resize=True,
            patch_size=self.patch_size,
            merge_size=self.merge,
        )
        self._defaults = self._default_areas(folder)

    def _default_areas(self, folder: ModelFolder) -> dict[str, int]:
        settings = folder.image_settings
        if not settings:
            least, most = published_embedding_range(folder)
            return {"min_pixels": least * self.cell**2, "max_pixels": most * self.cell**2}
        # The file has three spellings for each, and transformers has a default.
        stated = {**(settings.get("size") or {}), **settings}
        return {
            "min_pixels": stated.get("min_pixels") or stated.get("shortest_edge") or 56 * 56,
            "max_pixels": stated.get("max_pixels") or stated.get("longest_edge") or 1280 * 28 * 28,
        }

    def _respell(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        size = size_edges(kwargs.pop("size"), *_EDGES) if "size" in kwargs else {}
        if kwargs.get("do_resize") is True:  # the default
            del kwargs["do_resize"]
        return {_EDGES[edge]: area for edge, area in size.items()} | kwargs

    def layout(self, width: int, height: int, sizing: ImageSizing) -> ImageLayout:
        kwargs = {**self._defaults, **sizing.kwargs}
        cell = self.cell
        cap = sizing.max_tokens
        grid = self._grid(width, height, kwargs["min_pixels"], kwargs["max_pixels"])
        if kwargs.get("do_resize") is False:
            grid = [max(1, round(side / cell)) for side in (width, height)]
        if cap and math.prod(grid) > cap:
            shrink = math.sqrt(width * height / (cap * cell**2))
            grid = [max(1, math.floor(side / shrink / cell)) for side in (width, height)]
            grid = [min(side, cap) for side in grid]  # a thin image is one cell high, and too long
        return ImageLayout(((grid[0] * cell, grid[1] * cell),), math.prod(grid))

    def largest(self, sizing: ImageSizing) -> LargestImage:
        kwargs = {**self._defaults, **sizing.kwargs}
        least = kwargs["min_pixels"] / self.cell**2
        most = kwargs["max_pixels"] / self.cell**2
        # The reference overshoots where it rounds both sides up, and where a side is under a cell.
        rounded_up = least + math.sqrt(least / MAX_ASPECT_RATIO) * (MAX_ASPECT_RATIO + 1) + 1
        bound = max(most, rounded_up, math.sqrt(most * MAX_ASPECT_RATIO))
        embeddings = int(min(bound, sizing.max_tokens or math.inf))
        return LargestImage(embeddings, embeddings * self.merge**2)

    def crops(self, image: Image.Image, layout: ImageLayout) -> list[Crop]:
        return [self.cut_whole(image.resize(layout.sizes[0], self.resample), layout)]

    def cut_whole(self, image: Image.Image | np.ndarray, layout: ImageLayout) -> Crop:
        """Of an image that has its layout's size. The patches of each window are neighbours."""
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

    def offsets(self, layout: ImageLayout) -> list[np.ndarray]:
        return [self.grid(layout)]

    def grid(self, layout: ImageLayout) -> np.ndarray:
        """An image's cells share one time, and count their rows and columns on the other axes."""
        return np.indices((1, *self._cells(layout))).reshape(3, -1)

    def _grid(self, width: int, height: int, min_pixels: int, max_pixels: int) -> list[int]:
        """Columns and rows of cells. The floating-point steps are in the reference's order."""
        sides = (width, height)
        cell = self.cell
        nearest = [round(side / cell) for side in sides]
        if math.prod(nearest) * cell**2 > max_pixels:
            shrink = math.sqrt(width * height / max_pixels)
            return [max(1, math.floor(side / shrink / cell)) for side in sides]
        if math.prod(nearest) * cell**2 < min_pixels:
            grow = math.sqrt(min_pixels / (width * height))
            return [math.ceil(side * grow / cell) for side in sides]
        return nearest

    def _cells(self, layout: ImageLayout) -> tuple[int, int]:
        width, height = layout.sizes[0]
        return height // self.cell, width // self.cell

    def _windows(self, layout: ImageLayout) -> np.ndarray:
        """The number of each cell's window. Those at the right and the bottom may be smaller."""
        row, column = np.indices(self._cells(layout)) // self._window
        return (row * (column.max() + 1) + column).ravel()
