"""Qwen3-Omni's audio tower. `audio_processor.py` says how its input is laid out."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmm.common.units import cdiv
from jaxmm.models.layers import GeluMLP, LayerNorm, Linear, gelu_form
from jaxmm.models.patches import Patches
from jaxmm.models.qwen.audio_processor import CHUNK_FRAMES, CHUNK_ROWS, ROW_FRAMES
from jaxmm.models.repeat import Repeater
from jaxmm.models.vit import VitBlock, VitNames, VitSpec
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops

_EPS = 1e-5
_NAMES = VitNames(norms=("self_attn_layer_norm", "final_layer_norm"), mlp=("fc1", "fc2"))
_TAPS = 3  # of a convolution, each way
_LONGEST_WAVE = 10_000


class Downsample(nnx.Module):
    """A convolution with a stride of 2, and a GELU. It is a product, so it needs no cuDNN."""

    def __init__(self, scope: Scope, inputs: int, outputs: int) -> None:
        kernel = scope.tensor("weight", outputs, inputs, _TAPS, _TAPS)  # over mels, then time
        shape = (outputs, _TAPS**2 * inputs)
        self.project = Linear(scope.arranged(shape, lambda x: x.transpose(0, 3, 2, 1), kernel))
        self.bias = scope.weight("bias", outputs)

    def __call__(self, ops: Ops, x: Array) -> Array:
        """`x` is `[chunks, time, mels, channels]`, of which `ops` has the live chunks."""
        chunks, times, mels, _ = x.shape
        x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        taps = [
            x[:, t : t + times : 2, m : m + mels : 2] for t in range(_TAPS) for m in range(_TAPS)
        ]
        shape = taps[0].shape[:3]
        ops = ops.over(ops.live * shape[1] * shape[2])
        y = self.project(ops, jnp.concat(taps, axis=-1).reshape(chunks * shape[1] * shape[2], -1))
        return ops.gelu(y, self.bias[...], "erf").reshape(*shape, -1)


class AudioTower(nnx.Module):
    def __init__(self, scope: Scope, config: Any) -> None:
        width = config.d_model
        channels = config.downsample_hidden_size
        self.downsamples = nnx.List(
            Downsample(scope / f"conv2d{number}", inputs, channels)
            for number, inputs in enumerate((1, channels, channels), 1)
        )
        mels = cdiv(config.num_mel_bins, ROW_FRAMES)
        stored = scope.tensor("conv_out.weight", width, channels * mels)

        def by_mel(x: np.ndarray) -> np.ndarray:
            return x.reshape(width, channels, mels).swapaxes(1, 2)

        self.embed = Linear(scope.arranged(stored.shape, by_mel, stored))
        form = gelu_form(config.activation_function)
        spec = VitSpec(
            width=width,
            inner=config.encoder_ffn_dim,
            heads=config.encoder_attention_heads,
            eps=_EPS,
            gelu=form,
            span=config.n_window_infer // CHUNK_FRAMES * CHUNK_ROWS,
            names=_NAMES,
        )
        self.blocks = nnx.List(
            VitBlock(scope / "layers" / index, spec) for index in range(config.encoder_layers)
        )
        self.norm = LayerNorm(scope / "ln_post", width, _EPS)
        widths = width, width, config.output_dim
        self.connector = GeluMLP(scope / "proj1", scope / "proj2", widths, form)
        self.dtype = scope.dtype

    def __call__(self, ops: Ops, patches: Patches) -> Array:
        rows = len(patches.pixels)
        chunks = rows // CHUNK_ROWS
        x = patches.pixels.reshape(chunks, CHUNK_ROWS * ROW_FRAMES, -1, 1)[:, :CHUNK_FRAMES]
        x = x.astype(self.dtype)
        lengths = patches.places[::CHUNK_ROWS, 0]
        for downsample in self.downsamples:
            x = downsample(ops.over(ops.live // CHUNK_ROWS), x)
            lengths = (lengths + 1) // 2
            # Past a short chunk's end, the next convolution must see zeros.
            is_live = jnp.arange(x.shape[1]) < lengths[:, None]
            x = jnp.where(is_live[:, :, None, None], x, 0)

        x = self.embed(ops, x.reshape(rows, -1))
        residual = _sinusoids(jnp.arange(rows) % CHUNK_ROWS, x.shape[1]).astype(x.dtype)
        repeat = Repeater(ops)
        for block in self.blocks:
            x, residual = repeat(block, x, residual, patches.windows)
        x, _ = self.norm(ops, x, residual)
        return self.connector(ops, x)


def _sinusoids(positions: Array, width: int) -> Array:
    speeds = _LONGEST_WAVE ** -jnp.linspace(0, 1, width // 2)
    angles = positions[:, None] * speeds
    return jnp.concat([jnp.sin(angles), jnp.cos(angles)], axis=1)
