"""Gives a video's frames the shape in which they are shown."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

_LEAST_STRETCH = 0.02  # less only makes up for a rounded size
# By the signs of a display matrix's upper left entries, row by row.
_UPRIGHT = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
_SWAPPING_SIDES = [way for signs, way in _UPRIGHT.items() if signs[0] == 0]

type Size = tuple[int, int]  # width and height


class Resizing(NamedTuple):
    sizes: Sequence[Size]  # each in turn
    resample: Image.Resampling

    def apply(self, image: Image.Image, shown: Size, first: Size) -> Image.Image:
        """A frame that is `shown` in another shape than its video's `first` gets black bars."""
        widening = (shown[0] / shown[1]) / (first[0] / first[1])
        if abs(widening - 1) >= _LEAST_STRETCH:
            width, height = self.sizes[0]
            inner = round(width * min(1, widening)) or 1, round(height / max(1, widening)) or 1
            corner = (width - inner[0]) // 2, (height - inner[1]) // 2
            barred = Image.new("RGB", (width, height))
            barred.paste(image.resize(inner, self.resample), corner)
            image = barred
        for size in self.sizes:
            image = image.resize(size, self.resample)
        return image


def upright_of(frame: Any) -> Image.Transpose | None:
    """What turns or mirrors one of PyAV's frames, to the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    nearest = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return _UPRIGHT.get(tuple(np.sign(nearest).tolist()))


def shown_size(frame: Any, stretch: float, upright: Image.Transpose | None) -> Size:
    """Upright, and in square pixels. `stretch` is a pixel's width over its height."""
    if abs(stretch - 1) < _LEAST_STRETCH:
        stretch = 1
    size = max(1, round(frame.width * stretch)), frame.height
    return size[::-1] if upright in _SWAPPING_SIDES else size
