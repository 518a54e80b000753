"""The least that each operation must move and multiply, for the cost model."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxmm.ops.kernel import Load, Site
from jaxmm.ops.layout import CHUNK
from jaxmm.ops.scaled import part_types

_FLOAT32_BYTES = 4


class Work(NamedTuple):
    bytes: float  # read from device memory, or written to it
    flops: float = 0  # on the tensor cores
    is_fp8: bool = False  # whether those multiply in FP8
    is_rounded: bool = False  # whether the kernel before has rounded its input to FP8


def least_work(site: Site, rows: float, load: Load) -> Work:
    """Of one call. `rows` counts the real rows of its result."""
    item_bytes = jnp.dtype(site.dtype).itemsize
    row_bytes = site.heads * site.width * item_bytes
    match site.op:
        case "vit_attention":
            pairs = sum(patches * min(patches, site.span or patches) for patches in load.crops)
            return Work(4 * rows * row_bytes, 4 * pairs * site.heads * site.width)
        case "prefill_attention":
            return _paged_attention(site, row_bytes, load.chunks)
        case "decode_attention":
            return _paged_attention(site, row_bytes, tuple((1, keys) for keys in load.decodes))
        case "rotary_kv_write":
            written = _kv_bytes(site) if site.kv_members else 0
            return Work(rows * ((2 * site.group + site.kv_members) * row_bytes + written))
        case "rms_norm" | "layer_norm":
            return Work(rows * _norm_bytes(site, row_bytes))
        case "router_norm":
            each = _norm_bytes(site, row_bytes) + site.outputs * _FLOAT32_BYTES
            return Work(_matrix_bytes(site) + rows * each)
        case "gelu":
            return Work(2 * rows * row_bytes)
        case "gated_silu" | "gated_gelu":
            return Work(rows * (2 * row_bytes + _result_bytes(site, row_bytes)))
        case "route":
            return Work(rows * (row_bytes + 2 * site.group * _FLOAT32_BYTES))
        case "scaled_product":
            result_bytes = jnp.dtype(site.result_dtype or site.dtype).itemsize
            moved = _matrix_bytes(site) + rows * (row_bytes + site.outputs * result_bytes)
            return Work(moved, 2 * rows * site.width * site.outputs)
        case "grouped_product":
            return _grouped_product(site, item_bytes, pairs=rows)
        case "add_low_rank":  # with every slot in use
            moved = (
                stored_bytes(site, rows, load) + rows * (site.width + 2 * site.outputs) * item_bytes
            )
            return Work(moved, 2 * rows * site.group * (site.width + site.outputs))
        case "delta_conv":  # it reads and writes as many rows as it has taps
            return Work((2 * rows + 1) * site.outputs * row_bytes)
        case "delta_prefill":
            tokens = load.tokens - len(load.decodes)
            return _delta_rule(site, item_bytes, len(load.chunks), tokens, in_chunks=True)
        case "delta_decode":
            count = len(load.decodes)
            return _delta_rule(site, item_bytes, count, count, in_chunks=False)
        case "delta_verify":
            return _delta_rule(site, item_bytes, len(load.decodes), int(rows), in_chunks=False)
        case "sample":
            return Work(rows * row_bytes)
    raise ValueError(f"The operation {site.op} declares no work.")


def stored_bytes(site: Site, rows: float, load: Load) -> float:
    """The part of those bytes that is weights, KV or recurrent state."""
    kv_bytes = _kv_bytes(site)
    state_bytes = 2 * site.heads * site.group * site.width * site.outputs * _FLOAT32_BYTES
    factors_bytes = site.group * (site.width + site.outputs) * jnp.dtype(site.dtype).itemsize
    return {
        "add_low_rank": min(site.heads, rows) * factors_bytes,
        "prefill_attention": kv_bytes * sum(_keys_seen(site, *chunk) for chunk in load.chunks),
        "decode_attention": kv_bytes * sum(_keys_seen(site, 1, length) for length in load.decodes),
        "scaled_product": _matrix_bytes(site),
        "router_norm": _matrix_bytes(site),
        "grouped_product": experts_in_use(site.heads, rows) * _matrix_bytes(site),
        "delta_prefill": state_bytes * len(load.chunks),
        "delta_decode": state_bytes * len(load.decodes),
    }.get(site.op, 0)


def bytes_before_window(site: Site, load: Load, tile: int) -> int:
    """What the decodes read in vain, if they start at a multiple of `tile` keys."""
    hidden = (length - _keys_seen(site, 1, length) for length in load.decodes)
    return _kv_bytes(site) * sum(keys % tile for keys in hidden)


def experts_in_use(experts: int, pairs: float) -> float:
    """How many get a pair, if each pair goes to any expert alike."""
    return experts * (1 - (1 - 1 / experts) ** pairs)


def _norm_bytes(site: Site, row_bytes: int) -> int:
    """Of one row."""
    inputs = site.terms + site.shared_expert if site.has_shares else 1
    return (inputs + (2 if site.residual else 0)) * row_bytes + _result_bytes(site, row_bytes)


def _result_bytes(site: Site, row_bytes: int) -> int:
    """Of one row, which may be written in FP8."""
    return {"": row_bytes, "also": row_bytes + site.width, "only": site.width}[site.fp8_result]


def _kv_bytes(site: Site) -> int:
    """Of one token's keys and values."""
    item_bytes = 1 if site.fp8_kv else jnp.dtype(site.dtype).itemsize
    return 2 * site.heads * site.width * item_bytes


