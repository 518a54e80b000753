"""The image processor of Idefics3 and SmolVLM: square tiles, then the whole image as one more."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any, ClassVar

from PIL import Image

from jaxmm.common.units import cdiv
from jaxmm.media.processor import (
    Crop,
    ImageLayout,
    ImageProcessor,
    ImageSizing,
    LargestImage,
    size_edges,
)
from jaxmm.model_files.folder import ModelFolder, require

_MAX_EDGE = 4096  # the reference scales anything longer down to this
_FENCE = "<fake_token_around_image>"


class Idefics3Processor(ImageProcessor):
    placeholder = token = "<image>"
    options: ClassVar = {
        "longest_edge": _MAX_EDGE,
        "max_pixels": math.inf,
        "max_dynamic_patch": math.inf,
        "do_image_splitting": bool,
    }

    def __init__(self, folder: ModelFolder) -> None:
        config = folder.config
        settings = folder.image_settings
        self.patch_size = config.vision_config.patch_size
        self.merge = config.scale_factor
        self._tile = config.vision_config.image_size
        self.min_crop_patches = (self._tile // self.patch_size) ** 2
        self._tile_embeddings = self.min_crop_patches // self.merge**2
        self.min_embeddings = self.low_detail_embeddings = self._tile_embeddings
        self.resample = Image.Resampling(settings.get("resample", Image.Resampling.LANCZOS))
        self._defaults = {
            "longest_edge": settings.get("size", {}).get("longest_edge", 4 * self._tile),
            "do_image_splitting": settings.get("do_image_splitting", True),
        }
        tile = {"longest_edge": self._tile}
        require("an image processor", settings, do_resize=True, max_image_size=tile)

    def _respell(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        size = size_edges(kwargs.pop("size"), "longest_edge") if "size" in kwargs else {}
        return {**kwargs, **size}

    def layout(self, width: int, height: int, sizing: ImageSizing) -> ImageLayout:
        """The reference's result at its `size`, or at the longest edge that the caps allow."""
        kwargs = {**self._defaults, **sizing.kwargs}
        tile = self._tile
        edge = kwargs["longest_edge"]
        if not kwargs["do_image_splitting"]:
            return ImageLayout((_scaled(width, height, edge), (tile, tile)), self._tile_embeddings)
        while True:
            scaled = _scaled(width, height, edge)
            tiled = self._rounded_to_tiles(*scaled)
            tiles = tiled[0] * tiled[1] // tile**2
            if tiles <= self._max_tiles(sizing.max_tokens, kwargs):
                return ImageLayout((scaled, tiled), self._embeddings(tiles))
            edge = min(edge - 1, max(tiled) - tile)

    def largest(self, sizing: ImageSizing) -> LargestImage:
        kwargs = {**self._defaults, **sizing.kwargs}
        side = cdiv(kwargs["longest_edge"], self._tile)
        limit = self._max_tiles(sizing.max_tokens, kwargs)
        grids = [rows * columns for rows, columns in product(range(1, side + 1), repeat=2)]
        tiles = max(count for count in grids if count <= limit)
        return LargestImage(self._embeddings(tiles), self.min_crop_patches)

    def markup(self, layout: ImageLayout) -> str:
        image_tokens = self.token * self._tile_embeddings
        whole = f"{_FENCE}<global-img>{image_tokens}{_FENCE}"
        columns, rows = (side // self._tile for side in layout.sizes[-1])
        if rows * columns == 1:
            return whole
        text = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{_FENCE}<row_{row}_col_{column}>{image_tokens}"
            text += "\n"
        return f"{text}\n{whole}"

    def crops(self, image: Image.Image, layout: ImageLayout) -> list[Crop]:
        for size in layout.sizes:
            image = image.resize(size, self.resample)
        crops = self.cut_tiles(image, self._tile)
        if len(crops) > 1:
            crops.append(self.cut(image.resize((self._tile, self._tile), self.resample)))
        return crops

    def _embeddings(self, tiles: int) -> int:
        crops = tiles + 1 if tiles > 1 else tiles  # several tiles come with a view of the whole
        return crops * self._tile_embeddings

    def _max_tiles(self, max_tokens: int | None, kwargs: Mapping[str, Any]) -> int:
        """The most tiles that the caps allow, not counting the view of the whole."""
        limits = [cdiv(_MAX_EDGE, self._tile) ** 2 if kwargs["do_image_splitting"] else 1]
        if max_tokens:
            limits.append(max_tokens // self._tile_embeddings - 1)
        if kwargs.get("max_pixels"):
            limits.append(kwargs["max_pixels"] // self._tile**2)
        if kwargs.get("max_dynamic_patch"):
            limits.append(kwargs["max_dynamic_patch"])
        return max(1, min(limits))

    def _rounded_to_tiles(self, width: int, height: int) -> tuple[int, int]:
        long = cdiv(max(width, height), self._tile) * self._tile
        short = max(1, cdiv(_short_side(width, height, long), self._tile)) * self._tile
        return (long, short) if width >= height else (short, long)


def _short_side(width: int, height: int, long: int) -> int:
    # The order of these floating-point steps decides the rounding, and so must be the reference's.
    return int(long / (width / height) if width >= height else long * (width / height))


def _scaled(width: int, height: int, long: int) -> tuple[int, int]:
    short = _short_side(width, height, long)
    short = max(1, short + short % 2)
    return (long, short) if width >= height else (short, long)
