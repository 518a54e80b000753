"""The one vision transformer block, over packed patches."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxmm.common.units import cdiv
from jaxmm.models.layers import GatedMLP, GeluMLP, LayerNorm, Linear, RMSNorm, scale_rows
from jaxmm.models.rotary import CosSin, base_frequencies
from jaxmm.models.splits import Split, padded_to
from jaxmm.models.weights import Scope, Tensor, Weight
from jaxmm.ops.calls import Ops
from jaxmm.ops.layout import Segments
from jaxmm.ops.rowwise import GeluForm


class VitNames(NamedTuple):
    """Where a block's tensors lie in a checkpoint. The defaults are CLIP's."""

    norms: tuple[str, str] = "layer_norm1", "layer_norm2"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = "q_proj", "k_proj", "v_proj"  # or one fused name
    out: str = "out_proj"
    mlp: tuple[str, str] = "mlp.fc1", "mlp.fc2"
    gated_mlp: str = "mlp"
    gains: tuple[str, str] | None = None  # learned scales of the two branches' outputs


class VitSpec(NamedTuple):
    width: int
    inner: int
    heads: int
    eps: float
    gelu: GeluForm | None  # None for a gated MLP
    span: int  # the most patches that attend to each other; 0 if only the image bounds it
    names: VitNames = VitNames()
    rms_norm: bool = False
    qkv_bias: bool = True
    other_biases: bool = True  # of the attention's output, and of the MLP
    qk_norm: bool = False  # over all heads together
    head_norm: bool = False  # of each head's query and key


def tower_theta(vision: Any) -> float:
    """The base of a tower's rotary frequencies. Older configs have no setting for it."""
    return (getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 10000.0)


