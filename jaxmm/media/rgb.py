"""From any of Pillow's modes to 8-bit sRGB on white."""

import numpy as np
from PIL import ExifTags, Image

from jaxmm.media.colour import in_srgb

_LEVEL_STEPS = {"L;2": 85, "L;4": 17}  # by which Pillow widens a PNG's levels


def to_rgb(image: Image.Image) -> Image.Image:
    _match_colour_key(image)
    image.load()
    info = image.info
    stored_mode = image.mode
    if image.mode.startswith(("I", "F")):  # which convert() would clip at 255
        image = _to_8_bits(image)
    if image.has_transparency_data:
        straight = image.convert("LA") if image.mode == "La" else image
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, straight.convert("RGBA"))
    return in_srgb(image, info, stored_mode)


def _match_colour_key(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the colour that stands for transparency."""
    key = image.info.get("transparency")
    tiles = getattr(image, "tile", None)
    if key is None or image.format != "PNG" or not tiles:
        return
    stored_mode = tiles[0].args
    if stored_mode == "RGB;16B":
        image.info["transparency"] = tuple(level >> 8 for level in key)
    elif stored_mode in _LEVEL_STEPS and key * _LEVEL_STEPS[stored_mode] <= 255:
        image.info["transparency"] = key * _LEVEL_STEPS[stored_mode]


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales a grey image of 16 bits, 32 bits or floats."""
    values = np.nan_to_num(np.asarray(image))
    white = _white_level(image.mode, values)
    levels = values.clip(0, white).astype(np.float32) * np.float32(255 / white)
    grey = np.rint(levels, out=levels).astype(np.uint8)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        grey = 255 - grey  # in such a TIFF zero is white, which Pillow heeds only up to 8 bits
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _white_level(mode: str, values: np.ndarray) -> int:
    """A 16-bit mode states its range. For 32 bits and floats, the brightest value must tell."""
    if mode == "F" and values.max() <= 1:
        return 1
    if mode in ("F", "I") and values.max() <= 255:
        return 255
    return 65535
