"""Writes a step's crops into the fixed-size buffers that the encoders' programs take."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmm.media.processor import Crop
from jaxmm.scheduler.buckets import CropBuckets
from jaxmm.scheduler.step import PlacedUnit


class PlacedCrop(NamedTuple):
    crop: Crop
    rows: np.ndarray  # of the image pool
    digest: bytes  # of its image


class VisionCall(NamedTuple):
    crops: int  # how many it took
    pixels: np.ndarray
    buffer: np.ndarray


def placed_crops(images: Sequence[PlacedUnit], buckets: CropBuckets) -> list[PlacedCrop]:
    """Each crop of these images, with its own share of its image's rows."""
    placed = []
    for image, rows in images:
        start = 0
        for crop in image.crops:
            end = start + len(crop.pixels) // buckets.patches_per_row
            placed.append(PlacedCrop(crop, rows[start:end], image.digest))
            start = end
    return placed


def pack_vision(
    waiting: list[PlacedCrop], buckets: CropBuckets, most_patches: int, adapter_slot: int = -1
) -> VisionCall:
    """Packs the first crops, whichever image they are from, into a large call that pads little."""
    size, count = buckets.call([len(each.crop.pixels) for each in waiting], most_patches)
    crops = [placed.crop for placed in waiting[:count]]
    rows = np.concatenate([placed.rows for placed in waiting[:count]])
    live = sum(len(crop.pixels) for crop in crops)

    pixels = np.zeros((size, crops[0].pixels.shape[1]), crops[0].pixels.dtype)
    np.concatenate([crop.pixels for crop in crops], out=pixels[:live])
    layout = buckets.layout(size)
    buffer = np.zeros(layout.size, np.int32)
    out = layout.split(buffer)
    np.concatenate([crop.places for crop in crops], out=out["places"][:live])
    _write_segments(np.array([len(crop.pixels) for crop in crops]), out["crops"])
    _write_segments(np.concatenate([crop.windows for crop in crops]), out["windows"])
    out["image_rows"][: len(rows)] = rows
    out["image_rows"][len(rows) :] = -1
    if buckets.has_adapters:
        out["adapters"][:] = adapter_slot
    return VisionCall(count, pixels, buffer)


def _write_segments(lengths: np.ndarray, out: np.ndarray) -> None:
    """Gives each patch the start and the end of its segment. Padding gets an empty one."""
    ends = np.cumsum(lengths)
    live = ends[-1]
    out[:, :live] = np.repeat([ends - lengths, ends], lengths, axis=1)
    out[:, live:] = live
