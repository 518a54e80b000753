"""What a decoder layer is given in a step, and what it keeps between steps."""

from typing import Any, Literal, NamedTuple

from jax import Array

from jaxmm.models.splits import Split
from jaxmm.ops.layout import PagedBatch, StateBatch


class CacheSpec(NamedTuple):
    """One of a layer's pools: an entry of `shape` for each page or each request."""

    per: Literal["page", "request"]
    shape: tuple[int, ...]
    dtype: Any
    split: Split | None  # of an entry


class Windows(NamedTuple):
    """A step as the windowed layers take it, with a first axis for their bands.

    The pages before each request's window are left out of its table and its length.
    """

    kv_slots: Array  # int32[bands, tokens]
    batch: PagedBatch  # whose page table is int32[bands, requests, pages]


class Tokens(NamedTuple):
    """One step's flat token axis."""

    ids: Array  # int32[tokens]
    is_image: Array  # bool[tokens]
    image_rows: Array  # [tokens, n * width]: the embedding, then an addend for each early layer
    positions: Array  # float32[3, tokens]
    long_context: Array  # int32[tokens]: 1 selects the second rotary table
    kv_slots: Array  # int32[tokens]
    batch: PagedBatch
    states: StateBatch
    windows: Windows | None = None
    ahead: Array | None = None  # int32[tokens]: how many later tokens are of the same image
    own_embeddings: Array | None = None  # [tokens, any width]: those for this layer alone
