"""GLM-4.1V, GLM-4.6V-Flash and GLM-OCR: a rotary tower, a convolution and a gated merger."""

from typing import Any

from flax import nnx
from jax import Array

from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder, require
from jaxmm.models.base import Model
from jaxmm.models.decoder import Decoder
from jaxmm.models.dialects import decoder_spec
from jaxmm.models.glm.config import is_ocr, read_config
from jaxmm.models.glm.processor import GlmProcessor
from jaxmm.models.glm.video import video_processor
from jaxmm.models.layers import GatedMLP, LayerNorm, Linear, RMSNorm, unbiased_gelu
from jaxmm.models.patches import (
    CLIP_MEAN_STD,
    MotionEmbedding,
    PatchEmbedding,
    Patches,
    PatchMerge,
    PixelScale,
)
from jaxmm.models.repeat import Repeater
from jaxmm.models.stretching import BICUBIC, stretched
from jaxmm.models.vit import VitBlock, VitNames, VitSpec, axial_cos_sin, tower_theta
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops

_MERGER_EPS = 1e-5


class Merger(nnx.Module):
    def __init__(self, scope: Scope, width: int, inner: int) -> None:
        self.project = Linear.stored(scope / "proj", width, width, bias=False)
        self.norm = LayerNorm(scope / "post_projection_norm", width, _MERGER_EPS)
        self.mlp = GatedMLP(scope, width, inner)

    def __call__(self, ops: Ops, x: Array) -> Array:
        x, _ = self.norm(ops, self.project(ops, x), None)
        return self.mlp(ops, unbiased_gelu(ops, x, "erf"))


class LearnedPositions(nnx.Module):
    """GLM-OCR's tower has none, nor the norm that comes before them."""

    def __init__(self, tower: Scope, vision: Any) -> None:
        width = vision.hidden_size
        side = vision.image_size // vision.patch_size
        self.norm = RMSNorm(tower / "post_conv_layernorm", width, vision.rms_norm_eps)
        self.table = tower.weight("embeddings.position_embedding.weight", side**2, width)

    def __call__(self, ops: Ops, x: Array, places: Array) -> tuple[Array, Array]:
        """The two terms of the first block's input."""
        x, _ = self.norm(ops, x, None)
        return x, stretched(self.table[...], places, BICUBIC)


class Glm(Model):
    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        config = read_config(folder)
        text = config.text_config
        self.decoder = Decoder(
            scope / "model.language_model",
            scope / "lm_head",
            decoder_spec(text),
            tied=config.tie_word_embeddings,
        )
        if is_ocr(config):  # its draft layer follows the decoder's own
            self.unused_tensors = (f"model.language_model.layers.{text.num_hidden_layers}.*",)
        if takes.image:
            self._build_tower(scope / "model.visual", folder, takes)

    def _build_tower(self, tower: Scope, folder: ModelFolder, takes: Processors) -> None:
        config = read_config(folder)
        vision = config.vision_config
        outputs = self.decoder.spec.width
        require("a vision tower", vision, hidden_act="silu", in_channels=3, out_hidden_size=outputs)
        spec = _block_spec(config)
        width = spec.width

        kernel = tower / "patch_embed.proj"
        scale = PixelScale.from_processor(folder.image_settings, *CLIP_MEAN_STD)
        self.embed = PatchEmbedding(kernel, vision.patch_size, width, scale, frames=2)
        if takes.video:
            self.video = MotionEmbedding(kernel, vision.patch_size, width)
        self.positions = None if is_ocr(config) else LearnedPositions(tower, vision)
        self.head_dim = width // spec.heads
        self.theta = tower_theta(vision)
        self.blocks = nnx.List(VitBlock(tower / "blocks" / i, spec) for i in range(vision.depth))
        self.norm = RMSNorm(tower / "post_layernorm", width, spec.eps)

        side = vision.spatial_merge_size
        self.merge = PatchMerge(
            tower / "downsample", (outputs, width, side, side), width, bias=True
        )
        inner = 3 * outputs if is_ocr(config) else vision.intermediate_size
        self.merger = Merger(tower / "merger", outputs, inner)

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        images = GlmProcessor(folder)
        return Processors(images, video_processor(folder, images))

    def encode_image(self, ops: Ops, patches: Patches) -> Array:
        return self._tower(ops, self.embed(ops, patches.pixels), patches)

    def encode_video(self, ops: Ops, patches: Patches) -> Array:
        return self._tower(ops, self.video(ops, self.embed, patches.pixels), patches)

    def _tower(self, ops: Ops, x: Array, patches: Patches) -> Array:
        residual = None
        if self.positions is not None:
            x, residual = self.positions(ops, x, patches.places)
        cos_sin = axial_cos_sin(patches.places, self.head_dim, self.theta)
        repeat = Repeater(ops)
        for block in self.blocks:
            x, residual = repeat(block, x, residual, patches.crops, cos_sin)
        x, _ = self.norm(ops, x, residual)
        ops, x = self.merge(ops, x)
        return self.merger(ops, x)


def _block_spec(config: Any) -> VitSpec:
    vision = config.vision_config
    ocr = is_ocr(config)
    return VitSpec(
        width=vision.hidden_size,
        # In GLM-4.1V, intermediate_size is the merger's.
        inner=vision.intermediate_size if ocr else vision.out_hidden_size,
        heads=vision.num_heads,
        eps=vision.rms_norm_eps,
        gelu=None,
        span=0,
        names=VitNames(norms=("norm1", "norm2"), attention="attn", qkv=("qkv",), out="proj"),
        rms_norm=True,
        qkv_bias=vision.attention_bias,
        other_biases=ocr and vision.attention_bias,
        head_norm=ocr,
    )
