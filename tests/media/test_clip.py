"""Decoding video and sound as people have them, and files that are damaged or ask for others."""

import io
import threading

import av
import numpy as np
import pytest
from PIL import Image

from jaxmm import RequestError
from jaxmm.media import video_decoder
from jaxmm.media.clip import has_video
from tests import clips
from tests.clips import chirps, numbered_frames, wav
from tests.isolation import faults
from tests.media.clip_support import frames_at, numbers_at, opened, samples_of
from tests.support import DECODERS, SHARED, needs_shared

GOP = {"g": "20", "bf": "3", "b_strategy": "0", "sc_threshold": "0"}
ENCODINGS = {
    "mp4": {"options": GOP},
    "open GOP": {"options": {**GOP, "x264-params": "open-gop=1"}},
    "fragmented": {"options": GOP, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc": {"codec": "libx265", "options": {"x265-params": "keyint=20:log-level=none"}},
    "webm": {"format": "webm", "codec": "libvpx-vp9", "options": {"g": "20"}},
    "live mkv": {"format": "matroska", "options": GOP, "muxing": {"live": "1"}},
    "ts": {"format": "mpegts", "options": GOP},
    "avi": {"format": "avi", "codec": "mpeg4"},
    "h264 in avi": {"format": "avi", "options": GOP},
    "gif": {"format": "gif", "codec": "gif", "pixels": "rgb8"},
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_it_gives_exactly_the_frames_asked_for(encoding):
    video = opened(clips.video(numbered_frames(130), 25, **ENCODINGS[encoding]))
    assert video.footage == (64, 32, 130, 25)
    for indices in ([0, 1, 2, 19, 20, 21, 77, 128, 129], [58, 59, 59, 118], list(range(130))):
        assert numbers_at(video, indices) == indices


def test_only_the_packets_from_the_nearest_key_frames_are_decoded():
    header = opened(clips.video(numbered_frames(400), options=GOP))._header
    assert header.timeline.packets_for(header.playback.ticks[[40, 200, 379]]).sum() <= 1 + 1 + 20


def test_a_variable_rate_is_sampled_by_time_from_a_clock_that_starts_late():
    # Frame 0 stays for 9 seconds, and 20 more share the tenth.
    times = [5000, *range(14_000, 15_000, 50)]
    video = opened(clips.video(numbered_frames(21), 20, format="matroska", times=times))
    assert video.footage[2:] == (200, 20)
    assert numbers_at(video, [0, 100, 179, 180, 185, 199]) == [0, 0, 0, 1, 6, 20]


@pytest.mark.parametrize("stated", [0, 7, 900])
def test_a_wrong_count_of_frames_in_the_header_changes_nothing(stated):
    data = bytearray(clips.video(numbered_frames(60), **ENCODINGS["avi"]))
    for mark, offset in ((b"avih", 24), (b"strh", 40)):
        at = data.index(mark) + offset
        assert int.from_bytes(data[at : at + 4], "little") == 60
        data[at : at + 4] = stated.to_bytes(4, "little")
    video = opened(data)
    assert video.footage[2:] == (60, 12)
    assert numbers_at(video, [30, 59]) == [30, 59]


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ([0, 1, 0, -1, 0], lambda frame: np.rot90(frame, -1)),  # a phone that is held upright
        ([0, -1, 0, 1, 0], np.rot90),
        ([-1, 0, 0, 0, -1], lambda frame: np.rot90(frame, 2)),
        ([-1, 0, 0, 0, 1], np.fliplr),
        ([1, 0, 0, 0, -1], np.flipud),
        ([0, 1, 0, 1, 0], lambda frame: frame.swapaxes(0, 1)),
    ],
)
def test_a_phones_rotation_and_mirroring_are_applied(matrix, shown):
    data = bytearray(clips.video(clips.moving_frames(3)))
    [stored] = frames_at(opened(data), [1])
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = (np.array(matrix) * 65536).astype(">i4").tobytes()
    np.testing.assert_array_equal(frames_at(opened(data), [1])[0], shown(stored))


def test_joined_recordings_whose_clock_starts_again_are_whole():
    frames = list(numbered_frames(100))
    halves = [clips.video(half, 25, **ENCODINGS["ts"]) for half in (frames[:50], frames[50:])]
    video = opened(b"".join(halves))
    assert video.footage[2:] == (100, 25)
    assert numbers_at(video, [0, 49, 50, 99]) == [0, 49, 50, 99]


def shared_files(kind):
    paths = sorted((SHARED / "media" / kind).iterdir())
    assert paths
    return paths


