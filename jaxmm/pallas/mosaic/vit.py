"""Attention within packed segments.

Grid: one persistent block per SM. A task is one head of `rows` consecutive patches, against the
keys from its first row's segment to its last row's, `columns` at a time. Tiles of padding get no
task. A tile of keys that would pass the array's end slides back. The warpgroups and their barriers
are those of pipeline.py.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmm.ops.kernel import Chip, Launch, Site, Tiles
from jaxmm.ops.layout import Segments
from jaxmm.pallas.mosaic import tiling
from jaxmm.pallas.mosaic.block import KeyTile
from jaxmm.pallas.mosaic.lists.dealing import deal
from jaxmm.pallas.mosaic.lists.tables import loaded
from jaxmm.pallas.mosaic.lists.tiles import of_segments
from jaxmm.pallas.mosaic.pipeline import attend
from jaxmm.pallas.mosaic.queries import TiledQueries, pad_rows
from jaxmm.pallas.mosaic.tasks import Buffer, Ref, Task


class _PackedKeys(NamedTuple):
    qkv: Buffer  # [rows, 3, heads, head_dim]
    real_rows: Buffer  # int32[1]
    last_tile: Buffer  # int32[1]: the first row of the tile of keys that ends with the array

    @property
    def copies(self) -> int:
        return 1

    @property
    def scales(self) -> None:
        return None

    def last_start(self) -> Array:
        return self.last_tile[0]

    def locate(self, task: Task, key: Array) -> KeyTile:
        first = jnp.minimum(key, self.last_start())
        return KeyTile(first, self.real_rows[0] - first)

    def load(self, task: Task, tile: KeyTile, part: int, slot: Ref, barrier: Ref) -> None:
        rows = pl.ds(pl.multiple_of(tile.address, tiling.ROW_ALIGNMENT), slot.shape[0])
        plgpu.copy_gmem_to_smem(self.qkv.at[rows, 1 + part, task.head], slot, barrier)


@partial(jax.jit, static_argnames=("scale", "launch"))
def vit_attention(qkv: Array, segments: Segments, *, scale: float, launch: Launch) -> Array:
    rows, _, heads, head_dim = qkv.shape
    width = launch.tiles.padded_head or head_dim
    columns = launch.tiles.columns
    qkv = jnp.pad(pad_rows(qkv, least=columns), [(0, 0), (0, 0), (0, 0), (0, width - head_dim)])
    tiles = of_segments(segments, launch)
    blocks = tiling.sms_of(launch)
    out = attend(
        deal(tiles.tasks, loaded(len(tiles.tasks)), heads, blocks, launch),
        TiledQueries.of(qkv.reshape(-1, 3 * heads, width), tiles, group=1),
        _PackedKeys(qkv, segments.ends[-1:], np.array([len(qkv) - columns], np.int32)),
        name="vit_attention",
        blocks=blocks,
        out_type=jax.ShapeDtypeStruct((len(qkv), heads, width), qkv.dtype),
        scale=scale,
        launch=launch,
    )
    return out[:rows, :, :head_dim]


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    if 0 < site.span <= 64:  # a tile's windows span few keys, so a wide step is mostly mask
        return tiling.fit(site, chip, [(128, 64), (128, 128), (64, 64)])
    tilings = tiling.compute_bound(site, chip)
    if not tilings or site.width % 32 == 0:
        return tilings
    # A head of 80 gets the narrowest swizzle. Padded to 96 it gets a wider one, for more products
    # and two copies. Only a trial can tell which is faster.
    padded = site.width + 16
    wider = tiling.fit(site._replace(width=padded), chip, [(128, 128), (192, 64)])
    return [*tilings, *(tiles._replace(padded_head=padded) for tiles in wider)]
