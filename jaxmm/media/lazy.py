"""Describes a PIL image that has not been loaded, so that another process can decode its file."""

import io
import os
from typing import Any, NamedTuple

from PIL import ExifTags, Image, ImageFile

from jaxmm.errors import RequestError
from jaxmm.isolation.children import is_shortage

_MAX_FILE_BYTES = 256 * 2**20  # a larger file, such as a long TIFF, is not copied for one frame
_COLOUR_KEYS = "transparency", "icc_profile"


class CannotReopenError(RequestError):
    """The file does not give an image in the same state as the caller's."""


class LazyImage(NamedTuple):
    """All that a caller can do to an image without loading it."""

    format: str
    frame: int
    mode: str
    jpeg_scale: int | None  # by which the caller has reduced a JPEG
    info: dict[Any, Any]  # those of its entries that change its colours
    signature: str

    @classmethod
    def of(cls, image: Any) -> "LazyImage":
        is_reduced = image.format in ("JPEG", "MPO") and image.decoderconfig
        jpeg_scale = image.decoderconfig[0] if is_reduced else None
        info = {key: image.info[key] for key in _COLOUR_KEYS if key in image.info}
        return cls(image.format, image.tell(), image.mode, jpeg_scale, info, _signature(image))

    def reopen(self, data: bytes) -> Image.Image:
        try:
            image = Image.open(
                io.BytesIO(data), formats=["JPEG" if self.format == "MPO" else self.format]
            )
            if image.tell() != self.frame:
                image.seek(self.frame)
            if scale := self.jpeg_scale:
                size = max(1, image.width // scale), max(1, image.height // scale)
                image.draft(self.mode, size)
        except Exception as error:  # the format may be a plug-in of the caller's
            if is_shortage(error):
                raise
            raise CannotReopenError from None
        for key in _COLOUR_KEYS:
            image.info.pop(key, None)
        image.info |= self.info
        if _signature(image) != self.signature:
            raise CannotReopenError
        return image


def is_lazy(image: Image.Image) -> bool:
    """Whether it has no pixels yet, so none that were edited, and its file can still be read."""
    if not isinstance(image, ImageFile.ImageFile) or not image.format:
        return False
    # Pillow has no public way to ask: `tile` is empty in an unloaded WebP, and not in a loaded GIF
    # after `seek`. If `_im` is ever renamed, every image counts as loaded, which only costs memory.
    if getattr(image, "_im", "unknown") is not None:
        return False
    file = getattr(image, "fp", None)
    if file is None or getattr(file, "closed", False):
        return False
    if image.format == "TIFF" and _has_new_orientation(image):
        return False
    position = file.tell()
    file.seek(0, os.SEEK_END)
    length = file.tell()
    file.seek(position)
    return length <= _MAX_FILE_BYTES


def file_bytes(image: Any) -> bytes:
    """The whole file of a lazy image, which is left as it was."""
    position = image.fp.tell()
    image.fp.seek(0)
    try:
        return image.fp.read()
    finally:
        image.fp.seek(position)


def _has_new_orientation(tiff: Any) -> bool:
    """Pillow rotates a TIFF as it loads it, so editing this tag may change its size."""
    tag = ExifTags.Base.Orientation
    return tiff.getexif().get(tag) != tiff.tag_v2.get(tag)


def _signature(image: Any) -> str:
    """All that decides what loading it gives, but for the file's bytes."""
    palette = image.palette.getdata() if image.palette else None
    kind = type(image)
    return repr((kind, image.size, image.mode, image.tile, image.decoderconfig, palette))
