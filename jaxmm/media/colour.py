"""From the colours that an image states to sRGB, on which models were trained."""

import io
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from jaxmm.media import png
from jaxmm.media.wide_colour import Coding, srgb_of

_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # by a profile's colour space
_ROUNDING = 2  # levels by which the many copies of the sRGB profile differ
_CODING = "nclx_profile"  # pillow-heif's key in `info`
_AVIF_CODING = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)


def note_coding(image: Image.Image, data: bytes) -> None:
    """Adds a PNG's or an AVIF's coding to its `info`, as Pillow does not. `data` is its file."""
    coding = b""
    if image.format == "PNG":
        coding = png.coding(data)
    elif image.format == "AVIF" and not image.info.get("icc_profile"):
        found = _AVIF_CODING.search(data, 0, max(0, data.find(b"mdat")))
        coding = found[1] + found[2] if found else b""
    if len(coding) == 2:
        image.info[_CODING] = {"color_primaries": coding[0], "transfer_characteristics": coding[1]}


def in_srgb(image: Image.Image, info: Mapping[Any, Any], stored_mode: str) -> Image.Image:
    """An opaque image as RGB. As in a viewer, a profile that is damaged or unsuited is left out."""
    stated = info.get(_CODING) or {}
    coding = Coding(stated.get("color_primaries", 0), stated.get("transfer_characteristics", 0))
    if coding.is_wide:
        return Image.fromarray(srgb_of(np.asarray(_as("RGB", image)), coding))
    profile = info.get("icc_profile")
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
