"""The arrays that stay on each device between steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

from jaxmm.common.units import cdiv
from jaxmm.models.families import Blueprint
from jaxmm.models.splits import part_shape
from jaxmm.ops.paging import Paging
from jaxmm.ops.sampler import History
from jaxmm.ops.sampling_rows import SAMPLING
from jaxmm.params import MAX_BIASES
from jaxmm.runtime.addresses import piece_shapes


class PoolSizes(NamedTuple):
    pages: int
    image_rows: int
    requests: int
    pages_per_request: int
    ban_rows: tuple[int, ...] = ()  # the requests of each program that samples
    snapshots: int = 0  # entries of recurrent state, after those of the requests
    step_tokens: int = 1


class PageTables(NamedTuple):
    full: Any  # int32[requests, pages]
    windows: Any  # int32[bands, requests, ring], or None. A request's page i is at i % ring.


def ring_size(paging: Paging, sizes: PoolSizes) -> int:
    return min(paging.window_pages(sizes.step_tokens), sizes.pages_per_request)


def resident_shapes(blueprint: Blueprint, sizes: PoolSizes) -> dict[str, Any]:
    """By the names under which programs read and update them."""
    model = blueprint.model
    spec = model.decoder.spec
    weights = [
        Shape(part_shape(weight.split, weight.shape, blueprint.devices), weight.dtype)
        for weight in blueprint.weights
    ]
    entries = {"page": sizes.pages, "request": sizes.requests + sizes.snapshots}
    caches = [
        Shape((entries[c.per], *part_shape(c.split, c.shape, blueprint.devices)), c.dtype)
        for c in blueprint.caches
    ]
    shapes = {
        "weights": weights,
        "caches": caches,
        "images": Shape((sizes.image_rows, model.image_row_width), blueprint.dtype),
        "page_table": _page_tables(blueprint.paging, sizes),
        "adapters": _adapter_pools(blueprint),
        "last_tokens": ints(sizes.requests),
        "rejected": ints(sizes.requests),  # how many of each slot's latest drafts were wrong
        # What the decoder leaves for the heads: a row for each token, and the sampler's table.
        "hidden": Shape((sizes.step_tokens, spec.width), blueprint.dtype),
        "options": ints(sizes.requests, SAMPLING.itemsize // 4),
    }
    if blueprint.pooling:
        return shapes
    return shapes | {
        "history": History(
            counts=Shape((sizes.requests, spec.vocab), jnp.uint16),
            biases=ints(sizes.requests, 2, MAX_BIASES),
        ),
        # Always zero. They spare an upload in steps where no token is banned.
        "no_bans": {rows: piece_shapes(ban_bits(rows, spec.vocab)) for rows in sizes.ban_rows},
    }


def _adapter_pools(blueprint: Blueprint) -> list[tuple[Shape, Shape]]:
    """The down and the up factors of each pool."""
    layout, dtype = blueprint.adapters, blueprint.dtype
    pools = zip(layout.entries, layout.pools, strict=True) if layout else ()
    return [
        (Shape((entries, rank, inputs), dtype), Shape((entries, outputs, rank), dtype))
        for entries, (rank, inputs, outputs) in pools
    ]


def _page_tables(paging: Paging, sizes: PoolSizes) -> PageTables:
    windows = ints(paging.bands, sizes.requests, ring_size(paging, sizes)) if paging.bands else None
    return PageTables(ints(sizes.requests, sizes.pages_per_request), windows)


def ints(*shape: int) -> Shape:
    return Shape(shape, jnp.int32)


def ban_bits(rows: int, vocab: int) -> Shape:
    """A bit for each token of each row."""
    return Shape((rows, cdiv(vocab, 32)), jnp.uint32)


def byte_size(shapes: Any) -> int:
    return sum(shape.size * shape.dtype.itemsize for shape in jax.tree.leaves(shapes))
