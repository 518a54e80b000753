"""Which of the cache's arrays each layer uses.

Usually a layer has arrays of its own. With sliding windows, layers share them, so that any page of
the pool can serve either kind of layer. There are then just enough arrays for the full layers. The
windowed layers are dealt over the same arrays, and each round of them is a band, which has its own
page table. A layer whose page is smaller than an array's entry takes a part of one.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmm.common.units import PAGE, cdiv
from jaxmm.errors import ModelError
from jaxmm.models.decoder_layer import DecoderLayer
from jaxmm.models.spec import AttentionSpec
from jaxmm.models.splits import part_shape
from jaxmm.models.step import CacheSpec, Tokens
from jaxmm.ops.paging import Paging


class Place(NamedTuple):
    """Where one layer's cache lies."""

    arrays: Sequence[int]
    shapes: Sequence[tuple[int, ...]]  # of its entry in each, on one device
    band: int | None = None  # None for the full layers' table
    part: int = 0
    parts: int = 1  # of an array's entry

    def views(self, caches: Sequence[Array]) -> list[Array]:
        pairs = zip(self.arrays, self.shapes, strict=True)
        return [caches[index].reshape(-1, *shape) for index, shape in pairs]

    def put_back(self, views: Sequence[Any], caches: list[Any]) -> None:
        """A recurrent layer may give back an update that is still pending, in place of an array."""
        for index, view in zip(self.arrays, views, strict=True):
            caches[index] = view.reshape(caches[index].shape) if isinstance(view, Array) else view

    def addressed(self, tokens: Tokens) -> Tokens:
        """The step, with the slots and the page table of these views."""
        slots, batch = tokens.kv_slots, tokens.batch
        if self.band is not None:
            assert tokens.windows
            slots, batch = tokens.windows.kv_slots[self.band], tokens.windows.batch
            batch = batch._replace(page_table=batch.page_table[self.band])
        if self.parts > 1:
            pages = slots // PAGE * self.parts + self.part
            slots = jnp.where(slots < 0, -1, pages * PAGE + slots % PAGE)
            batch = batch._replace(page_table=batch.page_table * self.parts + self.part)
        return tokens._replace(kv_slots=slots, batch=batch, windows=None)


class KvLayout(NamedTuple):
    caches: list[CacheSpec]  # one for each array
    places: list[Place]  # one for each layer
    paging: Paging


def kv_layout(layers: Sequence[DecoderLayer], devices: int) -> KvLayout:
    owners = [layer for layer in layers if layer.mixer.caches]
    is_windowed = any(_window(layer) for layer in layers)
    caches, places, paging = (_shared if is_windowed else _apart)(owners, devices)
    # A layer with no cache reads that of the last layer with the same window.
    own = iter(places)
    latest: dict[int | None, Place] = {}
    of_all = []
    for layer in layers:
        if layer.mixer.caches:
            latest[_window(layer)] = next(own)
        of_all.append(latest[_window(layer)])
    return KvLayout(caches, of_all, paging)


def _apart(layers: Sequence[DecoderLayer], devices: int) -> KvLayout:
    caches: list[CacheSpec] = []
    places = []
    for layer in layers:
        own = layer.mixer.caches
        arrays = range(len(caches), len(caches) + len(own))
        places.append(Place(arrays, [_entry_shape(cache, devices) for cache in own]))
        caches += own
    return KvLayout(caches, places, Paging())


def _shared(layers: Sequence[DecoderLayer], devices: int) -> KvLayout:
    windows = [_window(layer) for layer in layers]
    shapes = [_entry_shape(layer.mixer.caches[0], devices) for layer in layers]
    sizes = [math.prod(shape) for shape in shapes]
    entry = max(sizes)
    [window, *other_windows] = {each for each in windows if each}
    size_by_window = dict(zip(windows, sizes, strict=True))
    is_regular = all(
        size == size_by_window[each] and entry % size == 0
        for each, size in zip(windows, sizes, strict=True)
    )
    if other_windows or not is_regular:
        raise ModelError("jaxmm does not implement this mix of sliding windows and head sizes.")

    entries = {
        each: cdiv(windows.count(each) * size, entry) for each, size in size_by_window.items()
    }
    arrays = entries.get(None) or entries[window]
    places = []
    for index, (each, shape, size) in enumerate(zip(windows, shapes, sizes, strict=True)):
        parts = entry // size
        number, part = divmod(windows[:index].count(each), parts)
        band, array = divmod(number, arrays)
        places.append(Place([array], [shape], band if each else None, part, parts))
    largest = layers[sizes.index(entry)].mixer.caches[0]
    paging = Paging(None in entries, window, cdiv(entries[window], arrays))
    return KvLayout([largest] * arrays, places, paging)


def _window(layer: DecoderLayer) -> int | None:
    return layer.spec.mixer.window if isinstance(layer.spec.mixer, AttentionSpec) else None


def _entry_shape(cache: CacheSpec, devices: int) -> tuple[int, ...]:
    return part_shape(cache.split, cache.shape, devices)
