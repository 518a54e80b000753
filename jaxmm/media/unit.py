"""Decoded media, in the pieces that the scheduler takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmm.media.parts import IMAGE
from jaxmm.media.processor import VISION, Crop, Processor


@dataclass(frozen=True)
class MediaUnit:
    """What is encoded and cached as one: an image, or a frame or a window of a clip."""

    digest: bytes  # of the pixels as the model sees them, so it covers every size setting
    crops: list[Crop]
    indices: np.ndarray  # the token that each embedding replaces, ascending; text may lie between
    order: np.ndarray  # which of the tower's output rows each embedding is
    rows: int  # how many rows that output has
    kind: str = IMAGE
    encoder: str = VISION
    continues: bool = False  # the one before with its digest holds its earlier embeddings
    is_span: bool = False  # its tokens attend to each other, so they are computed in one call
    adapter: Any = None  # the LoRA adapter under which it is encoded, if that changes the encoders

    @property
    def start(self) -> int:
        return int(self.indices[0])

    @property
    def end(self) -> int:
        return int(self.indices[-1]) + 1

    @property
    def patches(self) -> int:
        return sum(len(crop.pixels) for crop in self.crops)


def unit_of(
    processor: Processor,
    digest: bytes,
    crops: list[Crop],
    indices: np.ndarray,
    order: np.ndarray,
    rows: int,
) -> MediaUnit:
    kind, encoder, is_span = processor.kind, processor.encoder, processor.attends_both_ways
    return MediaUnit(digest, crops, indices, order, rows, kind, encoder, is_span=is_span)
