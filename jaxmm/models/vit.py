"""The parts of a vision transformer, over packed patches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmm.models.layers import GeluMLP, LayerNorm, Linear
from jaxmm.models.weights import Scope, Weight
from jaxmm.ops.calls import Ops
from jaxmm.ops.rowwise import GeluForm
from jaxmm.pallas.layout import Segments
from jaxmm.units import cdiv


class VitSpec(NamedTuple):
    width: int
    inner: int
    heads: int
    eps: float
    gelu: GeluForm
    span: int  # the most patches that attend to each other; 0 if only the image bounds it


class Patches(NamedTuple):
    """Crops laid end to end, then padding."""

    pixels: Array  # uint8[patches, patch * patch * 3]
    places: Array  # int32[patches, 2]: row and column within the crop
    crops: Segments


class PixelScale(NamedTuple):
    """What takes each colour's bytes to the values that the model was trained on."""

    gain: tuple[float, ...]
    offset: tuple[float, ...]

    @classmethod
    def from_processor(cls, settings: Mapping[str, Any], mean: Any, std: Any) -> "PixelScale":
        """`mean` and `std` are the family's defaults."""
        factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        mean, std = settings.get("image_mean", mean), settings.get("image_std", std)
        if not settings.get("do_normalize", True):
            mean, std = 0, 1
        mean, std = np.broadcast_to(mean, 3), np.broadcast_to(std, 3)
        return cls(tuple(factor / std), tuple(-mean / std))


class PatchEmbedding(nnx.Module):
    """A convolution whose stride is its size, which is one matrix product over flat patches."""

    def __init__(self, at: Scope, patch: int, width: int, scale: PixelScale) -> None:
        kernel = at.tensor("weight", width, 3, patch, patch)
        weight = at.arranged((width, patch * patch * 3), lambda w: w.transpose(0, 2, 3, 1), kernel)
        self.project, self.scale = Linear(weight, at.weight("bias", width)), scale

    def __call__(self, ops: Ops, pixels: Array) -> Array:
        # Tiled on the device: JAX would keep a large NumPy constant there, outside the plan.
        gain, offset = jnp.tile(np.array(self.scale, np.float32), pixels.shape[1] // 3)
        values = pixels.astype(jnp.float32) * gain + offset
        return self.project(ops, values.astype(self.project.weight.dtype))


class VitAttention(nnx.Module):
    def __init__(self, at: Scope, spec: VitSpec) -> None:
        width, heads, head_dim = spec.width, spec.heads, spec.width // spec.heads
        # Tensor cores take multiples of 16. Zeros in the weights pad a head once and for all.
        padded = cdiv(head_dim, 16) * 16

        def pad_heads(x: np.ndarray, leading: int) -> np.ndarray:
            by_head = x.reshape(leading, heads, head_dim, -1)
            return np.pad(by_head, ((0, 0), (0, 0), (0, padded - head_dim), (0, 0)))

        def fused(kind: str, *inputs: int) -> Weight:
            stored = (at.tensor(f"{name}_proj.{kind}", width, *inputs) for name in "qkv")
            shape = (3, heads, padded, *inputs)
            return at.arranged(shape, lambda *qkv: pad_heads(np.stack(qkv), 3), *stored)

        out = at.tensor("out_proj.weight", width, width)
        self.qkv = Linear(fused("weight", width), fused("bias"))
        self.out = Linear(
            at.arranged((width, heads * padded), lambda w: pad_heads(w, width), out),
            at.weight("out_proj.bias", width),
        )
        self.scale, self.span = head_dim**-0.5, spec.span

    def __call__(self, ops: Ops, x: Array, segments: Segments) -> Array:
        attended = ops.vit_attention(self.qkv(ops, x), segments, self.scale, self.span)
        return self.out(ops, attended.reshape(len(x), -1))


class VitBlock(nnx.Module):
    def __init__(self, at: Scope, spec: VitSpec) -> None:
        self.attention_norm = LayerNorm(at / "layer_norm1", spec.width, spec.eps)
        self.attention = VitAttention(at / "self_attn", spec)
        self.mlp_norm = LayerNorm(at / "layer_norm2", spec.width, spec.eps)
        self.mlp = GeluMLP(at / "mlp", spec.width, spec.inner, spec.gelu)

    def __call__(
        self, ops: Ops, x: Array, residual: Array | None, segments: Segments
    ) -> tuple[Array, Array]:
        """The stream is `x + residual`. The sum is left to the next norm, which fuses it."""
        x, residual = self.attention_norm(ops, x, residual)
        x, residual = self.mlp_norm(ops, self.attention(ops, x, segments), residual)
        return self.mlp(ops, x), residual
