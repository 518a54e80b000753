"""The table of the kinds of media. Each goes through the same stages, with a type for each:

    read -> MediaPart, open -> OpenedPart, measure -> MeasuredMedia, decode -> MediaUnit

The device then encodes each unit, with the encoder that the family's `Processor` names.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxmm.media.decoders import Decoders
from jaxmm.media.kinds import audio, image, video
from jaxmm.media.measured import Sizer
from jaxmm.media.parts import AUDIO, FILE, IMAGE, VIDEO, MediaPart, Opened


class MediaKind(NamedTuple):
    noun: str
    part_types: tuple[str, ...]  # as OpenAI, vLLM, SGLang and Qwen spell them
    read: Callable[[Mapping[str, Any], str], MediaPart]
    open: Callable[[MediaPart, Decoders], Opened]
    sizer: type[Sizer] | None  # None for a document, whose pages are measured as images
    most_parts: int = 64  # in a prompt, unless --limit-mm-per-prompt says otherwise


KINDS = {
    IMAGE: MediaKind(
        noun="an image",
        part_types=("image_url", "image", "image_pil"),
        read=image.read_image,
        open=image.open_image,
        sizer=image.ImageSizer,
        most_parts=4096,
    ),
    VIDEO: MediaKind(
        noun="a video",
        part_types=("video_url", "video"),
        read=video.read_video,
        open=video.open_video,
        sizer=video.VideoSizer,
    ),
    AUDIO: MediaKind(
        noun="audio",
        part_types=("audio_url", "audio", "input_audio"),
        read=audio.read_audio,
        open=audio.open_audio,
        sizer=audio.AudioSizer,
    ),
    FILE: MediaKind(
        noun="a file",
        part_types=("file",),
        read=image.read_file,
        open=image.open_file,
        sizer=None,
    ),
}
KINDS_BY_PART_TYPE = {name: kind for kind in KINDS.values() for name in kind.part_types}
