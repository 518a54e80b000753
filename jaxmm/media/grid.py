"""Images that are encoded whole, near their own size, with positions on three axes."""

import math
from collections.abc import Mapping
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
from jaxmm.model_files.folder import require

_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # both are areas


def stated_areas(settings: Mapping[str, Any], least: int, most: int) -> tuple[int, int]:
    """The fewest and the most pixels, which a file spells in three ways, or else those given."""
    stated = {**(settings.get("size") or {}), **settings}
    return (
        stated.get("min_pixels") or stated.get("shortest_edge") or least,
        stated.get("max_pixels") or stated.get("longest_edge") or most,
    )


class GridProcessor(ImageProcessor):
    """Resizes an image to whole cells, each an embedding, and keeps its area within two bounds."""

    options: ClassVar = {"min_pixels": MAX_PIXELS, "max_pixels": math.inf, "do_resize": bool}
    min_embeddings = 4
    low_detail_embeddings = 256

    def __init__(self, vision: Any, settings: Mapping[str, Any], areas: tuple[int, int]) -> None:
        self.patch_size = vision.patch_size
        self.merge = vision.spatial_merge_size
        self.min_crop_patches = self.merge**2
        self.cell = self.patch_size * self.merge  # an embedding's side, in pixels
        self.resample = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC))
        self._defaults = {"min_pixels": areas[0], "max_pixels": areas[1]}
        require(
            "an image processor",
            settings,
            do_resize=True,
            patch_size=self.patch_size,
            merge_size=self.merge,
        )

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
        """Of an image that has its layout's size."""
        return self.cut(image)

    def at_least_a_cell(self, width: int, height: int) -> tuple[int, int]:
        """The size scaled up, if a side is under one cell. Some families start with this."""
        scale = max(1, self.cell / min(width, height))
        return int(width * scale), int(height * scale)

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
