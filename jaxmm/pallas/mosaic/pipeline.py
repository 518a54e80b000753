"""The warp-specialised attention pipeline that all three kernels run.

Grid: at most one block per SM. A block stays for all its tasks, so one task's loads overlap the end
of the last. It has one producer warpgroup, which issues the loads, and one consumer warpgroup for
each 64 queries of a tile.

Tiles: `rows` queries by `columns` keys. Queries have a ring of their own, and a consumer's results
leave through the slot that its queries came in. Keys and values share a ring of `stages` slots, in
the order of their use: K0, K1, V0, K2, V1, ..., and the last V.

Barriers, besides each ring's `full` and `empty` (see ring.py):

| Barrier | Completes when                                | Awaited by   |
|---------|-----------------------------------------------|--------------|
| landed  | a tile of values with stale rows has loaded   | the producer |
| turn[c] | the consumer before c has issued its products | consumer c   |

The turn is one token that goes round the consumers, so that one's products run during another's
softmax. The producer hands it to consumer 0. With one token, turn[c] cannot complete twice before c
has waited. It is left with consumer 0 at exit.

Over FP8 pages a block has one more warpgroup, the widener, and one more ring, of codes. The
producer fills that ring, and the widener is its only reader. The widener fills the ring of keys and
values, item for item, and zeroes the stale rows itself, so there is no `landed`.

No deadlock: every warpgroup reads the same tasks, and so counts the same items and turns. The
producer fills slots in the order in which consumers wait for them. A consumer that waits for an
item holds only the one before it, and one that waits for its turn waits for a consumer that needs
no later item than it has itself. A block with no tasks waits on nothing. The widener takes the
items in that same order, one at a time. It waits for a free slot, as the producer would have, and
for the item's codes, whose slot it freed itself when it finished an earlier item.

No copy is in flight at exit: consumers or the widener wait for every item that is loaded, and
consumers wait for their stores.
"""

import math
from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from jaxmm import compat
from jaxmm.ops.kernel import Launch
from jaxmm.pallas.mosaic.block import Block, Keys, Queries
from jaxmm.pallas.mosaic.consumer import consume
from jaxmm.pallas.mosaic.producer import produce
from jaxmm.pallas.mosaic.reuse import one_binary
from jaxmm.pallas.mosaic.ring import Ring
from jaxmm.pallas.mosaic.tasks import Schedule
from jaxmm.pallas.mosaic.tiling import WGMMA_ROWS, code_slots, query_slots, registers
from jaxmm.pallas.mosaic.widener import widen


def kernel_options(launch: Launch) -> dict[str, Any]:
    # No reduction here crosses warps, so none needs shared memory.
    params = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0)
    interpret = compat.mosaic_interpreter() if launch.interpret else None
    return {"compiler_params": params, "interpret": interpret}


@one_binary
def attend(
    schedule: Schedule,
    queries: Queries,
    keys: Keys,
    *,
    name: str,
    blocks: int,
    out_type: Any,
    scale: float,
    launch: Launch,
) -> Any:
    """Run the schedule's tasks. Whatever they do not store is undefined."""
    rows = launch.tiles.rows
    columns = launch.tiles.columns
    stages = launch.tiles.stages
    consumers = rows // WGMMA_ROWS
    dtype = queries.q.dtype
    width = queries.q.shape[-1]
    query_shape = query_slots(rows, width), consumers, WGMMA_ROWS, width

    kv_shape = stages, columns, width
    is_fp8 = keys.scales is not None
    helpers = 2 if is_fp8 else 1
    limits = registers(consumers, is_fp8)
    moves_registers = limits.helper < limits.consumer

    scratch_types: dict[str, Any] = {
        "q_ring": Ring.scratch(query_shape, dtype, queries.copies * consumers, consumers),
        "kv_ring": Ring.scratch(kv_shape, dtype, 1 if is_fp8 else keys.copies, consumers),
        "turn": plgpu.Barrier(num_barriers=consumers),
    }
    if is_fp8:
        code_shape = code_slots(launch.tiles, width, launch.chip), columns, width
        scratch_types["code_ring"] = Ring.scratch(code_shape, jnp.uint8, keys.copies, 1)
    else:
        scratch_types["landed"] = plgpu.Barrier(num_arrivals=keys.copies)

    def body(*buffers: Any, **scratch: Any) -> None:
        block = Block(*buffers, **scratch)
        role = lax.axis_index("warpgroup")

        def as_helper() -> None:
            if moves_registers:
                plgpu.set_max_registers(limits.helper, action="decrease")
            if code_ring := block.code_ring:
                lax.cond(role == consumers, lambda: produce(block), lambda: widen(block, code_ring))
            else:
                produce(block)

        def as_consumer() -> None:
            if moves_registers:
                plgpu.set_max_registers(limits.consumer, action="increase")
            consume(block, role, scale * math.log2(math.e))

        # ptxas moves registers between warpgroups only if each limit is one side of one branch.
        lax.cond(role >= consumers, as_helper, as_consumer)

    (result,) = plgpu.kernel(
        body,
        out_type=(out_type,),
        scratch_types=scratch_types,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=consumers + helpers,
        thread_name="warpgroup",
        kernel_name=name,
        **kernel_options(launch),
    )(schedule, queries, keys)
    return result
