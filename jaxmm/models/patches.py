"""A vision tower's input: packed patches, their embedding, merging and class tokens."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmm.common.units import cdiv
from jaxmm.models.layers import Linear
from jaxmm.models.weights import Scope, Tensor
from jaxmm.ops.calls import Ops
from jaxmm.ops.layout import Segments

CLIP_MEAN_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Patches(NamedTuple):
    """Crops laid end to end, then padding."""

    pixels: Array  # [patches, patch_width], as the processor has those two and their type
    places: Array  # int32[patches, 4]: row and column within the crop, then its rows and columns
    crops: Segments
    windows: Segments


class PixelScale(NamedTuple):
    """For each colour, `pixel * gain + offset` is the value that the model was trained on."""

    gain: tuple[float, ...]
    offset: tuple[float, ...]

    @classmethod
    def from_processor(
        cls, settings: Mapping[str, Any], mean: Any, std: Any, steps: int = 1
    ) -> "PixelScale":
        """`mean` and `std` are the family's defaults. Pixels arrive multiplied by `steps`."""
        factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        mean = settings.get("image_mean", mean)
        std = settings.get("image_std", std)
        if not settings.get("do_normalize", True):
            mean = 0
            std = 1
        mean = np.broadcast_to(mean, 3)
        std = np.broadcast_to(std, 3)
        return cls(tuple(factor / std / steps), tuple(-mean / std))

    def apply(self, pixels: Array) -> Array:
        """Flat patches in float32."""
        # Tiled on the device: JAX would keep a large NumPy constant there, outside the plan.
        gain, offset = jnp.tile(np.array(self, np.float32), pixels.shape[1] // 3)
        return pixels.astype(jnp.float32) * gain + offset


class PatchEmbedding(nnx.Module):
    """A convolution whose stride is its size, which is one matrix product over flat patches."""

    def __init__(
        self,
        scope: Scope,
        patch: int,
        width: int,
        scale: PixelScale,
        *,
        bias: bool = True,
        frames: int | None = None,
    ) -> None:
        """A kernel over `frames` of video sees a still image in each, so its slices are summed."""

        def flatten(kernel: np.ndarray) -> np.ndarray:
            slices = kernel.reshape(width, 3, -1, patch, patch).astype(np.float32)
            return slices.sum(axis=2).transpose(0, 2, 3, 1)

        extent = (frames, patch, patch) if frames else (patch, patch)
        kernel = scope.tensor("weight", width, 3, *extent)
        weight = scope.arranged((width, patch * patch * 3), flatten, kernel)
        self.dtype = scope.dtype
        self.project = Linear(weight, scope.weight("bias", width) if bias else None)
        self.scale = scale

    def __call__(self, ops: Ops, pixels: Array) -> Array:
        return self.project(ops, self.scale.apply(pixels).astype(self.dtype))


class MotionEmbedding(nnx.Module):
    """What the second frame of a pair adds to the embedding of the first as a still image.

    With a kernel's slices A and B, `A first + B second = (A + B) first + B (second - first)`.
    """

    def __init__(self, scope: Scope, patch: int, width: int) -> None:
        def second_slice(kernel: np.ndarray) -> np.ndarray:
            return kernel[:, :, 1].transpose(0, 2, 3, 1)

        kernel = scope.tensor("weight", width, 3, 2, patch, patch)
        self.project = Linear(scope.arranged((width, patch * patch * 3), second_slice, kernel))

    def __call__(self, ops: Ops, still: PatchEmbedding, pixels: Array) -> Array:
        """The whole embedding of patches that hold one frame's pixels, and then the other's."""
        first, second = jnp.split(pixels, 2, axis=1)
        gain = jnp.tile(np.array(still.scale.gain, np.float32), first.shape[1] // 3)
        change = (second.astype(jnp.float32) - first) * gain
        return still(ops, first) + self.project(ops, change.astype(still.dtype))


class PatchMerge(nnx.Module):
    """Makes one row of each square of neighbours, by a weight that is stored channel by channel."""

    def __init__(self, scope: Scope, shape: tuple[int, ...], width: int, *, bias: bool) -> None:
        """`shape` is the stored weight's: a convolution's, or the same flattened."""
        outputs = shape[0]

        def by_patch(weight: np.ndarray) -> np.ndarray:
            return weight.reshape(outputs, width, -1).swapaxes(1, 2)

        stored = scope.tensor("weight", *shape)
        weight = scope.arranged((outputs, math.prod(shape[1:])), by_patch, stored)
        self.project = Linear(weight, scope.weight("bias", outputs) if bias else None)

    def __call__(self, ops: Ops, x: Array) -> tuple[Ops, Array]:
        """The `Ops` for the fewer rows, and the rows."""
        merged = self.project.weight.shape[1] // x.shape[1]
        ops = ops.over(ops.live // merged)
        return ops, self.project(ops, x.reshape(len(x) // merged, -1))


class ClassToken(nnx.Module):
    """Adds learned positions to square tiles, and puts a learned token before each."""

    def __init__(self, scope: Scope, token: Tensor, positions: Tensor, side: int) -> None:
        self.token = scope.arranged(token.shape[-1:], np.asarray, token)
        self.positions = scope.arranged((1 + side**2, token.shape[-1]), np.asarray, positions)
        self.side = side

    def add(self, ops: Ops, x: Array, patches: Patches) -> tuple[Ops, Array, Segments]:
        """The tower's input: the `Ops` for its longer rows, the rows, and each tile's span."""
        length, width = self.positions.shape
        row, column, *_ = patches.places.T
        x += jnp.take(self.positions[...], 1 + row * self.side + column, axis=0, mode="clip")
        tiles = x.reshape(-1, length - 1, width)
        token = jnp.broadcast_to(self.token[...] + self.positions[0], (len(tiles), 1, width))
        x = jnp.concat([token, tiles], axis=1).reshape(-1, width)
        # TMA moves rows in eights. Padding here spares a copy in every layer.
        x = jnp.pad(x, ((0, cdiv(len(x), 8) * 8 - len(x)), (0, 0)))
        live = ops.live // (length - 1) * length
        starts = jnp.arange(len(x)) // length * length
        segments = Segments(jnp.minimum(starts, live), jnp.minimum(starts + length, live))
        return ops.over(live), x, segments

    def remove(self, x: Array, residual: Array | None, patches: Patches) -> Array:
        """The tower's output without class tokens, as `[tiles, patches of a tile, width]`."""
        x = x if residual is None else x + residual
        length = len(self.positions)
        tiles = len(patches.pixels) // self.side**2
        return x[: tiles * length].reshape(tiles, length, -1)[:, 1:]