def axial_cos_sin(
    places: Array, head_dim: int, theta: float, *, alternating: bool = False
) -> CosSin:
    """Half of a head's pairs rotate with the patch's row, and half with its column.

    The halves have the same frequencies, or else take `alternating` ones from a whole head's.
    """
    if alternating:
        frequencies = base_frequencies(theta, head_dim).reshape(-1, 2).T
    else:
        frequencies = base_frequencies(theta, head_dim // 2)
    angles = places[:, :2, None].astype(jnp.float32) * frequencies
    angles = angles.reshape(len(places), -1)
    return jnp.cos(angles), jnp.sin(angles)


class VitAttention(nnx.Module):
    def __init__(self, scope: Scope, spec: VitSpec, gain: Tensor | None) -> None:
        width = spec.width
        heads = spec.heads
        head_dim = width // heads
        names = spec.names
        padded = padded_head(head_dim)  # by zeros in the weights, once and for all

        def pad_heads(x: np.ndarray, leading: int) -> np.ndarray:
            by_head = x.reshape(leading, heads, head_dim, -1)
            return np.pad(by_head, ((0, 0), (0, 0), (0, padded - head_dim), (0, 0)))

        def fused(parts: tuple[str, ...], count: int, kind: str, *inputs: int) -> Weight:
            rows = count * width // len(parts)
            stored = [scope.tensor(f"{part}.{kind}", rows, *inputs) for part in parts]
            shape = (count, heads, padded, *inputs)
            # Where the devices do not divide the heads, heads of zeros make up the count.
            return scope.split(Split(1)).arranged(
                shape, lambda *x: pad_heads(np.stack(x), count), *stored
            )

        bias = fused(names.qkv, 3, "bias") if spec.qkv_bias else None
        self.qkv = Linear(fused(names.qkv, 3, "weight", width), bias)
        self.qk_norm = fused(("q_norm", "k_norm"), 2, "weight") if spec.qk_norm else None
        self.head_norm = _head_norm_weight(scope, head_dim, padded) if spec.head_norm else None
        out = scope / names.out
        gains = [gain] if gain else []
        out_bias = scope.arranged((width,), scale_rows, out.tensor("bias", width), *gains)
        self.out = Linear(
            scope.split(Split(1, padded)).arranged(
                (width, heads * padded),
                lambda *x: pad_heads(scale_rows(*x), width),
                out.tensor("weight", width, width),
                *gains,
            ),
            out_bias if spec.other_biases else None,
        )
        self.spec = spec

    def __call__(self, ops: Ops, x: Array, segments: Segments, cos_sin: CosSin | None) -> Array:
        spec = self.spec
        head_dim = spec.width // spec.heads
        qkv = self.qkv(ops, x)
        if spec.qk_norm or spec.head_norm or cos_sin is not None:
            qk = qkv[:, :2].astype(jnp.float32)
            if self.qk_norm is not None:
                power = ops.all_reduce(jnp.sum(qk * qk, axis=(2, 3), keepdims=True)) / spec.width
                qk *= lax.rsqrt(power + spec.eps) * self.qk_norm[...]
            if self.head_norm is not None:
                power = jnp.sum(qk * qk, axis=3, keepdims=True) / head_dim
                qk *= lax.rsqrt(power + spec.eps) * self.head_norm[...][:, None]
            if cos_sin is not None:
                cos, sin = (table[:, None, None] for table in cos_sin)
                a, b, padding = jnp.split(qk, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
                qk = jnp.concat([a * cos - b * sin, b * cos + a * sin, padding], axis=-1)
            qkv = jnp.concat([qk.astype(qkv.dtype), qkv[:, 2:]], axis=1)
        attended = attend(ops, qkv, segments, head_dim**-0.5, spec.span)
        return self.out(ops, attended.reshape(len(x), -1))


def padded_head(head_dim: int) -> int:
    """Tensor cores take multiples of 16."""
    return cdiv(head_dim, 16) * 16


def attend(ops: Ops, qkv: Array, segments: Segments, scale: float, span: int) -> Array:
    if qkv.dtype == jnp.float16:
        # One image's overflow must not reach the next, whose mask would not remove it. So it
        # moves from the key and the value to the query, which fails its own image alone.
        overflowed = ~jnp.isfinite(qkv).all(axis=(1, 3), keepdims=True)
        qkv = jnp.where(overflowed, jnp.array([jnp.nan, 0, 0], qkv.dtype)[:, None, None], qkv)
    return ops.vit_attention(qkv, segments, scale, span)


def _head_norm_weight(scope: Scope, head_dim: int, padded: int) -> Weight:
    stored = [scope.tensor(f"{name}_norm.weight", head_dim) for name in "qk"]
    return scope.arranged((2, padded), lambda *x: padded_to(np.stack(x), (2, padded)), *stored)


class VitBlock(nnx.Module):
    def __init__(self, scope: Scope, spec: VitSpec) -> None:
        width = spec.width
        names = spec.names
        norm = RMSNorm if spec.rms_norm else LayerNorm
        gains = [scope.tensor(name, width) for name in names.gains] if names.gains else [None, None]
        self.attention_norm = norm(scope / names.norms[0], width, spec.eps)
        self.attention = VitAttention(scope / names.attention, spec, gains[0])
        self.mlp_norm = norm(scope / names.norms[1], width, spec.eps)
        up, down = (scope / name for name in names.mlp)
        bias = spec.other_biases
        self.mlp = (
            GeluMLP(up, down, (width, spec.inner, width), spec.gelu, gains[1], bias=bias)
            if spec.gelu
            else GatedMLP(scope / names.gated_mlp, width, spec.inner, bias=bias)
        )
        self.kind = spec  # for the `Repeater`

    def __call__(
        self,
        ops: Ops,
        x: Array,
        residual: Array | None,
        segments: Segments,
        cos_sin: CosSin | None = None,
    ) -> tuple[Array, Array]:
        """The stream is `x + residual`. The sum is left to the next norm, which fuses it."""
        x, residual = self.attention_norm(ops, x, residual)
        x = self.attention(ops, x, segments, cos_sin)
        x, residual = self.mlp_norm(ops, x, residual)
        return self.mlp(ops, x), residual
