"""What a model family must say about any media, and about images: their size, text and patches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from jaxmm.errors import RequestError
from jaxmm.media.parts import IMAGE
from jaxmm.options.parsers import check_number

VISION = "vision"  # the name of the encoder of images
_MAX_PART_EMBEDDINGS = 16_384  # qwen-vl-utils' default


class ImageSizing(NamedTuple):
    """The settings that shape an image."""

    max_tokens: int | None
    kwargs: Mapping[str, Any]  # mm_processor_kwargs


class ImageLayout(NamedTuple):
    """What an image becomes. It follows from the width, the height and the sizing alone."""

    sizes: tuple[tuple[int, int], ...]  # each (width, height) that it is resized to, in order
    embeddings: int
    spare_rows: int = 0  # of the tower's output, which no token takes but which a cap counts


class Crop(NamedTuple):
    """A part of an image that the vision tower encodes on its own: a tile, or the whole."""

    pixels: np.ndarray  # [patches, patch * patch * 3]; patches that merge are neighbours
    places: np.ndarray  # int32[patches, 4]: each patch's row and column, and the crop's counts
    windows: np.ndarray  # int32[windows]: the patches in each run that shares local attention


class LargestImage(NamedTuple):
    """The worst case under a sizing, which the memory plan makes room for."""

    embeddings: int
    crop_patches: int


class CropSizes(NamedTuple):
    """The crops that an encoder is given."""

    min_patches: int
    max_patches: int
    patches_per_row: Fraction  # of its output
    most_packed: int | None = None  # patches in one call, if it must take fewer than usual


class Processor(ABC):
    """The host's half of an encoder."""

    kind: ClassVar[str]
    encoder: str  # the name of the device's half, and of its programs
    placeholder: ClassVar[str]  # what the chat template writes for a part of this kind
    raw_placeholder: ClassVar[str | None] = None  # a regex, if raw prompts spell it in more ways
    inline: str | None = None  # for a template that knows no such part, if not `placeholder`
    token: str  # whose place an embedding takes
    pixel_type: type = np.uint8  # as they travel to the device
    patch_size: int
    channels = 3
    attends_both_ways = False  # in the decoder, among the tokens of one image or frame
    merge: int  # a square of this many patches a side becomes one embedding

    @property
    def patch_width(self) -> int:
        """The numbers in a patch."""
        return self.channels * self.patch_size**2

    @abstractmethod
    def crop_sizes(self, largest: LargestImage) -> CropSizes: ...

    def fixed_crop(self, still: Crop) -> Crop:
        """What the start-up check gives its encoder. `still` is a crop of an image."""
        return still


class ImageProcessor(Processor):
    kind = IMAGE
    encoder = VISION
    is_always_inline = False  # since its template takes a message only as one string
    tokenize_apart: ClassVar[bool] = False  # each stretch between images is a text of its own
    stop_tokens: ClassVar[tuple[str, ...]] = ()  # beside those that the model's files name
    # The mm_processor_kwargs that it honours: each is bool, or a whole number's highest value.
    options: ClassVar[dict[str, Any]]

    resample: Image.Resampling
    min_embeddings: int
    min_crop_patches: int
    low_detail_embeddings: int

    @abstractmethod
    def layout(self, width: int, height: int, sizing: ImageSizing) -> ImageLayout: ...

    @abstractmethod
    def largest(self, sizing: ImageSizing) -> LargestImage: ...

    @abstractmethod
    def crops(self, image: Image.Image, layout: ImageLayout) -> list[Crop]: ...

    def markup(self, layout: ImageLayout) -> str:
        """The text that replaces the placeholder, with one image token for each embedding."""
        return self.token * layout.embeddings

    def offsets(self, layout: ImageLayout) -> list[np.ndarray]:
        """Its embeddings' rotary positions, `[3, embeddings]`, from where it starts.

        The list is empty if they count on like text.
        """
        return []

    def order(self, layout: ImageLayout) -> np.ndarray:
        """For each embedding in the prompt, which of the tower's output rows it is."""
        return np.arange(layout.embeddings)

    def crop_sizes(self, largest: LargestImage) -> CropSizes:
        return CropSizes(self.min_crop_patches, largest.crop_patches, self.patches_per_row)

    @property
    def patches_per_row(self) -> Fraction:
        """How many patches become one row of the tower's output."""
        return Fraction(self.merge**2)

    def sizing(self, max_tokens: int | None, kwargs: Mapping[str, Any] | None) -> ImageSizing:
        """Checks a caller's settings, and gives each its one name."""
        check_number("max_image_tokens", max_tokens, self.min_embeddings)
        given = {key: value for key, value in (kwargs or {}).items() if value is not None}
        given = self._respell(given)
        for key, value in given.items():
            if key not in self.options:
                raise RequestError(
                    f"This model does not take {key!r:.40} in mm_processor_kwargs. "
                    f"It takes {', '.join(self.options)}."
                )
            if self.options[key] is bool:
                if not isinstance(value, bool):
                    raise RequestError(f"{key} must be true or false.")
            else:
                check_number(key, value, 1, self.options[key], required=True)
        return ImageSizing(max_tokens, given)

    def part_areas(self) -> dict[str, int]:
        """The bounds on the area of an image whose part sets its size, as qwen-vl-utils has them.

        It is empty for a model that cuts images into tiles, and so cannot take any size.
        """
        if "min_pixels" not in self.options:
            return {}
        pixels_per_embedding = (self.patch_size * self.merge) ** 2
        return {
            "min_pixels": self.min_embeddings * pixels_per_embedding,
            "max_pixels": _MAX_PART_EMBEDDINGS * pixels_per_embedding,
        }

    def _respell(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Renames the reference processor's other spellings to the keys of `options`."""
        return kwargs

    def cut_tiles(self, image: Image.Image, tile: int) -> list[Crop]:
        return [
            self.cut(image.crop((left, top, left + tile, top + tile)))
            for top in range(0, image.height, tile)
            for left in range(0, image.width, tile)
        ]

    def cut(self, image: Image.Image | np.ndarray) -> Crop:
        """Patches in the order that makes the model's merge a plain reshape."""
        size = self.patch_size
        merge = self.merge
        pixels = np.asarray(image)
        # A block is the square of patches that becomes one embedding.
        block_rows = pixels.shape[0] // (size * merge)
        block_columns = pixels.shape[1] // (size * merge)
        rows = block_rows * merge
        columns = block_columns * merge

        pixels = pixels[: rows * size, : columns * size]
        pixels = pixels.reshape(block_rows, merge, size, block_columns, merge, size * 3)
        # To [block row, block column, row in block, column in block, pixel row, rest of patch].
        pixels = pixels.transpose(0, 3, 1, 4, 2, 5).reshape(-1, size * size * 3)

        indices = np.indices((rows, columns)).reshape(2, block_rows, merge, block_columns, merge)
        places = np.empty((len(pixels), 4), np.int32)
        places[:, :2] = indices.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        places[:, 2:] = (rows, columns)
        return Crop(pixels, places, np.array([len(pixels)], np.int32))


def text_positions(tokens: int) -> np.ndarray:
    """Rotary positions, float32[3, tokens], that count the tokens on all three axes."""
    return np.tile(np.arange(tokens, dtype=np.float32), (3, 1))


def size_edges(size: Any, *names: str) -> dict[str, Any]:
    """A processor's `size` setting, which may hold only these keys."""
    if not isinstance(size, Mapping) or not size or not size.keys() <= set(names):
        raise RequestError(f"For this model, size is an object with {' or '.join(names)}.")
    return dict(size)
