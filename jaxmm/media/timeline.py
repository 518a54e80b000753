"""When a video's frames are shown, and which packets must be decoded to reach some of them."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# In a video at an even rate, a frame may be this far from its place, and at most half a frame.
_JITTER_SECONDS = 0.025
_LAST_FRAME_SLACK_SECONDS = 0.1  # writers are careless about how long the last frame lasts
_LAST_FRAME_SECONDS = 1  # for which an uneven video's last frame stays, if the others last as long
_ROUNDING_SECONDS = 0.0005  # many files store their times in whole milliseconds
_UNEVEN_FPS = (10, 60)  # the bounds of the even rate at which an uneven video is played


class Timeline(NamedTuple):
    """Of a video's packets, in the order in which they are stored. Each holds one frame."""

    ticks: np.ndarray  # int64: when it is shown
    is_key: np.ndarray  # bool: the file says that decoding can start here
    is_shown: np.ndarray  # bool: false for those that only serve to decode others
    # If not, the ticks are those of the frames in the order in which they leave the decoder.
    tells_order: bool

    @property
    def shown_ticks(self) -> np.ndarray:
        return np.unique(self.ticks[self.is_shown])

    def packets_for(self, wanted_ticks: np.ndarray, *, margin: bool = False) -> np.ndarray:
        """A mask of the packets from the key frame before each wanted frame, up to that frame.

        With `margin`, from one key frame earlier, and up to the next.
        """
        if not self.tells_order:
            return np.ones(len(self.ticks), bool)
        by_tick = np.argsort(self.ticks, kind="stable")
        keys = by_tick[self.is_key[by_tick]]
        lasts = by_tick[np.searchsorted(self.ticks[by_tick], wanted_ticks)]
        # By the time shown, since a frame stored after a key frame may need the one before that.
        key_numbers = np.searchsorted(self.ticks[keys], wanted_ticks, side="right") - 1
        if margin:
            key_numbers -= 1
            bounds = np.append(np.flatnonzero(self.is_key), len(self.ticks))
            lasts = bounds[np.searchsorted(bounds, lasts, side="right")] - 1
        needed = np.zeros(len(self.ticks), bool)
        for number, last in zip(key_numbers, lasts, strict=True):
            first = keys[number] if number >= 0 and keys[number] <= last else 0
            needed[first : last + 1] = True
        return needed


class Playback(NamedTuple):
    """A video as the models' samplers need it: frames at an even rate."""

    ticks: np.ndarray  # of the stored frame that is on screen at each
    fps: float


class Join(NamedTuple):
    """Between two recordings in one file. Its times are seconds on the file's clock."""

    end: float  # of the earlier one's frames
    start: float  # of the later one's
    position: int  # of the later one's first frame, in bytes


def recording_starts(ticks: np.ndarray, is_key: np.ndarray, most_gap_ticks: float) -> np.ndarray:
    """The numbers of the packets at which a joined recording begins, with its own clock.

    Each is a key frame that is due before an earlier frame, or too long after the last.
    """
    keys = np.flatnonzero(is_key)
    gaps = ticks[keys[1:]] - np.maximum.reduceat(ticks, keys)[:-1]
    return keys[1:][(gaps < 0) | (gaps > most_gap_ticks) | (np.diff(ticks[keys]) == 0)]


def joined(
    recordings: list[np.ndarray], positions: list[int], frame_ticks: int, tick: float
) -> tuple[np.ndarray, list[Join]]:
    """Puts their ticks in a row. `positions` are the joins'. `tick` is in seconds."""
    in_a_row = recordings[:1]
    joins = []
    for (earlier, later), position in zip(pairwise(recordings), positions, strict=True):
        end, start = int(earlier.max()) + frame_ticks, int(later.min())
        joins.append(Join(end * tick, start * tick, position))
        in_a_row.append(later - start + in_a_row[-1].max() + frame_ticks)
    return np.concatenate(in_a_row), joins


def playback(shown: np.ndarray, last_ticks: int, tick: float, stated_fps: float | None) -> Playback:
    """`last_ticks` is how long the last frame lasts, or 0. `tick` is in seconds.

    A video at an even rate keeps its own frames. In any other, a frame repeats while it is on
    screen.
    """
    count = len(shown)
    times = (shown - shown[0]) * tick
    if count == 1:
        return Playback(shown, 1 / (last_ticks * tick) if last_ticks else stated_fps or 25)
    period = times[-1] / (count - 1)
    last_seconds = last_ticks * tick or period
    jitter = np.abs(times - period * np.arange(count)).max()
    is_even = jitter <= min(period / 2, _JITTER_SECONDS)
    if is_even and abs(last_seconds - period) <= _LAST_FRAME_SLACK_SECONDS:
        # The stated rate is the more exact where it holds, as ticks may be whole milliseconds.
        if stated_fps and abs(period * stated_fps - 1) * count < 0.5:
            return Playback(shown, stated_fps)
        return Playback(shown, float(1 / period))

    gaps = np.diff(times)
    least, most = _UNEVEN_FPS
    fps = round(min(max(1 / gaps.min(), least), max(most, 1 / period)))
    # A player leaves the last frame on screen, however briefly the file says that it lasts.
    last_seconds = max(last_ticks * tick, min(np.median(gaps), _LAST_FRAME_SECONDS))
    firsts = np.ceil((times - _ROUNDING_SECONDS) * fps)
    frames = max(int(firsts[-1]) + 1, math.floor((times[-1] + last_seconds) * fps + 0.5))
    return Playback(shown[np.searchsorted(firsts, np.arange(frames), side="right") - 1], fps)
