"""Phi-3-vision and Phi-3.5-vision: a CLIP tower over crops, with learned separators."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.base import Model
from jaxmm.models.decoder import Decoder
from jaxmm.models.dialects import decoder_spec
from jaxmm.models.layers import GeluMLP, LayerNorm, gelu_form
from jaxmm.models.patches import CLIP_MEAN_STD, ClassToken, PatchEmbedding, Patches, PixelScale
from jaxmm.models.phi3_vision.config import (
    MERGE,
    SEPARATORS,
    STEPS_PER_LEVEL,
    check_image_options,
    clip_config,
    text_config,
)
from jaxmm.models.phi3_vision.processor import Phi3VisionProcessor
from jaxmm.models.repeat import Repeater
from jaxmm.models.vit import VitBlock, VitSpec
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops


class Phi3Vision(Model):
    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        text = text_config(folder)
        self.decoder = Decoder(
            scope / "model",
            scope / "lm_head",
            decoder_spec(text),
            tied=text.tie_word_embeddings,
        )
        if takes.image:
            self._build_tower(scope, folder)

    def _build_tower(self, scope: Scope, folder: ModelFolder) -> None:
        clip = clip_config(folder)
        check_image_options(folder)
        width = clip.hidden_size
        side = clip.image_size // clip.patch_size
        spec = VitSpec(
            width=width,
            inner=clip.intermediate_size,
            heads=clip.num_attention_heads,
            eps=clip.layer_norm_eps,
            gelu=gelu_form(clip.hidden_act),
            span=1 + side**2,
        )
        vision = scope / "model.vision_embed_tokens"
        tower = vision / "img_processor.vision_model"
        inputs = tower / "embeddings"
        scale = PixelScale.from_processor(folder.image_settings, *CLIP_MEAN_STD, STEPS_PER_LEVEL)
        self.embed = PatchEmbedding(
            inputs / "patch_embedding", clip.patch_size, width, scale, bias=False
        )
        positions = inputs.tensor("position_embedding.weight", spec.span, width)
        self.token = ClassToken(scope, inputs.tensor("class_embedding", width), positions, side)
        self.norm = LayerNorm(tower / "pre_layrnorm", width, spec.eps)  # CLIP's own spelling
        last = clip.num_hidden_layers - 1  # the features are taken before it
        self.blocks = nnx.List(VitBlock(tower / "encoder.layers" / i, spec) for i in range(last))
        self.unused_tensors = (
            f"{tower.prefix}encoder.layers.{last}.*",
            f"{tower.prefix}post_layernorm.*",
            f"{inputs.prefix}position_ids",
            f"{vision.prefix}wte.weight",  # the decoder's embedding again
        )

        merged = width * MERGE**2
        self.separators = scope.arranged(
            (SEPARATORS, merged),
            lambda *both: np.concatenate(both, axis=None),
            vision.tensor("sub_GN", 1, 1, 1, merged),
            vision.tensor("glb_GN", 1, 1, merged),
        )
        widths = merged, self.decoder.spec.width, self.decoder.spec.width
        self.connector = GeluMLP(
            vision / "img_projection.0", vision / "img_projection.2", widths, "erf"
        )

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        return Processors(Phi3VisionProcessor(folder))

    def encode_image(self, ops: Ops, patches: Patches) -> Array:
        """Each crop's rows end with the two separators. The processor's `order` places them."""
        tower_ops, x, crops = self.token.add(ops, self.embed(ops, patches.pixels), patches)
        x, _ = self.norm(tower_ops, x, None)
        residual = None
        repeat = Repeater(tower_ops)
        for block in self.blocks:
            x, residual = repeat(block, x, residual, crops)
        x = self.token.remove(x, residual, patches)
        live_crops = ops.live // x.shape[1]
        width = self.separators.shape[1]
        separators = jnp.broadcast_to(self.separators[...], (len(x), SEPARATORS, width))
        x = jnp.concat([x.reshape(len(x), -1, width), separators], axis=1)
        return self.connector(ops.over(live_crops * x.shape[1]), x.reshape(-1, width))
