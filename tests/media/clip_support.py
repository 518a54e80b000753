"""Reads clips as the engine does, and as a plain player does."""

import io
from contextlib import suppress

import av
import numpy as np
from PIL import Image

from jaxmm.media.clip import Sound, Video, clip_file
from jaxmm.media.frame_shape import Resizing
from jaxmm.media.sources import bytes_or_path
from tests.clips import RATE, number_of
from tests.support import DECODERS


def opened(data, decoders=DECODERS):
    return Video(clip_file(bytes_or_path(data, "a video"), "video", decoders))


def frames_at(video, indices):
    resizing = Resizing([video.footage[:2]], Image.Resampling.BICUBIC)
    return video.decode(np.array(indices), resizing, list)


def numbers_at(video, indices):
    return [number_of(frame) for frame in frames_at(video, indices)]


def samples_of(data):
    return Sound(clip_file(bytes(data), "audio", DECODERS)).decode(RATE)


def played(data):
    """The time and the pixels of each frame, by one pass that skips what it cannot decode."""
    frames = []
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for packet in container.demux(video=0):
            with suppress(av.FFmpegError):
                frames += packet.decode()
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in frames]
