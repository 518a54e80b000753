"""The fixed image, frames and sound that go through each encoder."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from jaxmm.media.parts import AUDIO, VIDEO
from jaxmm.media.processor import VISION, Crop, ImageSizing
from jaxmm.media.processors import Processors
from jaxmm.scheduler.buckets import Buckets

_MOST_EMBEDDINGS = 64


def fixed_crops(
    processors: Processors, buckets: Buckets, image_kwargs: Mapping[str, Any]
) -> dict[str, Crop]:
    """A small crop for each encoder, by its name."""
    images, video, audio, _ = processors
    if images is None:
        return {}
    smallest = buckets.encoders[VISION].patches[0] // images.patches_per_row
    cap = max(min(smallest, _MOST_EMBEDDINGS), images.min_embeddings)
    picture = _picture()
    layout = images.layout(*picture.size, ImageSizing(cap, image_kwargs))
    still = images.crops(picture, layout)[0]
    crops = {VISION: still}
    if video and VIDEO in buckets.encoders:
        frames = [np.roll(still.pixels, shift, axis=0) for shift in range(video.frames_per_crop)]
        crops[VIDEO] = still._replace(pixels=np.concatenate(frames, axis=1))
    if audio:
        seconds = np.arange(audio.rate, dtype=np.float32) / audio.rate
        rising_tone = np.sin(2000 * np.pi * seconds**2)
        crops[AUDIO] = audio.crops(rising_tone)[0]
    return crops


def _picture() -> Image.Image:
    shape = Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 32)
    return Image.merge("RGB", [shape, Image.linear_gradient("L"), Image.radial_gradient("L")])
