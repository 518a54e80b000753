"""Videos and recordings that have been measured, and are decoded only once they are admitted."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmm.errors import RequestError
from jaxmm.isolation.turns import pause
from jaxmm.media import clip_decoder, sound_decoder, video_decoder
from jaxmm.media.clip_decoder import MAX_SECONDS, Damage
from jaxmm.media.decoders import Decoders
from jaxmm.media.frame_shape import Resizing
from jaxmm.media.parts import Opened
from jaxmm.media.picture import MAX_ASPECT_RATIO, Picture
from jaxmm.media.shared_file import Answers, SharedFile
from jaxmm.media.sound_decoder import SoundHeader
from jaxmm.media.timeline import Join
from jaxmm.media.video_header import VideoHeader, read_video_header

# Roughly what a decoder gets through in a second.
_BYTES_A_SECOND = 2**27
_PIXELS_A_SECOND = 6 * 10**8
_SOUND_SECONDS_A_SECOND = 360

logger = logging.getLogger("jaxmm")


class Footage(NamedTuple):
    """All that decides how a video is sampled."""

    width: int
    height: int
    frames: int  # an uneven video counts as if it were played at an even rate
    fps: float | None  # None for a list of frames, which the request has sampled already


type TakeFrames[T] = Callable[[Iterator[np.ndarray]], T]  # each is uint8[height, width, 3]


def clip_file(source: bytes | Path, noun: str, decoders: Decoders) -> SharedFile:
    return SharedFile(source, noun, decoders, clip_decoder.set_up)


def has_video(source: bytes | Path, decoders: Decoders) -> bool:
    """Whether a file has a video stream. A cover picture is none. Raises `RequestError`."""
    return clip_file(source, "video", decoders).run(clip_decoder.has_video)


class NoSoundError(RequestError):
    pass


class Sound(Opened):
    """A recording, or a video's sound track."""

    def __init__(
        self, file: SharedFile, start_seconds: float | None = None, joins: Sequence[Join] = ()
    ) -> None:
        """`start_seconds` and `joins` are its video's, on the file's clock."""
        self._file = file
        self._start_seconds = start_seconds
        self._joins = joins
        reading = file.length / _BYTES_A_SECOND
        seconds: float | None = file.run(
            sound_decoder.stated_seconds, file.noun, work_seconds=reading
        )
        if seconds is None:
            raise NoSoundError(f"the {'file' if start_seconds is None else 'video'} has no sound")
        self.stated_seconds = seconds  # by its packets, which is quick to find but not exact
        self._work_seconds = reading + seconds / _SOUND_SECONDS_A_SECOND

    def length(self, rate: int) -> int:
        """In samples. The first call decodes the sound to count them."""
        return max(0, round(self._delay_seconds * rate) + math.ceil(self._header.seconds * rate))

    def decode(self, rate: int) -> np.ndarray:
        """float32[length], in one channel. Silence makes up for a late start, and for gaps."""
        samples = np.zeros(self.length(rate), np.float32)
        delay = round(self._delay_seconds * rate)

        def take(answers: Answers) -> None:
            while (stretch := next(answers)) is not None:
                start = delay + stretch.start
                place = samples[max(0, start) : max(0, start + len(stretch.samples))]
                place[:] = stretch.samples[max(0, -start) :][: len(place)]

        file, decode = self._file, sound_decoder.decode_sound
        file.run(decode, file.noun, self._joins, rate, take=take, work_seconds=self._work_seconds)
        if not np.isfinite(samples).all():
            raise RequestError("the sound is damaged: some of its samples are not numbers")
        _log(self._header.damage, "sound", "Silence takes their place")
        return samples

    @cached_property
    def _header(self) -> SoundHeader:
        file, read = self._file, sound_decoder.read_sound_header
        return file.run(read, file.noun, self._joins, work_seconds=self._work_seconds)

    @property
    def _delay_seconds(self) -> float:
        if self._start_seconds is None:
            return 0
        delay = self._header.start_seconds - self._start_seconds
        if abs(delay) > MAX_SECONDS:
            raise RequestError("the video is damaged: its sound starts hours from its frames")
        return delay


class Video(Opened):
    def __init__(self, file: SharedFile) -> None:
        self._file = file
        reading = file.length / _BYTES_A_SECOND
        self._header: VideoHeader = file.run(read_video_header, work_seconds=reading)
        width, height = self._header.size
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise RequestError(f"the video is {width}x{height}, which is too thin")
        playback = self._header.playback
        self.footage = Footage(width, height, len(playback.ticks), playback.fps)

    def decode[T](self, indices: np.ndarray, resizing: Resizing, take: TakeFrames[T]) -> T:
        """Gives `take` the frames as they come, so that only one is ever held at its full size."""
        header = self._header
        ticks = header.playback.ticks[indices]
        width, height = resizing.sizes[-1]
        # At worst, every packet must be decoded.
        pixels = len(header.timeline.ticks) * math.prod(header.size)
        pixels += len(ticks) * sum(map(math.prod, resizing.sizes))

        def take_frames(answers: Answers) -> T:
            taken = take(
                np.frombuffer(next(answers), np.uint8).reshape(height, width, 3) for _ in ticks
            )
            _log(next(answers), "video", "The last good frame stays on screen")
            return taken

        return self._file.run(
            video_decoder.decode_frames,
            video_decoder.FrameRequest(header, ticks, resizing),
            take=take_frames,
            pixels=pixels,
            reuse=False,  # the process then ends, which gives back its memory
            work_seconds=self._file.length / _BYTES_A_SECOND + pixels / _PIXELS_A_SECOND,
        )

    def sound(self) -> Sound:
        return Sound(self._file, self._header.start_seconds, self._header.joins)


class FrameList(Opened):
    """A video that is given as images. All are fitted into the shape of the first."""

    def __init__(self, sources: Sequence[object], decoders: Decoders) -> None:
        self._pictures = []
        for number, source in enumerate(sources):
            pause()
            try:
                self._pictures.append(Picture(source, decoders))
            except RequestError as error:
                raise RequestError(f"frame {number}: {error}") from error.__cause__
        self.footage = Footage(*self._pictures[0].size, len(self._pictures), None)
        self.pixels = sum(picture.pixels for picture in self._pictures)

    def decode[T](self, indices: np.ndarray, resizing: Resizing, take: TakeFrames[T]) -> T:
        def frame(index: int) -> np.ndarray:
            pause()
            image = self._pictures[index].decode()
            return np.asarray(resizing.apply(image, image.size, self._pictures[0].size))

        return take(map(frame, indices))

    def sound(self) -> Sound:
        raise NoSoundError("a list of frames has no sound")


def _log(damage: Damage, noun: str, remedy: str) -> None:
    if damage.damaged:
        logger.warning(
            f"Skipped {damage.damaged:,} damaged packet(s) of the {damage.packets:,} in a "
            f"request's {noun}. {remedy}."
        )
