"""What runs in a clip decoder's process: all that reads the bytes of a video or an audio file."""

import io
import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxmm.errors import JaxmmError, RequestError
from jaxmm.media.containers import declared_bytes
from jaxmm.media.shared_file import ParentsFile
from jaxmm.media.timeline import Timeline

MAX_SECONDS = 4 * 3600
MAX_FRAME_PIXELS = 8192 * 4352
_MAX_PACKETS = 120 * MAX_SECONDS
_READ_BYTES = 2**18
_THREADS = 4
_LEAST_STRETCH = 0.02  # of a pixel's width; less only makes up for a rounded size
_SAMPLES_AT_ONCE = 2**16
_FORMATS = "MP4, MOV, WebM, MKV, AVI, MPEG, FLV, WMV, GIF, Ogg, WAV, MP3, AAC, FLAC or AIFF"
# No playlist or script is among these formats, and with no protocol nothing else can be opened.
_CONFINED = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,ogg,wav,w64,mp3,aac,flac,aiff",
    "protocol_whitelist": "none",
}
# By the signs of a display matrix's upper left entries, row by row.
_UPRIGHT = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_SWAPPING_SIDES = [way for signs, way in _UPRIGHT.items() if signs[0] == 0]


class VideoHeader(NamedTuple):
    size: tuple[int, int]  # as it is shown: upright, and in square pixels
    upright: Image.Transpose | None  # what turns or mirrors a stored frame
    fps: float  # on average
    start_seconds: float  # on the file's clock
    timeline: Timeline


class FrameRequest(NamedTuple):
    header: VideoHeader
    ticks: np.ndarray  # ascending, and perhaps repeated
    packets: np.ndarray  # a mask of those to decode
    sizes: Sequence[tuple[int, int]]  # to which each frame is resized in turn
    resample: Image.Resampling


class SoundHeader(NamedTuple):
    seconds: Fraction
    start_seconds: float


def set_up() -> Any:
    """PyAV, or None if it is not installed."""
    try:
        return import_module("av")
    except ModuleNotFoundError:
        return None


def has_video(av: Any, length: int) -> bool:
    with _opened(av, length, "file") as container:
        return bool(_video_streams(av, container))


def read_video_header(av: Any, length: int) -> VideoHeader:
    """It reads every packet, since the count of frames in a header may be absent or wrong."""
    with _opened(av, length, "video") as container:
        stream = _video_stream(av, container)
        ticks = array("q")
        is_key = array("b")
        is_shown = array("b")
        has_clock = True
        end = -math.inf
        first = None
        for packet in _packets(container, stream):
            has_clock = has_clock and packet.pts is not None
            ticks.append(packet.pts or 0)
            is_key.append(packet.is_keyframe)
            is_shown.append(not packet.is_discard)
            if not packet.is_discard:
                end = max(end, ticks[-1] + (packet.duration or 0))
            first = first or next(iter(stream.decode(packet)), None)
            if len(ticks) > _MAX_PACKETS:
                raise RequestError(f"the video is over the limit of {_MAX_PACKETS:,} frames")
        first = first or next(iter(stream.decode(None)), None)
        if first is None or not any(is_shown):
            raise RequestError("the video has no frame that can be decoded")

        masks = np.array(is_key, bool), np.array(is_shown, bool)
        # Recordings that were joined may each start the clock again.
        if has_clock and (np.diff(np.array(ticks)[masks[0]]) > 0).all():
            timeline = _with_last_frame(Timeline(np.array(ticks), *masks, int(end), True))
        else:
            timeline = Timeline(np.arange(len(ticks)), *masks, len(ticks), False)
        fps, start_seconds = _clock(stream, timeline)
        _check_seconds("video", timeline.frames / fps)
        upright = _upright(first)
        stretch = stream.sample_aspect_ratio or 1
        if abs(stretch - 1) < _LEAST_STRETCH:
            stretch = 1
        size = max(1, round(first.width * stretch)), first.height
        shown_size = size[::-1] if upright in _SWAPPING_SIDES else size
        return VideoHeader(shown_size, upright, fps, start_seconds, timeline)


def decode_frames(av: Any, length: int, request: FrameRequest) -> Iterator[bytes]:
    """The RGB pixels of the frame at each tick, upright and resized."""
    with _opened(av, length, "video") as container:
        stream = _video_stream(av, container)
        wanted = request.ticks.tolist()[::-1]
        frame = None
        for number, frame in enumerate(_decode_some(container, stream, request)):
            tick = frame.pts if request.header.timeline.has_clock else number
            if tick is not None and tick >= wanted[-1]:
                pixels = _scaled(frame, request)
                while wanted and tick >= wanted[-1]:
                    wanted.pop()
                    yield pixels
            if not wanted:
                return
        if frame is None:
            raise RequestError("the video has no frame that can be decoded")
        for _ in wanted:  # the last packets may hold no picture of their own
            yield _scaled(frame, request)


def read_sound_header(av: Any, length: int, noun: str) -> SoundHeader:
    """It decodes it all, since the length in a header is often an estimate."""
    with _opened(av, length, noun) as container:
        seconds = Fraction(0)
        start_seconds = None
        for frame in _sound_frames(av, container, noun):
            if start_seconds is None:
                start_seconds = frame.time or 0.0
            seconds += Fraction(frame.samples, frame.sample_rate)
            _check_seconds(noun, float(seconds))
        return SoundHeader(seconds, start_seconds or 0.0)


