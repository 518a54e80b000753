"""A sampled frame is the one that a player shows: its moment, its colours and its shape."""

import io

import av
import numpy as np
import pytest
from PIL import Image

from jaxmm import RequestError
from jaxmm.media.clip import FrameList
from tests import clips
from tests.clips import moving_frames, numbered_frames, zeroed
from tests.media.clip_support import frames_at, numbers_at, opened, played
from tests.support import DECODERS

B_FRAMES = {"g": "12", "bf": "3", "b_strategy": "0", "sc_threshold": "0"}
REFRESH = {"intra-refresh": "1", "tune": "zerolatency", "g": "30"}
X265 = "log-level=none:pools=none:frame-threads=1"
DAMAGEABLE = {
    "h264": {"options": B_FRAMES},
    "hevc": {"codec": "libx265", "options": {"x265-params": f"{X265}:keyint=12"}},
    "vp9": {"format": "webm", "codec": "libvpx-vp9", "options": {"g": "12"}},
    "av1": {"codec": "libsvtav1", "options": {"g": "12", "svtav1-params": "lp=1"}},
    "mjpeg": {"format": "mov", "codec": "mjpeg", "pixels": "yuvj420p"},
}
COLOURS = np.array(
    [[0, 0, 0], [50, 50, 50], [128, 128, 128], [220, 30, 30], [30, 180, 60], [40, 60, 200]]
)
# From ITU-R BT.2087 and BT.2020.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
LUMA = np.array([0.2627, 0.678, 0.0593])


@pytest.mark.parametrize(
    "encoding",
    [
        {"options": REFRESH},
        {"options": REFRESH, "format": "mpegts"},
        {"codec": "libx265", "options": {"x265-params": f"{X265}:intra-refresh=1:keyint=30"}},
        {"options": B_FRAMES, "format": "avi"},
        {"options": {**B_FRAMES, "x264-params": "open-gop=1"}, "format": "avi"},
        {"options": B_FRAMES, "format": "asf"},
        {"options": B_FRAMES, "format": "vob"},
        {"options": {"bf": "2"}, "format": "avi", "codec": "mpeg4"},
    ],
    ids=str,
)
def test_intra_refresh_and_reordered_frames_are_those_of_a_plain_decode(encoding):
    data = clips.video(moving_frames(120, 160, 96), 30, **encoding)
    whole = [pixels for _, pixels in played(data)]
    video = opened(data)
    assert video.footage[2:] == (120, pytest.approx(30, abs=0.01))  # ASF states 29.997
    for indices in (range(0, 120, 15), [61, 62, 119]):
        np.testing.assert_array_equal(frames_at(video, indices), [whole[at] for at in indices])