def _matrix_bytes(site: Site) -> int:
    """Of a product's or one expert's matrix, with its scales."""
    if site.weights is None:
        return site.width * site.outputs * jnp.dtype(site.dtype).itemsize
    parts = part_types(site.weights, (site.outputs, site.width)).values()
    return sum(part.size * part.dtype.itemsize for part in parts)


def _keys_seen(site: Site, tokens: int, length: int) -> int:
    """By any of the last `tokens` of a request."""
    return min(length, site.window + tokens - 1) if site.window else length


def _pairs(site: Site, length: int) -> int:
    """Of a query and a key, among a request's first `length` tokens. Images count as causal."""
    growing = min(length, site.window or length)  # the tokens that see all before them
    return growing * (growing + 1) // 2 + (length - growing) * site.window


def _paged_attention(site: Site, row_bytes: int, chunks: tuple[tuple[int, int], ...]) -> Work:
    tokens = sum(count for count, _ in chunks)
    keys = sum(_keys_seen(site, count, length) for count, length in chunks)
    pairs = sum(_pairs(site, length) - _pairs(site, length - count) for count, length in chunks)
    moved = keys * _kv_bytes(site) + 2 * tokens * site.group * row_bytes
    return Work(moved, 4 * pairs * site.heads * site.group * site.width)


def _grouped_product(site: Site, item_bytes: int, pairs: float) -> Work:
    matrix = site.width * site.outputs
    weights = experts_in_use(site.heads, pairs) * _matrix_bytes(site)
    results = site.outputs // 2 if site.gated else site.outputs
    activations = pairs * (site.width / site.group + results)
    return Work(weights + activations * item_bytes, 2 * pairs * matrix)


def _delta_rule(
    site: Site, item_bytes: int, requests: int, tokens: int, *, in_chunks: bool
) -> Work:
    value_heads = site.heads * site.group
    state = site.width * site.outputs
    token_items = 2 * (site.heads * site.width + value_heads * site.outputs)
    moved = 2 * requests * value_heads * state * _FLOAT32_BYTES + tokens * token_items * item_bytes
    if not in_chunks:
        return Work(moved)
    # Three products with the state, and those among a chunk's tokens.
    per_token = 3 * state + CHUNK * (3 * site.width + 2 * site.outputs)
    return Work(moved, 2 * tokens * value_heads * per_token)
