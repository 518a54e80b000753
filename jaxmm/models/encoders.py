"""How media reach the decoder. A model has a tuple of encoders, empty for text alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxmm.media.processor import Processor
from jaxmm.models.patches import Patches
from jaxmm.ops.calls import Ops


class Encoder(NamedTuple):
    """Turns crops of one form into rows that take the place of a prompt's tokens."""

    name: str  # its programs are named after it
    processor: Processor  # the host's half
    # The device's half. Given the model with its weights, it returns the rows of crop after crop,
    # each `model.image_row_width` wide.
    encode: Callable[[Any, Ops, Patches], Array]
