"""What a model family must say about images: their size, their prompt text and their patches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from jaxmm.config import check_number
from jaxmm.errors import RequestError


class ImageSizing(NamedTuple):
    """The settings that shape an image."""

    max_tokens: int | None
    kwargs: Mapping[str, Any]  # mm_processor_kwargs


class ImageLayout(NamedTuple):
    """What an image becomes. It follows from the width, the height and the sizing alone."""

    sizes: tuple[tuple[int, int], ...]  # each (width, height) that it is resized to, in order
    embeddings: int


class Crop(NamedTuple):
    """A part of an image that the vision tower encodes on its own: a tile, or the whole."""

    pixels: np.ndarray  # uint8[patches, patch * patch * 3]; patches that merge are neighbours
    places: np.ndarray  # int32[patches, 2]: each patch's row and column


class LargestImage(NamedTuple):
    """The worst case under a sizing, which the memory plan makes room for."""

    embeddings: int
    crop_patches: int


class ImageRule(ABC):
    placeholder: ClassVar[str]  # what the chat template writes for an image
    image_token: ClassVar[str]  # the token whose place an embedding takes
    options: ClassVar[tuple[str, ...]]  # the mm_processor_kwargs that it honours

    patch_size: int
    merge: int  # a square of this many patches a side becomes one embedding
    min_embeddings: int
    min_crop_patches: int
    low_detail_embeddings: int

    @abstractmethod
    def layout(self, width: int, height: int, sizing: ImageSizing) -> ImageLayout: ...

    @abstractmethod
    def largest(self, sizing: ImageSizing) -> LargestImage: ...

    @abstractmethod
    def markup(self, layout: ImageLayout) -> str:
        """The text that replaces the placeholder, with one image token for each embedding."""

    @abstractmethod
    def crops(self, image: Image.Image, layout: ImageLayout) -> list[Crop]: ...

    def positions(self, tokens: int, images: list[tuple[np.ndarray, ImageLayout]]) -> np.ndarray:
        """Rotary positions, int32[3, tokens], given where each image's embeddings stand."""
        return np.tile(np.arange(tokens, dtype=np.int32), (3, 1))

    def check(self, sizing: ImageSizing) -> None:
        check_number("max_image_tokens", sizing.max_tokens, self.min_embeddings)
        if unknown := [key for key in sizing.kwargs if key not in self.options]:
            raise RequestError(
                f"This model does not take {unknown[0]!r:.40} in mm_processor_kwargs. "
                f"It takes {', '.join(self.options)}."
            )

    def cut(self, image: Image.Image) -> Crop:
        """Patches in the order that makes the model's merge a plain reshape."""
        size, merge = self.patch_size, self.merge
        rows, columns = image.height // size // merge, image.width // size // merge
        pixels = np.asarray(image)[: rows * merge * size, : columns * merge * size]
        pixels = pixels.reshape(rows, merge, size, columns, merge, size * 3)
        places = np.indices((rows * merge, columns * merge), np.int32)
        places = places.reshape(2, rows, merge, columns, merge)
        return Crop(
            pixels.transpose(0, 3, 1, 4, 2, 5).reshape(-1, size * size * 3),
            places.transpose(1, 3, 2, 4, 0).reshape(-1, 2),
        )
