"""The host's halves of a model's encoders, by the kind of media."""

from collections.abc import Mapping
from typing import Any, cast

from jaxmm.errors import RequestError
from jaxmm.media.audio import AudioProcessor
from jaxmm.media.parts import AUDIO, IMAGE, VIDEO
from jaxmm.media.processor import ImageProcessor, ImageSizing, Processor
from jaxmm.media.video import VideoProcessor
from jaxmm.media.video_settings import VIDEO_KWARGS, VideoSettings


class Processors:
    def __init__(self, *taken: Processor | None, why_not: Mapping[str, str] | None = None) -> None:
        """`why_not` explains each kind that the family takes and this model does not."""
        self.by_kind = {processor.kind: processor for processor in taken if processor}
        self.why_not = dict(why_not or {})
        self.image = cast(ImageProcessor | None, self.by_kind.get(IMAGE))
        self.video = cast(VideoProcessor | None, self.by_kind.get(VIDEO))
        self.audio = cast(AudioProcessor | None, self.by_kind.get(AUDIO))

    @property
    def by_encoder(self) -> dict[str, Processor]:
        """Where kinds share an encoder, as single frames do that of images, it is the first's."""
        first: dict[str, Processor] = {}
        for processor in self.by_kind.values():
            first.setdefault(processor.encoder, processor)
        return first

    @property
    def have_spans(self) -> bool:
        return any(processor.attends_both_ways for processor in self.by_kind.values())

    def without(self, reasons: Mapping[str, str]) -> "Processors":
        kept = [processor for kind, processor in self.by_kind.items() if kind not in reasons]
        return Processors(*kept, why_not={**self.why_not, **reasons})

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
