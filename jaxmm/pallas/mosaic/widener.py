"""The warpgroup that widens FP8 keys and values to the queries' type, which is exact.

wgmma multiplies FP8 only by FP8, so the queries and the softmax's weights would have to be rounded
to it. Here the consumers run the 16-bit products, and each code is widened once for all of them.
pipeline.py gives the barriers.
"""

from functools import partial

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.pallas.mosaic.block import Block
from jaxmm.pallas.mosaic.producer import zero_rows_from
from jaxmm.pallas.mosaic.ring import Ring
from jaxmm.pallas.mosaic.tasks import Ref, Task
from jaxmm.pallas.mosaic.tiling import WGMMA_ROWS, swizzle_columns


def widen(block: Block, code_ring: Ring) -> None:
    block.each_task(partial(_widen_task, block, code_ring))


def _widen_task(block: Block, code_ring: Ring, task: Task, q_item: Array, first: Array) -> None:
    # Only the last item, which is the last tile of values, can have stale rows that matter.
    last = first + 2 * task.steps - 1
    live = block.keys.locate(task, task.first_key + (task.steps - 1) * block.columns).live

    @pl.loop(first, last + 1)
    def _(item: Array) -> None:
        slot, full = block.kv_ring.claim(item)
        _widen_tile(code_ring.wait(item), slot)
        pl.when((item == last) & (live < block.columns))(lambda: zero_rows_from(slot, live))
        # The fence puts these stores before wgmma's reads, and these loads before TMA's refill.
        plgpu.commit_smem()
        plgpu.barrier_arrive(full)
        code_ring.release(item)


def _widen_tile(codes: Ref, slot: Ref) -> None:
    """In pieces, since this warpgroup has few registers."""
    rows, width = slot.shape
    columns = swizzle_columns(width)
    # A thread stores 16 bytes at once, and a warp takes whole rows, so no banks conflict.
    layout = plgpu.Layout.SMEM_GMEM_COPY((WGMMA_ROWS, columns), slot.dtype, swizzle=2 * columns)
    for row in range(0, rows, WGMMA_ROWS):
        for column in range(0, width, columns):
            piece = pl.ds(row, WGMMA_ROWS), pl.ds(column, columns)
            bits = plgpu.load(codes.at[piece], layout=layout)
            values = lax.bitcast_convert_type(bits, jnp.float8_e4m3fn).astype(jnp.float16)
            if slot.dtype != jnp.float16:  # Hopper widens FP8 to nothing else
                values = values.astype(jnp.float32).astype(slot.dtype)
            slot[piece] = values
