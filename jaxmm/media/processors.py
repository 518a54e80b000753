"""The host's halves of a model's encoders, by the kind of media."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxmm.errors import RequestError
from jaxmm.media.audio import AudioProcessor
from jaxmm.media.parts import AUDIO, IMAGE, VIDEO
from jaxmm.media.processor import ImageProcessor, ImageSizing
from jaxmm.media.video import VideoProcessor
from jaxmm.media.video_settings import VIDEO_KWARGS, VideoSettings

type Processor = ImageProcessor | VideoProcessor | AudioProcessor


class Processors(NamedTuple):
    """Each is None if the model does not take that kind."""

    image: ImageProcessor | None = None
    video: VideoProcessor | None = None
    audio: AudioProcessor | None = None
    why_not: Mapping[str, str] = {}  # for a kind that the family takes, and this model does not

    def by_kind(self) -> dict[str, Processor]:
        every = {IMAGE: self.image, VIDEO: self.video, AUDIO: self.audio}
        return {kind: processor for kind, processor in every.items() if processor}

    def read_kwargs(
        self, max_image_tokens: int | None, kwargs: Any
    ) -> tuple[ImageSizing, VideoSettings]:
        """Checks mm_processor_kwargs, and parts those for images from those for videos."""
        sizing, for_videos = self.split_kwargs(max_image_tokens, kwargs)
        return sizing, VideoSettings.parse(for_videos)

    def split_kwargs(
        self, max_image_tokens: int | None, kwargs: Any
    ) -> tuple[ImageSizing, dict[str, Any]]:
        """The same, but those for videos are not yet checked."""
        if not isinstance(kwargs, Mapping | None):
            raise RequestError("mm_processor_kwargs must be an object.")
        assert self.image
        for_images = dict(kwargs or {})
        for_videos = {}
        if self.video:
            for_videos = {key: for_images.pop(key) for key in VIDEO_KWARGS if key in for_images}
        return self.image.sizing(max_image_tokens, for_images), for_videos
