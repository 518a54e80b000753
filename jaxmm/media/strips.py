"""How a decoder's process sends an image: its size, and then strips of its rows from the top."""

from collections.abc import Iterator
from typing import Any

from PIL import Image

_STRIP_PIXELS = 40_000  # a strip fits in a socket's buffer, and neither side holds a second copy

type Strips = Iterator[tuple[int, int] | bytes]  # in Pillow's own four bytes a pixel


def strips_of(image: Image.Image) -> Strips:
    yield image.size
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        yield strip.tobytes("raw", "RGBX")


def join_strips(answers: Iterator[Any]) -> Image.Image:
    image = Image.new("RGB", next(answers), None)
    top = 0
    while top < image.height:
        strip = next(answers)
        rows = len(strip) // (4 * image.width)
        # In this mode the strip is neither copied nor converted before it is pasted.
        mapped = Image.frombuffer("RGBA", (image.width, rows), strip, "raw", "RGBA", 0, 1)
        image.paste(mapped, (0, top))
        top += rows
    return image
