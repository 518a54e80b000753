"""Sizes a request's images, by their own settings, the request's and the server's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmm.errors import RequestError
from jaxmm.media.document import Page
from jaxmm.media.measured import Decoded, MeasuredMedia, Run, digest_of, patch_bytes
from jaxmm.media.parts import ImagePart
from jaxmm.media.picture import MAX_ASPECT_RATIO, MAX_PIXELS, SizeOnly
from jaxmm.media.processor import ImageLayout, ImageProcessor, ImageSizing
from jaxmm.media.unit import MediaUnit
from jaxmm.options.parsers import check_number


@dataclass(frozen=True)
class MeasuredImage(MeasuredMedia):
    part: ImagePart  # whose source is a `Picture`, a `Page` or a `SizeOnly`
    layout: ImageLayout
    processor: ImageProcessor
    jpeg_draft: bool

    @property
    def embeddings(self) -> int:
        return self.layout.embeddings

    @property
    def host_bytes(self) -> int:
        return self.embeddings * self.processor.merge**2 * patch_bytes(self.processor)

    def markup(self) -> str:
        return self.processor.markup(self.layout)

    def decode(self, indices: np.ndarray) -> Decoded:
        processor = self.processor
        if isinstance(self.part.source, SizeOnly):
            raise RequestError("an image's size alone serves only to count tokens")
        may_reduce = self.jpeg_draft or isinstance(self.part.source, Page)
        least_size = self.layout.sizes[0] if may_reduce else None
        crops = processor.crops(self.part.source.decode(least_size), self.layout)
        rows = sum(len(crop.pixels) for crop in crops) // processor.patches_per_row
        order = processor.order(self.layout)
        image = MediaUnit(digest_of(crops, order), crops, indices, order, rows)
        runs = [Run(image.start, offsets) for offsets in processor.offsets(self.layout)]
        return Decoded([image], runs)


@dataclass(frozen=True)
class ImageSizer:
    processor: ImageProcessor
    max_image_tokens: int
    processor_kwargs: Mapping[str, Any]  # the server's

    def layout(self, part: ImagePart, asked: ImageSizing) -> ImageLayout:
        """An image's own settings come before the request's, and those before the server's."""
        processor = self.processor
        names = ("max_dynamic_patch", "min_pixels", "max_pixels")
        own = processor.sizing(part.max_image_tokens, {name: getattr(part, name) for name in names})
        cap = own.max_tokens or asked.max_tokens
        request_kwargs = {**asked.kwargs, **own.kwargs}
        kwargs = {**self.processor_kwargs, **request_kwargs}
        width, height = part.source.size
        if part.resized_width is not None or part.resized_height is not None:
            width, height = _resized_size(processor, part)
            kwargs = request_kwargs = processor.part_areas()
        elif part.min_pixels or part.max_pixels:
            kwargs = _with_part_areas(processor, part, kwargs)
        if part.detail == "low":
            cap = min(cap or self.max_image_tokens, processor.low_detail_embeddings)
        # A request that sets an upper size gets it or is refused. Any other is capped by the plan.
        if cap is None and all(key.startswith("min_") for key in request_kwargs):
            cap = self.max_image_tokens
            if request_kwargs:  # the cap must not overrule the least size that it asks for
                self._check_planned(processor.layout(1, 1, ImageSizing(None, kwargs)))
        layout = processor.layout(width, height, ImageSizing(cap, kwargs))
        self._check_planned(layout)
        return layout

    def usual_size(self, page: Page) -> tuple[int, int]:
        """To which a page is first resized, in a request that sets no size."""
        return self.layout(ImagePart("", page), ImageSizing(None, {})).sizes[0]

    def _check_planned(self, layout: ImageLayout) -> None:
        if layout.embeddings > self.max_image_tokens:
            raise RequestError(
                f"the request's settings make this image {layout.embeddings} tokens, but memory "
                f"was planned for {self.max_image_tokens} an image (--max-image-tokens)"
            )


def _resized_size(processor: ImageProcessor, part: ImagePart) -> tuple[int, int]:
    """The width and the height that an image's part asks for."""
    if not processor.part_areas():
        raise RequestError("this model does not take resized_height and resized_width")
    width = part.resized_width
    height = part.resized_height
    if width is None or height is None:
        raise RequestError("resized_height and resized_width must be given together")
    check_number("resized_width", width, 1, MAX_PIXELS)
    check_number("resized_height", height, 1, MAX_PIXELS)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(f"one resized side is over {MAX_ASPECT_RATIO} times the other")
    return width, height


def _with_part_areas(
    processor: ImageProcessor, part: ImagePart, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The kwargs with both bounds on the area. The one that the part sets overrules the other."""
    if not processor.part_areas():
        return kwargs
    kwargs = {**processor.part_areas(), **kwargs}
    if kwargs["min_pixels"] > kwargs["max_pixels"]:
        if part.min_pixels and part.max_pixels:
            raise RequestError("min_pixels is above max_pixels")
        kwargs["min_pixels"] = kwargs["max_pixels"] = part.min_pixels or part.max_pixels
    return kwargs
