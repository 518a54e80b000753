"""Videos and sounds made on the spot. The reference maker uses them too, so this needs no jaxmm."""

import io
import wave
from fractions import Fraction

import av
import numpy as np

RATE = 16_000


def moving_frames(count, width=80, height=48):
    """Stripes that drift, each colour at its own speed."""
    y, x = np.indices((height, width))
    for number in range(count):
        channels = x * 5 + number * 23, y * 9 - number * 31, (x + y) * 3 + number * 7
        yield (np.stack(channels, axis=-1) % 256).astype(np.uint8)


def numbered_frames(count, width=64, height=32):
    """Each frame's number is in 16 bars, which survive any codec."""
    for number in range(count):
        bits = (number >> np.arange(16)) & 1
        yield np.repeat(bits * 255, width // 16).astype(np.uint8)[None, :, None] * np.ones(
            (height, 1, 3), np.uint8
        )


def number_of(frame):
    bars = frame.mean(axis=(0, 2)).reshape(16, -1).mean(axis=1)
    return int((bars > 128) @ 2 ** np.arange(16))


def chirps(seconds):
    """int16 samples of two gliding tones that swell and fade."""
    t = np.arange(int(seconds * RATE)) / RATE
    tones = np.sin(2 * np.pi * (200 + 300 * t) * t) + np.sin(2 * np.pi * (3000 - 150 * t) * t)
    return np.round(9000 * tones * np.sin(2.3 * t + 0.4) ** 2).astype(np.int16)


def wav(samples, rate=RATE):
    """`samples` is `[length]`, or `[length, channels]`."""
    data = io.BytesIO()
    with wave.open(data, "wb") as file:
        file.setparams((samples.size // len(samples), 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return data.getvalue()


def video(
    frames,
    fps=12,
    *,
    format="mp4",
    codec="libx264",
    pixels="yuv420p",
    options=None,
    times=None,
    sound=None,
    sound_start=0,
    muxing=None,
):
    """`times` are the frames' own, in milliseconds."""
    frames = list(frames)
    data = io.BytesIO()
    with av.open(data, "w", format, container_options=muxing or {}) as container:
        stream = container.add_stream(codec, fps, options or {})
        stream.codec_context.height, stream.codec_context.width, _ = frames[0].shape
        stream.codec_context.pix_fmt = pixels
        if times is not None:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 1000)
        if sound is not None:
            track = container.add_stream("pcm_s16le", RATE, layout="mono")
            samples = av.AudioFrame.from_ndarray(sound[None], "s16", "mono")
            samples.sample_rate = RATE
            samples.pts = int(sound_start * RATE)
            container.mux(track.encode(samples))
        for number, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(array, "rgb24")
            frame.pts = number if times is None else times[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return data.getvalue()


def beeps(seconds, starts, rate=RATE):
    """float32 silence, with a tone of 0.1 s at each of `starts`."""
    t = np.arange(round(seconds * rate)) / rate
    is_on = np.any([(start <= t) & (t < start + 0.1) for start in starts], axis=0)
    return (0.5 * np.sin(2 * np.pi * 1000 * t) * is_on).astype(np.float32)


def beep_starts(samples):
    loud = np.flatnonzero(np.abs(samples) > 0.25)
    return (loud[np.diff(loud, prepend=-RATE) > RATE // 20] / RATE).tolist()


def recording(samples, rate=RATE, *, format="mp3", codec="libmp3lame", muxing=None):
    """Of float32 samples."""
    data = io.BytesIO()
    with av.open(data, "w", format, container_options=muxing or {}) as container:
        stream = container.add_stream(codec, rate, layout="mono", bit_rate=64_000)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = rate
        frame.pts = 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return data.getvalue()


def zeroed(data, numbers):
    """The file with the bytes of these packets of its first stream set to 0."""
    with av.open(io.BytesIO(data)) as container:
        packets = [(each.pos, bytes(each)) for each in container.demux(container.streams[0])]
    damaged = bytearray(data)
    for number in numbers:
        position, payload = packets[number]
        start = data.index(payload, position)
        damaged[start : start + len(payload)] = bytes(len(payload))
    return bytes(damaged)


def reference_files():
    """Lossless, so that every machine decodes the same numbers."""
    lossless = {"format": "mov", "codec": "png", "pixels": "rgb24"}
    return {
        "clip.mov": video(moving_frames(48), sound=chirps(4), **lossless),
        "long.wav": wav(chirps(9.37)),  # two windows, and a last chunk that is not full
        "short.wav": wav(chirps(0.61)),  # less than one chunk
    }
