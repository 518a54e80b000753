"""Combines the results of attention over several parts of the keys.

Grid: lanes x KV heads blocks of one warpgroup, about as many as the card holds at once. The lanes
take turns at the slabs of 8 rows. A run is a decode's query heads or a prefill's tile. A block
reads the parts of its slab's run, and skips a slab whose run has none. There are no barriers:
results leave through shared memory that nothing else uses, and the block waits for each copy.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.ops.kernel import HELPER_SCOPE, Launch
from jaxmm.pallas.mosaic.pipeline import kernel_options
from jaxmm.pallas.mosaic.reuse import one_binary
from jaxmm.pallas.mosaic.softmax import LOWEST, per_row
from jaxmm.pallas.mosaic.tasks import Buffer, Ref
from jaxmm.pallas.mosaic.tiling import ROW_ALIGNMENT, sms_of, swizzled

_BLOCKS_PER_SM = 4  # as many as its registers hold
_PARTS_AT_ONCE = 8  # the loop is bound by the latency of its loads, so it issues several together
# wgmma's layout needs 64 rows. This one has 8, and lays the four warps side by side.
_TILE = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 32), (8,), (2,))), warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1
)
_ROW = _TILE.reduce(1)


class Partials(NamedTuple):
    """Attention over each part of the keys on its own."""

    results: Buffer  # [parts, kv_heads, a multiple of 8 rows, head_dim]
    log_totals: Buffer  # float32[parts, kv_heads, as many rows or more]: `Softmax.log_total`


class Places(Protocol):
    """Where the slabs lie in a kernel's result. It is hashable."""

    def of(self, slab: Array, kv_head: Array) -> Any:
        """The index of a KV head's slab. Slabs are numbered through all the runs."""


def merge(
    partials: Partials,
    parts: Array,
    slabs: Buffer,
    out: Array | jax.ShapeDtypeStruct,
    places: Places,
    launch: Launch,
) -> Array:
    """Writes each run's results into `out`, or into a new array of that type.

    `parts` is each run's first and last part. Only the first `slabs[0]` slabs are looked at.
    """
    into = None if isinstance(out, jax.ShapeDtypeStruct) else out
    out_type = jax.ShapeDtypeStruct(out.shape, out.dtype)
    with jax.named_scope(HELPER_SCOPE):
        return _launch(
            partials, parts, slabs, into, places=places, out_type=out_type, launch=launch
        )


@one_binary
def _launch(
    partials: Partials,
    parts: Array,
    slabs: Array,
    into: Array | None,
    *,
    places: Places,
    out_type: jax.ShapeDtypeStruct,
    launch: Launch,
) -> Array:
    _, kv_heads, rows, width = partials.results.shape
    slabs_of_a_run = rows // ROW_ALIGNMENT
    lanes = max(_BLOCKS_PER_SM * sms_of(launch) // kv_heads, 1)

    def body(partials: Partials, parts: Ref, slabs: Ref, out: Ref, staging: Ref) -> None:
        lane = lax.axis_index("lane")
        head = lax.axis_index("head")

        @pl.loop(0, lax.div(slabs[0] - lane + lanes - 1, lanes))
        def _(turn: Array) -> None:
            slab = turn * lanes + lane
            run = lax.div(slab, slabs_of_a_run)
            first = parts[run, 0]
            last = parts[run, 1]

            @pl.when(first <= last)
            def _() -> None:
                mean = _weighted_mean(partials, head, lax.rem(slab, slabs_of_a_run), first, last)
                staging[...] = mean.astype(out.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(staging, out.at[places.of(slab, head)])
                plgpu.wait_smem_to_gmem(0)

    kernel = partial(
        plgpu.kernel,
        body,
        scratch_types=(swizzled((ROW_ALIGNMENT, width), out_type.dtype),),
        grid=(lanes, kv_heads),
        grid_names=("lane", "head"),
        kernel_name="merge_parts",
        **kernel_options(launch),
    )
    if into is None:
        return kernel(out_type=out_type)(partials, parts, slabs)
    in_place = jax.new_ref(into)
    kernel(out_type=())(partials, parts, slabs, in_place)
    return jax.freeze(in_place)


def _weighted_mean(
    partials: Partials, head: Array, slab: Array, first: Array, last: Array
) -> Array:
    height = ROW_ALIGNMENT
    width = partials.results.shape[-1]

    def read(part: Array) -> tuple[Array, Array]:
        """A part's result and log total."""
        # Past the last part, read that part again with no weight, as the next may hold NaN.
        at = jnp.minimum(part, last), head, pl.ds(slab * height, height)
        result = plgpu.load(partials.results.at[at], layout=_TILE, optimized=False)
        log_total = plgpu.load(partials.log_totals.at[at], layout=_ROW, optimized=False)
        # A row that saw none of the part's keys has NaN there, from 0 / 0 or from their values.
        saw_none = per_row(log_total, result) == -jnp.inf
        result = jnp.where(saw_none, 0, result.astype(jnp.float32))
        return result, log_total + jnp.where(part <= last, 0, LOWEST)

    def fold(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, row_max, total = carry
        parts = [read(first + i * _PARTS_AT_ONCE + j) for j in range(_PARTS_AT_ONCE)]
        for result, log_total in parts:
            new_max = jnp.maximum(row_max, log_total)
            decay = jnp.exp2(row_max - new_max)
            weight = jnp.exp2(log_total - new_max)
            out = out * per_row(decay, out) + result * per_row(weight, out)
            row_max = new_max
            total = total * decay + weight
        return out, row_max, total

    zeros = plgpu.layout_cast(jnp.zeros(height, jnp.float32), _ROW)
    out = plgpu.layout_cast(jnp.zeros((height, width), jnp.float32), _TILE)
    start = out, zeros + LOWEST, zeros
    rounds = lax.div(last - first, _PARTS_AT_ONCE) + 1
    out, _, total = lax.fori_loop(0, rounds, fold, start)
    return out * per_row(1 / total, out)
