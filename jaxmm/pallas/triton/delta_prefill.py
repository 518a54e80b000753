"""The gated delta rule for prefills, in three kernels. Only the second takes chunks in series.

`_prepare` does all that needs no state. Grid: chunks by value heads. It gives two matrices, which
take a chunk's errors (its values, less what the old state recalls) to its results and to its change
of the state. Their factors nearly cancel, so they are multiplied out before they are rounded to 16
bits.

`_scan` carries the state through one request's chunks in registers, with two products a chunk.
Grid: requests by value heads by tiles of `tiles.columns` of a value. For each whole chunk it stores
the state before it, and its errors in the place of its results. It finishes a last, shorter chunk
itself, so that the stored states grow with the tokens alone, and not with the requests.

`_finish` makes the whole chunks' results from those. Grid: chunks by value heads by tiles.

Barriers: one in `_finish`, between reading errors and writing results over them. No two requests
share a slot, and the columns of a state are independent, so no block reads what another of its
kernel writes.
"""

from functools import partial

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.common.units import cdiv
from jaxmm.ops import layout
from jaxmm.ops.kernel import HELPER_SCOPE, Chip, Launch, Load, Site, Tiles
from jaxmm.ops.layout import StateBatch
from jaxmm.pallas.triton.call import call
from jaxmm.pallas.triton.delta import head_start, result_type, serves, sizes, state_tile
from jaxmm.pallas.triton.ragged import most_tiles, number_items

_PARALLEL_TILES = Tiles(columns=64, warps=4, stages=1)  # of the first and the last kernel
# For the products of float32 factors: enough digits beyond those of the model's type.
_PRECISIONS = {"bfloat16": "tf32", "float16": "tf32x3", "float32": "ieee"}


@triton.jit
def _with_keys(
    rows: tl.tensor,
    keys: tl.tensor,
    real: tl.tensor,
    total: tl.tensor,
    KEY: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tuple:
    """Each unit row's decayed products with the unscaled keys up to it, and each row's scale.

    Heads are read in pieces, which fit the registers.
    """
    CHUNK: tl.constexpr = layout.CHUNK
    EPS: tl.constexpr = layout.UNIT_EPS
    products = tl.zeros([CHUNK, CHUNK], tl.float32)
    squares = tl.zeros([CHUNK], tl.float32)
    for at in range(0, KEY, PIECE):
        piece = at + tl.arange(0, PIECE)[None, :]
        x = tl.load(rows + piece, real[:, None], 0.0)
        k = tl.load(keys + piece, real[:, None], 0.0)
        products = tl.dot(x, tl.trans(k), products, input_precision="ieee")
        squares += tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)
    index = tl.arange(0, CHUNK)
    scale = tl.rsqrt(squares + EPS)
    gaps = tl.where(
        index[:, None] >= index[None, :], total[:, None] - total[None, :], -float("inf")
    )
    return products * scale[:, None] * tl.exp(gaps), scale


@triton.jit
def _prepare(
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    chunks_ptr: tl.tensor,  # from `_chunk_list`
    mixes_ptr: tl.tensor,  # [tokens, heads, CHUNK + KEY]: a token's `reads`, then its `writes`
    scales_ptr: tl.tensor,  # [tokens, heads, 3]: the key's scale, the query's, and the decay
    PRECISION: tl.constexpr,
    PIECE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = layout.CHUNK
    chunk = chunks_ptr + 2 * tl.program_id(0)
    first = tl.load(chunk)
    end = tl.load(chunk + 1)
    if first >= end:
        return
    index = tl.arange(0, CHUNK)
    i = index[:, None]
    j = index[None, :]
    # Only the chunk's own offset is 64-bit, which spares registers.
    first_row = first.to(tl.int64) * HEADS + tl.program_id(1)
    gates_ptr = gates_ptr + 2 * first_row
    scales_ptr = scales_ptr + 3 * first_row
    rows = index * HEADS
    real = first + index < end

    # Rows of zeros change nothing, so they fill the chunk.
    g = tl.load(gates_ptr + 2 * rows, real, other=0.0)
    beta = tl.load(gates_ptr + 2 * rows + 1, real, other=0.0)
    queries = head_start(qkv_ptr, first.to(tl.int64), HEADS, GROUP, KEY, VALUE)[0]
    queries += i * (HEADS // GROUP * (2 * KEY + GROUP * VALUE))
    total = tl.cumsum(g, 0)
    last = tl.sum(g, 0)
    tl.store(scales_ptr + 3 * rows + 2, tl.exp(total), real)

    # The inverse of the identity plus `below`. Each level doubles the blocks that are solved.
    below, k_scale = _with_keys(queries + KEY, queries + KEY, real, total, KEY, PIECE)
    tl.store(scales_ptr + 3 * rows, k_scale * tl.exp(total), real)
    below = tl.where(i > j, below * beta[:, None] * k_scale[None, :], 0.0)
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -below, 0.0))
    for level in range(1, CHUNK.bit_length() - 1):
        corners = tl.where((i ^ j) >> level == 1, below, 0.0)
        product = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(product, inverse, input_precision=PRECISION)
    inverse *= k_scale[:, None] * beta[None, :]

    mixes = mixes_ptr + first_row * (CHUNK + KEY) + rows[:, None] * (CHUNK + KEY)
    decayed = tl.trans(inverse * tl.exp(last - total)[:, None])
    for at in range(0, KEY, PIECE):
        piece = at + tl.arange(0, PIECE)[None, :]
        keys = tl.load(queries + KEY + piece, real[:, None], 0.0).to(tl.float32)
        writes = tl.dot(decayed, keys, input_precision=PRECISION)
        tl.store(mixes + CHUNK + piece, writes, real[:, None])
    reads, q_scale = _with_keys(queries, queries + KEY, real, total, KEY, PIECE)
    tl.store(scales_ptr + 3 * rows + 1, q_scale * KEY**-0.5 * tl.exp(total), real)
    tl.store(
        mixes + j, tl.dot(reads, inverse, input_precision=PRECISION) * KEY**-0.5, real[:, None]
    )


