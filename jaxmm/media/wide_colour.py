"""Turns HDR and wide gamuts into sRGB, for a video's frames and for stills.

FFmpeg undoes a frame's YUV matrix and range. Its own tone mapping is not used: swscale takes over
ten seconds to build its table for each clip, and PyAV's build has no zscale or libplacebo.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

# Transfer functions and primaries, as ITU-T H.273 numbers them.
_PQ = 16
_HLG = 18
_BT2020 = 9
_DISPLAY_P3 = 12
_TO_SRGB_PRIMARIES = {  # in linear light
    _BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    _DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_UNSPECIFIED = 2
_WHITE_NITS = 203  # of a sheet of paper in HDR, by ITU-R BT.2408
_HLG_PEAK_NITS = 1000
_HLG_GAMMA = 1.2  # at that peak
_LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)
_KNEE = 0.75  # of white. Less light than this is kept as it is, and more is compressed.
_LEVELS = 2**16
_ROWS_AT_ONCE = 64  # which keeps the floats small


class Coding(NamedTuple):
    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    @property
    def is_wide(self) -> bool:
        return self.is_hdr or self.primaries in _TO_SRGB_PRIMARIES


def srgb_of_frame(frame: Any, enough_pixels: int) -> np.ndarray:
    """uint8[height, width, 3]. A frame that needs work is first reduced to `enough_pixels`."""
    coding = Coding(int(frame.color_primaries), int(frame.color_trc))
    if not coding.is_wide:
        return frame.to_ndarray(format="rgb24")
    scale = min(1, (enough_pixels / (frame.width * frame.height)) ** 0.5)
    width, height = (max(1, round(side * scale)) for side in (frame.width, frame.height))
    signal = frame.to_ndarray(width=width, height=height, format="rgb48le", interpolation="BICUBIC")
    return srgb_of(signal, coding)


def srgb_of(signal: np.ndarray, coding: Coding) -> np.ndarray:
    """From [height, width, 3] in 8 or 16 bits, to the same in 8."""
    primaries, transfer = coding
    if coding.is_hdr and primaries == _UNSPECIFIED:
        primaries = _BT2020
    gamut = np.array(_TO_SRGB_PRIMARIES.get(primaries, np.eye(3)), np.float32)
    light_of_levels = _light_of_levels(transfer, np.iinfo(signal.dtype).max + 1)
    pixels = np.empty(signal.shape, np.uint8)
    for top in range(0, len(signal), _ROWS_AT_ONCE):
        rows = slice(top, top + _ROWS_AT_ONCE)
        light = light_of_levels[signal[rows]]
        if transfer == _HLG:  # from the scene's light to the display's
            light *= (light @ _LUMINANCE)[..., None] ** (_HLG_GAMMA - 1)
            light *= _HLG_PEAK_NITS / _WHITE_NITS
        light = light @ gamut.T
        if coding.is_hdr:
            light = _compressed(light)
        levels = np.rint(light.clip(0, 1) * (_LEVELS - 1)).astype(np.uint16)
        pixels[rows] = _srgb_of_levels()[levels]
    return pixels


def _compressed(light: np.ndarray) -> np.ndarray:
    """Highlights approach 1 smoothly. A pixel's channels are scaled alike, so its hue stays."""
    red, green, blue = np.moveaxis(light, -1, 0)
    brightest = np.maximum(np.maximum(red, green), np.maximum(blue, _KNEE))
    excess = brightest - _KNEE
    room = 1 - _KNEE
    return light * ((_KNEE + room * excess / (excess + room)) / brightest)[..., None]


@cache
def _light_of_levels(transfer: int, levels: int) -> np.ndarray:
    """By ITU-R BT.2100, or else as sRGB. White is 1, but for HLG the scene's peak is."""
    signal = np.linspace(0, 1, levels)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / _WHITE_NITS
    elif transfer == _HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def _srgb_of_levels() -> np.ndarray:
    light = np.linspace(0, 1, _LEVELS)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(255 * signal).astype(np.uint8)
