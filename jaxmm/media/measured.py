"""Media whose tokens have been counted, and how they then become part of a prompt."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmm.errors import RequestError
from jaxmm.media.parts import MediaPart, OpenedPart
from jaxmm.media.processor import Crop, Processor, text_positions
from jaxmm.media.processors import Processors
from jaxmm.media.unit import MediaUnit, unit_of
from jaxmm.params import PromptOptions

_PLACE_BYTES = 16  # for each patch


class Run(NamedTuple):
    """Embeddings that stand side by side, and whose positions do not simply count."""

    start: int  # the first one's token
    offsets: np.ndarray  # [3, embeddings], from the position that text would have there


class Decoded(NamedTuple):
    units: list[MediaUnit]  # in the order of their tokens
    runs: list[Run]


@dataclass(frozen=True)
class MeasuredMedia(ABC):
    part: MediaPart
    processor: Processor
    embeddings: int
    flexible_embeddings: int = field(default=0, kw_only=True)  # which `thinned` may take from
    advice: str = field(default="", kw_only=True)  # for the refusal of a prompt that is too long

    @property
    def host_bytes(self) -> int:
        """About how much it holds once it is decoded."""
        return decoded_bytes(self.processor, self.embeddings)

    def thinned(self, kept_share: float) -> Self:
        return self

    @abstractmethod
    def markup(self) -> str:
        """The text that replaces its placeholder, with a token for each embedding."""

    @abstractmethod
    def decode(self, indices: np.ndarray) -> Decoded:
        """`indices` are those tokens' places in the prompt."""

    def _unit(
        self, crops: list[Crop], indices: np.ndarray, order: np.ndarray, rows: int
    ) -> MediaUnit:
        digest = hashlib.sha256(order.tobytes())
        for crop in crops:
            for array in crop:
                digest.update(np.ascontiguousarray(array).data)
        return unit_of(self.processor, digest.digest(), crops, indices, order, rows)


class MediaLimits(NamedTuple):
    """What an engine's model and options say about media."""

    processors: Processors
    kinds_with_token: Collection[str]  # in the model's tokenizer
    context: int  # tokens
    max_image_tokens: int
    max_video_tokens: int | None
    processor_kwargs: Mapping[str, Any]
    jpeg_draft: bool
    image_cap_origin: str

    def check_taken(self, kind: str, fault: str) -> None:
        processors = self.processors
        if kind in processors.why_not:
            raise RequestError(f"{fault}, but {processors.why_not[kind]}.")
        if not processors.by_kind:
            raise RequestError(f"This model takes only text, but {fault}.")
        if kind not in processors.by_kind:
            raise RequestError(f"This model takes no {kind}, but {fault}.")
        if kind not in self.kinds_with_token:
            raise RequestError(f"{fault}, but the model's tokenizer has no token for that.")


class Sizer(ABC):
    """Measures one prompt's parts of one kind, in their order."""

    def __init__(self, limits: MediaLimits, options: PromptOptions, count: int) -> None:
        """It checks the options that concern its kind, even if the `count` of parts is 0."""
        self.limits = limits

    @abstractmethod
    def measure(self, opened: OpenedPart) -> MeasuredMedia: ...


def decoded_bytes(processor: Processor, embeddings: int) -> int:
    patch_bytes = processor.patch_width * np.dtype(processor.pixel_type).itemsize + _PLACE_BYTES
    return embeddings * processor.merge**2 * patch_bytes


def positions_of(tokens: int, runs: list[Run]) -> np.ndarray:
    """Rotary positions, float32[3, tokens]. Text goes on from the last embedding's largest."""
    positions = text_positions(tokens).astype(np.float64)
    gained = np.zeros(tokens + 1)  # at each token, over plain counting
    for start, offsets in runs:
        count = offsets.shape[1]
        positions[:, start : start + count] = start + offsets
        gained[start + count] = offsets[:, -1].max() + 1 - count
    return (positions + np.cumsum(gained[:-1])).astype(np.float32)