@triton.jit
def _advance(
    state: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    pointers: tl.tuple,  # to qkv, and to the two results of `_prepare`
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE: tl.constexpr,
) -> tl.tuple:
    """The errors of the chunk from `first` to `end`, and the state after it."""
    CHUNK: tl.constexpr = layout.CHUNK
    KEY: tl.constexpr = state.shape[0]
    qkv_ptr, mixes_ptr, scales_ptr = pointers
    tokens = (first + tl.arange(0, CHUNK)[:, None]).to(tl.int64)
    real = tokens < end
    rows = tokens * HEADS + tl.program_id(1)
    query, value = head_start(qkv_ptr, tokens, HEADS, GROUP, KEY, VALUE)
    elements = tl.arange(0, KEY)[None, :]

    k = tl.load(query + KEY + elements, real, 0.0)
    recalled = tl.dot(k, state.to(k.dtype), input_precision="ieee")
    recalled *= tl.load(scales_ptr + 3 * rows, real, 0.0)
    errors = (tl.load(value + columns, real, 0.0) - recalled).to(k.dtype)
    writes = tl.load(mixes_ptr + rows * (CHUNK + KEY) + CHUNK + elements, real, 0.0)
    decay = tl.load(scales_ptr + 3 * (tl.cast(end - 1, tl.int64) * HEADS + tl.program_id(1)) + 2)
    return errors, tl.dot(tl.trans(writes), errors, state * decay, input_precision="ieee")


@triton.jit
def _results(
    state: tl.tensor,  # before the chunk, in the model's type
    errors: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    pointers: tl.tuple,  # as for `_advance`
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE: tl.constexpr,
) -> tl.tensor:
    CHUNK: tl.constexpr = layout.CHUNK
    KEY: tl.constexpr = state.shape[0]
    qkv_ptr, mixes_ptr, scales_ptr = pointers
    rows = tokens * HEADS + tl.program_id(1)
    query = head_start(qkv_ptr, tokens, HEADS, GROUP, KEY, VALUE)[0]
    q = tl.load(query + tl.arange(0, KEY)[None, :], real, 0.0)
    out = tl.dot(q, state, input_precision="ieee") * tl.load(scales_ptr + 3 * rows + 1, real, 0.0)
    reads = tl.load(mixes_ptr + rows * (CHUNK + KEY) + tl.arange(0, CHUNK)[None, :], real, 0.0)
    return tl.dot(reads, errors, out, input_precision="ieee")


