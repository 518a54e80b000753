"""The tilings of the three attentions: queries, keys, warps, pipeline stages and slices.

Each default is a large tile that compiles without spilling registers.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
import triton

from jaxmm.ops.kernel import Chip, Site, Tiles

_MIN_DOT = 16  # the shortest side of a tensor-core product
_MAX_HEAD = 256  # but for the next
_WIDE_HEAD = 512  # of Gemma 4's full layers; only the paged kernels take it
_MOST_WIDE_QUERY_BYTES = 32 * 1024  # in a decode's tile, so that the smallest card holds keys too
_MAX_CANDIDATES = 4
_MOST_SUMS_FOR_4_WARPS = 8192  # from there on, a decode's results would spill their registers


def shared_bytes(head_dim: int, dtype: Any, tiles: Tiles, chip: Chip) -> int:
    """An upper bound on a block's shared memory, which the compile tests hold Triton to."""
    item_bytes = jnp.dtype(dtype).itemsize
    # An asynchronous product keeps its keys and values in place while the next ones arrive.
    in_use = chip.has_async_products and item_bytes == 2 and tiles.rows >= 64
    buffers = tiles.stages if in_use else tiles.stages - 1
    keys_and_values = buffers * tiles.columns * (head_dim + head_dim // tiles.parts)
    # A sliced tile's scores take none. With them, the default would not seem to fit.
    scores = 0 if in_use and tiles.parts > 1 else tiles.rows * tiles.columns
    reduction_bytes = 1024 if head_dim == _WIDE_HEAD else 2048  # wide tiles only just fit
    return (tiles.rows * head_dim + keys_and_values + scores) * item_bytes + reduction_bytes


def blocks_per_sm(head_dim: int, dtype: Any, tiles: Tiles, chip: Chip) -> int:
    """How many blocks fit in one SM's shared memory."""
    return chip.shared_memory_bytes // shared_bytes(head_dim, dtype, tiles, chip)


def _fitting(
    site: Site, chip: Chip, *candidates: tuple[int, int, int, int], slices: int = 1
) -> list[Tiles]:
    """The candidates that the chip can hold, if the head splits into two powers of two."""
    if site.width % _MIN_DOT or site.width.bit_count() > 2:
        return []
    if site.width > _MAX_HEAD and (site.width != _WIDE_HEAD or site.op == "vit_attention"):
        return []
    tilings = dict.fromkeys(Tiles(*candidate, parts=slices) for candidate in candidates)
    fitting = [tiles for tiles in tilings if blocks_per_sm(site.width, site.dtype, tiles, chip) > 0]
    return fitting[:_MAX_CANDIDATES]


def prefill(site: Site, chip: Chip) -> list[Tiles]:
    if site.width == _WIDE_HEAD:
        return _wide_prefill(site, chip)
    fitting = partial(_fitting, site, chip)
    if site.dtype == "float32":  # multiplied without tensor cores, out of registers
        return fitting((32, 32, 4, 2), (16, 16, 4, 2))
    if chip.has_async_products:
        if site.width > 128:
            # With a window, the usual tile spills on Blackwell under CUDA 13. A smaller goes first.
            spills = chip.capability > 90 and site.window and not site.fp8_kv
            smaller = [(128, 16, 8, 3)] if spills else []
            return fitting(*smaller, (128, 32, 8, 3), (128, 64, 8, 2), (64, 32, 4, 3))
        return fitting((128, 64, 8, 3), (64, 64, 4, 3), (128, 64, 8, 2))
    # Over FP8 pages, Gemma's masks make the usual tile spill in Triton 3.6. A smaller goes first.
    if site.width > 128:
        smaller = [(32, 32, 4, 3)] if site.fp8_kv and site.window else []
        return fitting(*smaller, (64, 32, 8, 3), (32, 32, 4, 3), (64, 32, 4, 2))
    if site.width > 80:
        smaller = [(64, 64, 4, 2)] if site.fp8_kv and site.looks_ahead and not site.window else []
        return fitting(*smaller, (128, 32, 8, 3), (128, 64, 8, 3), (64, 64, 4, 2), (128, 32, 4, 3))
    return fitting((128, 64, 8, 3), (128, 32, 4, 3), (128, 64, 4, 3), (64, 64, 4, 3))


def _wide_prefill(site: Site, chip: Chip) -> list[Tiles]:
    fitting = partial(_fitting, site, chip)
    if site.dtype == "float32":
        return fitting((16, 16, 4, 2))
    if not chip.has_async_products:
        return fitting((32, 32, 8, 3), (32, 32, 8, 2), (16, 32, 4, 2))
    # Halves only just fit a thread's registers. Where they can spill, another tiling goes first.
    halves = fitting((128, 32, 8, 2), (128, 16, 8, 3), slices=2)
    if site.fp8_kv:
        return fitting((128, 32, 8, 2), slices=4) + halves
    return (halves if chip.capability == 90 else halves[::-1]) + fitting((64, 32, 8, 2))


def vit(site: Site, chip: Chip) -> list[Tiles]:
    if site.dtype == "float32" or site.width > 128:
        return prefill(site, chip)
    if 0 < site.span <= 64:  # a taller tile would only add other windows' keys, all masked
        return _fitting(site, chip, (64, 64, 4, 2), (64, 32, 4, 3), (32, 32, 2, 2))
    # No page bounds a tile of keys here.
    wide = [(128, 128, 8, 2)] if chip.has_async_products else []
    usual = [(t.rows, t.columns, t.warps, t.stages) for t in prefill(site, chip)]
    return _fitting(site, chip, *usual, *wide)


def decode(site: Site, chip: Chip) -> list[Tiles]:
    rows = max(_MIN_DOT, triton.next_power_of_2(site.group))
    if site.width == _WIDE_HEAD:
        rows = min(rows, _MOST_WIDE_QUERY_BYTES // (site.width * jnp.dtype(site.dtype).itemsize))
    depths = (64, 3), (32, 3), (32, 2), (64, 2)
    warps = 8 if rows * site.width >= _MOST_SUMS_FOR_4_WARPS else 4
    candidates = [(rows, keys, warps, stages) for keys, stages in depths]
    # Only the queries of many drafts leave room for none of those.
    tilings = _fitting(site, chip, *candidates) or _fitting(site, chip, (rows, _MIN_DOT, warps, 2))
    # With a second block on the SM, loads go on while one of them starts or finishes.
    preferred = [t for t in tilings if blocks_per_sm(site.width, site.dtype, t, chip) >= 2]
    return preferred + [tiles for tiles in tilings if tiles not in preferred]