@needs_shared
def test_the_shared_videos_give_what_decoding_them_whole_does():
    for path in shared_files("video"):
        with av.open(str(path)) as container:
            whole = list(container.decode(video=0))
        video = opened(path)
        assert video.footage.frames == len(whole), path
        indices = [0, len(whole) // 3, len(whole) - 1]
        for index, frame in zip(indices, frames_at(video, indices), strict=True):
            upright = np.rot90(whole[index].to_ndarray(format="rgb24"), whole[index].rotation // 90)
            np.testing.assert_array_equal(frame, upright, path.name)


@needs_shared
@pytest.mark.parametrize("kind", ["video", "audio"])
@pytest.mark.parametrize("kept", [0, 0.002, 0.5, 0.85])
def test_a_shared_file_that_is_cut_or_empty_is_named(kind, kept):
    for path in shared_files(kind):
        data = path.read_bytes()[: int(kept * path.stat().st_size)]
        with pytest.raises(RequestError, match="cut short" if kept else "is empty"):
            opened(data) if kind == "video" else samples_of(data)


def test_channels_are_averaged_and_other_rates_are_resampled():
    left = chirps(1)
    stereo = np.stack([left, np.zeros_like(left)], axis=1)
    np.testing.assert_allclose(samples_of(wav(stereo)), left / 65536, atol=1e-7)

    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate) / 2

    resampled = samples_of(wav((32768 * tone(44_100)).astype(np.int16), 44_100))
    np.testing.assert_allclose(resampled[50:-50], tone(16_000)[50:-50], atol=1e-3)


def test_a_wav_that_was_written_to_a_pipe_has_no_length_and_is_whole():
    data = bytearray(wav(chirps(1)))
    data[4:8] = data[40:44] = b"\xff" * 4
    np.testing.assert_array_equal(samples_of(data), chirps(1) / 32768)


def test_a_sound_track_that_starts_late_begins_with_silence():
    data = clips.video(numbered_frames(24), format="matroska", sound=chirps(1), sound_start=0.5)
    expected = np.concatenate([np.zeros(8000), chirps(1) / 32768])
    np.testing.assert_array_equal(opened(data).sound().decode(clips.RATE), expected)


def test_a_file_without_the_stream_that_is_asked_for_says_so():
    with pytest.raises(RequestError, match="the file has no video"):
        opened(wav(chirps(1)))
    with pytest.raises(RequestError, match="the video has no sound"):
        opened(clips.video(numbered_frames(2))).sound()


def test_it_tells_whether_a_file_has_video():
    assert has_video(clips.video(numbered_frames(12), format="mpegts"), DECODERS)
    assert not has_video(wav(chirps(1)), DECODERS)


def test_a_playlist_opens_no_other_file(tmp_path):
    """Left to itself, FFmpeg follows it."""
    target = tmp_path / "clip.ts"
    target.write_bytes(clips.video(numbered_frames(12), format="mpegts"))
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile://{target}\n#EXT-X-ENDLIST\n"
    for name, text in (("list.m3u8", hls), ("list.mp4", "ffconcat version 1.0\nfile clip.ts\n")):
        playlist = tmp_path / name
        playlist.write_text(text)
        with av.open(str(playlist)) as unconfined:
            assert len(list(unconfined.decode(video=0))) == 12
        for source in (playlist, playlist.read_bytes()):
            with pytest.raises(RequestError, match="is not a file of type MP4"):
                opened(source)


def test_limits_refuse_from_the_header(monkeypatch):
    hours = clips.video(numbered_frames(2), format="matroska", times=[0, 5 * 3600 * 1000])
    with pytest.raises(RequestError, match=r"lasts 18,000 s; the limit is 14,400 s"):
        opened(hours)
    vast = io.BytesIO()
    Image.new("P", (8000, 5000)).save(vast, "GIF")
    with pytest.raises(RequestError, match="is 8000x5000; the limit is 35,651,584 pixels"):
        opened(vast.getvalue())
    monkeypatch.setattr("jaxmm.media.shared_file.MAX_BYTES", 1024)
    with pytest.raises(RequestError, match="over the limit of 1"):
        opened(bytes(1025))


def test_a_decoder_that_crashes_fails_that_file_alone(monkeypatch):
    data = clips.video(numbered_frames(4))
    with monkeypatch.context() as patched:
        patched.setattr(video_decoder, "decode_frames", faults.crash)
        with pytest.raises(RequestError, match="the video cannot be read: its decoder crashed"):
            frames_at(opened(data), [0])
    assert numbers_at(opened(data), [3]) == [3]


def test_an_abandoned_clip_is_not_decoded():
    ended = threading.Event()
    video = opened(clips.video(numbered_frames(4)), DECODERS.until(ended.is_set))
    ended.set()
    with pytest.raises(RequestError, match="abandoned"):
        frames_at(video, [0])
