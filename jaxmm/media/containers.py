"""How long a Matroska, AVI, WAV, AIFF or MP3 file says that it is.

FFmpeg reads such a file without an error when it is cut short, and does not pass on the stated
length. A duration cannot stand in for it: FFmpeg gives an estimate where it lacks or doubts one.
"""

from typing import IO, Literal

_MATROSKA = b"\x1a\x45\xdf\xa3"
# A program that writes to a pipe cannot know the length, and states a vast one.
_STREAMED_SOUND_BYTES = 10**9
_STREAMED_AVI_BYTES = 2 * 10**9
_FIRST_MP3_FRAME_BYTES = 64  # which hold the tag that counts the others
_XING_HAS_FRAMES_AND_BYTES = 3


def declared_bytes(file: IO[bytes]) -> int:
    """The least length that its own headers allow. 0 if they do not say."""
    start = _read(file, 0, 12)
    if start.startswith(_MATROSKA):
        return _matroska(file)
    if start.startswith((b"RIFF", b"FORM")):  # WAV and AVI; AIFF
        length = _number(start[4:8], "little" if start.startswith(b"RIFF") else "big")
        streamed = _STREAMED_AVI_BYTES if start.endswith(b"AVI ") else _STREAMED_SOUND_BYTES
        # 8 bytes precede what it counts, but some programs count those too.
        return length if length < streamed else 0
    return _mp3(file, start)


def _matroska(file: IO[bytes]) -> int:
    """Two elements, the header and the segment. Each has 4 bytes of name, then its length."""
    end = 0
    for _ in range(2):
        field = _read(file, end + 4, 8)
        width = 9 - _number(field[:1]).bit_length()  # the leading zeros count the further bytes
        all_ones = 2 ** (7 * width) - 1
        length = _number(field[:width]) & all_ones
        if length == all_ones:  # a live recording
            return 0
        end += 4 + width + length
    return end


def _mp3(file: IO[bytes], start: bytes) -> int:
    tags = 0
    if start.startswith(b"ID3"):  # its length has 7 bits a byte
        tags = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(start[6:10])))
    frame = _read(file, tags, _FIRST_MP3_FRAME_BYTES)
    at = max(frame.find(b"Xing"), frame.find(b"Info"))
    flags = _number(frame[at + 4 : at + 8])
    if at < 0 or frame[0] != 0xFF or ~flags & _XING_HAS_FRAMES_AND_BYTES:
        return 0
    # Encoders differ on whether tags count, so a tenth may be missing, as FFmpeg roughly allows.
    return _number(frame[at + 12 : at + 16]) * 9 // 10


def _read(file: IO[bytes], offset: int, count: int) -> bytes:
    file.seek(min(offset, 2**62))
    return file.read(count)


def _number(data: bytes, order: Literal["big", "little"] = "big") -> int:
    return int.from_bytes(data, order)
