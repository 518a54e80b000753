"""A prompt as the scheduler takes it: token ids, their positions, and images cut into crops."""

import hashlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxmm.media.parts import AUDIO, IMAGE, VIDEO
from jaxmm.media.processor import VISION, Crop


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

    @property
    def start(self) -> int:
        return int(self.indices[0])

    @property
    def end(self) -> int:
        return int(self.indices[-1]) + 1

    @property
    def patches(self) -> int:
        return sum(len(crop.pixels) for crop in self.crops)


class Prompt(NamedTuple):
    token_ids: list[int]
    positions: np.ndarray  # float32[3, tokens]
    images: list[MediaUnit]  # in order; none starts before the last has ended

    def salted(self, salt: bytes) -> "Prompt":
        """The same prompt, whose embeddings are shared only with those that have this salt."""
        images = [
            replace(image, digest=hashlib.sha256(image.digest + salt).digest())
            for image in self.images
        ]
        return self._replace(images=images)

    def tokens_by_kind(self) -> dict[str, int]:
        counts = {IMAGE: 0, VIDEO: 0, AUDIO: 0}
        for image in self.images:
            counts[image.kind] += len(image.indices)
        return counts
