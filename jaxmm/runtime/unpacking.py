"""Makes the decoder's input on the device, from a step's upload and the resident arrays."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmm.common.units import PAGE
from jaxmm.models.step import Tokens, Windows
from jaxmm.ops.layout import PagedBatch, StateBatch, indices, owners
from jaxmm.ops.paging import Paging
from jaxmm.ops.sampling_rows import COLUMNS
from jaxmm.runtime.resident import PageTables


def unpack(
    step: dict[str, Array],
    images: Array,
    last_tokens: Array,
    rejected: Array | None,
    tables: PageTables,
    paging: Paging,
) -> tuple[Tokens, Array, PageTables]:
    """The step's tokens, its sampler rows, and the page tables with its pages.

    `rejected` is None for a model that checks no drafts.
    """
    step = step | {"positions": lax.bitcast_convert_type(step["positions"], jnp.float32)}
    if rejected is not None:
        step = _less_rejected(step, rejected)
    ids = step["token_ids"]
    image_rows = step["image_rows"]
    starts = step["query_starts"]
    slots = step["request_slots"]
    batch = PagedBatch(starts, step["kv_lengths"], tables.full, step["num_decodes"])
    tables = _with_pages(tables, batch, step)
    # Whoever held the slot before, and after a preemption too, a request starts from zero.
    is_fresh = batch.kv_lengths == jnp.diff(starts)
    tokens = Tokens(
        ids=jnp.where(ids < 0, jnp.take(last_tokens, -1 - ids, mode="clip"), ids),
        is_image=image_rows >= 0,
        image_rows=jnp.take(images, image_rows, axis=0, mode="clip"),
        positions=step["positions"],
        long_context=step["long_context"],
        kv_slots=step["kv_slots"],
        batch=batch._replace(page_table=tables.full[slots]),
        states=StateBatch(starts, slots, is_fresh.astype(jnp.int32), batch.num_decodes),
        windows=_windows(tables.windows, batch, step, paging) if paging.bands else None,
        ahead=step.get("ahead"),
    )
    return tokens, step["sampling"], tables


def _less_rejected(step: dict[str, Array], rejected: Array) -> dict[str, Array]:
    """The host took the last step's drafts to be right. This moves back those that had wrong ones.

    Drafts never leave a page, so neither does the move.
    """
    table = step["sampling"]
    by_row = step["unjudged"] * jnp.take(rejected, table[:, COLUMNS["slot"]], mode="clip")
    requests = len(step["kv_lengths"])
    by_request = jnp.where(jnp.arange(requests) < step["num_decodes"], by_row[:requests], 0)
    by_token = by_request[owners(step["query_starts"], len(step["kv_slots"]))]
    moved = {
        "sampling": table.at[:, COLUMNS["position"]].subtract(by_row),
        "kv_lengths": step["kv_lengths"] - by_request,
        "positions": step["positions"] - by_token,
    }
    for name in ("kv_slots", "window_slots"):
        if name in step:
            moved[name] = jnp.where(step[name] < 0, -1, step[name] - by_token)
    return step | moved


def _with_pages(tables: PageTables, batch: PagedBatch, step: dict[str, Array]) -> PageTables:
    """The tables live on the device, and learn each page from the tokens written to it."""
    full, windows = tables
    kv_slots = step["kv_slots"]
    tokens = len(kv_slots)
    slots = step["request_slots"][owners(batch.query_starts, tokens)]
    row = jnp.where(kv_slots < 0, len(full), slots)
    page = indices(batch, tokens) // PAGE
    if windows is not None:
        at = windows.at[:, row, page % windows.shape[2]]
        windows = at.set(step["window_slots"] // PAGE, mode="drop")
    return PageTables(full.at[row, page].set(kv_slots // PAGE, mode="drop"), windows)


def _windows(rings: Array, batch: PagedBatch, step: dict[str, Array], paging: Paging) -> Windows:
    first_queries = batch.kv_lengths - jnp.diff(batch.query_starts)
    skipped = jnp.maximum(first_queries - paging.window + 1, 0) // PAGE
    ring = rings.shape[2]
    width = min(ring, paging.window_pages(len(step["kv_slots"])))
    columns = (skipped[:, None] + jnp.arange(width)) % ring
    tables = rings[:, step["request_slots"][:, None], columns]
    shifted = batch._replace(kv_lengths=batch.kv_lengths - skipped * PAGE, page_table=tables)
    return Windows(step["window_slots"], shifted)