def decode_sound(av: Any, length: int, noun: str, rate: int) -> Iterator[bytes | None]:
    """Stretches of float32 samples, with the channels averaged, and then None."""
    with _opened(av, length, noun) as container:
        resampler = av.AudioResampler("fltp", rate=rate, frame_size=_SAMPLES_AT_ONCE)
        for frame in _sound_frames(av, container, noun):
            frame.pts = None  # or a gap in the clock would be an error
            yield from map(_mono, resampler.resample(frame))
        yield from map(_mono, resampler.resample(None))
    yield None


@contextmanager
def _opened(av: Any, length: int, noun: str) -> Iterator[Any]:
    """The container. Whatever FFmpeg raises becomes the request's error."""
    if av is None:
        raise RequestError(f"{noun} needs the package av, which is not installed")
    file = io.BufferedReader(ParentsFile(length), _READ_BYTES)
    declared = declared_bytes(file)
    if declared > length:
        raise RequestError(f"the {noun} is cut short: it has {length:,} bytes of {declared:,}")
    file.seek(0)
    try:
        container = av.open(file, "r", container_options=_CONFINED)
    except av.FFmpegError:
        raise RequestError(
            f"the {noun} is damaged or cut short, or is not a file of type {_FORMATS}"
        ) from None
    try:
        with container:
            _check_seconds(noun, (container.duration or 0) / av.time_base)
            yield container
    except (JaxmmError, MemoryError):
        raise
    except Exception as error:  # damaged files make decoders raise nearly anything
        cause = getattr(error, "strerror", None) or error
        raise RequestError(f"the {noun} is damaged or cut short ({cause})") from None


def _check_seconds(noun: str, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise RequestError(f"the {noun} lasts {seconds:,.0f} s; the limit is {MAX_SECONDS:,} s")


def _video_streams(av: Any, container: Any) -> list[Any]:
    cover = av.stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if not stream.disposition & cover]


def _video_stream(av: Any, container: Any) -> Any:
    """The first that is not a cover picture, with its decoder open."""
    streams = _video_streams(av, container)
    if not streams:
        raise RequestError("the file has no video")
    codec = streams[0].codec_context
    if codec is None:
        raise RequestError("the video's codec is not one that FFmpeg decodes")
    if codec.width * codec.height > MAX_FRAME_PIXELS:
        raise RequestError(
            f"the video is {codec.width}x{codec.height}; the limit is {MAX_FRAME_PIXELS:,} pixels"
        )
    codec.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # later frames may be larger
    codec.thread_type = "AUTO"
    codec.thread_count = _THREADS
    codec.open()
    return streams[0]


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    """From the first key frame, before which a recording of a broadcast cannot be decoded."""
    has_begun = False
    for packet in container.demux(stream):
        has_begun = has_begun or packet.is_keyframe
        if has_begun and packet.size:
            yield packet


def _upright(frame: Any) -> Image.Transpose | None:
    """To the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    nearest = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return _UPRIGHT.get(tuple(np.sign(nearest).tolist()))


def _with_last_frame(timeline: Timeline) -> Timeline:
    """Where the file gives the last frame no duration, it lasts as long as the others."""
    shown = timeline.ticks[timeline.is_shown]
    if timeline.end > shown.max():
        return timeline
    usual = np.ptp(shown) // max(1, len(shown) - 1)
    return timeline._replace(end=int(shown.max() + max(1, usual)))


def _clock(stream: Any, timeline: Timeline) -> tuple[float, float]:
    """The frames a second, and the time of the first."""
    stated = stream.average_rate or stream.guessed_rate
    if not timeline.has_clock:
        return float(stated or 25), 0.0
    start = int(timeline.ticks[timeline.is_shown].min())
    seconds = (timeline.end - start) * stream.time_base
    # The stated rate is the more exact where it holds, as ticks may be whole milliseconds.
    holds = stated and abs(seconds * stated - timeline.frames) < 0.5
    return float(stated if holds else timeline.frames / seconds), float(start * stream.time_base)


def _decode_some(container: Any, stream: Any, request: FrameRequest) -> Iterator[Any]:
    """The frames of the needed packets.

    It seeks by passing over the others. A container's own index would spare reading them, but in
    some formats it lands after the frame that was asked for.
    """
    codec = stream.codec_context
    wanted = set(request.ticks.tolist())
    # Only H.264 says reliably which frames no other needs.
    may_skip = codec.name == "h264" and request.header.timeline.has_clock
    is_decoding = False
    for is_needed, packet in zip(request.packets, _packets(container, stream), strict=False):
        if is_needed:
            if may_skip:
                codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from codec.decode(packet)
        elif is_decoding:
            yield from codec.decode(None)
            codec.flush_buffers()
        is_decoding = is_needed
    yield from codec.decode(None)


def _scaled(frame: Any, request: FrameRequest) -> bytes:
    image = Image.fromarray(frame.to_ndarray(format="rgb24"))
    if request.header.upright is not None:
        image = image.transpose(request.header.upright)
    for size in request.sizes:
        image = image.resize(size, request.resample)
    return image.tobytes()


def _sound_frames(av: Any, container: Any, noun: str) -> Iterator[Any]:
    if not container.streams.audio:
        raise RequestError(f"the {noun if noun == 'video' else 'file'} has no sound")
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # An MP3's tags may lie among its frames, and reach the decoder as a packet.
            if container.format.name != "mp3":
                raise


def _mono(frame: Any) -> bytes:
    channels = [np.frombuffer(plane, np.float32, frame.samples) for plane in frame.planes]
    return np.mean(channels, axis=0).tobytes()
