"""Makes the decoder's input on the device, from a step's upload and the resident arrays."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmm.common.units import PAGE
from jaxmm.models.step import Tokens
from jaxmm.ops.layout import PagedBatch, StateBatch, indices, owners
from jaxmm.ops.sampling_rows import COLUMNS


def unpack(
    step: dict[str, Array],
    images: Array,
    last_tokens: Array,
    rejected: Array | None,
    page_table: Array,
) -> tuple[Tokens, Array, Array]:
    """The step's tokens, its sampler rows, and the page table with its pages.

    `rejected` is None for a model that checks no drafts.
    """
    step = step | {"positions": lax.bitcast_convert_type(step["positions"], jnp.float32)}
    if rejected is not None:
        step = _less_rejected(step, rejected)
    ids = step["token_ids"]
    image_rows = step["image_rows"]
    starts = step["query_starts"]
    slots = step["request_slots"]
    batch = PagedBatch(starts, step["kv_lengths"], page_table, step["num_decodes"])
    page_table = _with_pages(page_table, batch, slots, step["kv_slots"])
    # Whoever held the slot before, and after a preemption too, a request starts from zero.
    is_fresh = batch.kv_lengths == jnp.diff(starts)
    tokens = Tokens(
        ids=jnp.where(ids < 0, jnp.take(last_tokens, -1 - ids, mode="clip"), ids),
        is_image=image_rows >= 0,
        image_rows=jnp.take(images, image_rows, axis=0, mode="clip"),
        positions=step["positions"],
        long_context=step["long_context"],
        kv_slots=step["kv_slots"],
        batch=batch._replace(page_table=page_table[slots]),
        states=StateBatch(starts, slots, is_fresh.astype(jnp.int32), batch.num_decodes),
    )
    return tokens, step["sampling"], page_table


def _less_rejected(step: dict[str, Array], rejected: Array) -> dict[str, Array]:
    """The host took the last step's drafts to be right. This moves back those that had wrong ones.

    Drafts never leave a page, so neither does the move.
    """
    table = step["sampling"]
    by_row = step["unjudged"] * jnp.take(rejected, table[:, COLUMNS["slot"]], mode="clip")
    requests = len(step["kv_lengths"])
    by_request = jnp.where(jnp.arange(requests) < step["num_decodes"], by_row[:requests], 0)
    kv_slots = step["kv_slots"]
    by_token = by_request[owners(step["query_starts"], len(kv_slots))]
    return step | {
        "sampling": table.at[:, COLUMNS["position"]].subtract(by_row),
        "kv_lengths": step["kv_lengths"] - by_request,
        "positions": step["positions"] - by_token,
        "kv_slots": jnp.where(kv_slots < 0, -1, kv_slots - by_token),
    }


def _with_pages(page_table: Array, batch: PagedBatch, slots: Array, kv_slots: Array) -> Array:
    """The table lives on the device, and learns each page from the tokens written to it."""
    tokens = len(kv_slots)
    row = jnp.where(kv_slots < 0, len(page_table), slots[owners(batch.query_starts, tokens)])
    return page_table.at[row, indices(batch, tokens) // PAGE].set(kv_slots // PAGE, mode="drop")
