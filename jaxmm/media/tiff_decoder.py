"""Reads the pages of a TIFF, in a document decoder's process."""

import io
import mmap
from typing import Any, NamedTuple

from PIL import ExifTags, Image, TiffImagePlugin

from jaxmm.errors import RequestError
from jaxmm.media.document_decoder import READ_BYTES, check_count
from jaxmm.media.image_decoder import decoding, square_size
from jaxmm.media.rgb import to_rgb
from jaxmm.media.shared_file import ParentsFile
from jaxmm.media.strips import Strips, strips_of

_THUMBNAIL_OR_MASK = 0b101
_OLD_THUMBNAIL = 2
_TAG = ExifTags.Base
# The tags that say where a page's data lie, each with the tag of their lengths.
_DATA_TAGS = {
    _TAG.StripOffsets: _TAG.StripByteCounts,
    _TAG.TileOffsets: _TAG.TileByteCounts,
    _TAG.JpegIFOffset: _TAG.JpegIFByteCount,
}
_TABLE_TAGS = _TAG.JpegQTables, _TAG.JpegDCTables, _TAG.JpegACTables
_TABLE_BYTES = 512


class Directory(NamedTuple):
    """One page."""

    offset: int  # in the file
    size: tuple[int, int]  # upright, and in square pixels


def read_pages(_: object, length: int) -> list[Directory]:
    with decoding():
        tiff: Any = Image.open(io.BufferedReader(ParentsFile(length), READ_BYTES), formats=["TIFF"])
        pages = [Directory(tiff.tag_v2.offset, square_size(tiff))]
        try:
            while tiff.tag_v2.next:
                tiff.seek(tiff.tell() + 1)
                check_count(tiff.tell() + 1)
                if _is_page(tiff.tag_v2):
                    pages.append(Directory(tiff.tag_v2.offset, square_size(tiff)))
        except (EOFError, OSError, SyntaxError, TypeError, KeyError):
            raise RequestError(
                f"the TIFF is damaged or cut short after page {len(pages)}"
            ) from None
        return pages


def _is_page(tags: Any) -> bool:
    is_thumbnail = tags.get(_TAG.SubfileType) == _OLD_THUMBNAIL
    return not is_thumbnail and not tags.get(_TAG.NewSubfileType, 0) & _THUMBNAIL_OR_MASK


def decode_page(_: object, length: int, page: Directory) -> Strips:
    with decoding():
        image = to_rgb(Image.open(_page_alone(length, page.offset), formats=["TIFF"]))
        if image.size != page.size:
            image = image.resize(page.size)
        return strips_of(image)


class _SparseCopy(mmap.mmap):
    """It takes memory only where it is written."""

    def getvalue(self) -> Any:
        """Pillow gives this to libtiff. Without it, Pillow would read every byte."""
        return self


class _CopiedAsRead(ParentsFile):
    def __init__(self, copy: _SparseCopy) -> None:
        super().__init__(len(copy))
        self._copy = copy

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer)
        self._copy[start : start + count] = buffer[:count]
        return count


def _page_alone(length: int, offset: int) -> Any:
    """A file in which this page is the first, and the others' bytes are zeros.

    Otherwise Pillow would walk all the pages before it, and hand the whole file to libtiff.
    """
    copy = _SparseCopy(-1, length)
    file = io.BufferedReader(_CopiedAsRead(copy), READ_BYTES)
    header = file.read(16)
    pointer_bytes = 8 if b"+" in header[2:4] else 4  # in a BigTIFF, and in any other
    tags = TiffImagePlugin.ImageFileDirectory_v2(header[: 2 * pointer_bytes])
    file.seek(offset)
    tags.load(file)
    for starts, lengths in _DATA_TAGS.items():
        sizes = _values(tags, lengths)
        for index, start in enumerate(_values(tags, starts)):
            file.seek(start)
            file.read(min(sizes[index], length) if index < len(sizes) else -1)
    for tag in _TABLE_TAGS:
        for start in _values(tags, tag):
            file.seek(start)
            file.read(_TABLE_BYTES)
    order: Any = "little" if tags.prefix == b"II" else "big"
    copy[pointer_bytes : 2 * pointer_bytes] = offset.to_bytes(pointer_bytes, order)
    return copy


def _values(tags: Any, tag: int) -> tuple[int, ...]:
    value = tags.get(tag, ())
    return value if isinstance(value, tuple) else (value,)
