"""Seeded clips of numbered frames and timed beeps: each is seen or heard at its own time."""

import io
import itertools
from bisect import bisect_right
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.clips import RATE, beep_starts, beeps, numbered_frames
from tests.media.clip_support import numbers_at, opened

# A container, its codecs for video and for sound, and whether it can hold any times.
KINDS = [
    ("mp4", "libx264", "aac", True),
    ("mp4", "libx265", "libopus", True),
    ("mov", "mpeg4", "pcm_s16le", False),
    ("matroska", "libx264", "flac", True),
    ("matroska", "mjpeg", "pcm_s16le", True),
    ("webm", "libvpx-vp9", "libopus", True),
    ("webm", "libvpx", "libopus", True),
    ("mpegts", "libx264", "aac", True),
    ("mpegts", "mpeg2video", "mp2", False),
    ("flv", "libx264", "aac", True),
    ("avi", "libx264", "pcm_s16le", False),
    ("avi", "mpeg4", "pcm_s16le", False),
]
SOUND_RATE = 48_000
# Some containers do not record a sound encoder's delay, or a frame's decoding ahead of its time.
BEEP_SLACK_SECONDS = 0.03


def key_frame_options(codec, random):
    keys = random.choice([1, 5, 16, 250])
    b_frames = random.choice([0, 3]) if keys > 1 else 0
    style = random.choice(["open-gop=0", "open-gop=1", "intra-refresh=1"]) if keys > 1 else ""
    if codec == "libx264":
        return {"x264-params": f"keyint={keys}:bframes={b_frames}:b-adapt=0:scenecut=0:{style}"}
    if codec == "libx265":
        quiet = "log-level=none:pools=none:frame-threads=1"
        return {"x265-params": f"{quiet}:keyint={keys}:bframes={b_frames}:b-adapt=0:{style}"}
    if codec.startswith("libvpx"):
        return {"g": str(keys), "deadline": "realtime"}
    return {} if codec == "mjpeg" else {"g": str(keys), "bf": str(b_frames)}


def encode(kind, options, milliseconds, sound, gap=(0, 0), clock=0):
    """The packets of sound that start within `gap` are left out. It starts at `clock` seconds."""
    format, video_codec, sound_codec, has_times = kind
    data = io.BytesIO()
    with av.open(
        data, "w", format, container_options={"output_ts_offset": str(clock)}
    ) as container:
        video = container.add_stream(video_codec, 25, options, width=64, height=32)
        video.codec_context.pix_fmt = "yuvj420p" if video_codec == "mjpeg" else "yuv420p"
        if has_times:
            video.codec_context.time_base = video.time_base = Fraction(1, 1000)
        track = container.add_stream(sound_codec, SOUND_RATE, layout="mono")
        packets = []
        for time, array in zip(milliseconds, numbered_frames(len(milliseconds)), strict=True):
            frame = av.VideoFrame.from_ndarray(array, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            packets += video.encode(frame)
        packets += video.encode(None)
        heard = []
        for start in range(0, len(sound), 4800):
            frame = av.AudioFrame.from_ndarray(sound[None, start : start + 4800], "flt", "mono")
            frame.pts, frame.sample_rate = start, SOUND_RATE
            heard += track.encode(frame)
        heard += track.encode(None)
        packets += [each for each in heard if not gap[0] <= each.pts * each.time_base < gap[1]]
        container.mux(sorted(packets, key=lambda each: each.dts * each.time_base))
    return data.getvalue()


def check(kind, seed):
    random = np.random.default_rng([seed, KINDS.index(kind)])
    is_even = not kind[3] or seed % 2 == 0
    count = int(random.integers(50, 90))
    steps = [40] * count if is_even else random.choice([17, 33, 40, 71, 900], count).tolist()
    milliseconds = [0, *itertools.accumulate(steps[1:])]
    has_gap = kind[0] != "avi" and kind[0] != "mov" and random.random() < 0.6
    gap = (1, 1 + random.choice([0.3, 13])) if has_gap else (1, 1)
    starts = [random.uniform(0.2, 0.7), gap[1] + random.uniform(0.4, 0.8)]
    sound = beeps(gap[1] + 1.2, starts, SOUND_RATE)
    video = opened(encode(kind, key_frame_options(kind[1], random), milliseconds, sound, gap))

    _, _, frames, fps = video.footage
    if is_even:
        assert (frames, fps) == (count, 25)
    assert milliseconds[-1] < 1000 * frames / fps <= milliseconds[-1] + 1000
    for size in (3, 40):
        indices = np.sort(random.integers(0, frames, size))
        # The container rounds times to a millisecond.
        on_screen = [bisect_right(milliseconds, 1000 * at / fps + 0.5) - 1 for at in indices]
        assert numbers_at(video, indices) == on_screen
    heard = beep_starts(video.sound().decode(RATE))
    assert heard == pytest.approx(starts, abs=BEEP_SLACK_SECONDS)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(kind[:3]))
@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.matrix)], ids=["few", "many"]
)
def test_every_frame_and_every_beep_is_at_its_time(kind, seeds):
    for seed in seeds:
        check(kind, seed)


@pytest.mark.parametrize("clocks", [(0, 0, 0), (0, 1, 2), (0, 3000, 20_000), (3000, 0, 0)], ids=str)
@pytest.mark.parametrize("sound_seconds", [1, 2, 3])
def test_joined_videos_are_in_a_row_and_each_keeps_its_sound(clocks, sound_seconds):
    kind = ("mpegts", "libx264", "mp2", True)
    options = {"x264-params": "keyint=250:scenecut=0"}
    sound = beeps(sound_seconds, [0.5], SOUND_RATE)
    pieces = [encode(kind, options, range(0, 2000, 40), sound, clock=clock) for clock in clocks]
    video = opened(b"".join(pieces))
    assert video.footage[2:] == (150, pytest.approx(25))
    assert numbers_at(video, range(150)) == list(range(50)) * 3
    heard = beep_starts(video.sound().decode(RATE))
    assert heard == pytest.approx([0.5, 2.5, 4.5], abs=BEEP_SLACK_SECONDS)
