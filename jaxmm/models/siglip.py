"""SigLIP's tower over square tiles, which Idefics3 and Gemma 3 share."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.base import Model
from jaxmm.models.layers import LayerNorm, gelu_form
from jaxmm.models.patches import PatchEmbedding, Patches, PixelScale
from jaxmm.models.repeat import Repeater
from jaxmm.models.vit import VitBlock, VitSpec
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops


class WithSiglip(Model):
    """A base class and not a part, because Idefics3's parameters must keep their paths."""

    def build_siglip(self, tower: Scope, folder: ModelFolder) -> None:
        vision = folder.config.vision_config
        self.side = vision.image_size // vision.patch_size
        spec = VitSpec(
            width=vision.hidden_size,
            inner=vision.intermediate_size,
            heads=vision.num_attention_heads,
            eps=vision.layer_norm_eps,
            gelu=gelu_form(vision.hidden_act),
            span=self.side**2,
        )
        scale = PixelScale.from_processor(folder.image_settings, mean=0.5, std=0.5)
        self.embed = PatchEmbedding(
            tower / "embeddings.patch_embedding", vision.patch_size, spec.width, scale
        )
        self.positions = tower.weight("embeddings.position_embedding.weight", spec.span, spec.width)
        self.blocks = nnx.List(
            VitBlock(tower / "encoder.layers" / i, spec) for i in range(vision.num_hidden_layers)
        )
        self.norm = LayerNorm(tower / "post_layernorm", spec.width, spec.eps)

    def run_siglip(self, ops: Ops, patches: Patches) -> Array:
        """A row for each patch."""
        row, column, *_ = patches.places.T
        x = self.embed(ops, patches.pixels)
        residual = jnp.take(self.positions[...], row * self.side + column, axis=0, mode="clip")
        repeat = Repeater(ops)
        for block in self.blocks:
            x, residual = repeat(block, x, residual, patches.crops)
        x, _ = self.norm(ops, x, residual)
        return x