@triton.jit
def _state_before(
    befores_ptr: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> tl.tensor:
    """Where a whole chunk's is stored. Such chunks start a chunk apart or more, so none collide."""
    CHUNK: tl.constexpr = layout.CHUNK
    entry = (first // CHUNK * HEADS + tl.program_id(1)).to(tl.int64)
    return befores_ptr + entry * (KEY * VALUE) + (tl.arange(0, KEY)[:, None] * VALUE + columns)


@triton.jit
def _scan(
    qkv_ptr: tl.tensor,
    mixes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    state_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    fresh_ptr: tl.tensor,
    decodes_ptr: tl.tensor,
    out_ptr: tl.tensor,
    befores_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = layout.CHUNK
    request = tl.program_id(0)
    start = tl.load(starts_ptr + request)
    end = tl.load(starts_ptr + request + 1)
    if (request < tl.load(decodes_ptr)) | (start == end):
        return
    columns, states = state_tile(state_ptr, slots_ptr, HEADS, KEY, VALUE, COLUMNS)
    state = tl.where(tl.load(fresh_ptr + request) > 0, 0.0, tl.load(states))
    pointers = qkv_ptr, mixes_ptr, scales_ptr
    offsets = tl.arange(0, CHUNK)[:, None].to(tl.int64)
    outs = out_ptr + (offsets * HEADS + tl.program_id(1)) * VALUE + columns

    rest = end - (end - start) % CHUNK
    for first in range(start, rest, CHUNK):
        tl.store(_state_before(befores_ptr, first, columns, HEADS, KEY, VALUE), state)
        errors, state = _advance(
            state, first, first + CHUNK, columns, pointers, HEADS, GROUP, VALUE
        )
        tl.store(outs + tl.cast(first, tl.int64) * (HEADS * VALUE), errors)
    if rest < end:
        before = state.to(qkv_ptr.dtype.element_ty)
        errors, state = _advance(state, rest, end, columns, pointers, HEADS, GROUP, VALUE)
        tokens = rest + offsets
        out = _results(before, errors, tokens, tokens < end, pointers, HEADS, GROUP, VALUE)
        tl.store(outs + rest.to(tl.int64) * (HEADS * VALUE), out, tokens < end)
    tl.store(states, state)


@triton.jit
def _finish(
    qkv_ptr: tl.tensor,
    mixes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    befores_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = layout.CHUNK
    first = tl.load(chunks_ptr + 2 * tl.program_id(0))
    end = tl.load(chunks_ptr + 2 * tl.program_id(0) + 1)
    if first + CHUNK > end:
        return
    tokens = (first + tl.arange(0, CHUNK)[:, None]).to(tl.int64)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    outs = out_ptr + (tokens * HEADS + tl.program_id(1)) * VALUE + columns
    before = tl.load(_state_before(befores_ptr, first, columns, HEADS, KEY, VALUE))
    pointers = qkv_ptr, mixes_ptr, scales_ptr
    out = _results(before, tl.load(outs), tokens, tokens < end, pointers, HEADS, GROUP, VALUE)
    tl.debug_barrier()
    tl.store(outs, out)


def _chunk_list(batch: StateBatch, tokens: int) -> Array:
    """int32[chunks, 2]: each chunk's first token and its request's end, which is 0 if unused.

    XLA makes it once for all layers, and the kernel is then the same for any count of requests.
    """
    starts = batch.query_starts[:-1]
    ends = batch.query_starts[1:]
    is_prefill = jnp.arange(len(starts)) >= batch.num_decodes
    counts = jnp.where(is_prefill, (ends - starts + layout.CHUNK - 1) // layout.CHUNK, 0)
    request, number, used = number_items(counts, most_tiles(tokens, len(starts), layout.CHUNK))
    first = starts[request] + number * layout.CHUNK
    return jnp.stack([first, jnp.where(used, ends[request], 0)], axis=1)


@partial(jax.jit, static_argnames="launch")
def delta_prefill(
    qkv: Array, gates: Array, state: Array, batch: StateBatch, *, launch: Launch
) -> tuple[Array, Array]:
    tokens = len(qkv)
    constants = sizes(state)
    heads, key_dim, value_dim = constants["HEADS"], constants["KEY"], constants["VALUE"]
    chunks = _chunk_list(batch, tokens)
    parallel = launch._replace(tiles=_PARALLEL_TILES)
    with jax.named_scope(HELPER_SCOPE):
        prepared = call(
            _prepare,
            parallel,
            (len(chunks), heads),
            [qkv, gates, chunks],
            [
                ShapeDtypeStruct((tokens, heads, layout.CHUNK + key_dim), qkv.dtype),
                ShapeDtypeStruct((tokens, heads, 3), jnp.float32),
            ],
            PRECISION=_PRECISIONS[qkv.dtype.name],
            PIECE=min(32, key_dim),
            **constants,
        )

    columns = min(launch.tiles.columns, value_dim)
    befores_shape = cdiv(tokens, layout.CHUNK), heads, key_dim, value_dim
    out, befores, state = call(
        _scan,
        launch,
        (len(batch.slots), heads, value_dim // columns),
        [qkv, *prepared, state, *batch],
        [result_type(qkv, state), ShapeDtypeStruct(befores_shape, qkv.dtype)],
        in_place=3,
        COLUMNS=columns,
        **constants,
    )

    columns = min(_PARALLEL_TILES.columns, value_dim)
    with jax.named_scope(HELPER_SCOPE):
        (out,) = call(
            _finish,
            parallel,
            (len(chunks), heads, value_dim // columns),
            [qkv, *prepared, befores, chunks, out],
            [],
            in_place=5,
            COLUMNS=columns,
            **constants,
        )
    return out, state


def extra_bytes(site: Site, tiles: Tiles, chip: Chip, rows: float, load: Load) -> float:
    """What each kernel writes and a later one reads, and a second reading of queries and keys."""
    item_bytes = jnp.dtype(site.dtype).itemsize
    tokens = sum(count for count, _ in load.chunks)
    whole_chunks = sum(count // layout.CHUNK for count, _ in load.chunks)
    mixes = tokens * (layout.CHUNK + site.width) * item_bytes
    scales = tokens * 3 * jnp.dtype(jnp.float32).itemsize
    befores = whole_chunks * site.width * site.outputs * item_bytes
    errors = whole_chunks * layout.CHUNK * site.outputs * item_bytes
    queries_and_keys = tokens * 2 * site.width * item_bytes
    return site.heads * (2 * site.group * (mixes + scales + befores + errors) + queries_and_keys)


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    if not serves(site):
        return []
    if site.dtype == "float32":
        return [Tiles(0, 16, 8, 1)]
    return [Tiles(0, 32, 4, 2), Tiles(0, 64, 8, 2), Tiles(0, 16, 4, 2)]
