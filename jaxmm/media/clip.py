"""Videos and recordings that have been measured, and are decoded only once they are admitted."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxmm.errors import RequestError
from jaxmm.media import clip_decoder
from jaxmm.media.clip_decoder import MAX_SECONDS, FrameRequest, SoundHeader, VideoHeader
from jaxmm.media.decoders import Decoders
from jaxmm.media.picture import MAX_ASPECT_RATIO, Picture
from jaxmm.media.shared_file import Answers, SharedFile

_decoders = Decoders(clip_decoder.set_up)


class Footage(NamedTuple):
    """All that decides how a video is sampled."""

    width: int
    height: int
    frames: int
    fps: float | None  # None for a list of frames, which the request has sampled already


class Resizing(NamedTuple):
    sizes: Sequence[tuple[int, int]]  # each (width, height) in turn
    resample: Image.Resampling


type TakeFrames[T] = Callable[[Iterator[np.ndarray]], T]  # each is uint8[height, width, 3]


def clip_file(source: Any, kind: str) -> SharedFile:
    return SharedFile(source, kind, _decoders)


def has_video(source: Any) -> bool:
    """Whether a file has a video stream. A cover picture is none. Raises `RequestError`."""
    return clip_file(source, "video").run(clip_decoder.has_video, take=next)


class Sound:
    """A recording, or a video's sound track."""

    def __init__(self, file: SharedFile, start_seconds: float | None = None) -> None:
        """`start_seconds` is where its video starts, on the file's clock."""
        self._file = file
        header: SoundHeader = file.run(clip_decoder.read_sound_header, file.noun, take=next)
        self._seconds = header.seconds
        self._delay_seconds = 0 if start_seconds is None else header.start_seconds - start_seconds
        if abs(self._delay_seconds) > MAX_SECONDS:
            raise RequestError("the video is damaged: its sound starts hours from its frames")

    def length(self, rate: int) -> int:
        """In samples."""
        return max(0, round(self._delay_seconds * rate) + math.ceil(self._seconds * rate))

    def decode(self, rate: int) -> np.ndarray:
        """float32[length], in one channel. Silence makes up for a track that starts late."""

        def take(answers: Answers) -> np.ndarray:
            samples = np.zeros(self.length(rate), np.float32)
            start = round(self._delay_seconds * rate)
            while (data := next(answers)) is not None:
                stretch = np.frombuffer(data, np.float32)
                place = samples[max(0, start) : max(0, start + len(stretch))]
                place[:] = stretch[max(0, -start) :][: len(place)]
                start += len(stretch)
            return samples

        samples = self._file.run(clip_decoder.decode_sound, self._file.noun, rate, take=take)
        if not np.isfinite(samples).all():
            raise RequestError("the sound is damaged: some of its samples are not numbers")
        return samples

    def discard(self) -> None:
        self._file.discard()


class Video:
    def __init__(self, file: SharedFile) -> None:
        self._file = file
        self._header: VideoHeader = file.run(clip_decoder.read_video_header, take=next)
        self._sound: Sound | None = None
        width, height = self._header.size
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise RequestError(f"the video is {width}x{height}, which is too thin")
        self.footage = Footage(width, height, self._header.timeline.frames, self._header.fps)

    def decode[T](self, indices: np.ndarray, resizing: Resizing, take: TakeFrames[T]) -> T:
        """Gives `take` the frames as they come, so that only one is ever held at its full size."""
        header = self._header
        ticks = header.timeline.ticks_of(indices)
        packets = header.timeline.packets_for(ticks)
        width, height = resizing.sizes[-1]
        pixels = int(packets.sum()) * math.prod(header.size)
        pixels += len(ticks) * sum(map(math.prod, resizing.sizes))

        def take_frames(answers: Answers) -> T:
            return take(
                np.frombuffer(next(answers), np.uint8).reshape(height, width, 3) for _ in ticks
            )

        request = FrameRequest(header, ticks, packets, *resizing)
        # The process then ends, which gives back its memory.
        return self._file.run(
            clip_decoder.decode_frames, request, take=take_frames, pixels=pixels, reuse=False
        )

    def sound(self) -> Sound:
        if self._sound is None:
            self._sound = Sound(self._file, self._header.start_seconds)
        return self._sound

    def discard(self) -> None:
        self._file.discard()


class FrameList:
    """A video that is given as images. All take the size of the first."""

    def __init__(self, sources: Sequence[Any]) -> None:
        self.pictures = []
        for number, source in enumerate(sources):
            try:
                self.pictures.append(Picture(source))
            except RequestError as error:
                raise RequestError(f"frame {number}: {error}") from error.__cause__
        self.footage = Footage(*self.pictures[0].size, len(self.pictures), None)

    def decode[T](self, indices: np.ndarray, resizing: Resizing, take: TakeFrames[T]) -> T:
        def frame(index: int) -> np.ndarray:
            image = self.pictures[index].decode()
            for size in resizing.sizes:
                image = image.resize(size, resizing.resample)
            return np.asarray(image)

        return take(map(frame, indices))

    def sound(self) -> Sound:
        raise RequestError("a list of frames has no sound")

    def discard(self) -> None:
        for picture in self.pictures:
            picture.discard()
