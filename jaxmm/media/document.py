"""PDFs, and TIFFs of several pages. A page is measured at once, and drawn only when it is due."""

import math
from pathlib import Path
from uuid import uuid4

from PIL import Image

from jaxmm.errors import RequestError
from jaxmm.media import document_decoder, tiff_decoder
from jaxmm.media.decoders import Decoders
from jaxmm.media.parts import Opened
from jaxmm.media.picture import MAX_ASPECT_RATIO, MAX_PIXELS, padded_size, padded_to
from jaxmm.media.shared_file import SharedFile
from jaxmm.media.strips import join_strips

USUAL_DPI = 200  # at which a page is offered to a model, which may then take less or more
_POINTS_PER_INCH = 72
_MOST_USUAL_PIXELS = 40_000_000  # a poster is offered at a lower resolution


class Pdf(Opened):
    noun = "PDF"

    def __init__(self, source: bytes | Path, decoders: Decoders) -> None:
        self._file = SharedFile(source, "PDF", decoders, document_decoder.set_up)
        self._key = uuid4().hex
        self._headers = self._file.run(document_decoder.read_page_headers, self._key)
        if not self._headers:
            raise RequestError("the PDF has no pages")

    def __len__(self) -> int:
        return len(self._headers)

    def page(self, index: int) -> "PdfPage":
        width, height, unit, _ = self._headers[index]
        return PdfPage(self, index, (width * unit, height * unit))

    def render(self, index: int, scale: float) -> Image.Image:
        """`scale` is in pixels a point."""
        width, height, unit, object_number = self._headers[index]
        scale *= unit
        pixels = int(width * height * scale**2)
        if pixels > MAX_PIXELS:
            raise RequestError(f"the page would be {pixels:,} pixels; the limit is {MAX_PIXELS:,}")
        render = document_decoder.render_page
        return self._file.run(
            render, self._key, index, object_number, scale, take=join_strips, pixels=pixels
        )


class PdfPage(Opened):
    """It serves where a `Picture` does."""

    def __init__(self, pdf: Pdf, index: int, points: tuple[float, float]) -> None:
        width, height = points
        if not 0 < max(points) <= MAX_ASPECT_RATIO * min(points) < math.inf:
            raise RequestError(f"the page is damaged or too thin: {width:g}x{height:g} points")
        self._pdf = pdf
        self._index = index
        self._points = points
        usual = USUAL_DPI / _POINTS_PER_INCH
        self._scale = min(usual, math.sqrt(_MOST_USUAL_PIXELS / (width * height)))
        self.size = math.ceil(width * self._scale), math.ceil(height * self._scale)

    def decode(self, least: tuple[int, int] | None = None) -> Image.Image:
        """At `size`, or else just large enough to cover `least`."""
        scale = self._scale
        if least:
            # PDFium rounds a size up, so half a pixel less lands on it.
            scale = max((side - 0.5) / own for side, own in zip(least, self._points, strict=True))
        return self._pdf.render(self._index, scale)

    def at_dpi(self, dpi: int) -> Image.Image:
        return self._pdf.render(self._index, dpi / _POINTS_PER_INCH)


class Tiff(Opened):
    noun = "TIFF"

    def __init__(self, source: bytes | Path, decoders: Decoders) -> None:
        self._file = SharedFile(source, "image", decoders, document_decoder.set_up)
        self._directories = self._file.run(tiff_decoder.read_pages)

    def __len__(self) -> int:
        return len(self._directories)

    def page(self, index: int) -> "TiffPage":
        return TiffPage(self._file, self._directories[index])


class TiffPage(Opened):
    """It serves where a `Picture` does."""

    def __init__(self, file: SharedFile, directory: tiff_decoder.Directory) -> None:
        self._file = file
        self._directory = directory
        self.size = padded_size(*directory.size)
        self.pixels = math.prod(self.size)
        if not 0 < self.pixels <= MAX_PIXELS:
            width, height = directory.size
            raise RequestError(f"the page is {width}x{height}; the limit is {MAX_PIXELS:,} pixels")

    def decode(self, least: tuple[int, int] | None = None) -> Image.Image:
        """Always at `size`."""
        decode = tiff_decoder.decode_page
        image = self._file.run(decode, self._directory, take=join_strips, pixels=MAX_PIXELS)
        return image if image.size == self.size else padded_to(self.size, image)


Document = Pdf | Tiff
