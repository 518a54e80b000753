"""An image in a request, or a PDF, whose pages take its place as images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmm.errors import RequestError
from jaxmm.media.decoders import Decoders
from jaxmm.media.document import Pdf, PdfPage, Tiff, TiffPage
from jaxmm.media.measured import Decoded, MeasuredMedia, MediaLimits, Run, Sizer
from jaxmm.media.parts import FILE, HINTS, IMAGE, MediaPart, OpenedPart, url_object
from jaxmm.media.picture import MAX_ASPECT_RATIO, MAX_PIXELS, Picture, SizeOnly
from jaxmm.media.processor import ImageLayout, ImageProcessor, ImageSizing
from jaxmm.media.sources import as_url, bytes_or_path
from jaxmm.options.parsers import check_number
from jaxmm.params import PromptOptions

_URL_SETTINGS = ("detail", "max_image_tokens", "max_dynamic_patch")  # may stand beside the url
_PART_SETTINGS = (*_URL_SETTINGS, "min_pixels", "max_pixels", "resized_height", "resized_width")


def read_image(part: Mapping[str, Any], where: str) -> MediaPart:
    """OpenAI puts an image's settings beside its url, and Qwen puts them in the part itself."""
    given = url_object(part)
    source = given.pop("url", None)
    if source is None:
        raise RequestError(f"{where} has no image.")
    settings = {key: part[key] for key in _PART_SETTINGS if part.get(key) is not None}
    for key, setting in given.items():
        if key not in _URL_SETTINGS:
            raise RequestError(
                f"{where} sets {key!r:.40} beside its url, where only {', '.join(_URL_SETTINGS)} "
                f"may stand. The part itself may set {', '.join(_PART_SETTINGS)}."
            )
        if setting is not None:
            if settings.get(key, setting) != setting:
                raise RequestError(f"{where} gives {key} two values.")
            settings[key] = setting
    if settings.get("detail") not in (None, "auto", "low", "high", "original"):
        raise RequestError(f"{where}: detail is auto, low or high, not {settings['detail']!r:.40}.")
    return MediaPart(where, source, IMAGE, settings)


def read_file(part: Mapping[str, Any], where: str) -> MediaPart:
    """Its pages take the settings that an image would."""
    given = url_object(part)
    given.pop("filename", None)
    if unknown := [key for key in part if key not in ("file", *HINTS, *_PART_SETTINGS)]:
        raise RequestError(
            f"{where} sets {unknown[0]!r:.40}; a file takes {', '.join(_PART_SETTINGS)}."
        )
    if given.pop("file_id", None):
        raise RequestError(f"{where} has a file_id, but jaxmm stores no files. Send file_data.")
    data = given.pop("file_data", None)
    link = given.pop("file_url", None)
    if data or link:
        given["url"] = as_url(data) if isinstance(data, str) else data or link
    if given.get("url") is None:
        raise RequestError(f"{where} has no file_data.")
    return read_image({**part, "file": given}, where)._replace(kind=FILE)


def open_image(part: MediaPart, decoders: Decoders) -> Picture | Tiff | SizeOnly:
    if isinstance(part.source, SizeOnly):
        return part.source
    picture = Picture(part.source, decoders)
    if isinstance(picture.paged_file, bytes):
        tiff = Tiff(picture.paged_file, decoders)
        if len(tiff) > 1:  # or the rest are previews
            return tiff
    return picture


def open_file(part: MediaPart, decoders: Decoders) -> Pdf:
    return Pdf(bytes_or_path(part.source, "a file"), decoders)


@dataclass(frozen=True)
class MeasuredImage(MeasuredMedia):
    processor: ImageProcessor
    image: Picture | PdfPage | TiffPage | SizeOnly
    layout: ImageLayout
    may_reduce: bool  # whether its decoder may give fewer pixels than the image has

    def markup(self) -> str:
        return self.processor.markup(self.layout)

    def decode(self, indices: np.ndarray) -> Decoded:
        processor = self.processor
        least_size = self.layout.sizes[0] if self.may_reduce else None
        crops = processor.crops(self.image.decode(least_size), self.layout)
        rows = sum(len(crop.pixels) for crop in crops) // processor.patches_per_row
        unit = self._unit(crops, indices, processor.order(self.layout), rows)
        runs = [Run(unit.start, offsets) for offsets in processor.offsets(self.layout)]
        return Decoded([unit], runs)


