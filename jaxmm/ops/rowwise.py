"""Norms, activations and the rotary KV write: each one's contract and XLA reference.

All compute in float32 and round once. `live`, an int32[1], counts the real entries of the first
axis. The rest are padding: they may hold NaN, and a kernel may leave their results unwritten.
"""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmm.common.units import PAGE
from jaxmm.ops import fp8
from jaxmm.ops.handover import Addend, Fp8Rows, Fp8Use, Input, Normed, plain

type GeluForm = Literal["erf", "tanh", "quick"]


def _f32(x: Array) -> Array:
    return x.astype(jnp.float32)


def unit_rms(x: Array, eps: float) -> Array:
    """An RMSNorm with no weight, in float32."""
    x = _f32(x)
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def _rms_scaled(x: Array, weight: Array, eps: float) -> Array:
    return unit_rms(x, eps) * _f32(weight)


@partial(jax.jit, static_argnames="form")
def gelu(x: Array, bias: Array, live: Array, *, form: GeluForm) -> Array:
    """GELU of `x[rows, width] + bias[width]`."""
    y = _f32(x) + _f32(bias)
    if form == "quick":
        return (y * jax.nn.sigmoid(1.702 * y)).astype(x.dtype)
    y = jax.nn.gelu(y, approximate=form == "tanh")
    return y.astype(x.dtype)


@partial(jax.jit, static_argnames="fp8_use")
def gated_silu(x: Array, live: Array, *, fp8_use: Fp8Use = "") -> Input:
    """`silu(gate) * up`, from `x[rows, 2, width]`, which holds the gate first."""
    out = (jax.nn.silu(_f32(x[:, 0])) * _f32(x[:, 1])).astype(x.dtype)
    return Fp8Rows.of(out) if fp8_use else out


@partial(jax.jit, static_argnames="fp8_use")
def gated_gelu(x: Array, live: Array, *, fp8_use: Fp8Use = "") -> Input:
    """The same with the tanh form of GELU."""
    out = (jax.nn.gelu(_f32(x[:, 0])) * _f32(x[:, 1])).astype(x.dtype)
    return Fp8Rows.of(out) if fp8_use else out


@partial(jax.jit, static_argnames=("eps", "fp8_use"))
def rms_norm(
    x: Addend,
    residual: Array | None,
    weight: Array,
    live: Array,
    *,
    eps: float,
    fp8_use: Fp8Use = "",
) -> tuple[Input, Array]:
    """The norm of `x + residual` over the last axis, and that sum, which is rounded first.

    `x` is `[rows, width]`, or `[rows, heads, width]` for a norm per head. `Terms` and `Normed`
    need a residual.
    """
    if isinstance(x, Normed):
        assert residual is not None
        summed = _rms_scaled(plain(x.branch), x.weight, eps) + _f32(residual)
        summed = (summed if x.gain is None else summed * x.gain).astype(x.dtype)
    else:
        summed = plain(x) if residual is None else plain(x) + residual
    out = _rms_scaled(summed, weight, eps).astype(summed.dtype)
    return Fp8Rows.of(out) if fp8_use else out, summed


@partial(jax.jit, static_argnames="eps")
def layer_norm(
    x: Array, residual: Array | None, weight: Array, bias: Array, live: Array, *, eps: float
) -> tuple[Array, Array]:
    """LayerNorm of `x + residual`, and that sum. The shapes are those of `rms_norm`."""
    x = x if residual is None else x + residual
    centred = _f32(x) - jnp.mean(_f32(x), axis=-1, keepdims=True)
    return (_rms_scaled(centred, weight, eps) + _f32(bias)).astype(x.dtype), x


@partial(jax.jit, static_argnames=("eps", "kv_members", "norm_values"))
def rotary_kv_write(
    qkv: Array,
    cos: Array,
    sin: Array,
    pages: Array | None,
    slots: Array,
    qk_norm: Array | None,
    kv_scales: Array | None = None,
    *,
    eps: float,
    kv_members: int = 2,
    norm_values: bool = False,
) -> tuple[Array, Array | None]:
    """Rotate queries and keys, and store keys and values in place. Returns queries and pages.

    qkv: `[tokens, kv_heads, group + kv_members, head_dim]`: each KV head's queries, its key, its
        value. With 1 such member, the key as it comes is also the value. With 0, there are only
        queries, `pages` is None, and `qk_norm` has one row.
    cos, sin: float32 `[tokens, half]`. Element i is rotated with element i + half, and those from
        2 * half on pass through.
    slots: int32 `[tokens]`, `page * PAGE + offset`, or -1 for padding, which stores nothing.
    qk_norm: `[2, head_dim]`, the weights of an RMSNorm on each query and key before rotation.
    kv_scales: with these, `pages` are the codes of `Fp8Pages`. Large values saturate.
    norm_values: each value has an RMSNorm with no weight.
    """
    kv_heads = qkv.shape[1]
    group = qkv.shape[2] - kv_members
    half = cos.shape[-1]
    cos = cos[:, None, None]
    sin = sin[:, None, None]

    def rotate(x: Array, norm_row: int) -> Array:
        x = _f32(x) if qk_norm is None else _rms_scaled(x, qk_norm[norm_row], eps)
        a, b, rest = jnp.split(x, [half, 2 * half], axis=-1)
        return jnp.concat([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

    q = rotate(qkv[:, :, :group], 0).astype(qkv.dtype)
    if pages is None:
        return q, None
    k = rotate(qkv[:, :, group : group + 1], 1)
    v = unit_rms(qkv[:, :, -1:], eps) if norm_values else _f32(qkv[:, :, -1:])
    if kv_scales is not None:
        k = fp8.narrow(k / kv_scales[0])
        v = fp8.narrow(v / kv_scales[1])

    # A scatter of whole rows runs in place. One with a strided window makes XLA transpose the pool,
    # and one into a reshaped pool of a single head makes it copy the result on the CPU.
    slots = slots[:, None, None]
    page = jnp.where(slots < 0, len(pages), slots // PAGE)
    rows = page, jnp.arange(2)[:, None], jnp.arange(kv_heads), slots % PAGE
    new = jnp.stack([k[:, :, 0], v[:, :, 0]], axis=1).astype(pages.dtype)
    return q, pages.at[rows].set(new, mode="drop")
