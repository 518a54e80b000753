"""Paged keys, seen as one long axis.

Requests lie end to end on that axis, each starting on a tile boundary. No key tile then has two
owners, and a paged batch looks to the pipeline like packed segments.
"""

from dataclasses import dataclass, field

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmm.common.units import PAGE
from jaxmm.ops.layout import Fp8Pages, PagedBatch
from jaxmm.pallas.mosaic.block import KeyTile
from jaxmm.pallas.mosaic.tasks import Buffer, Ref, Task


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedKeys:
    pages: Buffer
    scales: Buffer | None  # of FP8 pages
    page_table: Buffer  # int32[requests * width]
    table_width: Buffer  # int32[1]: the plan sets it after the trials, so it is not compiled in
    starts: Buffer  # int32[requests]: on the long axis
    ends: Buffer  # int32[requests]
    copies: int = field(metadata={"static": True})  # pages in a tile

    @staticmethod
    def of(
        pages: Array | Fp8Pages, batch: PagedBatch, starts: Array, ends: Array, columns: int
    ) -> "PagedKeys":
        stored, scales = pages if isinstance(pages, Fp8Pages) else (pages, None)
        return PagedKeys(
            pages=stored,
            scales=scales,
            page_table=batch.page_table.ravel(),
            table_width=np.array(batch.page_table.shape[1:], np.int32),
            starts=starts,
            ends=ends,
            copies=columns // PAGE,
        )

    def last_start(self) -> None:
        return None

    def locate(self, task: Task, key: Array) -> KeyTile:
        request = task.request
        start = self.starts[request]
        end = self.ends[request]
        # Past the request's last page, read that page again: it is in the table, and in the cache.
        first = lax.div(key - start, PAGE)
        last = lax.div(end - start - 1, PAGE)
        row = request * self.table_width[0]
        ids = [self.page_table[row + jnp.minimum(first + i, last)] for i in range(self.copies)]
        return KeyTile(ids, end - key)

    def load(self, task: Task, tile: KeyTile, part: int, slot: Ref, barrier: Ref) -> None:
        # TMA takes coordinates and does its own 64-bit arithmetic, so the pool may be of any size.
        for i, page in enumerate(tile.address):
            rows = slot.at[pl.ds(i * PAGE, PAGE)]
            plgpu.copy_gmem_to_smem(self.pages.at[page, part, task.head], rows, barrier)
