"""What the runtime asks of a family's model."""

from abc import ABC, abstractmethod

from flax import nnx
from jax import Array

from jaxmm.folder import ModelFolder
from jaxmm.models.decoder import Decoder
from jaxmm.models.vit import Patches
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops


class VisionLanguageModel(nnx.Module, ABC):
    decoder: Decoder
    image_row_width: int  # at least the decoder's width
    unused_tensors: tuple[str, ...] = ()  # patterns of checkpoint names that it has no use for

    @abstractmethod
    def __init__(self, at: Scope, folder: ModelFolder) -> None: ...

    @abstractmethod
    def encode(self, ops: Ops, patches: Patches) -> Array:
        """`[patches / merge**2, image_row_width]`, in the order of the patches."""
