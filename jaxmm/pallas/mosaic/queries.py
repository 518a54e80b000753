"""Tiles of queries on a flat token axis, for ViT attention and prefill.

Tiles lie on a fixed grid and ignore where sequences begin: each row carries the range of keys that
it sees. Every row therefore has one writer, and every copy is aligned.

The query heads of one KV head share tiles. Their rows come in slabs of 8 tokens: the first 8 tokens
of each head in the group, then the next 8. Each slab is one copy, so nothing is transposed.
"""

from dataclasses import dataclass, field

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmm.common.units import cdiv
from jaxmm.pallas.mosaic.lists.tiles import QueryTiles
from jaxmm.pallas.mosaic.softmax import ROW, Softmax
from jaxmm.pallas.mosaic.tasks import Buffer, Ref, Task
from jaxmm.pallas.mosaic.tiling import ROW_ALIGNMENT, WGMMA_ROWS

_SLABS = WGMMA_ROWS // ROW_ALIGNMENT  # of a consumer


def pad_rows(x: Array, least: int = 0) -> Array:
    """Pad the first axis with zeros to whole slabs. Nothing is copied if it needs none."""
    length = cdiv(max(len(x), least), ROW_ALIGNMENT) * ROW_ALIGNMENT
    return jnp.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1))


def slab_rows(slab: Array) -> pl.Slice:
    return pl.ds(slab * ROW_ALIGNMENT, ROW_ALIGNMENT)


def slab_place(slab: Array, kv_head: Array, group: int) -> tuple[pl.Slice, Array]:
    """The tokens and the head at which one of a KV head's slabs lies in the array of queries."""
    return slab_rows(lax.div(slab, group)), kv_head * group + lax.rem(slab, group)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TiledQueries:
    q: Buffer  # [a multiple of 8 tokens, query heads or more, head_dim]
    slabs: Buffer  # int32[1]: how many of those each KV head has
    starts: Buffer  # int32[tiles, consumers, 64]
    ends: Buffer
    group: int = field(metadata={"static": True})

    @staticmethod
    def of(q: Array, tiles: QueryTiles, group: int) -> "TiledQueries":
        slabs = np.array([len(q) // ROW_ALIGNMENT * group], np.int32)
        return TiledQueries(q, slabs, tiles.starts, tiles.ends, group)

    @property
    def copies(self) -> int:
        return _SLABS

    def load(self, task: Task, consumer: int, slot: Ref, barrier: Ref) -> None:
        first = self._first_slab(task, consumer)
        last = self.slabs[0] - 1

        # Past the array's end, read its last slab again. Those rows see no key.
        @pl.loop(0, _SLABS)
        def _(i: Array) -> None:
            place = slab_place(jnp.minimum(first + i, last), task.head, self.group)
            plgpu.copy_gmem_to_smem(self.q.at[place], slot.at[slab_rows(i)], barrier)

    def bounds(self, task: Task, consumer: Array) -> tuple[Array, Array]:
        starts, ends = (
            plgpu.load(bounds.at[task.tile, consumer], layout=ROW, optimized=False)
            for bounds in (self.starts, self.ends)
        )
        return starts, ends

    def store(self, task: Task, consumer: Array, slot: Ref, softmax: Softmax, out: Ref) -> None:
        first = self._first_slab(task, consumer)
        count = jnp.minimum(self.slabs[0] - first, _SLABS)  # the others lie past the array's end

        def by_slab() -> None:
            @pl.loop(0, count)
            def _(i: Array) -> None:
                place = slab_place(first + i, task.head, self.group)
                plgpu.copy_smem_to_gmem(slot.at[slab_rows(i)], out.at[place])

        def at_once() -> None:
            tokens = pl.ds(first * ROW_ALIGNMENT, WGMMA_ROWS)
            plgpu.copy_smem_to_gmem(slot, out.at[tokens, task.head])

        if self.group == 1:  # the slabs are consecutive tokens
            lax.cond(count == _SLABS, at_once, by_slab)
        else:
            by_slab()

    def _first_slab(self, task: Task, consumer: Array | int) -> Array:
        first = (task.tile * self.starts.shape[1] + consumer) * _SLABS
        # Without this, LLVM works out every slab's place before the products, and registers spill.
        return lax.optimization_barrier(first)
