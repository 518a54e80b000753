"""The one path from an image as people send it to upright RGB pixels."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from jaxmm.common.units import cdiv
from jaxmm.errors import RequestError
from jaxmm.isolation.children import Child, shortage_as_overload
from jaxmm.media import image_decoder
from jaxmm.media.decoders import ABANDONED, Decoders
from jaxmm.media.image_decoder import MAX_PIXELS, SIDEWAYS, File, Header, decoding, square_size
from jaxmm.media.lazy import LazyImage, file_bytes, is_lazy
from jaxmm.media.rgb import to_rgb
from jaxmm.media.sources import bytes_or_path, unreadable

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
_decoders = Decoders(image_decoder.set_up)


class SizeOnly(NamedTuple):
    """Stands for an image where tokens are only counted."""

    width: int
    height: int

    @property
    def size(self) -> tuple[int, int]:
        return padded_size(self.width, self.height)


class Picture:
    """An image of which only the header has been read, so that refusing it costs little."""

    def __init__(self, source: Any) -> None:
        # Only the source is kept, since an open decoder can hold far more than its file's size.
        with decoding():
            self._source: Image.Image | bytes | None = _read(source)
        self._header = self._read_header()
        width, height = self._header.square_size
        if not 0 < width * height <= MAX_PIXELS:
            raise RequestError(f"the image is {width}x{height}; the limit is {MAX_PIXELS:,} pixels")
        self._orientation = self._header.orientation
        self._is_stretched = self._header.square_size != self._header.size
        if self._orientation in SIDEWAYS:
            width, height = height, width
        self.size = padded_size(width, height)
        self._thin = self.size != (width, height)
        if self.size[0] * self.size[1] > MAX_PIXELS:
            raise RequestError(f"the image is {width}x{height}, which is too thin to pad")

    @property
    def paged_file(self) -> bytes | None:
        """Its bytes, if it is a TIFF that goes on after its first page."""
        source = self._held_source()
        return source if self._header.has_more_pages and isinstance(source, bytes) else None

    def decode(self, least: tuple[int, int] | None = None) -> Image.Image:
        """The first frame, at `size`: upright, on white, and padded if it is very thin.

        A JPEG may come at a half, a quarter or an eighth of that, down to the size `least`.
        """
        source = self._held_source()
        with shortage_as_overload():
            if isinstance(source, Image.Image):
                return self._upright(self._decode_image(source))
            if self._thin or self._is_stretched:
                least = None
            elif least and self._orientation in SIDEWAYS:
                least = least[::-1]
            image = self._decode_file(image_decoder.decode, File.of(source), least)
            assert image is not None
            return self._upright(image)

    def discard(self) -> None:
        """Frees the source. A thread that decodes it, now or later, is stopped by an error."""
        self._source = None

    def _held_source(self) -> Image.Image | bytes:
        source = self._source  # read once, since another thread may discard it
        if source is None:
            raise RequestError(ABANDONED)
        return source

    def _is_discarded(self) -> bool:
        return self._source is None

    def _read_header(self) -> Header:
        source = self._held_source()
        if isinstance(source, bytes):
            return _ask(image_decoder.read_header, source)
        with decoding(), _shared_image_lock:
            if not is_lazy(source):
                source.load()
                return Header(
                    source.size, image_decoder.orientation_of(source), square_size(source)
                )
            if source.format != "PNG" or getattr(source, "_exif", None) is not None:
                return Header(
                    source.size, image_decoder.orientation_of(source), square_size(source)
                )
            data = file_bytes(source)
        # A PNG's orientation may follow its pixels.
        metadata = Image.Image()
        metadata.info = {**source.info, **_ask(image_decoder.read_late_metadata, data)}
        with decoding():
            return Header(source.size, image_decoder.orientation_of(metadata), square_size(source))

    def _decode_image(self, source: Image.Image) -> Image.Image:
        """A lazy image is decoded from its file, so that the caller's object stays small."""
        image = None
        lazy = None
        with decoding(), _shared_image_lock:
            if is_lazy(source):
                lazy = LazyImage.of(source)
                file = File.of(file_bytes(source))
        if lazy:
            image = self._decode_file(image_decoder.decode_lazy, file, lazy)
        if image is None:
            with decoding():
                with _shared_image_lock:
                    source.load()
                image = to_rgb(source)
        image_decoder.check_size(image, self._header.size)
        return image

    def _decode_file(
        self, function: Callable[..., image_decoder.Pixels], *arguments: Any
    ) -> Image.Image | None:
        width, height = self._header.size
        pixels = width * height
        seconds = _FILE_SECONDS + _PIXEL_SECONDS * pixels

        def job(child: Child) -> Image.Image | None:
            child.send(function, *arguments, cpu_seconds=seconds, cancelled=self._is_discarded)
            size = child.receive(self._is_discarded)
            return None if size is None else _receive_rows(child, size)

        return _decoders.run("image", job, reuse=pixels < _LARGE_PIXELS)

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


def _ask[T](function: Callable[[image_decoder.Formats, File], T], data: bytes) -> T:
    """What a function of the decoder says of a file, without decoding its pixels."""

    def job(child: Child) -> T:
        child.send(function, File.of(data), cpu_seconds=_FILE_SECONDS)
        return child.receive()

    return _decoders.run("image", job)


def _receive_rows(child: Child, size: tuple[int, int]) -> Image.Image:
    image = Image.new("RGB", size, None)
    top = 0
    while top < image.height:
        strip = child.receive()
        rows = len(strip) // (4 * image.width)
        # In this mode the strip is neither copied nor converted before it is pasted.
        mapped = Image.frombuffer("RGBA", (image.width, rows), strip, "raw", "RGBA", 0, 1)
        image.paste(mapped, (0, top))
        top += rows
    return image


def _read(source: Any) -> Image.Image | bytes:
    if isinstance(source, Image.Image):
        return source
    found = bytes_or_path(source, "an image", "a URL, a path, bytes or a PIL image")
    try:
        return found.read_bytes() if isinstance(found, Path) else found
    except OSError as error:
        raise unreadable(Path(source), error) from None
