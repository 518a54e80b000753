"""The image processor of PaddleOCR-VL: one grid."""

from jaxmm.media.grid import GridProcessor, stated_areas
from jaxmm.model_files.folder import ModelFolder, require

_PUBLISHED_AREAS = (147_384, 2_822_400)
_DEFAULT_AREAS = (384 * 384, 1536 * 1536)  # transformers', for a file that states none


class PaddleOCRProcessor(GridProcessor):
    placeholder = token = "<|IMAGE_PLACEHOLDER|>"
    inline = "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>"

    def __init__(self, folder: ModelFolder) -> None:
        settings = folder.image_settings
        require("an image processor", settings, temporal_patch_size=1)
        areas = stated_areas(settings, *_DEFAULT_AREAS) if settings else _PUBLISHED_AREAS
        super().__init__(folder.config.vision_config, settings, areas)

    def at_least_a_cell(self, width: int, height: int) -> tuple[int, int]:
        """Its reference rounds to the nearest pixel, a side at a time."""
        cell = self.cell
        if height < cell:
            width, height = round(width * cell / height), cell
        if width < cell:
            width, height = cell, round(height * cell / width)
        return width, height

    def _grid(self, width: int, height: int, min_pixels: int, max_pixels: int) -> list[int]:
        return super()._grid(*self.at_least_a_cell(width, height), min_pixels, max_pixels)
