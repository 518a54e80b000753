"""An image, a video or a recording that has been measured, and how it becomes part of a prompt."""

import hashlib
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from jaxmm.media.parts import MediaPart
from jaxmm.media.processor import Crop, text_positions
from jaxmm.media.processors import Processor
from jaxmm.media.unit import MediaUnit

_PLACE_BYTES = 16  # for each patch


class Run(NamedTuple):
    """Embeddings that stand side by side, and whose positions do not simply count."""

    start: int  # the first one's token
    offsets: np.ndarray  # [3, embeddings], from the position that text would have there


class Decoded(NamedTuple):
    images: list[MediaUnit]  # in the order of their tokens
    runs: list[Run]


class MeasuredMedia(ABC):
    part: MediaPart

    @property
    @abstractmethod
    def embeddings(self) -> int: ...

    @property
    @abstractmethod
    def host_bytes(self) -> int:
        """About how much it holds once it is decoded."""

    @abstractmethod
    def markup(self) -> str:
        """The text that replaces its placeholder, with a token for each embedding."""

    @abstractmethod
    def decode(self, indices: np.ndarray) -> Decoded:
        """`indices` are those tokens' places in the prompt."""


def patch_bytes(processor: Processor) -> int:
    return processor.patch_width * np.dtype(processor.pixel_type).itemsize + _PLACE_BYTES


def digest_of(crops: list[Crop], order: np.ndarray) -> bytes:
    digest = hashlib.sha256(order.tobytes())
    for crop in crops:
        for array in crop:
            digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def positions_of(tokens: int, runs: list[Run]) -> np.ndarray:
    """Rotary positions, float32[3, tokens]. Text goes on from the last embedding's largest."""
    positions = text_positions(tokens).astype(np.float64)
    gained = np.zeros(tokens + 1)  # at each token, over plain counting
    for start, offsets in runs:
        count = offsets.shape[1]
        positions[:, start : start + count] = start + offsets
        gained[start + count] = offsets[:, -1].max() + 1 - count
    return (positions + np.cumsum(gained[:-1])).astype(np.float32)
