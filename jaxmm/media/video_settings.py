"""How a caller asks for a video to be sampled, in the spellings of Qwen, vLLM and transformers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from jaxmm.errors import RequestError
from jaxmm.media.clip_decoder import MAX_FRAME_PIXELS
from jaxmm.media.picture import MAX_ASPECT_RATIO
from jaxmm.media.processor import size_edges
from jaxmm.options.parsers import check_number

MAX_FRAMES = 4096  # that are taken from one video
_ALIASES = {"nframes": "num_frames", "load_audio_from_video": "use_audio_in_video"}
_COUNTS = ("num_frames", "min_frames", "max_frames")
_RATES = ("fps", "sample_fps")
_SWITCHES = ("do_sample_frames", "use_audio_in_video")
_SIDES = ("resized_width", "resized_height")
# The keys of mm_processor_kwargs that concern only videos, and those that images share.
VIDEO_KWARGS = (*_COUNTS, *_RATES, *_SWITCHES, *_ALIASES, "total_pixels")
SHARED_KWARGS = ("min_pixels", "max_pixels", "size", "do_resize")


@dataclass(frozen=True)
class VideoSettings:
    """None leaves a setting to the model."""

    fps: float | None = None
    sample_fps: float | None = None  # at which a list of frames was taken
    num_frames: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    do_sample_frames: bool | None = None  # false takes every frame, unless a rate or count is set
    min_pixels: int | None = None  # of a frame
    max_pixels: int | None = None
    total_pixels: int | None = None  # of all frames, as Qwen counts: two frames are one
    size: Mapping[str, int] | None = None  # as the model's own video processor means it
    resized_width: int | None = None
    resized_height: int | None = None
    do_resize: bool | None = None  # false keeps the frames' own size
    use_audio_in_video: bool | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        values = {}
        for spelling, value in given.items():
            name = _ALIASES.get(spelling, spelling)
            if name not in known:
                raise RequestError(
                    f"A video does not take {spelling!r:.40}. It takes {', '.join(known)}."
                )
            if name in _RATES and isinstance(value, list | tuple) and len(value) == 1:
                [value] = value
            is_unset = value is None or (name in ("fps", "num_frames") and value == -1)  # vLLM's
            if not is_unset:
                _check(name, value)
                values[name] = value
        settings = cls(**values)
        settings._check_pairs()
        return settings

    @classmethod
    def parse_each(cls, given: Mapping[str, Any], videos: int) -> list[Self]:
        """For so many videos. `fps` may list a rate for each, as qwen-vl-utils returns it."""
        rates = given.get("fps")
        if not isinstance(rates, list | tuple) or len(rates) == 1:
            return [cls.parse(given)] * videos
        if len(rates) != videos:
            raise RequestError(f"fps lists {len(rates)} rates, but there are {videos} video(s).")
        cls.parse({**given, "fps": None})  # which checks the rest, even if there is no video
        return [cls.parse({**given, "fps": rate}) for rate in rates]

    def over(self, defaults: "VideoSettings") -> "VideoSettings":
        """These, and `defaults` where they are silent. A rate or a count replaces both."""
        if self.fps or self.num_frames:
            defaults = replace(defaults, fps=None, num_frames=None)
        return replace(defaults, **{k: v for k, v in vars(self).items() if v is not None})

    @property
    def fixes_sampling(self) -> bool:
        return bool(self.fps or self.num_frames or self.min_frames or self.takes_every_frame)

    @property
    def takes_every_frame(self) -> bool:
        return self.do_sample_frames is False and not (self.fps or self.num_frames)

    @property
    def fixes_size(self) -> bool:
        return bool(self.min_pixels or self.resized_width or self.do_resize is False)

    @property
    def sets_size(self) -> bool:
        return bool(self.fixes_size or self.max_pixels or self.total_pixels or self.size)

    def _check_pairs(self) -> None:
        for what in ("frames", "pixels"):
            least = getattr(self, f"min_{what}") or 0
            if least > (getattr(self, f"max_{what}") or math.inf):
                raise RequestError(f"min_{what} is above max_{what}.")
        sides = [side for side in (self.resized_width, self.resized_height) if side]
        if len(sides) == 1:
            raise RequestError("resized_height and resized_width must be given together.")
        if sides and max(sides) > MAX_ASPECT_RATIO * min(sides):
            raise RequestError(f"One resized side is over {MAX_ASPECT_RATIO} times the other.")


def _check(name: str, value: Any) -> None:
    if name in (*_SWITCHES, "do_resize"):
        if not isinstance(value, bool):
            raise RequestError(f"{name} must be true or false.")
    elif name in _RATES:
        check_number(name, value, 0.001, 1000, whole=False)
    elif name in _COUNTS:
        check_number(name, value, 1, MAX_FRAMES)
    elif name == "size":
        for edge, area in size_edges(value, "shortest_edge", "longest_edge").items():
            check_number(edge, area, 1, 2**63, required=True)
    else:
        check_number(name, value, 1, MAX_FRAME_PIXELS if name in _SIDES else 2**63)