def test_a_capture_that_joins_a_stream_midway_starts_at_its_first_whole_picture():
    data = clips.video(moving_frames(150, 160, 96), 30, format="mpegts", options=REFRESH)
    data = data[len(data) // 188 // 4 * 188 :]
    whole = [pixels for _, pixels in played(data)]
    video = opened(data)
    assert video.footage.frames == len(whole) < 120
    np.testing.assert_array_equal(frames_at(video, [0, 40]), [whole[0], whole[40]])


@pytest.mark.parametrize("encoding", DAMAGEABLE)
@pytest.mark.parametrize("packet", [12, 18, 21, 47])
def test_a_damaged_packet_leaves_the_last_good_frame_on_screen(encoding, packet, caplog):
    data = zeroed(clips.video(moving_frames(48), **DAMAGEABLE[encoding]), [packet])
    shown = {round(time * 12): pixels for time, pixels in played(data)}
    missing = sorted(set(range(48)) - set(shown))
    video = opened(data)
    assert missing and video.footage.frames == 48
    for indices in (range(48), missing[:1]):
        expected = [shown[max(at for at in shown if at <= index)] for index in indices]
        np.testing.assert_array_equal(frames_at(video, indices), expected)
    assert "damaged packet(s) of the 48 in a request's video" in caplog.text


@pytest.mark.parametrize("encoding", DAMAGEABLE)
@pytest.mark.parametrize("packets", [range(10, 48), range(33)])
def test_a_video_that_is_mostly_unreadable_is_refused(encoding, packets):
    data = zeroed(clips.video(moving_frames(48), **DAMAGEABLE[encoding]), packets)
    with pytest.raises(RequestError, match=r"the video is damaged: \d\d of its 48 packets"):
        video = opened(data)
        frames_at(video, np.linspace(0, video.footage.frames - 1, 4).astype(int))


def test_a_video_that_is_mostly_whole_is_answered_though_every_sample_is_damaged():
    data = zeroed(clips.video(numbered_frames(48), options={"g": "1"}), range(30, 48))
    assert numbers_at(opened(data), [35, 47]) == [29, 29]


def linear(srgb):
    signal = srgb / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(nits):
    """For a display of 1,000 nits."""
    scene = nits / 1000 * np.maximum(nits @ LUMA / 1000, 1e-9)[:, None] ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def bars_in_bt2020(signal, transfer):
    """A 10-bit video with a bar of 16x16 pixels for each row of R'G'B'."""
    luma = signal @ LUMA
    blue, red = (signal[:, 2] - luma) / 1.8814, (signal[:, 0] - luma) / 1.4746
    frame = av.VideoFrame(16 * len(signal), 16, "yuv420p10le")
    levels = 64 + 876 * luma, 512 + 896 * blue, 512 + 896 * red
    for plane, values in zip(frame.planes, levels, strict=True):
        rows = np.frombuffer(plane, np.uint16).reshape(plane.height, -1)
        rows[:, : plane.width] = np.repeat(values.round(), plane.width // len(values))
    data = io.BytesIO()
    with av.open(data, "w", "mp4") as container:
        tags = f"colorprim=bt2020:colormatrix=bt2020nc:transfer={transfer}"
        stream = container.add_stream("libx264", 1, {"qp": "0", "x264-params": tags})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = frame.width, frame.height, "yuv420p10le"
        container.mux(stream.encode(frame) + stream.encode(None))
    return data.getvalue()


def colours_of(data):
    return frames_at(opened(data), [0])[0][8, 8::16].astype(int)


@pytest.mark.parametrize(("transfer", "encode"), [("smpte2084", pq), ("arib-std-b67", hlg)])
def test_hdr_keeps_the_colours_that_were_encoded_and_its_highlights(transfer, encode):
    whites = np.ones((3, 3)) * [[1], [1.5], [4.9]]  # paper, and two that are brighter
    nits = 203 * np.vstack([linear(COLOURS), whites]) @ TO_BT2020.T
    seen = colours_of(bars_in_bt2020(encode(nits), transfer))
    np.testing.assert_allclose(seen[:-3], COLOURS, atol=4)
    assert np.ptp(seen[-3:], axis=1).max() <= 1
    assert 235 < seen[-3, 0] < seen[-2, 0] < seen[-1, 0]


def test_a_wide_gamut_without_hdr_keeps_its_colours():
    light = linear(COLOURS) @ TO_BT2020.T
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    np.testing.assert_allclose(colours_of(bars_in_bt2020(signal, "iec61966-2-1")), COLOURS, atol=4)


def white(width, height):
    return np.full((height, width, 3), 255, np.uint8)


def lit_size(frame):
    is_lit = frame.min(axis=2) > 200
    return is_lit.any(axis=0).sum(), is_lit.any(axis=1).sum()


def test_a_shape_that_changes_midway_keeps_its_proportions():
    pieces = [(128, 64, "1/1"), (64, 128, "1/1"), (256, 128, "1/1"), (128, 64, "2/1")]
    data = b"".join(
        clips.video([white(*size)] * 12, format="mpegts", options={"x264-params": f"sar={sar}"})
        for *size, sar in pieces
    )
    seen = [lit_size(frame) for frame in frames_at(opened(data), [5, 17, 29, 41])]
    assert seen == [(128, 64), (32, 64), (128, 64), (128, 32)]


def test_a_list_of_frames_of_several_shapes_keeps_their_proportions():
    frames = FrameList([Image.fromarray(white(*size)) for size in [(128, 64), (64, 128)]], DECODERS)
    assert [lit_size(frame) for frame in frames_at(frames, [0, 1])] == [(128, 64), (32, 64)]


@pytest.mark.parametrize("muxing", ["faststart", "frag_keyframe+empty_moov"])
def test_an_mp4_whose_index_survives_a_cut_is_refused(muxing, tmp_path):
    path = tmp_path / "clip.mp4"
    source = io.BytesIO(clips.video(moving_frames(48), options=B_FRAMES))
    with av.open(source) as plain, av.open(path, "w", container_options={"movflags": muxing}) as to:
        stream = to.add_stream_from_template(plain.streams[0])
        for packet in list(plain.demux())[:-1]:
            packet.stream = stream
            to.mux(packet)
    assert opened(path).footage.frames == 48
    with pytest.raises(RequestError, match="cut short"):
        opened(path.read_bytes()[: path.stat().st_size * 7 // 10])
