"""In a clip decoder's process: measures and decodes sound, with each stretch at its own time."""

from collections import deque
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from jaxmm.errors import RequestError
from jaxmm.media.clip_decoder import Damage, check_seconds, opened, packets_of
from jaxmm.media.timeline import Join

_SAMPLES_AT_ONCE = 2**16
_JITTER_SECONDS = 0.05  # by which a file's clock may differ from the count of its samples
_WITHOUT_CLOCK = ("mp3", "aac")  # FFmpeg makes up their times, as if the first rate held throughout
_CUT_SECONDS = 0.01  # that a FLAC file may lack of its stated length


class SoundHeader(NamedTuple):
    seconds: Fraction  # from the first sample to the last, with any gaps
    start_seconds: float  # on the file's clock
    damage: Damage


class Stretch(NamedTuple):
    start: int  # in samples from the first
    samples: np.ndarray  # float32


class _Placed(NamedTuple):
    frame: Any  # PyAV's
    # Neighbours that are equal in these are resampled together.
    run: tuple[Fraction, int, str, str]  # the run's start in seconds, the rate, format and layout


def stated_seconds(av: Any, length: int, noun: str) -> float | None:
    """About how long the sound is, by its packets, without decoding. None if there is no sound."""
    with opened(av, length, noun) as container:
        if not container.streams.audio:
            return None
        stream = container.streams.audio[0]
        has_packets = False
        ticks = 0
        for packet in packets_of(container, stream):
            has_packets = True
            ticks += 0 if packet.is_discard else packet.duration or 0
        seconds = float(ticks * stream.time_base)
        check_seconds(noun, seconds)
        return seconds if has_packets else None


def read_sound_header(av: Any, length: int, noun: str, joins: Sequence[Join]) -> SoundHeader:
    """It decodes it all, since only the decoder knows the exact count of samples."""
    with opened(av, length, noun) as container:
        track = _Track(av, container, joins)
        for _ in track.frames():
            check_seconds(noun, float(track.seconds))
        damage = Damage(track.damaged, track.packets)
        damage.check("sound")
        if container.format.name == "flac" and container.duration:
            stated = container.duration / av.time_base
            if track.seconds < stated - _CUT_SECONDS:
                found = float(track.seconds)
                raise RequestError(f"the {noun} is cut short: it has {found:.2f} s of {stated:.2f}")
        return SoundHeader(track.seconds, track.start_seconds, damage)


def decode_sound(
    av: Any, length: int, noun: str, joins: Sequence[Join], rate: int
) -> Iterator[Stretch | None]:
    """Stretches with the channels averaged, and then None. Between them there may be gaps."""
    with opened(av, length, noun) as container:
        track = _Track(av, container, joins)
        for (seconds, *_), run in groupby(track.frames(), attrgetter("run")):
            start = round(seconds * rate)
            for frame in _resampled(av, run, rate):
                channels = [np.frombuffer(each, np.float32, frame.samples) for each in frame.planes]
                yield Stretch(start, np.mean(channels, axis=0))
                start += frame.samples
    yield None


def _resampled(av: Any, run: Iterator[_Placed], rate: int) -> Iterator[Any]:
    resampler = av.AudioResampler("fltp", rate=rate, frame_size=_SAMPLES_AT_ONCE)
    for frame, _ in run:
        frame.pts = None  # it has been placed already
        yield from resampler.resample(frame)
    yield from resampler.resample(None)


def _rounded(seconds: float) -> Fraction:
    """To a microsecond."""
    return Fraction(round(seconds * 10**6), 10**6)


class _Track:
    """A file's first audio stream. Its attributes describe what has been read so far."""

    def __init__(self, av: Any, container: Any, joins: Sequence[Join]) -> None:
        """`joins` are those of the file's video, which the sound follows."""
        self._av = av
        self._container = container
        self._joins = deque(joins)  # those still to come
        self._position = 0  # in bytes
        self.seconds = Fraction(0)
        self.start_seconds = 0.0
        self.packets = 0
        self.damaged = 0

    def frames(self) -> Iterator[_Placed]:
        has_clock = self._container.format.name not in _WITHOUT_CLOCK
        origin = 0.0  # the file's time at our 0
        last_time = None
        run = None
        for frame, lost_seconds in self._decoded():
            start = self.seconds + lost_seconds
            if has_clock and frame.time is not None:
                if run is None:
                    start = Fraction(0)
                    self.start_seconds = frame.time
                restarts = last_time is not None and frame.time < last_time - _JITTER_SECONDS
                if last_time is None:
                    origin = frame.time - start
                elif (jump := self._pass_join(frame.time, restarts)) is not None:
                    origin += jump
                    start = _rounded(frame.time - origin)  # or small errors would add up
                elif restarts:  # with no video to follow, joined recordings are heard in a row
                    origin = frame.time - start
                last_time = frame.time
                if abs(frame.time - origin - start) > _JITTER_SECONDS:
                    start = _rounded(frame.time - origin)
            form = frame.sample_rate, frame.format.name, frame.layout.name
            if run is None or start != self.seconds or form != run[1:]:
                run = (start, *form)
            self.seconds = start + Fraction(frame.samples, frame.sample_rate)
            yield _Placed(frame, run)

    def _pass_join(self, time: float, restarts: bool) -> float | None:
        """By how much the video's clock jumps, if sound at `time` is the first after a join."""
        if not self._joins:
            return None
        end, start, position = self._joins[0]
        is_nearer_start = abs(time - start) < abs(time - end)
        if start > end:
            has_passed = is_nearer_start
        else:  # a sound that ended early may run on with no jump of its own
            has_passed = restarts or (is_nearer_start and self._position > position)
        if not has_passed:
            return None
        self._joins.popleft()
        return start - end

    def _decoded(self) -> Iterator[tuple[Any, Fraction]]:
        """Each frame, and the seconds of damaged packets just before it."""
        stream = self._container.streams.audio[0]
        codec = stream.codec_context
        if codec is None:
            raise RequestError("the sound's codec is not one that FFmpeg decodes")
        lost_seconds = Fraction(0)
        for packet in packets_of(self._container, stream):
            self.packets += 1
            self._position = packet.pos or self._position
            try:
                frames = codec.decode(packet)
            except MemoryError:
                raise
            except self._av.FFmpegError:
                if bytes(packet).lstrip(b"\0").startswith((b"ID3", b"TAG", b"APETAG")):
                    continue  # an MP3's tags may lie among its frames
                self.damaged += 1
                lost_seconds += Fraction((packet.duration or 0) * stream.time_base)
                continue
            for frame in frames:
                yield frame, lost_seconds
                lost_seconds = Fraction(0)
        for frame in codec.decode(None):
            frame.pts = None
            yield frame, Fraction(0)
