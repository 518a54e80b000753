"""The image processors of Gemma 3, which has one square, and Gemma 4, which fills a budget."""

import math
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from jaxmm.common.units import cdiv
from jaxmm.errors import ModelError, RequestError
from jaxmm.media.processor import Crop, ImageLayout, ImageProcessor, ImageSizing, LargestImage
from jaxmm.model_files.folder import ModelFolder, require

BUDGETS = (70, 140, 280, 560, 1120)  # the most embeddings of an image, as Gemma 4 was trained
_ONE_OF = f"one of {', '.join(map(str, BUDGETS))}"
_CROP_GRAIN = 8  # embeddings, so that a call's patches are a multiple of the rows that TMA moves


class Gemma3Processor(ImageProcessor):
    placeholder = "<start_of_image>"
    token = "<image_soft_token>"
    options: ClassVar = {"do_pan_and_scan": bool}
    attends_both_ways = True

    def __init__(self, folder: ModelFolder) -> None:
        vision = folder.config.vision_config
        settings = folder.image_settings
        side = vision.image_size
        embeddings = folder.config.mm_tokens_per_image
        self.patch_size = vision.patch_size
        self.merge = side // self.patch_size // math.isqrt(embeddings)
        self.min_embeddings = self.low_detail_embeddings = embeddings
        self.min_crop_patches = embeddings * self.merge**2
        self.resample = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR))
        self._layout = ImageLayout(((side, side),), embeddings)
        size = {"height": side, "width": side}
        require("an image processor", settings, do_resize=True, do_pan_and_scan=False, size=size)

    def _respell(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        if kwargs.get("do_pan_and_scan") is True:
            raise RequestError(
                "jaxmm does not implement do_pan_and_scan. Send the crops as images of their own."
            )
        return kwargs

    def layout(self, width: int, height: int, sizing: ImageSizing) -> ImageLayout:
        return self._layout

    def largest(self, sizing: ImageSizing) -> LargestImage:
        return LargestImage(self.min_embeddings, self.min_crop_patches)

    def markup(self, layout: ImageLayout) -> str:
        return f"\n\n<start_of_image>{self.token * layout.embeddings}<end_of_image>\n\n"

    def crops(self, image: Image.Image, layout: ImageLayout) -> list[Crop]:
        return [self.cut(image.resize(layout.sizes[0], self.resample))]


class Gemma4Processor(ImageProcessor):
    """An image keeps its shape, and grows or shrinks to fill a budget of embeddings."""

    placeholder = token = "<|image|>"
    options: ClassVar = {"max_soft_tokens": math.inf, "max_pixels": math.inf}
    min_embeddings = low_detail_embeddings = BUDGETS[0]

    def __init__(self, folder: ModelFolder) -> None:
        config = folder.config
        settings = folder.image_settings
        patch = config.vision_config.patch_size
        pool = config.vision_config.pooling_kernel_size
        self._cell = patch * pool  # an embedding's side, in pixels
        self.merge = 1 if config.model_type == "gemma4_unified" else pool  # which has no tower
        self.patch_size = self._cell // self.merge
        self.min_crop_patches = _CROP_GRAIN * self.merge**2
        self.resample = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC))
        self.attends_both_ways = config.text_config.use_bidirectional_attention == "vision"
        self._budget = stated_budget(settings, 280)
        sizes = {"patch_size": patch, "pooling_kernel_size": pool}
        require("an image processor", settings, do_resize=True, **sizes)

    def _respell(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        if (budget := kwargs.get("max_soft_tokens", self._budget)) not in BUDGETS:
            raise RequestError(f"max_soft_tokens is {_ONE_OF}, not {budget!r:.40}.")
        return kwargs

    def layout(self, width: int, height: int, sizing: ImageSizing) -> ImageLayout:
        budget = self.largest(sizing).embeddings
        cell = self._cell
        growth = math.sqrt(budget * cell**2 / (width * height))
        columns, rows = (math.floor(growth * side / cell) for side in (width, height))
        if rows == 0:
            columns, rows = min(width // height, budget), 1
        elif columns == 0:
            columns, rows = 1, min(height // width, budget)
        return ImageLayout(((columns * cell, rows * cell),), columns * rows)

    def largest(self, sizing: ImageSizing) -> LargestImage:
        """A cap lowers the budget to another of those that the model was trained on."""
        most = min(
            sizing.kwargs.get("max_soft_tokens", self._budget),
            sizing.max_tokens or math.inf,
            sizing.kwargs.get("max_pixels", math.inf) / self._cell**2,
        )
        budget = max((each for each in BUDGETS if each <= most), default=BUDGETS[0])
        return LargestImage(budget, cdiv(budget, _CROP_GRAIN) * self.min_crop_patches)

    def markup(self, layout: ImageLayout) -> str:
        return fenced(self.token * layout.embeddings)

    def crops(self, image: Image.Image, layout: ImageLayout) -> list[Crop]:
        return [self.cut(image.resize(layout.sizes[0], self.resample))]

    def fixed_crop(self, still: Crop) -> Crop:
        """A part of it, since even the least budget would not fit in the smallest programs."""
        count = self.min_crop_patches
        return Crop(still.pixels[:count], still.places[:count], np.array([count], np.int32))


def fenced(tokens: str) -> str:
    return f"<|image>{tokens}<image|>"


def stated_budget(settings: dict[str, Any], usual: int) -> int:
    budget = settings.get("max_soft_tokens") or usual
    if budget not in BUDGETS:
        raise ModelError(f"A processor's max_soft_tokens is {_ONE_OF}, not {budget!r:.40}.")
    return budget
