"""A recording in a request. It becomes a unit for each window of sound."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxmm.errors import RequestError
from jaxmm.media.audio import AudioProcessor
from jaxmm.media.clip import Sound, clip_file
from jaxmm.media.decoders import Decoders
from jaxmm.media.measured import Decoded, MeasuredMedia, Sizer
from jaxmm.media.parts import AUDIO, MediaPart, OpenedPart, read_part
from jaxmm.media.sources import as_url, bytes_or_path
from jaxmm.media.unit import MediaUnit

_STATED_SECONDS_SLACK = 2  # by which a sound may be shorter than its packets say


def read_audio(part: Mapping[str, Any], where: str) -> MediaPart:
    if part["type"] == "input_audio":
        part = {**part, "input_audio": _input_audio(part.get("input_audio"), where)}
    audio = read_part(part, where, AUDIO)
    if settings := list(audio.settings):
        raise RequestError(f"{where} sets {settings[0]!r:.40}; audio has no settings.")
    return audio


def open_audio(part: MediaPart, decoders: Decoders) -> Sound:
    return Sound(clip_file(bytes_or_path(part.source, "audio"), AUDIO, decoders))


@dataclass(frozen=True)
class MeasuredAudio(MeasuredMedia):
    processor: AudioProcessor
    sound: Sound

    def markup(self) -> str:
        return self.processor.token * self.embeddings

    def decode(self, indices: np.ndarray) -> Decoded:
        units = []
        for crop in self.processor.crops(self.sound.decode(self.processor.rate)):
            rows = len(crop.pixels)
            own, indices = indices[:rows], indices[rows:]
            units += _unbroken(self._unit([crop], own, np.arange(len(own)), rows))
        return Decoded(units, [])


class AudioSizer(Sizer):
    def measure(self, opened: OpenedPart[Sound]) -> MeasuredAudio:
        """A sound that is surely over the context is refused before any of it is decoded."""
        part, sound = opened
        processor = self.limits.processors.audio
        assert processor
        seconds = sound.stated_seconds
        least_samples = int((seconds - _STATED_SECONDS_SLACK) * processor.rate)
        if (
            least_samples > processor.rate
            and processor.embeddings(least_samples) > self.limits.context
        ):
            tokens = processor.embeddings(int(seconds * processor.rate))
            raise RequestError(
                f"the sound lasts {seconds:,.0f} s, which is about {tokens} tokens, but this "
                f"model's maximum context length is {self.limits.context} tokens. Shorten it, or "
                "raise --max-model-len"
            )
        return MeasuredAudio(
            part, processor, processor.embeddings(sound.length(processor.rate)), sound
        )


def _input_audio(value: Any, where: str) -> dict[str, Any]:
    """Its `format` is not needed, since the bytes tell."""
    data = value.get("data") if isinstance(value, Mapping) else None
    if not isinstance(data, str):
        raise RequestError(f"{where}.input_audio must be an object whose data is base64.")
    others = {key: each for key, each in value.items() if key not in ("data", "format")}
    return {**others, "url": as_url(data)}


def _unbroken(window: MediaUnit) -> list[MediaUnit]:
    """A window of sound, cut wherever frames lie among its tokens, as no two units may overlap."""
    breaks = np.flatnonzero(np.diff(window.indices) > 1) + 1
    pieces = zip(np.split(window.indices, breaks), np.split(window.order, breaks), strict=True)
    return [
        replace(window, indices=indices, order=order, continues=bool(order[0]))
        for indices, order in pieces
    ]
