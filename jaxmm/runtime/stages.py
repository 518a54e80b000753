"""What each stage of a step computes on the device. `programs.py` gives these their shapes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.models.families import Blueprint
from jaxmm.models.patches import Patches
from jaxmm.ops.calls import Cache, Ops
from jaxmm.ops.layout import Segments
from jaxmm.ops.selection import Selection
from jaxmm.runtime.adapter_pools import Pools
from jaxmm.runtime.addresses import receipt
from jaxmm.runtime.resident import PageTables, PoolSizes, resident_shapes
from jaxmm.runtime.unpacking import unpack
from jaxmm.scheduler.wire import Layout


def allocate(blueprint: Blueprint, sizes: PoolSizes) -> tuple[dict[str, Any]]:
    """Makes the pools. As a program, it can make them again after a fault without compiling."""
    pools = resident_shapes(blueprint, sizes)
    del pools["weights"]
    return (jax.tree.map(jnp.zeros_like, pools),)


def ops_for(
    blueprint: Blueprint, selection: Selection, live: Array, call: dict[str, Array], **traits: Any
) -> Ops:
    """For a call's own upload."""
    traits |= {"adapter_slots": blueprint.adapter_slots, "adapters": call.get("adapters")}
    return Ops(selection, live, blueprint.devices, **traits)


def encode(
    blueprint: Blueprint,
    encoder: str,
    selection: Selection,
    layout: Layout,
    weights: list[Array],
    adapters: Pools,
    images: Array,
    pixels: Array,
    buffer: Array,
) -> tuple[Array, Array]:
    """Encodes packed crops into the image pool."""
    call = layout.split(buffer)
    patches = Patches(pixels, call["places"], Segments(*call["crops"]), Segments(*call["windows"]))
    ops = ops_for(blueprint, selection, patches.crops.ends[-1:], call)
    model = blueprint.with_weights(weights, adapters)
    rows = model.encode(blueprint.encoders[encoder].kind, ops, patches)
    images = images.at[call["image_rows"]].set(rows, mode="drop", wrap_negative_indices=False)
    return images, receipt(buffer)


def forward(
    blueprint: Blueprint,
    selection: Selection,
    layout: Layout,
    decode_only: bool,
    weights: list[Array],
    adapters: Pools,
    images: Array,
    last_tokens: Array,
    rejected: Array,
    caches: list[Array],
    page_table: PageTables,
    old_hidden: Array,
    old_options: Array,
    buffer: Array,
) -> tuple[list[Cache], PageTables, Array, Array, Array]:
    """Runs the decoder, and leaves the heads their input."""
    call = layout.split(buffer)
    tokens, table, page_table = unpack(
        call,
        images,
        last_tokens,
        rejected if blueprint.speculation else None,
        page_table,
        blueprint.paging,
    )
    live = tokens.batch.query_starts[-1:]
    ops = ops_for(blueprint, selection, live, call, decode_only=decode_only)
    hidden, updated = blueprint.with_weights(weights, adapters).decoder(ops, tokens, caches)
    rows = jnp.arange(len(hidden))
    rows = jnp.where(rows < ops.live, call["first_row"] + rows, len(old_hidden))
    hidden = old_hidden.at[rows].set(hidden, mode="drop")
    return updated, page_table, hidden, _overwrite(old_options, table), receipt(buffer)


def _overwrite(old: Array, new: Array) -> Array:
    """JAX drops an argument that is not used, and with it the donation."""
    return lax.dynamic_update_slice(old, new, (0,) * old.ndim)


def map_pages(tables: PageTables, slot_and_pages: Array) -> tuple[PageTables, None]:
    """Tells the table of a prefix hit's pages, to which no token will be written."""
    return tables._replace(full=tables.full.at[slot_and_pages[0]].set(slot_and_pages[1:])), None


def map_window(tables: PageTables, slot_and_rings: Array) -> tuple[PageTables, None]:
    """The same for the windowed layers' bands."""
    rings = slot_and_rings[1:].reshape(len(tables.windows), -1)
    return tables._replace(windows=tables.windows.at[:, slot_and_rings[0]].set(rings)), None


def copy_state(
    blueprint: Blueprint, caches: list[Array], source_and_target: Array
) -> tuple[list[Array], None]:
    """Saves a request's recurrent state as a snapshot, or restores it from one."""
    source, target = source_and_target
    copied = []
    for spec, cache in zip(blueprint.caches, caches, strict=True):
        if spec.per == "request":
            # Without the barrier, XLA would read the entry from a copy of the pool.
            entry = lax.optimization_barrier(cache[source])
            cache = lax.dynamic_update_index_in_dim(cache, entry, target, axis=0)
        copied.append(cache)
    return copied, None
