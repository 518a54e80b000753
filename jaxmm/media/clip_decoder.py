"""How a clip decoder's process opens a video or an audio file, and reads its packets."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

from jaxmm.errors import JaxmmError, RequestError
from jaxmm.media.containers import declared_bytes
from jaxmm.media.shared_file import ParentsFile, offer_pause

MAX_SECONDS = 4 * 3600
MAX_FRAME_PIXELS = 8192 * 4352
_READ_BYTES = 2**18
_FORMATS = "MP4, MOV, WebM, MKV, AVI, MPEG, TS, FLV, WMV, GIF, Ogg, WAV, MP3, AAC, FLAC or AIFF"
# No playlist or script is among these formats, and with no protocol nothing else can be opened.
_CONFINED = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,ogg,wav,w64,mp3,aac,flac,aiff",
    "protocol_whitelist": "none",
}


class Damage(NamedTuple):
    """Of the packets that were given to a decoder."""

    damaged: int
    packets: int

    @property
    def is_most(self) -> bool:
        return 2 * self.damaged > self.packets

    def check(self, noun: str) -> None:
        if self.is_most:
            raise RequestError(
                f"the {noun} is damaged: {self.damaged:,} of its {self.packets:,} packets "
                "cannot be decoded"
            )


def set_up() -> Any:
    """PyAV, or None if it is not installed."""
    try:
        return import_module("av")
    except ModuleNotFoundError:
        return None


def has_video(av: Any, length: int) -> bool:
    with opened(av, length, "file") as container:
        return bool(video_streams(av, container))


@contextmanager
def opened(av: Any, length: int, noun: str) -> Iterator[Any]:
    """The container. Whatever FFmpeg raises becomes the request's error."""
    if av is None:
        raise RequestError(f"{noun} needs the package av, which is not installed")
    file = io.BufferedReader(ParentsFile(length), _READ_BYTES)
    _check_length(noun, length, declared_bytes(file))
    file.seek(0)
    try:
        container = av.open(file, "r", container_options=_CONFINED)
    except av.FFmpegError:
        raise RequestError(
            f"the {noun} is damaged or cut short, or is not a file of type {_FORMATS}"
        ) from None
    try:
        with container:
            if not clock_may_jump(container):
                check_seconds(noun, (container.duration or 0) / av.time_base)
            _check_length(noun, length, _indexed_bytes(container))
            yield container
            # A fragmented MP4's index grows as it is read.
            _check_length(noun, length, _indexed_bytes(container))
    except (JaxmmError, MemoryError):
        raise
    except Exception as error:  # damaged files make decoders raise nearly anything
        cause = getattr(error, "strerror", None) or error
        raise RequestError(f"the {noun} is damaged or cut short ({cause})") from None


def clock_may_jump(container: Any) -> bool:
    """Files in a broadcast's formats can be joined byte for byte, each with its own clock."""
    return container.format.name in ("mpegts", "mpeg")


def video_streams(av: Any, container: Any) -> list[Any]:
    """Without cover pictures."""
    cover = av.stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if not stream.disposition & cover]


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    """Those that hold data. Between them, other requests may have their turn."""
    for packet in container.demux(stream):
        offer_pause()
        if packet.size:
            yield packet


def check_seconds(noun: str, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise RequestError(f"the {noun} lasts {seconds:,.0f} s; the limit is {MAX_SECONDS:,} s")


def _indexed_bytes(container: Any) -> int:
    """Where the last packet ends, by an MP4's index."""
    if "mp4" not in container.format.name:
        return 0
    lasts = [each.index_entries[-1] for each in container.streams if len(each.index_entries)]
    return max((entry.pos + entry.size for entry in lasts), default=0)


def _check_length(noun: str, length: int, declared: int) -> None:
    if declared > length:
        raise RequestError(f"the {noun} is cut short: it has {length:,} bytes of {declared:,}")
