"""The one path from an image as people send it to upright RGB pixels."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageFile, UnidentifiedImageError

from jaxmm.common.units import cdiv
from jaxmm.errors import RequestError
from jaxmm.isolation.children import shortage_as_overload
from jaxmm.media import image_decoder
from jaxmm.media.decoders import Decoders
from jaxmm.media.image_decoder import (
    MAX_PIXELS,
    SIDEWAYS,
    ImageHeader,
    PillowSettings,
    decoding,
    orientation_of,
    square_size,
)
from jaxmm.media.lazy import CannotReopenError, LazyImage, file_bytes, is_lazy
from jaxmm.media.parts import Opened
from jaxmm.media.rgb import to_rgb
from jaxmm.media.shared_file import Answers, SharedFile
from jaxmm.media.sources import bytes_or_path, reading
from jaxmm.media.strips import join_strips

MAX_ASPECT_RATIO = 200
# A decoder's limits. The times are CPU time.
_FILE_SECONDS = 10.0  # for a header, and again for the pixels
_PIXEL_SECONDS = 1e-6  # more for each pixel
_LARGE_PIXELS = 32 * 10**6  # a process ends after such an image, to give back its memory
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A caller may share one lazily loaded PIL image among requests, and loading is not thread-safe.
_shared_image_lock = threading.Lock()


@dataclass(frozen=True)
class SizeOnly(Opened):
    """Stands for an image where tokens are only counted."""

    width: int
    height: int

    @property
    def size(self) -> tuple[int, int]:
        return padded_size(self.width, self.height)

    def decode(self, least: tuple[int, int] | None = None) -> Image.Image:
        raise RequestError("an image's size alone serves only to count tokens")


class Picture(Opened):
    def __init__(self, source: object, decoders: Decoders) -> None:
        self._decoders = decoders
        # Only the source is kept, since an open decoder can hold far more than its file's size.
        with decoding():
            self._source = _read(source)
        self._header = self._read_header()
        # Its bytes, if it is a TIFF that goes on after its first page.
        self.paged_file = self._source if self._header.has_more_pages else None
        width, height = self._header.square_size
        if not 0 < width * height <= MAX_PIXELS:
            raise RequestError(f"the image is {width}x{height}; the limit is {MAX_PIXELS:,} pixels")
        self._orientation = self._header.orientation
        self._is_stretched = self._header.square_size != self._header.size
        if self._orientation in SIDEWAYS:
            width, height = height, width
        self.size = padded_size(width, height)
        self._thin = self.size != (width, height)
        self.pixels = math.prod(self.size)
        if self.pixels > MAX_PIXELS:
            raise RequestError(f"the image is {width}x{height}, which is too thin to pad")

    def decode(self, least: tuple[int, int] | None = None) -> Image.Image:
        """The first frame, at `size`: upright, on white, and padded if it is very thin.

        A JPEG may come at a half, a quarter or an eighth of that, down to the size `least`.
        """
        self._decoders.check_wanted()
        source = self._source
        with shortage_as_overload():
            if isinstance(source, Image.Image):
                image = self._decode_pil(source)
                image_decoder.check_size(image, self._header.size)
                return self._upright(image)
            if self._thin or self._is_stretched:
                least = None
            elif least and self._orientation in SIDEWAYS:
                least = least[::-1]
            return self._upright(self._decode_file(image_decoder.decode, source, least))

    def _read_header(self) -> ImageHeader:
        source = self._source
        if isinstance(source, bytes):
            return self._run(image_decoder.read_header, source)
        with decoding(), _shared_image_lock:
            if not is_lazy(source):
                source.load()
                return ImageHeader(source.size, orientation_of(source), square_size(source))
            # Only the private `_exif` shows whether the caller has a PNG's EXIF, to edit it.
            if source.format != "PNG" or getattr(source, "_exif", None) is not None:
                return ImageHeader(source.size, orientation_of(source), square_size(source))
            data = file_bytes(source)
        # A PNG's orientation may follow its pixels.
        metadata = Image.Image()
        metadata.info = {**source.info, **self._run(image_decoder.read_late_metadata, data)}
        with decoding():
            return ImageHeader(source.size, orientation_of(metadata), square_size(source))

    def _decode_pil(self, source: Image.Image) -> Image.Image:
        """A lazy image is decoded from its file, so that the caller's object stays small."""
        with decoding(), _shared_image_lock:
            lazy = LazyImage.of(source) if is_lazy(source) else None
            data = file_bytes(source) if lazy else b""
        if lazy:
            with suppress(CannotReopenError):
                return self._decode_file(image_decoder.decode_lazy, data, lazy)
        with decoding():
            with _shared_image_lock:
                source.load()
            return to_rgb(source)

    def _decode_file(self, function: Callable[..., Any], data: bytes, how: object) -> Image.Image:
        return self._run(function, data, how, take=join_strips, pixels=math.prod(self._header.size))

    def _run(
        self,
        function: Callable[..., Any],
        data: bytes,
        *arguments: object,
        take: Callable[[Answers], Any] = next,
        pixels: int = 0,
    ) -> Any:
        return SharedFile(data, "image", self._decoders, image_decoder.set_up).run(
            function,
            PillowSettings(Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
            *arguments,
            take=take,
            cpu_seconds=_FILE_SECONDS + _PIXEL_SECONDS * pixels,
            reuse=pixels < _LARGE_PIXELS,
        )

    def _upright(self, image: Image.Image) -> Image.Image:
        """Also in square pixels, and padded if it is very thin."""
        if self._is_stretched:
            image = image.resize(self._header.square_size)
        if self._orientation in _UPRIGHT:
            image = image.transpose(_UPRIGHT[self._orientation])
        return padded_to(self.size, image) if self._thin else image


def padded_to(size: tuple[int, int], image: Image.Image) -> Image.Image:
    padded = Image.new("RGB", size, "white")
    left = (padded.width - image.width) // 2
    top = (padded.height - image.height) // 2
    padded.paste(image, (left, top))
    return padded


def padded_size(width: int, height: int) -> tuple[int, int]:
    """The size with its shorter side widened, if need be, to `MAX_ASPECT_RATIO`."""
    thinnest = cdiv(max(width, height), MAX_ASPECT_RATIO)
    return max(width, thinnest), max(height, thinnest)


def _read(source: object) -> Image.Image | bytes:
    if isinstance(source, Image.Image):
        return source
    found = bytes_or_path(source, "an image", "a URL, a path, bytes or a PIL image")
    if isinstance(found, Path):
        with reading(found):
            found = found.expanduser().read_bytes()
    if not found:
        raise UnidentifiedImageError
    return found
