"""The image processor of the GLM models: one grid, whose `size` counts an image as two frames."""

from typing import Any

from jaxmm.media.grid import GridProcessor, stated_areas
from jaxmm.media.processor import size_edges
from jaxmm.model_files.folder import ModelFolder, require
from jaxmm.models.glm.config import read_config
from jaxmm.options.parsers import check_number

_FRAMES = 2
_PUBLISHED_SIZE = (12_544, 9_633_792)


class GlmProcessor(GridProcessor):
    placeholder = token = "<|image|>"
    inline = "<|begin_of_image|><|image|><|end_of_image|>"

    def __init__(self, folder: ModelFolder) -> None:
        vision = read_config(folder).vision_config
        settings = folder.image_settings
        require("a vision tower", vision, temporal_patch_size=_FRAMES)
        require("an image processor", settings, temporal_patch_size=_FRAMES)
        least, most = stated_areas({"size": settings.get("size")}, *_PUBLISHED_SIZE)
        super().__init__(vision, settings, (least // _FRAMES, most // _FRAMES))

    def _respell(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        if "size" in kwargs:
            size = size_edges(kwargs["size"], "shortest_edge", "longest_edge")
            for edge, pixels in size.items():
                check_number(edge, pixels, _FRAMES, required=True)
            kwargs["size"] = {edge: pixels // _FRAMES for edge, pixels in size.items()}
        return super()._respell(kwargs)

    def _grid(self, width: int, height: int, min_pixels: int, max_pixels: int) -> list[int]:
        return super()._grid(*self.at_least_a_cell(width, height), min_pixels, max_pixels)
