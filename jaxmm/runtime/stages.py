"""What each stage of a step computes on the device. `programs.py` gives these their shapes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.models.encoders import Encoder
from jaxmm.models.families import Blueprint
from jaxmm.models.patches import Patches
from jaxmm.ops.calls import Cache, Ops
from jaxmm.ops.layout import Segments
from jaxmm.ops.sampler import History, Options
from jaxmm.ops.sampling_rows import SAMPLED
from jaxmm.ops.selection import Selection
from jaxmm.runtime.addresses import receipt, reserve_result
from jaxmm.runtime.resident import PoolSizes, ints, resident_shapes
from jaxmm.runtime.unpacking import unpack
from jaxmm.scheduler.wire import HISTORY, Layout


def allocate(blueprint: Blueprint, sizes: PoolSizes) -> tuple[dict[str, Any]]:
    """Makes the pools. As a program, it can make them again after a fault without compiling."""
    pools = resident_shapes(blueprint, sizes)
    del pools["weights"]
    return (jax.tree.map(jnp.zeros_like, pools),)


def encode(
    blueprint: Blueprint,
    encoder: Encoder,
    selection: Selection,
    layout: Layout,
    weights: list[Array],
    images: Array,
    pixels: Array,
    buffer: Array,
) -> tuple[Array, Array]:
    """Encodes packed crops into the image pool."""
    call = layout.split(buffer)
    patches = Patches(pixels, call["places"], Segments(*call["crops"]), Segments(*call["windows"]))
    ops = Ops(selection, patches.crops.ends[-1:], blueprint.devices)
    rows = encoder.encode(blueprint.with_weights(weights), ops, patches)
    images = images.at[call["image_rows"]].set(rows, mode="drop", wrap_negative_indices=False)
    return images, receipt(buffer)


def forward(
    blueprint: Blueprint,
    selection: Selection,
    layout: Layout,
    decode_only: bool,
    weights: list[Array],
    images: Array,
    last_tokens: Array,
    rejected: Array,
    caches: list[Array],
    page_table: Array,
    old_hidden: Array,
    old_options: Array,
    buffer: Array,
) -> tuple[list[Cache], Array, Array, Array, Array]:
    """Runs the decoder, and leaves the sampler its input."""
    tokens, table, page_table = unpack(
        layout.split(buffer),
        images,
        last_tokens,
        rejected if blueprint.speculation else None,
        page_table,
    )
    ops = Ops(selection, tokens.batch.query_starts[-1:], blueprint.devices, decode_only)
    hidden, updated = blueprint.with_weights(weights).decoder(ops, tokens, caches)
    rows = Options.from_table(table).row
    hidden = jnp.where(rows[:, None] >= 0, hidden[rows], old_hidden)
    options = _overwrite(old_options, table)
    return updated, page_table, hidden, options, receipt(buffer)


def _overwrite(old: Array, new: Array) -> Array:
    """JAX drops an argument that is not used, and with it the donation."""
    return lax.dynamic_update_slice(old, new, (0,) * old.ndim)


def map_pages(page_table: Array, slot_and_pages: Array) -> tuple[Array, None]:
    """Tells the table of a prefix hit's pages, to which no token will be written."""
    return page_table.at[slot_and_pages[0]].set(slot_and_pages[1:]), None


def copy_state(
    blueprint: Blueprint, caches: list[Array], source_and_target: Array
) -> tuple[list[Array], None]:
    """Saves a request's recurrent state as a snapshot, or restores it from one."""
    source, target = source_and_target
    copied = []
    for spec, cache in zip(blueprint.model.decoder.caches, caches, strict=True):
        if spec.per == "request":
            # Without the barrier, XLA would read the entry from a copy of the pool.
            entry = lax.optimization_barrier(cache[source])
            cache = lax.dynamic_update_index_in_dim(cache, entry, target, axis=0)
        copied.append(cache)
    return copied, None


def set_history(history: History, counts: Array, buffer: Array) -> tuple[History, None]:
    """Gives a slot the token counts and biases of the request that has just taken it."""
    row = HISTORY.split(buffer)
    slot = row["slot"][0]
    return History(
        history.counts.at[slot].set(counts), history.biases.at[slot].set(row["biases"])
    ), None


def sample(
    blueprint: Blueprint,
    selection: Selection,
    rows: int,
    weights: list[Array],
    hidden: Array,
    table: Array,
    last_tokens: Array,
    history: History,
    banned: Array,
) -> tuple[Array, History, Array]:
    """Computes logits for the rows that sample, and leaves each token where the next step looks."""
    shape = ints(rows, SAMPLED.itemsize // 4)
    result, (hidden, table) = reserve_result(shape, (hidden[:rows], table[:rows]))
    options = Options.from_table(table)
    ops = Ops(selection, jnp.array([rows]), blueprint.devices)
    logits = blueprint.with_weights(weights).decoder.logits(ops, hidden)
    ids, logprobs = ops.sample(logits, table, history, banned)
    last_tokens = last_tokens.at[options.slot].set(ids[:, 0], mode="drop")
    sampled = jnp.concat([ids, lax.bitcast_convert_type(logprobs, jnp.int32)], axis=1)
    result = lax.dynamic_update_slice(result, sampled, (0, 0))
    return last_tokens, history.after(options, ids[:, 0]), result
