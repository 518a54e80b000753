"""What the runtime and the loader ask of a family's model."""

import re
from abc import ABC, abstractmethod

from flax import nnx
from jax import Array

from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.decoder import Decoder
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

    def encode(self, kind: str, ops: Ops, patches: Patches) -> Array:
        """The rows of crop after crop, each `image_row_width` wide.

        A family has a method such as `encode_image` for each kind with an encoder of its own.
        """
        return getattr(self, f"encode_{kind}")(ops, patches)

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
