"""In a clip decoder's process: gives the frames that are on screen at some times.

Decoding only what each frame needs is quick, but it trusts the file's key frames and every packet.
So a frame is given only when it is known to be the one that a plain decode gives. At the first
doubt, a more thorough pass goes on from that frame.
"""

import math
from bisect import insort
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from itertools import chain, groupby, islice
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxmm.errors import JaxmmError, RequestError
from jaxmm.media.clip_decoder import Damage, opened, packets_of
from jaxmm.media.frame_shape import Resizing, shown_size
from jaxmm.media.video_header import VideoHeader, video_stream
from jaxmm.media.wide_colour import srgb_of_frame


class FrameRequest(NamedTuple):
    header: VideoHeader
    ticks: np.ndarray  # ascending, and perhaps repeated
    resizing: Resizing


class _Pass(Enum):
    NEEDED = auto()  # only the packets that the wanted frames need
    NEARBY = auto()  # all packets around them, which finds the last good frame before a damaged one
    WHOLE = auto()  # all packets


class _DoubtError(JaxmmError):
    """This pass cannot tell which frame is on screen."""


class _Frame(NamedTuple):
    tick: int
    picture: Any  # PyAV's frame
    codec_stretch: float


def decode_frames(av: Any, length: int, request: FrameRequest) -> Iterator[bytes | Damage]:
    """The sRGB pixels at each tick, upright and resized, and last the damage that was met."""
    reader = _Reader(av, length, request)
    last_tick = None
    for frame in reader.wanted_frames():
        if frame.tick != last_tick:
            last_tick, pixels = frame.tick, _pixels(frame, request)
        yield pixels
    yield reader.damage()


