"""The fixed image, frames and sound that go through each encoder."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from jaxmm.media.processor import VISION, Crop, ImageSizing
from jaxmm.media.processors import Processors
from jaxmm.scheduler.buckets import Buckets

_MOST_EMBEDDINGS = 64


def fixed_crops(
    processors: Processors, buckets: Buckets, image_kwargs: Mapping[str, Any]
) -> dict[str, Crop]:
    """A small crop for each encoder, by its name."""
    images = processors.image
    if images is None:
        return {}
    smallest = buckets.encoders[VISION].patches[0] // images.patches_per_row
    cap = max(min(smallest, _MOST_EMBEDDINGS), images.min_embeddings)
    picture = _picture()
    layout = images.layout(*picture.size, ImageSizing(cap, image_kwargs))
    still = images.crops(picture, layout)[0]
    return {name: each.fixed_crop(still) for name, each in processors.by_encoder.items()}


def _picture() -> Image.Image:
    shape = Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 32)
    return Image.merge("RGB", [shape, Image.linear_gradient("L"), Image.radial_gradient("L")])
