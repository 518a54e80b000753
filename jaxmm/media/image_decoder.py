"""What runs in an image decoder's process: all that reads the bytes of an image file."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from jaxmm.errors import JaxmmError, RequestError
from jaxmm.isolation.children import is_shortage, shortage_as_overload
from jaxmm.isolation.server import ask_parent
from jaxmm.media import png
from jaxmm.media.colour import note_coding
from jaxmm.media.lazy import LazyImage
from jaxmm.media.rgb import to_rgb
from jaxmm.media.shared_file import ByteRange
from jaxmm.media.strips import Strips, strips_of

MAX_PIXELS = 120_000_000
_FORMATS = "PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF, HEIC, JPEG 2000 or MPO"
# JPEG's also reads MPO.
_PILLOW_DECODERS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000"
# Bytes 4 to 12 of a HEIF file. An AVIF file may have one of the last two brands as well.
_HEIF_BRAND = re.compile(rb"ftyp(hei[cxms]|hev[cxms]|mif1|msf1)")
_ORIENTATION_KEYS = ("exif", "Raw profile type exif", "XML:com.adobe.xmp", "xmp")  # in `info`
SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
# Outside these bounds, unequal resolutions are rounding or a writer's mistake.
_LEAST_DPI = 50
_LEAST_STRETCH = 1.02
_MOST_STRETCH = 4.5
_FAX_DPI_ACROSS = 200, 203, 204
_FAX_DPI_DOWN = 98, 100, 196, 391, 392, 400
_TIFF_CM = 3
_CM_AN_INCH = 2.54
_TAG = ExifTags.Base

type Formats = tuple[str, ...]


class PillowSettings(NamedTuple):
    """Those of the caller's global settings that say how to read a file."""

    max_pixels: int | None
    load_truncated: bool


class ImageHeader(NamedTuple):
    size: tuple[int, int]  # as stored
    orientation: int  # as in EXIF, where 1 is upright
    square_size: tuple[int, int]  # its size once its pixels are square
    has_more_pages: bool = False  # as a TIFF may


def set_up() -> Formats:
    """Pillow's names for the formats that can be read. Only HEIF needs another package."""
    Image.init()
    try:
        import pillow_heif
    except ModuleNotFoundError:
        return _PILLOW_DECODERS
    pillow_heif.register_heif_opener()
    return (*_PILLOW_DECODERS, "HEIF")


def read_header(formats: Formats, length: int, pillow: PillowSettings) -> ImageHeader:
    with decoding():
        image = _open(formats, _read(length, pillow))
        has_more_pages = image.format == "TIFF" and getattr(image, "is_animated", False)
        return ImageHeader(image.size, orientation_of(image), square_size(image), has_more_pages)


def read_late_metadata(formats: Formats, length: int, pillow: PillowSettings) -> dict[Any, Any]:
    """What a PNG's `info` gains about its orientation when it is loaded."""
    with decoding():
        data = _read(length, pillow)
        whole = _open(formats, data).info
        early = Image.open(io.BytesIO(data), formats=["PNG"]).info
        return {key: whole[key] for key in _ORIENTATION_KEYS if key in whole and key not in early}


def decode(
    formats: Formats, length: int, pillow: PillowSettings, least: tuple[int, int] | None
) -> Strips:
    """The first frame. A JPEG may come reduced, down to the size `least`."""
    with decoding():
        image: Image.Image = _open(formats, _read(length, pillow))
        if least:
            image.draft(None, least)
        header_size = image.size
        image = to_rgb(image)
        check_size(image, header_size)
        yield from strips_of(image)


def decode_lazy(formats: Formats, length: int, pillow: PillowSettings, lazy: LazyImage) -> Strips:
    """What loading the caller's image would give. Raises `CannotReopenError`."""
    with decoding():
        data = _read(length, pillow)
        image = lazy.reopen(data)
        note_coding(image, data)
        image.load()
        yield from strips_of(to_rgb(image))


def check_size(image: Image.Image, header_size: tuple[int, int]) -> None:
    if sorted(image.size) != sorted(header_size):
        raise RequestError("the image is damaged: its pixels and its header differ in size")


def square_size(image: Image.Image) -> tuple[int, int]:
    """A fax has fewer dots an inch down its page than across it, and is stretched to match."""
    width, height = image.size
    across, down = _resolutions(image)
    if not _LEAST_DPI <= min(across, down) < max(across, down) / _LEAST_STRETCH:
        return width, height
    if max(across, down) > _MOST_STRETCH * min(across, down):
        return width, height
    return round(width * max(1, down / across)), round(height * max(1, across / down))


def _resolutions(image: Image.Image) -> tuple[float, float]:
    """Dots an inch across and down, or zeros where they say nothing about its shape."""
    if image.format == "TIFF":
        # Its `info` keeps an earlier page's, and has none without a unit.
        tags: Any = getattr(image, "tag_v2", {})
        factor = _CM_AN_INCH if tags.get(_TAG.ResolutionUnit) == _TIFF_CM else 1
        across, down = (
            factor * float(tags.get(t, 0)) for t in (_TAG.XResolution, _TAG.YResolution)
        )
        # Pillow has turned the TIFF, but not these.
        return (down, across) if tags.get(_TAG.Orientation) in SIDEWAYS else (across, down)
    # An image that is not straight from its file keeps the file's `dpi`, even if it was resized.
    across, down = map(float, image.info.get("dpi", (0, 0)) if image.format else (0, 0))
    # Viewers ignore the resolutions of other formats, so writers are careless with them.
    is_fax = round(across) in _FAX_DPI_ACROSS and round(down) in _FAX_DPI_DOWN
    return (across, down) if is_fax else (0, 0)


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied. 1 is upright."""
    if image.format == "TIFF":  # Pillow rotates these itself
        return 1
    try:
        # PNG's own getexif() would decode the whole picture to look behind it.
        value = Image.Image.getexif(image).get(_TAG.Orientation)
        return int(value) if value is not None and value in range(1, 9) else 1
    except Exception as error:
        if is_shortage(error):
            raise
        return 1  # a damaged EXIF block does not spoil the pixels


@contextmanager
def decoding() -> Iterator[None]:
    """Turns what a decoder raises into the request's error."""
    with shortage_as_overload():
        try:
            yield
        except JaxmmError:
            raise
        except UnidentifiedImageError:
            raise RequestError(f"the data is not a readable {_FORMATS} image") from None
        except Image.DecompressionBombError:
            raise RequestError(f"the image is over the limit of {MAX_PIXELS:,} pixels") from None
        except Exception as error:  # damaged files make decoders raise nearly anything
            if is_shortage(error):
                raise
            if str(error).lower().startswith("out of memory"):  # as Pillow's codecs put it
                raise MemoryError from None
            cause = getattr(error, "strerror", None) or error  # which leaves out any file's name
            raise RequestError(f"the image is damaged or cut short ({cause})") from error


def _read(length: int, pillow: PillowSettings) -> bytes:
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = pillow
    return bytes(ask_parent(ByteRange(0, length)))


def _open(formats: Formats, data: bytes) -> Image.Image:
    if data.startswith(png.SIGNATURE):
        data = png.trimmed(data)
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        if _HEIF_BRAND.fullmatch(data[4:12]) and "HEIF" not in formats:
            raise RequestError(
                "a HEIC image needs the package pillow-heif, which is not installed"
            ) from None
        raise
    note_coding(image, data)
    return image
