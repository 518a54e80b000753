"""Finds what PDFium has left out of a page. It draws what it can, and reports nothing."""

import re
import zlib
from collections import defaultdict
from typing import Any

from jaxmm.errors import RequestError

_LAST_LATIN = 0x24F  # up to here, PDFium has fonts of its own
_MOST_MISSING = 0.1  # of a font's letters; a few fail to be looked up, though they are drawn
_JPEG_SCAN = b"\xff\xda"
_JPEG_END = b"\xff\xd9"
_JPEG_DAMAGE = re.compile("premature end of data|bad (Huffman|arithmetic) code|instead of RST")
_JPEG_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd")
_MOST_LEFT_OVER = 64  # some writers leave a few bytes
_ZEROED_BLOCK = bytes(256)
_INFLATED_AT_ONCE = 2**16
_ZLIB_HEADER_BYTES = 2
_FLUSHED = b"\0\0\xff\xff"


def check_page(pdfium: Any, page: Any) -> None:
    for image in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]):
        if _is_damaged(pdfium, image):
            raise RequestError("an image on the page is damaged, so the page cannot be drawn")
    font = _missing_font(pdfium, page)
    if font is not None:
        raise RequestError(
            f"the page's text is in the font {font!r:.60}, which the PDF does not embed, and no "
            "installed font has its letters. Embed the font, or install Noto's: the package "
            "fonts-noto-cjk for Chinese, Japanese and Korean, and fonts-noto-core for the rest"
        )


def fails_to_inflate(data: bytes) -> bool:
    """Some writers leave out the checksum, write it as zeros, or only flush the last block."""
    if not data.strip():
        return False
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    checksum = zlib.adler32(b"")
    try:
        for start in range(_ZLIB_HEADER_BYTES, len(data), _INFLATED_AT_ONCE):
            inflated = inflater.decompress(data[start : start + _INFLATED_AT_ONCE])
            checksum = zlib.adler32(inflated, checksum)
    except zlib.error:
        return True
    if not inflater.eof:
        return not data.rstrip(b"\r\n").endswith(_FLUSHED)
    stated = inflater.unused_data[:4]
    return len(stated) == 4 and int.from_bytes(stated) not in (0, checksum)


def _is_damaged(pdfium: Any, image: Any) -> bool:
    if 0 in image.get_px_size():
        return False
    try:
        image.get_bitmap().close()
    except pdfium.PdfiumError:
        return True
    filters = image.get_filters()
    if filters[-1:] == ["DCTDecode"]:
        return _is_damaged_jpeg(bytes(image.get_data(decode_simple=True)))
    return filters[:1] == ["FlateDecode"] and fails_to_inflate(bytes(image.get_data()))


def _is_damaged_jpeg(data: bytes) -> bool:
    """libjpeg only warns of damage among the pixels, and PDFium and Pillow drop its warnings."""
    import simplejpeg

    body = data.rstrip(b"\r\n ").removesuffix(_JPEG_END)
    try:
        simplejpeg.decode_jpeg(body + _JPEG_END, min_height=1, min_width=1, strict=True)
    except ValueError as warning:
        last_scan = body.rpartition(_JPEG_SCAN)[2].partition(_JPEG_END)[0].rstrip(b"\0")
        if _ZEROED_BLOCK in last_scan and "Corrupt JPEG data" in str(warning):
            return True
        if left_over := _JPEG_LEFT_OVER.search(str(warning)):
            is_padding = not body[-int(left_over[1]) :].strip(b"\0\xff")
            return int(left_over[1]) > _MOST_LEFT_OVER and not is_padding
        return bool(_JPEG_DAMAGE.search(str(warning)))
    return False


def _missing_font(pdfium: Any, page: Any) -> str | None:
    """The name of a font whose visible letters have no shapes."""
    raw = pdfium.raw
    text = page.get_textpage()
    has_shape: dict[str, dict[int, bool]] = defaultdict(dict)  # by font, then by letter
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text, index)
        if not _LAST_LATIN < code < 0x110000 or not chr(code).isalpha():
            continue
        run = text.get_textobj(index)
        if (
            run is None
            or raw.FPDFTextObj_GetTextRenderMode(run) == raw.FPDF_TEXTRENDERMODE_INVISIBLE
        ):
            continue  # a scan's recognised text is invisible
        font = run.get_font()
        if not font.is_embedded:
            letters = has_shape[font.get_base_name()]
            if code not in letters:
                letters[code] = bool(raw.FPDFFont_GetGlyphPath(font, code, 1))
    for name, letters in has_shape.items():
        if list(letters.values()).count(False) > _MOST_MISSING * len(letters):
            return name
    return None
