"""Removes a PNG's metadata before Pillow sees it.

Pillow has no option to skip chunks. It inflates every text chunk and colour profile, and refuses a
good picture if one is large or damaged. Its switches for that are global to the process, and
LOAD_TRUNCATED_IMAGES would also let cut-off pixels pass. It finds an orientation behind the pixels
only by decoding them. So the chunks are walked here.
"""

import zlib
from collections.abc import Iterator

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt", b"eXIf")
_ORIENTATION_KEYWORDS = (b"Raw profile type exif", b"XML:com.adobe.xmp")  # of text chunks
_MAX_TEXT_BYTES = 2**19

# The fields of a chunk.
_LENGTH = slice(0, 4)  # of its content
_KIND = slice(4, 8)
_CONTENT = slice(8, -4)
_CHECKSUM = slice(-4, None)  # of its kind and its content
_FRAME_BYTES = 12  # all but its content


def trimmed(data: bytes) -> bytes:
    """The same picture. Its profile and orientation stay, and precede the pixels."""
    kept: list[memoryview] = []
    needed: dict[bytes, memoryview] = {}  # the first chunk of each kind or keyword
    for chunk in _chunks(data):
        kind = bytes(chunk[_KIND])
        if kind not in _METADATA:
            kept.append(chunk)
            continue
        content = bytes(chunk[_CONTENT])
        if zlib.crc32(content, zlib.crc32(kind)) != int.from_bytes(chunk[_CHECKSUM]):
            continue
        keyword, _, text = content.partition(b"\0")
        if kind == b"eXIf" or (kind == b"iCCP" and _is_short(kind, text)):
            needed.setdefault(kind, chunk)
        elif keyword in _ORIENTATION_KEYWORDS and _is_short(kind, text):
            needed.setdefault(keyword, chunk)
    header = kept[:1]
    return b"".join([SIGNATURE, *header, *needed.values(), *kept[1:]])


def coding(data: bytes) -> bytes:
    """The numbers of its primaries and its transfer function, if it has a cICP chunk."""
    for chunk in _chunks(data):
        if chunk[_KIND] == b"cICP":
            return bytes(chunk[_CONTENT][:2])
        if chunk[_KIND] == b"IDAT":
            break
    return b""


def _chunks(data: bytes) -> Iterator[memoryview]:
    """The chunks up to the end mark. The last may be cut short."""
    rest = memoryview(data)[len(SIGNATURE) :]
    while rest:
        size = _FRAME_BYTES + int.from_bytes(rest[_LENGTH])
        yield rest[:size]
        if rest[_KIND] == b"IEND":
            return
        rest = rest[size:]


def _is_short(kind: bytes, text: bytes) -> bool:
    """Whether a text or a profile is readable and within the limit. `text` follows its keyword."""
    try:
        if kind in (b"zTXt", b"iCCP"):  # a byte for the method, which is 0, comes first
            if text[0]:
                return False
            text = _inflate(text[1:])
        elif kind == b"iTXt" and text[0]:  # a flag for compression and the method come first
            _language, _translated_keyword, compressed = text[2:].split(b"\0", 2)
            text = _inflate(compressed)
    except (IndexError, ValueError, zlib.error):
        return False
    return len(text) < _MAX_TEXT_BYTES


def _inflate(compressed: bytes) -> bytes:
    return zlib.decompressobj().decompress(compressed, _MAX_TEXT_BYTES)
