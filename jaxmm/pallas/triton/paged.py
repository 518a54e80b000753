"""What prefill and decode share: the walk over a request's pages, and lists of work for blocks.

A work list is an int32 table with one row per item. A few XLA operations make it from the batch,
and XLA keeps one copy of them for all layers. Its length is the most that the bucket could need.
"""

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from jaxmm.common import units
from jaxmm.ops.kernel import Launch
from jaxmm.ops.layout import Fp8Pages, PagedBatch
from jaxmm.pallas.triton import flash, narrow


@triton.jit
def fold_pages(
    softmax: tl.tuple,
    q: tl.tuple,
    pages_ptr: tl.tensor,
    kv_scales_ptr: tl.tensor,  # None unless the pages hold FP8 codes
    table_ptr: tl.tensor,  # the request's row of the page table
    kv_head: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    limits: tl.tensor,  # how many keys each row sees; None if all see all, in whole tiles
    KV_HEADS: tl.constexpr,
    SCALE: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    KEYS: tl.constexpr,
    firsts: tl.tensor = None,  # with `limits` and a window, the first key that each row sees
    gap: tl.tuple = None,  # the start and the end of whole tiles to leave out
    column: tl.tensor = 0,  # where the softmax's slice of each value starts
) -> tl.tuple:
    """Add the keys from `low`, a multiple of `KEYS`, up to `high`. See also `scale_values`."""
    PAGE: tl.constexpr = units.PAGE
    tl.static_assert(PAGE % KEYS == 0, "a tile of keys must lie within one page")
    HEAD: tl.constexpr = BODY + TAIL
    VALUES: tl.constexpr = KV_HEADS * PAGE * HEAD  # from a key to its value
    DTYPE: tl.constexpr = q[0].dtype
    SLICE: tl.constexpr = softmax[2].shape[1]  # of a value: all of its body, or less
    scale = SCALE if kv_scales_ptr is None else SCALE * tl.load(kv_scales_ptr)
    keys = tl.arange(0, KEYS)
    stop = high if gap is None else high - (gap[1] - gap[0])
    for step in range(low, stop, KEYS):
        at = step if gap is None else tl.where(step < gap[0], step, step + gap[1] - gap[0])
        page = tl.load(table_ptr + at // PAGE).to(tl.int64)
        tile = pages_ptr + page * (2 * VALUES) + (kv_head * PAGE + at % PAGE) * HEAD
        tile += keys[:, None] * HEAD
        if limits is None:
            k = _load_stored(tile, None, DTYPE, BODY, TAIL)
            v = _load_stored(tile + (VALUES + column), None, DTYPE, SLICE, TAIL)
            softmax = flash.fold(softmax, q, k, v, None, scale, TAIL)
        else:
            real = keys[:, None] < high - at  # the rest of the page may hold NaN
            k = _load_stored(tile, real, DTYPE, BODY, TAIL)
            v = _load_stored(tile + (VALUES + column), real, DTYPE, SLICE, TAIL)
            visible = keys[None, :] < limits - at
            if firsts is not None:
                visible &= keys[None, :] >= firsts - at
            softmax = flash.fold(softmax, q, k, v, visible, scale, TAIL)
    return softmax


@triton.jit
def _load_stored(
    starts: tl.tensor, real: tl.tensor, DTYPE: tl.constexpr, BODY: tl.constexpr, TAIL: tl.constexpr
) -> tl.tuple:
    """Keys or values in `DTYPE`. FP8 codes are widened, which is exact, but not yet scaled."""
    body, tail = flash.load_heads(starts, real, BODY, TAIL)
    if body.dtype == tl.uint8:
        body = narrow.from_fp8(body, DTYPE)
        tail = narrow.from_fp8(tail, DTYPE)
    return body, tail


@triton.jit
def scale_values(softmax: tl.tuple, kv_scales_ptr: tl.tensor) -> tl.tuple:
    """Applies the scale of FP8 values, once all of a block's pages have been folded."""
    row_max, total, body, tail = softmax
    if kv_scales_ptr is not None:
        scale = tl.load(kv_scales_ptr + 1)
        body *= scale
        tail *= scale
    return row_max, total, body, tail


def window_start(keys: Array, window: int, columns: int) -> Array:
    """The start of the first tile of `columns` keys that holds any of the last `window` `keys`."""
    return jnp.maximum(keys - window, 0) // columns * columns


def page_arrays(pages: Array | Fp8Pages) -> list[Array | None]:
    """What a kernel takes as `pages_ptr` and `kv_scales_ptr`."""
    return list(pages) if isinstance(pages, Fp8Pages) else [pages, None]


def pipelined(launch: Launch) -> Launch:
    """Keep as many tiles in flight through `fold_pages` as `tiles.stages` would without pages.

    Triton shares a loop's stages equally between a page's number and the loads that depend on it.
    """
    return launch._replace(tiles=launch.tiles._replace(stages=2 * launch.tiles.stages - 1))


def table_width(batch: PagedBatch) -> Array:
    """The page table's width as int32[1], for a kernel to load.

    The plan sets it after the trials. As a constant, or a scalar on which Triton specialises, it
    would make the kernel that is served differ from the one that was checked.
    """
    return jnp.array([batch.page_table.shape[1]], jnp.int32)


@triton.jit
def read_item(item_ptr: tl.tensor) -> tl.tuple:
    """Four columns of one row of a work list."""
    return tl.load(item_ptr), tl.load(item_ptr + 1), tl.load(item_ptr + 2), tl.load(item_ptr + 3)


def longest_first(costs: Array, *columns: Array) -> Array:
    """A work list of these columns. Blocks start in order, so the short ones fill the last wave."""
    return jnp.stack(columns, axis=1)[jnp.argsort(-costs)]
