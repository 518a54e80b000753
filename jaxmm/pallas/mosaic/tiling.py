"""What `Tiles` means to these kernels, and which tilings a chip can hold.

`rows` is the queries in a tile, 64 for each consumer. `columns` is the keys in a tile. `stages` is
the slots in the ring, each of which holds one tile of keys or one of values. Over FP8 pages, the
rest of shared memory is a second ring, for the codes.
"""

from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import Array

from jaxmm.ops.kernel import Chip, Launch, Site, Tiles

WGMMA_ROWS = 64
# TMA moves swizzled rows in runs of 8. A copy that starts inside a run compiles, and is wrong.
ROW_ALIGNMENT = 8

# For a consumer's softmax state, bounds and addresses. With 24, ptxas serialises the products.
_SPARE_REGISTERS = 32
_MAX_TILINGS = 4
_ITEM_BYTES = 2
_RESERVED_BYTES = 2048  # for barriers and alignment
_MAX_STAGES = 8
# A step reads two slots, and the next step's two should be on their way.
_MIN_STAGES = 4
# Over FP8 pages it is the codes that are on their way, and the widener fills a third slot.
_WIDENED_STAGES = 3
_INTERPRETED_SMS = 4


class Registers(NamedTuple):
    """Registers per thread. A block that asks for more than it has at launch waits for ever."""

    helper: int  # the producer, and the widener if there is one
    consumer: int


# By the number of consumers. With one, each warpgroup has the most that a thread can name.
_REGISTERS = {1: Registers(255, 255), 2: Registers(40, 232), 3: Registers(32, 160)}
_REGISTERS_WITH_WIDENER = {1: Registers(120, 256), 2: Registers(40, 216), 3: Registers(40, 128)}


def registers(consumers: int, is_fp8: bool) -> Registers:
    return (_REGISTERS_WITH_WIDENER if is_fp8 else _REGISTERS)[consumers]


def sms_of(launch: Launch) -> int:
    """The SMs that a grid must fill. The interpreter takes long over a block, even an idle one."""
    return min(launch.chip.sms, _INTERPRETED_SMS) if launch.interpret else launch.chip.sms


def swizzle_columns(width: int) -> int:
    return next(columns for columns in (64, 32, 16) if width % columns == 0)


def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory in the layout that wgmma reads."""
    columns = swizzle_columns(shape[-1])
    item_bytes = jnp.dtype(dtype).itemsize
    tiling = plgpu.TilingTransform((ROW_ALIGNMENT, columns))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(columns * item_bytes)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def overhanging(rows: int, traced: Array) -> pl.Slice:
    """The first `rows` of an axis that may be shorter: TMA reads zeros there, and drops writes.

    Pallas refuses such a slice at a static start, so any `traced` integer supplies the zero.
    """
    return pl.Slice(0 * traced, rows)


def query_slots(rows: int, width: int) -> int:
    """Slots in the query ring. A second lets the next task load early, but takes shared memory."""
    return 2 if rows * width <= 128 * 128 else 1


def _free_rows(rows: int, width: int, chip: Chip) -> int:
    """How many 16-bit keys or values fit in shared memory beside the queries."""
    rows_that_fit = (chip.shared_memory_bytes - _RESERVED_BYTES) // (width * _ITEM_BYTES)
    return rows_that_fit - query_slots(rows, width) * rows


def code_slots(tiles: Tiles, width: int, chip: Chip) -> int:
    """Slots in the ring of FP8 codes."""
    free_rows = _free_rows(tiles.rows, width, chip) - tiles.stages * tiles.columns
    return min(free_rows * _ITEM_BYTES // tiles.columns, _MAX_STAGES)


def fit(site: Site, chip: Chip, shapes: list[tuple[int, int]]) -> list[Tiles]:
    """The (rows, columns) that the chip can hold, each with the deepest ring that fits."""
    if chip.capability != 90 or site.dtype not in ("bfloat16", "float16"):
        return []
    if site.drafts:  # a decode's queries all see the same keys
        return []
    if site.width % 16 or not 32 <= site.width <= 256:
        return []
    tilings = []
    for rows, columns in shapes:
        if site.fp8_kv:
            tiles = Tiles(rows, columns, stages=_WIDENED_STAGES)
            loaded_slots = code_slots(tiles, site.width, chip)
        else:
            loaded_slots = min(_free_rows(rows, site.width, chip) // columns, _MAX_STAGES)
            tiles = Tiles(rows, columns, stages=loaded_slots)
        # A thread holds its share of the results and scores in float32, and of the 16-bit weights.
        needed = site.width // 2 + columns // 2 + columns // 4 + _SPARE_REGISTERS
        allowed = registers(rows // WGMMA_ROWS, site.fp8_kv).consumer
        if loaded_slots >= _MIN_STAGES and needed <= allowed:
            tilings.append(tiles)
    return tilings[:_MAX_TILINGS]


def compute_bound(site: Site, chip: Chip) -> list[Tiles]:
    """The tilings for long sequences, in order of preference."""
    one_consumer = (64, 64)
    several_consumers = [(128, 128), (192, 128), (128, 192), (192, 64), (128, 64)]
    # Wide results leave two consumers too few registers: at 256 they spill on JAX 0.11.2.
    # Beside a widener ptxas refuses them: one wgmma must fit the registers given at launch.
    if site.width > 128:
        return fit(site, chip, [one_consumer, *([] if site.fp8_kv else several_consumers)])
    return fit(site, chip, [*several_consumers, one_consumer])
