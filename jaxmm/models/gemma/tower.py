"""Gemma 4's vision tower: four norms a block, rotary by column and row, and pooling at its end."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmm.common.units import cdiv
from jaxmm.model_files.folder import require
from jaxmm.models.layers import Linear, RMSNorm, norm_weight
from jaxmm.models.patches import Patches, PixelScale
from jaxmm.models.repeat import Repeater
from jaxmm.models.rotary import CosSin, base_frequencies
from jaxmm.models.splits import ALIGNED, Split, padded_to
from jaxmm.models.vit import attend, padded_head, tower_theta
from jaxmm.models.weights import Scope, Weight
from jaxmm.ops.calls import Ops
from jaxmm.ops.handover import Addend, Normed
from jaxmm.ops.layout import Segments
from jaxmm.ops.rowwise import unit_rms

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


class Tower(nnx.Module):
    def __init__(self, scope: Scope, vision: Any, scale: PixelScale) -> None:
        require(
            "a vision tower",
            vision,
            hidden_activation="gelu_pytorch_tanh",
            num_key_value_heads=vision.num_attention_heads,
        )
        width = vision.hidden_size
        embedder = scope / "patch_embedder"
        self.scale = scale
        self.embed = Linear.stored(
            embedder / "input_proj", 3 * vision.patch_size**2, width, bias=False
        )
        self.positions = embedder.weight(
            "position_embedding_table", 2, vision.position_embedding_size, width
        )
        layers = scope / "encoder.layers"
        self.blocks = nnx.List(
            TowerBlock(layers / i, vision) for i in range(vision.num_hidden_layers)
        )
        standard = scope.tensor("std_bias", width), scope.tensor("std_scale", width)
        self.last_norm = norm_weight(scope.float32(), *standard) if vision.standardize else None
        self.head_dim = vision.head_dim
        self.theta = tower_theta(vision)
        self.pooled = vision.pooling_kernel_size**2

    def __call__(self, ops: Ops, patches: Patches) -> Array:
        """A row of float32 for each square of patches."""
        row, column, *_ = patches.places.T
        pixels = 2 * self.scale.apply(patches.pixels) - 1
        x: Any = self.embed(ops, pixels.astype(self.positions.dtype))
        table = self.positions[...]
        residual = table.at[0, column].get(mode="clip") + table.at[1, row].get(mode="clip")

        frequencies = base_frequencies(self.theta, self.head_dim // 2)
        angles = jnp.stack([column, row], axis=1)[:, :, None].astype(jnp.float32) * frequencies
        cos_sin = jnp.cos(angles), jnp.sin(angles)
        repeat = Repeater(ops)
        for block in self.blocks:
            x, residual = repeat(block, x, residual, patches.crops, cos_sin)
        stream = self.blocks[-1].mlp_end_norm.added(ops, x.branch, residual)

        width = stream.shape[1]
        pooled = stream.astype(jnp.float32).reshape(-1, self.pooled, width).mean(1) * width**0.5
        if self.last_norm is None:
            return pooled
        mean, gain = self.last_norm[...]
        return (pooled - mean) * gain


class TowerBlock(nnx.Module):
    def __init__(self, scope: Scope, vision: Any) -> None:
        width = vision.hidden_size
        heads = vision.num_attention_heads
        head_dim = vision.head_dim
        inner = vision.intermediate_size
        eps = vision.rms_norm_eps
        clipped = vision.use_clipped_linears
        attention = scope / "self_attn"
        mlp = scope / "mlp"

        self.attention_norm = RMSNorm(scope / "input_layernorm", width, eps)
        names = [attention / f"{name}_proj" for name in "qkv"]
        self.qkv = Widening(names, (heads, head_dim, width), 1, clipped)
        stored = [attention.tensor(f"{name}_norm.weight", head_dim) for name in "qk"]
        self.head_norm = norm_weight(attention, *stored)
        padded = padded_head(head_dim)
        self.out = Narrowing(attention / "o_proj", (width, heads, head_dim), padded, clipped)
        self.attention_end_norm = RMSNorm(scope / "post_attention_layernorm", width, eps)

        self.mlp_norm = RMSNorm(scope / "pre_feedforward_layernorm", width, eps)
        names = [mlp / "gate_proj", mlp / "up_proj"]
        self.gate_up = Widening(names, (inner, width), ALIGNED, clipped)
        self.down = Narrowing(mlp / "down_proj", (width, inner), ALIGNED, clipped)
        self.mlp_end_norm = RMSNorm(scope / "post_feedforward_layernorm", width, eps)
        self.kind = "gemma4"  # for the `Repeater`

    def __call__(
        self, ops: Ops, x: Addend, residual: Array, segments: Segments, cos_sin: CosSin
    ) -> tuple[Normed, Array]:
        """The stream is `x + residual`. The sum is left to the next norm, which fuses it."""
        normed, residual = self.attention_norm(ops, x, residual)
        attended = attend(ops, self._heads(self.qkv(ops, normed), cos_sin), segments, 1.0, span=0)
        x = self.attention_end_norm.deferred(self.out(ops, attended))
        normed, residual = self.mlp_norm(ops, x, residual)
        # XLA fuses this with the clamps on both sides, which a kernel would leave as two passes.
        gate, up = self.gate_up(ops, normed).astype(jnp.float32).swapaxes(0, 1)
        inner = (jax.nn.gelu(gate) * up).astype(normed.dtype)
        return self.mlp_end_norm.deferred(self.down(ops, inner)), residual

    def _heads(self, qkv: Array, cos_sin: CosSin) -> Array:
        """Normalised, rotated and padded. Each half of a head rotates as a whole head would."""
        head_dim = qkv.shape[-1]
        normed = unit_rms(qkv, self.attention_norm.eps)
        qk = normed[:, :2] * self.head_norm[...][:, None]
        cos, sin = (table[:, None, None] for table in cos_sin)
        a, b = jnp.split(qk.reshape(*qk.shape[:-1], 2, -1), 2, axis=-1)
        qk = jnp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(qk.shape)
        heads = jnp.concat([qk, normed[:, 2:]], axis=1).astype(qkv.dtype)
        return jnp.pad(heads, [(0, 0)] * 3 + [(0, padded_head(head_dim) - head_dim)])


class Widening(nnx.Module):
    """Products of one input, as `[rows, products, *out]`. Devices divide the first axis of `out`.

    They are one matrix, unless each clamps its input and its result to stored bounds.
    """

    def __init__(
        self, scopes: Sequence[Scope], shape: tuple[int, ...], unit: int, clipped: bool
    ) -> None:
        def fused(parts: Sequence[Scope]) -> Linear:
            rows = math.prod(shape[:-1])
            stored = [part.tensor("linear.weight", rows, shape[-1]) for part in parts]
            padded = (len(parts), cdiv(shape[0], unit) * unit, *shape[1:])

            def stacked(*weights: np.ndarray) -> np.ndarray:
                return padded_to(np.stack(weights).reshape(-1, *shape), padded)

            return Linear(parts[0].split(Split(1, unit)).arranged(padded, stacked, *stored))

        groups = [[scope] for scope in scopes] if clipped else [scopes]
        self.products = nnx.List(map(fused, groups))
        self.bounds = _bounds(*scopes) if clipped else None

    def __call__(self, ops: Ops, x: Array) -> Array:
        if self.bounds is None:
            return self.products[0](ops, x)
        pairs = zip(self.products, self.bounds[...], strict=True)
        return jnp.concat([_clamped(ops, each, bounds, x) for each, bounds in pairs], axis=1)


class Narrowing(nnx.Module):
    """The product that ends a branch. Devices divide its inputs."""

    def __init__(self, scope: Scope, shape: tuple[int, ...], unit: int, clipped: bool) -> None:
        """`shape` is the width and the inputs' axes. Zeros fill the last to whole units."""
        width = shape[0]
        padded = (*shape[:-1], cdiv(shape[-1], unit) * unit)
        self.product = Linear(
            scope.split(Split(1, unit)).arranged(
                (width, math.prod(padded[1:])),
                lambda weight: padded_to(weight.reshape(shape), padded),
                scope.tensor("linear.weight", width, math.prod(shape[1:])),
            )
        )
        self.bounds = _bounds(scope) if clipped else None

    def __call__(self, ops: Ops, x: Array) -> Array:
        x = x.reshape(len(x), -1)
        if self.bounds is None:
            return self.product(ops, x)
        return _clamped(ops, self.product, self.bounds[0], x)


def _bounds(*scopes: Scope) -> Weight:
    stored = [scope.tensor(name) for scope in scopes for name in _BOUNDS]
    return scopes[0].arranged((len(scopes), len(_BOUNDS)), lambda *x: np.stack(x), *stored)


def _clamped(ops: Ops, product: Linear, bounds: Array, x: Array) -> Array:
    return jnp.clip(product(ops, jnp.clip(x, *bounds[:2])), *bounds[2:])
