"""InternVL's image processor: the nearest grid of tiles, then a thumbnail."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image

from jaxmm.errors import RequestError
from jaxmm.media.processor import Crop, ImageLayout, ImageProcessor, ImageSizing, LargestImage
from jaxmm.model_files.folder import ModelFolder, require
from jaxmm.models.internvl.config import is_original, read_config

_MAX_TILES = 256
_ALIASES = {"min_patches": "min_dynamic_patch", "max_patches": "max_dynamic_patch"}


class InternVLProcessor(ImageProcessor):
    placeholder = token = "<IMG_CONTEXT>"
    raw_placeholder = "<image>|<img>(?:<IMG_CONTEXT>)?</img>|<IMG_CONTEXT>"
    stop_tokens = ("<|im_end|>", "<|end|>")  # the second is for Phi-3
    inline = "<IMG_CONTEXT>\n"
    options: ClassVar = {
        "min_dynamic_patch": _MAX_TILES,
        "max_dynamic_patch": _MAX_TILES,
        "max_pixels": math.inf,
    }

    def __init__(self, folder: ModelFolder) -> None:
        config = read_config(folder)
        settings = folder.image_settings
        self._tile = config.vision_config.image_size[0]
        self.patch_size = config.vision_config.patch_size[0]
        self.merge = round(1 / config.downsample_ratio)
        self.min_crop_patches = (self._tile // self.patch_size) ** 2
        self._tile_embeddings = self.min_crop_patches // self.merge**2
        self.min_embeddings = self.low_detail_embeddings = self._tile_embeddings
        self.resample = Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC))
        if is_original(folder):
            stated = folder.read("config.json")
            most = stated.get("max_dynamic_patch", 6) if stated.get("dynamic_image_size") else 1
            least = stated.get("min_dynamic_patch", 1)
            self._thumbnail = stated.get("use_thumbnail", False)
            self.is_always_inline = True
        else:  # its processor always tiles, whatever the file's crop_to_patches says
            require(
                "an image processor", settings, size={"height": self._tile, "width": self._tile}
            )
            least = settings.get("min_patches", 1)
            most = settings.get("max_patches", 12)
            self._thumbnail = True
        self._defaults = {"min_dynamic_patch": least, "max_dynamic_patch": most}

    def _respell(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        tiled = kwargs.pop("crop_to_patches", True)
        if not isinstance(tiled, bool):
            raise RequestError("crop_to_patches must be true or false.")
        kwargs = {_ALIASES.get(key, key): value for key, value in kwargs.items()}
        return kwargs if tiled else {**kwargs, "max_dynamic_patch": 1}

    def layout(self, width: int, height: int, sizing: ImageSizing) -> ImageLayout:
        least, most = self._tile_range(sizing)
        best = (1, 1)
        best_gap = math.inf
        for tiles in range(least, most + 1):
            # Of two grids with one shape, the larger wins if the image would half fill it.
            half_fills = 2 * width * height > tiles * self._tile**2
            for columns in range(1, tiles + 1):
                if tiles % columns != 0:
                    continue
                rows = tiles // columns
                gap = abs(width / height - columns / rows)
                if gap < best_gap or (gap == best_gap and half_fills):
                    best = (columns, rows)
                    best_gap = gap
        columns, rows = best
        size = (columns * self._tile, rows * self._tile)
        return ImageLayout((size,), self._embeddings(columns * rows))

    def largest(self, sizing: ImageSizing) -> LargestImage:
        return LargestImage(self._embeddings(self._tile_range(sizing)[1]), self.min_crop_patches)

    def markup(self, layout: ImageLayout) -> str:
        return f"<img>{self.token * layout.embeddings}</img>"

    def crops(self, image: Image.Image, layout: ImageLayout) -> list[Crop]:
        crops = self.cut_tiles(image.resize(layout.sizes[0], self.resample), self._tile)
        if self._thumbnail and len(crops) > 1:
            crops.append(self.cut(image.resize((self._tile, self._tile), self.resample)))
        return crops

    def _embeddings(self, tiles: int) -> int:
        if self._thumbnail and tiles > 1:
            tiles += 1
        return tiles * self._tile_embeddings

    def _tile_range(self, sizing: ImageSizing) -> tuple[int, int]:
        """The fewest and the most tiles, not counting the thumbnail."""
        kwargs: Mapping[str, Any] = {**self._defaults, **sizing.kwargs}
        limits = [kwargs["max_dynamic_patch"]]
        if sizing.kwargs.get("min_dynamic_patch", 1) > limits[0]:
            raise RequestError(f"min_dynamic_patch is above max_dynamic_patch ({limits[0]}).")
        if sizing.max_tokens:
            crops = sizing.max_tokens // self._tile_embeddings
            limits.append(crops - 1 if self._thumbnail else crops)
        if "max_pixels" in kwargs:
            limits.append(kwargs["max_pixels"] // self._tile**2)
        most = max(1, min(limits))
        return min(kwargs["min_dynamic_patch"], most), most
