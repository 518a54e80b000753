"""Pixtral's image processor: the whole image, at its own size unless an edge is too long."""

import math
from bisect import bisect_right
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from jaxmm.common.units import cdiv
from jaxmm.media.processor import (
    Crop,
    ImageLayout,
    ImageProcessor,
    ImageSizing,
    LargestImage,
    size_edges,
)
from jaxmm.model_files.folder import ModelFolder, require

_MAX_EDGE = 16_384


class PixtralProcessor(ImageProcessor):
    """Mistral 3: a mark ends each row of embeddings."""

    placeholder = token = "[IMG]"
    options: ClassVar = {"longest_edge": _MAX_EDGE, "max_pixels": math.inf}
    min_embeddings = 4
    low_detail_embeddings = 256

    def __init__(self, folder: ModelFolder) -> None:
        vision = folder.config.vision_config
        settings = folder.image_settings
        self.patch_size = vision.patch_size
        self.merge = folder.config.spatial_merge_size
        self.min_crop_patches = self.merge**2
        self.resample = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC))
        self._cell = self.patch_size * self.merge  # an embedding's side, in pixels
        self._step = self._cell  # each side is rounded up to a multiple of this
        self._edge = (settings.get("size") or {}).get("longest_edge") or vision.image_size
        require("an image processor", settings, do_resize=True, do_center_crop=False)
        require(
            "a processor",
            folder.read("processor_config.json"),
            patch_size=self.patch_size,
            spatial_merge_size=self.merge,
        )

    def _respell(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        size = size_edges(kwargs.pop("size"), "longest_edge") if "size" in kwargs else {}
        return {**kwargs, **size}

    def layout(self, width: int, height: int, sizing: ImageSizing) -> ImageLayout:
        """The reference's result at its `size`, or at the longest edge that the caps allow."""

        def rows_within(edge: int) -> int:
            layout = self._layout_within(width, height, edge)
            return layout.embeddings + layout.spare_rows

        edges = range(1, sizing.kwargs.get("longest_edge", self._edge) + 1)
        edge = bisect_right(edges, self.largest(sizing).embeddings, key=rows_within)
        return self._layout_within(width, height, edge)

    def largest(self, sizing: ImageSizing) -> LargestImage:
        limits = [cdiv(sizing.kwargs.get("longest_edge", self._edge), self._cell) ** 2]
        if sizing.max_tokens:
            limits.append(sizing.max_tokens)
        if "max_pixels" in sizing.kwargs:
            limits.append(sizing.kwargs["max_pixels"] // self._cell**2)
        embeddings = max(1, min(limits))
        return LargestImage(embeddings, embeddings * self.merge**2)

    def markup(self, layout: ImageLayout) -> str:
        columns, rows = (side // self._cell for side in layout.sizes[0])
        return "[IMG_BREAK]".join([self.token * columns] * rows) + "[IMG_END]"

    def crops(self, image: Image.Image, layout: ImageLayout) -> list[Crop]:
        return [self.cut(image.resize(layout.sizes[0], self.resample))]

    def _layout_within(self, width: int, height: int, edge: int) -> ImageLayout:
        shrink = max(1, max(width, height) / edge)
        width, height = (
            max(self._cell, cdiv(math.floor(side / shrink), self._step) * self._step)
            for side in (width, height)
        )
        embeddings = (width // self._cell) * (height // self._cell)
        rows = cdiv(width * height, self._cell**2)
        return ImageLayout(((width, height),), embeddings, rows - embeddings)


class LightOnProcessor(PixtralProcessor):
    """LightOnOCR: no marks, and sides of whole patches.

    So a last row or column of patches may be part of no embedding. The others still attend to it.
    """

    placeholder = token = "<|image_pad|>"

    def __init__(self, folder: ModelFolder) -> None:
        super().__init__(folder)
        self._step = self.patch_size

    def markup(self, layout: ImageLayout) -> str:
        return self.token * layout.embeddings

    def crops(self, image: Image.Image, layout: ImageLayout) -> list[Crop]:
        """The patches that merge, then the rest, then padding to whole rows, in its own window."""
        size = self.patch_size
        pixels = np.asarray(image.resize(layout.sizes[0], self.resample))
        merging = self.cut(pixels)
        columns, rows = (side // size for side in layout.sizes[0])
        is_left_over = np.ones((rows, columns), bool)
        is_left_over[tuple(merging.places[:, :2].T)] = False
        by_patch = pixels.reshape(rows, size, columns, size * 3).swapaxes(1, 2)

        real = rows * columns
        padded = (layout.embeddings + layout.spare_rows) * self.merge**2
        patches = np.zeros((padded, self.patch_width), np.uint8)
        left_over = by_patch[is_left_over].reshape(-1, self.patch_width)
        patches[:real] = np.concatenate([merging.pixels, left_over])
        places = np.tile(np.array([0, 0, rows, columns], np.int32), (padded, 1))
        places[:real, :2] = np.concatenate([merging.places[:, :2], np.argwhere(is_left_over)])
        windows = [real, padded - real] if padded > real else [real]
        return [Crop(patches, places, np.array(windows, np.int32))]
