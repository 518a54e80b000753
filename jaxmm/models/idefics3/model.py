"""Idefics3 and SmolVLM: a SigLIP tower over square tiles, a pixel shuffle and a Llama decoder."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.base import Model
from jaxmm.models.decoder import Decoder
from jaxmm.models.dialects import decoder_spec
from jaxmm.models.idefics3.processor import Idefics3Processor
from jaxmm.models.idefics3.video import SmolVLMVideo
from jaxmm.models.layers import LayerNorm, Linear, gelu_form
from jaxmm.models.patches import PatchEmbedding, Patches, PixelScale
from jaxmm.models.repeat import Repeater
from jaxmm.models.vit import VitBlock, VitSpec
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops


class Idefics3(Model):
    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        config = folder.config
        self.decoder = Decoder(
            scope / "model.text_model",
            scope / "lm_head",
            decoder_spec(config.text_config),
            tied=config.tie_word_embeddings,
        )
        if takes.image:
            self._build_tower(scope, folder)

    def _build_tower(self, scope: Scope, folder: ModelFolder) -> None:
        config = folder.config
        vision = config.vision_config
        self.side = vision.image_size // vision.patch_size
        spec = VitSpec(
            width=vision.hidden_size,
            inner=vision.intermediate_size,
            heads=vision.num_attention_heads,
            eps=vision.layer_norm_eps,
            gelu=gelu_form(vision.hidden_act),
            span=self.side**2,
        )
        tower = scope / "model.vision_model"
        scale = PixelScale.from_processor(folder.image_settings, mean=0.5, std=0.5)
        self.embed = PatchEmbedding(
            tower / "embeddings.patch_embedding", vision.patch_size, spec.width, scale
        )
        self.positions = tower.weight("embeddings.position_embedding.weight", spec.span, spec.width)
        self.blocks = nnx.List(
            VitBlock(tower / "encoder.layers" / i, spec) for i in range(vision.num_hidden_layers)
        )
        self.norm = LayerNorm(tower / "post_layernorm", spec.width, spec.eps)

        self.connector = Linear.stored(
            scope / "model.connector.modality_projection.proj",
            spec.width * config.scale_factor**2,
            config.text_config.hidden_size,
            bias=False,
        )

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        images = Idefics3Processor(folder)
        takes_video = folder.config.model_type == "smolvlm"
        return Processors(images, SmolVLMVideo(folder, images) if takes_video else None)

    def encode_image(self, ops: Ops, patches: Patches) -> Array:
        row, column, *_ = patches.places.T
        x = self.embed(ops, patches.pixels)
        residual = jnp.take(self.positions[...], row * self.side + column, axis=0, mode="clip")
        repeat = Repeater(ops)
        for block in self.blocks:
            x, residual = repeat(block, x, residual, patches.crops)
        x, _ = self.norm(ops, x, residual)
        # The patches that merge are neighbours already, so the pixel shuffle is a reshape.
        return self.connector(ops, x.reshape(-1, self.connector.weight.shape[-1]))
