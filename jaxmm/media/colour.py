"""From the colours of an image's ICC profile to sRGB, on which models were trained."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # by a profile's colour space
_ROUNDING = 2  # levels by which the many copies of the sRGB profile differ


def in_srgb(image: Image.Image, profile: bytes | None, stored_mode: str) -> Image.Image:
    """An opaque image as RGB. As in a viewer, a profile that is damaged or unsuited is left out."""
    transform = _transform(profile) if isinstance(profile, bytes) else None
    if transform and transform.input_mode == _colour_mode(stored_mode):
        return transform.apply(_as(transform.input_mode, image))
    return _as("RGB", image)


def _as(mode: str, image: Image.Image) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _colour_mode(mode: str) -> str:
    if mode in ("CMYK", "LAB"):
        return mode
    return "L" if Image.getmodebase(mode) == "L" else "RGB"


@lru_cache(maxsize=8)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None if it would change nothing, or cannot be made."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _MODES[source.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
    # A profile's name does not tell whether it is sRGB, so a cube of colours is tried.
    cube = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).transpose(1, 2, 0) * 51
    before = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(before), int) - np.asarray(before.convert("RGB"), int)
    return transform if np.abs(change).max() > _ROUNDING else None
