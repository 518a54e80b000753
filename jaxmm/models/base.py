"""What the runtime and the loader ask of a family's model."""

import re
from abc import ABC, abstractmethod

from flax import nnx
from jax import Array

from jaxmm.media.parts import AUDIO, VIDEO
from jaxmm.media.processor import VISION
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.decoder import Decoder
from jaxmm.models.encoders import Encoder
from jaxmm.models.patches import Patches
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops

# As some versions of transformers have saved a decoder, and a tower.
_MISSAVED = (
    (r"(model\.)?(language_model\.){2,}", r"\1language_model."),
    (r"model\.language_model\.visual\.", "model.visual."),
)


class Model(nnx.Module, ABC):
    """A decoder, and the weights of any encoders.

    The attribute path of each parameter is its key in converted checkpoints, so it cannot change.
    """

    decoder: Decoder
    unused_tensors: tuple[str, ...] = ()  # glob patterns of the tensors that the loader skips
    # Other spellings of a checkpoint's names, as (pattern, replacement). They apply in order.
    tensor_renames: tuple[tuple[str, str], ...] = ()

    @abstractmethod
    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        """It has weights only for the media that it `takes`."""

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        """For each kind of media that the family takes."""
        return Processors()

    @classmethod
    def encoders(cls, takes: Processors) -> tuple[Encoder, ...]:
        """A video whose crops are single frames goes through the encoder of images."""
        encoders = []
        if takes.image:
            encoders.append(Encoder(VISION, takes.image, cls.encode_images))
        if takes.video and takes.video.encoder == VIDEO:
            encoders.append(Encoder(VIDEO, takes.video, cls.encode_video))
        if takes.audio:
            encoders.append(Encoder(AUDIO, takes.audio, cls.encode_audio))
        return tuple(encoders)

    def encode_images(self, ops: Ops, patches: Patches) -> Array:
        raise NotImplementedError

    def encode_video(self, ops: Ops, patches: Patches) -> Array:
        raise NotImplementedError

    def encode_audio(self, ops: Ops, patches: Patches) -> Array:
        raise NotImplementedError

    @property
    def image_row_width(self) -> int:
        """The width of an encoder's output rows, which is a multiple of the decoder's."""
        return self.decoder.spec.width

    def canonical_name(self, stored_name: str) -> str:
        """A tensor's name as this model's parameters spell it."""
        name = stored_name
        for pattern, replacement in _MISSAVED + self.tensor_renames:
            if re.match(pattern, name):
                name = re.sub(pattern, replacement, name, count=1)
        return name