class ImageSizer(Sizer):
    def __init__(self, limits: MediaLimits, options: PromptOptions, count: int) -> None:
        super().__init__(limits, options, count)
        processors = limits.processors
        assert processors.image
        self._processor = processors.image
        self._served, _ = processors.split_kwargs(None, limits.processor_kwargs)
        self._asked, _ = processors.split_kwargs(
            options.max_image_tokens, options.mm_processor_kwargs
        )

    def measure(self, opened: OpenedPart) -> MeasuredImage:
        part, image = opened
        layout = self._layout(image.size, part.settings)
        may_reduce = self.limits.jpeg_draft or isinstance(image, PdfPage)
        return MeasuredImage(part, self._processor, layout.embeddings, image, layout, may_reduce)

    def usual_size(self, page: PdfPage) -> tuple[int, int]:
        """To which a page is first resized, if its part sets no size."""
        return self._layout(page.size, {}).sizes[0]

    def _layout(self, size: tuple[int, int], settings: Mapping[str, Any]) -> ImageLayout:
        """An image's own settings come before the request's, and those before the server's."""
        processor = self._processor
        planned = self.limits.max_image_tokens
        names = ("max_dynamic_patch", "min_pixels", "max_pixels")
        own_kwargs = {name: settings.get(name) for name in names}
        own = processor.sizing(settings.get("max_image_tokens"), own_kwargs)
        cap = own.max_tokens or self._asked.max_tokens
        request_kwargs = {**self._asked.kwargs, **own.kwargs}
        kwargs = {**self._served.kwargs, **request_kwargs}
        if "resized_width" in settings or "resized_height" in settings:
            size = _resized_size(processor, settings)
            kwargs = request_kwargs = processor.part_areas()
        elif "min_pixels" in settings or "max_pixels" in settings:
            kwargs = _with_part_areas(processor, settings, kwargs)
        if settings.get("detail") == "low":
            cap = min(cap or planned, processor.low_detail_embeddings)
        # A request that sets an upper size gets it or is refused. Any other is capped by the plan.
        if cap is None and all(key.startswith("min_") for key in request_kwargs):
            cap = planned
            if request_kwargs:  # the cap must not overrule the least size that it asks for
                self._check_planned(processor.layout(1, 1, ImageSizing(None, kwargs)))
        layout = processor.layout(*size, ImageSizing(cap, kwargs))
        self._check_planned(layout)
        return layout

    def _check_planned(self, layout: ImageLayout) -> None:
        tokens = layout.embeddings + layout.spare_rows
        if tokens > self.limits.max_image_tokens:
            raise RequestError(
                f"the request's settings make this image {tokens} tokens, but memory "
                f"was planned for {self.limits.max_image_tokens} an image "
                f"({self.limits.image_cap_origin})"
            )


def _resized_size(processor: ImageProcessor, settings: Mapping[str, Any]) -> tuple[int, int]:
    """The width and the height that an image's part asks for."""
    if not processor.part_areas():
        raise RequestError("this model does not take resized_height and resized_width")
    width = settings.get("resized_width")
    height = settings.get("resized_height")
    if width is None or height is None:
        raise RequestError("resized_height and resized_width must be given together")
    check_number("resized_width", width, 1, MAX_PIXELS)
    check_number("resized_height", height, 1, MAX_PIXELS)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(f"one resized side is over {MAX_ASPECT_RATIO} times the other")
    return width, height


def _with_part_areas(
    processor: ImageProcessor, settings: Mapping[str, Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The kwargs with both bounds on the area. The one that the part sets overrules the other."""
    if not processor.part_areas():
        return kwargs
    kwargs = {**processor.part_areas(), **kwargs}
    if kwargs["min_pixels"] > kwargs["max_pixels"]:
        least, most = settings.get("min_pixels"), settings.get("max_pixels")
        if least and most:
            raise RequestError("min_pixels is above max_pixels")
        kwargs["min_pixels"] = kwargs["max_pixels"] = least or most
    return kwargs