class _Reader:
    def __init__(self, av: Any, length: int, request: FrameRequest) -> None:
        self._av = av
        self._intra = av.video.frame.PictureType.I
        self._length = length
        self._timeline = request.header.timeline
        self._wanted = deque(request.ticks.tolist())  # those that have not yet been given
        self._is_tried = np.zeros(len(self._timeline.ticks), bool)  # for each packet
        self._is_awaited = self._is_tried.copy()  # a thorough pass has had no frame from it yet
        self._reached_tick = 0  # up to which all frames have come that ever will
        self._unusable = request.header.before_first_key
        self._damaged = set(request.header.damaged)

    def wanted_frames(self) -> Iterator[_Frame]:
        for kind in _Pass:
            with suppress(_DoubtError):
                yield from self._on_screen(kind)
                return
        raise RequestError("the video is damaged: its first frame cannot be decoded")

    def damage(self) -> Damage:
        """It refuses a video that is mostly unreadable."""
        if Damage(self._count_lost(), int(self._is_tried.sum())).is_most:
            for _ in self._frames(_Pass.WHOLE):  # the samples may have been unlucky
                pass
        damage = Damage(self._unusable + self._count_lost(), self._unusable + len(self._is_tried))
        damage.check("video")
        return damage

    def _count_lost(self) -> int:
        """The damaged packets, and those that a decoder then dropped without a word."""
        if not self._damaged:
            return 0
        timeline = self._timeline
        is_lost = self._is_awaited & timeline.is_shown & (timeline.ticks <= self._reached_tick)
        # A lone packet with no frame may be an interlaced frame's second field.
        is_lost &= np.roll(is_lost, 1)
        is_lost[list(self._damaged)] = True
        return int(is_lost.sum())

    def _on_screen(self, kind: _Pass) -> Iterator[_Frame]:
        wanted = self._wanted
        previous = None
        for frame in self._frames(kind):
            if isinstance(frame, int):  # a run of packets has ended at this tick
                yield from self._held(previous, frame + 1, kind)
                previous = None
            else:
                yield from self._held(previous, frame.tick, kind)
                while wanted and wanted[0] == frame.tick:
                    wanted.popleft()
                    yield frame
                previous = frame
            if not wanted:
                return
        raise _DoubtError

    def _held(self, previous: _Frame | None, until_tick: int, kind: _Pass) -> Iterator[_Frame]:
        """For wanted frames that did not come, the last good one stays on screen."""
        while self._wanted and self._wanted[0] < until_tick:
            if previous is None or kind is _Pass.NEEDED:
                raise _DoubtError
            self._wanted.popleft()
            yield previous

    def _frames(self, kind: _Pass) -> Iterator[_Frame | int]:
        """The frames of each run of packets in the order shown, and then the run's last tick.

        It seeks by passing over the other packets. A container's own index would spare reading
        them, but in some formats it lands after the frame that was asked for.
        """
        timeline = self._timeline
        if kind is _Pass.WHOLE:
            needed = np.ones(len(timeline.ticks), bool)
        else:
            needed = timeline.packets_for(np.array(self._wanted), margin=kind is _Pass.NEARBY)
        with opened(self._av, self._length, "video") as container:
            stream = video_stream(self._av, container, careful=kind is not _Pass.NEEDED)
            codec = stream.codec_context
            usable = islice(packets_of(container, stream), self._unusable, None)
            packets = zip(needed, enumerate(usable), strict=False)
            for is_needed, group in groupby(packets, itemgetter(0)):
                run = map(itemgetter(1), group)
                if is_needed:
                    yield from self._frames_of_run(codec, run, kind)
                else:
                    self._pass_over(codec, run, kind)

    def _frames_of_run(
        self, codec: Any, run: Iterator[tuple[int, Any]], kind: _Pass
    ) -> Iterator[_Frame | int]:
        timeline = self._timeline
        wanted = set(self._wanted)
        # Only H.264 says reliably which frames no other needs.
        may_skip = kind is _Pass.NEEDED and codec.name == "h264" and timeline.tells_order
        start, first_packet = next(run)
        is_whole = start == 0  # whether the decoder has had all that the next frames refer to
        place = -1  # of the last frame, in the order shown
        last_tick = int(timeline.ticks[start])
        # After damage, a decoder may let a frame out too early.
        early: list[_Frame] = []
        patience = 0 if kind is _Pass.NEEDED else codec.reorder_depth
        for number, packet in chain([(start, first_packet)], run, [(None, None)]):
            if number is not None:
                tick = int(timeline.ticks[number])
                last_tick = max(last_tick, tick)
                if may_skip:
                    codec.skip_frame = "DEFAULT" if tick in wanted else "NONREF"
            for picture in self._decode(codec, number, packet, kind):
                own = picture.pts
                if own is None:
                    continue
                self._is_awaited[own] = False
                # With intra-refresh, a "key frame" only begins to repaint the picture.
                is_whole = is_whole or (own == start and picture.pict_type == self._intra)
                if not is_whole:
                    raise _DoubtError
                if timeline.tells_order:
                    place = own
                else:
                    # Counting falls behind when a frame is lost. But none is shown much earlier
                    # than it is stored, and a key frame never is.
                    earliest = own if timeline.is_key[own] else own - codec.reorder_depth
                    place = min(max(place + 1, earliest), len(timeline.ticks) - 1)
                stretch = float(codec.sample_aspect_ratio or 1)
                frame = _Frame(int(timeline.ticks[place]), picture, stretch)
                insort(early, frame, key=attrgetter("tick"))
                if len(early) > patience:
                    self._reached_tick = early[0].tick
                    yield early.pop(0)
        yield from early
        codec.flush_buffers()
        self._reached_tick = last_tick
        yield last_tick

    def _pass_over(self, codec: Any, run: Iterator[tuple[int, Any]], kind: _Pass) -> None:
        """Where an MP4's encoding changes, one packet tells the decoder for all that follow."""
        for number, packet in run:
            if packet.has_sidedata("new_extradata"):
                self._decode(codec, number, packet, kind)
                self._decode(codec, None, None, kind)
                codec.flush_buffers()

    def _decode(self, codec: Any, number: int | None, packet: Any, kind: _Pass) -> list[Any]:
        """Each frame's `pts` is the number of its packet. With no packet, those still to come."""
        if number is not None:
            packet.pts = number
            self._is_tried[number] = True
            self._is_awaited[number] = kind is not _Pass.NEEDED
        try:
            pictures = codec.decode(packet)
        except MemoryError:
            raise
        except self._av.FFmpegError:
            if kind is _Pass.NEEDED:
                raise _DoubtError from None
            if number is not None:
                self._damaged.add(number)
            return []
        # AV1's decoder takes a packet of zeros for padding, and reports nothing.
        if number is not None and not pictures and not any(memoryview(packet)):
            self._damaged.add(number)
        return pictures


def _pixels(frame: _Frame, request: FrameRequest) -> bytes:
    header, _, resizing = request
    enough_pixels = 2 * math.prod(resizing.sizes[-1])
    image = Image.fromarray(srgb_of_frame(frame.picture, enough_pixels))
    if header.upright is not None:
        image = image.transpose(header.upright)
    has_changed = frame.codec_stretch != header.codec_stretch  # as between a broadcast's programmes
    stretch = frame.codec_stretch if has_changed else header.stretch
    shown = shown_size(frame.picture, stretch, header.upright)
    return resizing.apply(image, shown, header.size).tobytes()
