"""In a clip decoder's process: finds a video's shape, and when each of its frames is shown."""

import math
from array import array
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxmm.errors import RequestError
from jaxmm.media.clip_decoder import (
    MAX_FRAME_PIXELS,
    MAX_SECONDS,
    Damage,
    check_seconds,
    clock_may_jump,
    opened,
    packets_of,
    video_streams,
)
from jaxmm.media.frame_shape import shown_size, upright_of
from jaxmm.media.timeline import Join, Playback, Timeline, joined, playback, recording_starts

_MAX_PACKETS = 120 * MAX_SECONDS
_THREADS = 4
_USUAL_FPS = 25  # for a file with neither times nor a rate
_JUMP_SECONDS = 60  # where the clock may jump, a longer gap is taken for a join
_WITHOUT_SHOWN_TIMES = ("avi", "asf")  # which store only when a packet is decoded


class VideoHeader(NamedTuple):
    size: tuple[int, int]  # as it is shown: upright, and in square pixels
    upright: Image.Transpose | None  # what turns or mirrors a stored frame
    stretch: float  # a pixel's width over its height
    codec_stretch: float  # the same by the codec, whom the container may overrule
    start_seconds: float  # on the file's clock
    joins: list[Join]
    timeline: Timeline
    playback: Playback
    before_first_key: int  # packets that cannot be decoded, which the timeline leaves out
    damaged: frozenset[int]  # the numbers of the packets that are already known to be


def read_video_header(av: Any, length: int) -> VideoHeader:
    """It reads every packet, since the count of frames in a header may be absent or wrong."""
    with opened(av, length, "video") as container:
        stream = video_stream(av, container, careful=True)
        codec = stream.codec_context
        by_decoding = container.format.name in _WITHOUT_SHOWN_TIMES
        ticks, durations, positions = array("q"), array("q"), array("q")
        is_key, is_shown = array("b"), array("b")
        has_clock = True
        damaged = set()
        first = None
        before_first_key = 0
        for packet in packets_of(container, stream):
            number = len(ticks)
            if number == 0 and not packet.is_keyframe:
                before_first_key += 1
                continue
            if number == _MAX_PACKETS:
                raise RequestError(f"the video is over the limit of {_MAX_PACKETS:,} frames")
            tick = packet.dts if by_decoding else packet.pts
            has_clock = has_clock and tick is not None
            ticks.append(tick or 0)
            durations.append(packet.duration or 0)
            positions.append(packet.pos or 0)
            is_key.append(packet.is_keyframe)
            is_shown.append(not packet.is_discard)
            if packet.is_corrupt:
                damaged.add(number)
            if first is None:
                packet.pts = number
                try:
                    first = next(iter(codec.decode(packet)), None)
                except av.FFmpegError:
                    damaged.add(number)
        first = first or next(iter(codec.decode(None)), None)
        if first is None or not any(is_shown):
            raise RequestError("the video has no frame that can be decoded")

        tick_seconds = float(stream.time_base)
        stated_fps = float(stream.average_rate or stream.guessed_rate or _USUAL_FPS)
        keys = np.array(is_key, bool)
        if has_clock:
            frame_ticks = durations[0] or max(1, round(1 / stated_fps / tick_seconds))
            most_gap = _JUMP_SECONDS if clock_may_jump(container) else math.inf
            starts = recording_starts(np.array(ticks), keys, most_gap / tick_seconds)
            recordings = np.split(np.array(ticks), starts)
            at_joins = [positions[number] for number in starts]
            times, joins = joined(recordings, at_joins, frame_ticks, tick_seconds)
        else:
            times, joins = np.arange(len(ticks)), []
        # Times that only ever rise say nothing of frames that are stored out of order.
        tells_order = has_clock and not (codec.has_b_frames and (np.diff(times) >= 0).all())
        # Time starts at the first frame that can be decoded, as it does in a player.
        shown = np.array(is_shown, bool) & (times >= times[first.pts or 0])
        if damaged:
            damaged.update(range(first.pts or 0))
        Damage(before_first_key + len(damaged), before_first_key + len(ticks)).check("video")
        timeline = Timeline(times, keys, shown, tells_order)
        shown_ticks = timeline.shown_ticks
        if has_clock:
            last_ticks = durations[np.flatnonzero(times == shown_ticks[-1])[-1]]
            check_seconds("video", (int(np.ptp(shown_ticks)) + last_ticks) * tick_seconds)
            played = playback(shown_ticks, last_ticks, tick_seconds, stated_fps)
            start_seconds = int(shown_ticks[0]) * tick_seconds
        else:
            check_seconds("video", len(shown_ticks) / stated_fps)
            played = Playback(shown_ticks, stated_fps)
            start_seconds = (stream.start_time or 0) * tick_seconds + shown_ticks[0] / stated_fps

        upright = upright_of(first)
        stretch = float(stream.sample_aspect_ratio or 1)
        return VideoHeader(
            shown_size(first, stretch, upright),
            upright,
            stretch,
            float(codec.sample_aspect_ratio or 1),
            float(start_seconds),
            joins,
            timeline,
            played,
            before_first_key,
            frozenset(damaged),
        )


def video_stream(av: Any, container: Any, *, careful: bool) -> Any:
    """The first one, with its decoder open.

    A decoder that works on several frames at once is quicker, but it reports an error late and may
    lose good frames with it. A `careful` one does not.
    """
    streams = video_streams(av, container)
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
    if careful and codec.name == "libdav1d":  # which has threads of its own
        codec.options["max_frame_delay"] = "1"
    codec.thread_type = "SLICE" if careful else "AUTO"
    codec.thread_count = _THREADS
    codec.open()
    return streams[0]
