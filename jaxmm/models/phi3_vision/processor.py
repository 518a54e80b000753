"""Phi-3-vision's HD transform: crops read as one picture, then a small view of the whole.

In the prompt, a separator ends every line of embeddings, and another stands before the whole view.
"""

import math
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from jaxmm.common.units import cdiv
from jaxmm.media.processor import Crop, ImageLayout, ImageProcessor, ImageSizing, LargestImage
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.phi3_vision.config import MERGE, SEPARATORS, STEPS_PER_LEVEL, clip_config

_MAX_CROPS = 256
_ALIASES = {"max_dynamic_patch": "num_crops"}


class Phi3VisionProcessor(ImageProcessor):
    placeholder = token = "<|image|>"
    raw_placeholder = r"<\|image(?:_\d+)?\|>"
    inline = "<|image|>\n"
    is_always_inline = True
    tokenize_apart = True
    stop_tokens = ("<|end|>",)
    options: ClassVar = {"num_crops": _MAX_CROPS, "max_pixels": math.inf}
    merge = MERGE
    pixel_type = np.int16

    def __init__(self, folder: ModelFolder) -> None:
        clip = clip_config(folder)
        self._crop = clip.image_size
        self.patch_size = clip.patch_size
        self._side = self._crop // self.patch_size // MERGE  # a crop's lines of embeddings
        self._num_crops = folder.image_settings.get("num_crops", 16)
        self.min_crop_patches = (self._side * MERGE) ** 2
        self.min_embeddings = self.low_detail_embeddings = self._embeddings(1, 1)

    @property
    def patches_per_row(self) -> Fraction:
        return Fraction(self.min_crop_patches, self._side**2 + SEPARATORS)

    def _respell(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {_ALIASES.get(key, key): value for key, value in kwargs.items()}

    def layout(self, width: int, height: int, sizing: ImageSizing) -> ImageLayout:
        """The most crops along the longer side that the limits allow, then padding to the grid."""
        ratio = max(width, height) / min(width, height)
        most = self._most_crops(sizing)
        for count in range(most, 0, -1):
            long = count * self._crop
            short = max(1, int(long / ratio))
            scaled = (long, short) if width >= height else (short, long)
            columns, rows = (cdiv(side, self._crop) for side in scaled)
            embeddings = self._embeddings(rows, columns)
            within_cap = not sizing.max_tokens or embeddings <= sizing.max_tokens
            if count * math.ceil(count / ratio) <= most and within_cap:
                break
        return ImageLayout((scaled, (columns * self._crop, rows * self._crop)), embeddings)

    def largest(self, sizing: ImageSizing) -> LargestImage:
        """With no cap that is one column of crops, which has the most lines."""
        most = self._most_crops(sizing)
        counts = []
        for rows in range(1, most + 1):
            for columns in range(1, most // rows + 1):
                count = self._embeddings(rows, columns)
                if not sizing.max_tokens or count <= sizing.max_tokens:
                    counts.append(count)
        return LargestImage(max(counts), self.min_crop_patches)

    def crops(self, image: Image.Image, layout: ImageLayout) -> list[Crop]:
        scaled, padded = layout.sizes
        # The reference turns a tall image on its side, and a resize rounds after each direction.
        tall = image.width < image.height
        if tall:
            image = _transposed(image)
            scaled = scaled[::-1]
            padded = padded[::-1]
        canvas = Image.new("RGB", padded, "white")
        canvas.paste(
            image.resize(scaled, Image.Resampling.BILINEAR), (0, (padded[1] - scaled[1]) // 2)
        )
        if tall:
            canvas = _transposed(canvas)
        crops = [*self.cut_tiles(canvas, self._crop), self.cut(_whole_view(canvas, self._crop))]
        return [_in_fixed_point(crop) for crop in crops]

    def order(self, layout: ImageLayout) -> np.ndarray:
        side = self._side
        columns, rows = (size // self._crop for size in layout.sizes[1])
        # Every crop's rows end with the separators. The first crop's copies serve for all.
        line_end = side**2
        divider = side**2 + 1
        cells = np.arange((rows * columns + 1) * (side**2 + SEPARATORS))
        cells = cells.reshape(rows * columns + 1, -1)[:, : side**2]

        def lines(crops: np.ndarray, across: int) -> np.ndarray:
            picture = (
                crops.reshape(-1, across, side, side).swapaxes(1, 2).reshape(-1, across * side)
            )
            return np.pad(picture, ((0, 0), (0, 1)), constant_values=line_end).ravel()

        return np.concatenate([lines(cells[:-1], columns), [divider], lines(cells[-1:], 1)])

    def _embeddings(self, rows: int, columns: int) -> int:
        cells = (rows * columns + 1) * self._side**2
        line_ends = (rows + 1) * self._side
        return cells + line_ends + 1  # and the divider

    def _most_crops(self, sizing: ImageSizing) -> int:
        crops = sizing.kwargs.get("num_crops", self._num_crops)
        if "max_pixels" in sizing.kwargs:
            crops = min(crops, sizing.kwargs["max_pixels"] // self._crop**2)
        return max(1, crops)


def _in_fixed_point(crop: Crop) -> Crop:
    steps = np.rint(crop.pixels * np.float32(STEPS_PER_LEVEL))
    return crop._replace(pixels=steps.astype(np.int16))


def _transposed(image: Image.Image) -> Image.Image:
    return image.transpose(Image.Transpose.TRANSPOSE)


def _whole_view(image: Image.Image, size: int) -> np.ndarray:
    """PyTorch's bicubic shrink, which unlike Pillow's reads four pixels however far it shrinks.

    The factors are whole, so each sample falls on a pixel, or midway between two.
    """
    pixels = np.asarray(image)
    for axis in (0, 1):
        step = pixels.shape[axis] // size
        middle = np.arange(size) * step + step // 2
        taps = {0: 1.0} if step % 2 else {-2: -3 / 32, -1: 19 / 32, 0: 19 / 32, 1: -3 / 32}
        terms = []
        for offset, weight in taps.items():
            terms.append(weight * pixels.take(middle + offset, axis, mode="clip"))
        pixels = np.sum(terms, axis=0)
    return pixels
