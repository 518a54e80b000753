"""The limits for which a model's programs are compiled."""

from typing import NamedTuple


class Limits(NamedTuple):
    """The settings that decide the programs' shapes, all resolved."""

    max_model_len: int
    max_image_tokens: int
    max_num_seqs: int
    max_num_batched_tokens: int
