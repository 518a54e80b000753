"""Qwen2-VL and Qwen2.5-VL: a rotary tower at native resolution, with windows in the second."""

from abc import abstractmethod
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder, require
from jaxmm.models.base import Model
from jaxmm.models.decoder import Decoder
from jaxmm.models.dialects import decoder_spec
from jaxmm.models.layers import GeluMLP, LayerNorm, RMSNorm, gelu_form
from jaxmm.models.patches import CLIP_MEAN_STD, MotionEmbedding, PatchEmbedding, Patches, PixelScale
from jaxmm.models.qwen.config import is_tied
from jaxmm.models.qwen.processor import QwenProcessor
from jaxmm.models.qwen.video import video_processor
from jaxmm.models.repeat import Repeater
from jaxmm.models.vit import VitBlock, VitNames, VitSpec, axial_cos_sin, tower_theta
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops

EPS = 1e-6
NAMES = VitNames(norms=("norm1", "norm2"), attention="attn", qkv=("qkv",), out="proj")


class QwenModel(Model):
    """What the generations share: one rotary tower, for images and for pairs of frames."""

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        images = QwenProcessor(folder)
        return Processors(images, video_processor(folder, images))

    def encode_image(self, ops: Ops, patches: Patches) -> Array:
        return self._tower(ops, self.embed(ops, patches.pixels), patches)

    def encode_video(self, ops: Ops, patches: Patches) -> Array:
        return self._tower(ops, self.video(ops, self.embed, patches.pixels), patches)

    @abstractmethod
    def _tower(self, ops: Ops, x: Array, patches: Patches) -> Array: ...

    def _build_input(
        self,
        tower: Scope,
        vision: Any,
        width: int,
        scale: PixelScale,
        takes: Processors,
        bias: bool,
    ) -> None:
        kernel = tower / "patch_embed.proj"
        patch = vision.patch_size
        frames = vision.temporal_patch_size
        self.embed = PatchEmbedding(kernel, patch, width, scale, bias=bias, frames=frames)
        if takes.video:
            self.video = MotionEmbedding(kernel, patch, width)
        self.head_dim = width // vision.num_heads
        self.theta = tower_theta(vision)


class Qwen2VL(QwenModel):
    tensor_renames = (r"model\.language_model\.", "model."), (r"model\.visual\.", "visual.")

    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        config = folder.config
        self.decoder = Decoder(
            scope / "model",
            scope / "lm_head",
            decoder_spec(config.text_config),
            tied=is_tied(config),
        )
        if takes.image:
            self._build_tower(scope, folder, takes)

    def _build_tower(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        config = folder.config
        vision = config.vision_config
        specs = _block_specs(config)
        width = specs[0].width

        tower = scope / "visual"
        scale = PixelScale.from_processor(folder.image_settings, *CLIP_MEAN_STD)
        self._build_input(tower, vision, width, scale, takes, bias=False)
        self.blocks = nnx.List(VitBlock(tower / "blocks" / i, spec) for i, spec in enumerate(specs))
        norm = RMSNorm if specs[0].rms_norm else LayerNorm
        self.norm = norm(tower / "merger.ln_q", width, EPS)

        self.merged = vision.spatial_merge_size**2
        widths = width * self.merged, width * self.merged, config.text_config.hidden_size
        self.merger = GeluMLP(tower / "merger.mlp.0", tower / "merger.mlp.2", widths, "erf")

    def _tower(self, ops: Ops, x: Array, patches: Patches) -> Array:
        residual = None
        cos_sin = axial_cos_sin(patches.places, self.head_dim, self.theta)
        repeat = Repeater(ops)
        for block in self.blocks:
            segments = patches.windows if block.attention.spec.span else patches.crops
            x, residual = repeat(block, x, residual, segments, cos_sin)
        if residual is not None and x.dtype == jnp.float16:  # the real 3B's last block overflows
            largest = jnp.finfo(x.dtype).max
            x, residual = jnp.clip(x + residual, -largest, largest), None
        x, _ = self.norm(ops, x, residual)
        return self.merger(ops.over(ops.live // self.merged), x.reshape(len(x) // self.merged, -1))


def _block_specs(config: Any) -> list[VitSpec]:
    vision = config.vision_config
    if config.model_type == "qwen2_vl":
        spec = VitSpec(
            width=vision.embed_dim,
            inner=int(vision.embed_dim * vision.mlp_ratio),
            heads=vision.num_heads,
            eps=EPS,
            gelu=gelu_form(vision.hidden_act),
            span=0,
            names=NAMES,
        )
        return [spec] * vision.depth

    require("a vision tower", vision, hidden_act="silu")
    windowed = VitSpec(
        width=vision.hidden_size,
        inner=vision.intermediate_size,
        heads=vision.num_heads,
        eps=EPS,
        gelu=None,
        span=(vision.window_size // vision.patch_size) ** 2,
        names=NAMES,
        rms_norm=True,
    )
    full = windowed._replace(span=0)
    return [full if i in vision.fullatt_block_indexes else windowed for i in range(vision.depth)]
