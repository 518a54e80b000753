"""Gemma 3 with SigLIP, Gemma 4 with its own tower or with none, and both for text alone."""

import numpy as np
from jax import Array

from jaxmm.media.parts import AUDIO
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.base import Model
from jaxmm.models.gemma.decoder import GemmaDecoder
from jaxmm.models.gemma.processor import Gemma3Processor, Gemma4Processor
from jaxmm.models.gemma.tower import Tower
from jaxmm.models.gemma.video import Gemma4Video
from jaxmm.models.layers import LayerNorm, Linear, RMSNorm
from jaxmm.models.patches import Patches, PixelScale
from jaxmm.models.siglip import WithSiglip
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops
from jaxmm.ops.rowwise import unit_rms

_LAYER_NORM_EPS = 1e-5  # PyTorch's default
_DECODER_RENAMES = (
    (r"language_model\.lm_head\.", "lm_head."),
    (r"(model\.)?language_model\.model\.", "model.language_model."),
)


class GemmaText(Model):
    tensor_renames = (*_DECODER_RENAMES, (r"model\.language_model\.", "model."))

    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        config = folder.config
        decoder = GemmaDecoder(
            scope / "model", scope / "lm_head", config, tied=config.tie_word_embeddings
        )
        self.decoder = decoder
        self.unused_tensors = decoder.unused_tensors


class Gemma3(WithSiglip):
    unused_tensors = ("model.vision_tower.head.*",)
    tensor_renames = (
        *_DECODER_RENAMES,
        (r"(model\.)?vision_tower\.(vision_model\.)?", "model.vision_tower."),
        (r"multi_modal_projector\.", "model.multi_modal_projector."),
    )

    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        self.decoder = _decoder(scope, folder)
        if takes.image is None:
            return
        self.build_siglip(scope / "model.vision_tower", folder)
        vision = folder.config.vision_config
        shape = (vision.hidden_size, self.decoder.spec.width)
        projector = scope / "model.multi_modal_projector"
        self.pooled = takes.image.merge**2
        self.pooled_norm = RMSNorm(
            projector / "mm_soft_emb_norm", shape[0], vision.layer_norm_eps, zero_centered=True
        )
        stored = projector.tensor("mm_input_projection_weight", *shape)
        self.project = Linear(projector.arranged(shape[::-1], np.transpose, stored))

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        return Processors(Gemma3Processor(folder))

    def encode_image(self, ops: Ops, patches: Patches) -> Array:
        x = self.run_siglip(ops, patches)
        ops = ops.over(ops.live // self.pooled)
        x, _ = self.pooled_norm(ops, x.reshape(-1, self.pooled, x.shape[1]).mean(axis=1), None)
        return self.project(ops, x)


class Gemma4(Model):
    tensor_renames: tuple[tuple[str, str], ...] = _DECODER_RENAMES

    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        decoder = _decoder(scope, folder)
        self.decoder = decoder
        self.unused_tensors = (*decoder.unused_tensors, "model.audio_*", "model.embed_audio.*")
        if takes.image is None:
            return
        # The reference normalises no colours unless its settings say so.
        settings = {"do_normalize": False, **folder.image_settings}
        width = self._build_encoder(scope, folder, PixelScale.from_processor(settings, 0, 1))
        self.eps = folder.config.vision_config.rms_norm_eps
        projection = scope / "model.embed_vision.embedding_projection"
        self.project = Linear.stored(projection, width, decoder.spec.width, bias=False)

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        no_audio = "jaxmm does not implement Gemma 4's audio encoder"
        why_not = {AUDIO: no_audio} if folder.config.audio_config else {}
        if folder.config.vision_config is None:
            return Processors(why_not=why_not)
        images = Gemma4Processor(folder)
        return Processors(images, Gemma4Video(folder, images), why_not=why_not)

    def encode_image(self, ops: Ops, patches: Patches) -> Array:
        normed = unit_rms(self._features(ops, patches), self.eps)
        return self.project(ops, normed.astype(self.decoder.embedding.dtype))

    def _build_encoder(self, scope: Scope, folder: ModelFolder, scale: PixelScale) -> int:
        """Returns the width of its features."""
        vision = folder.config.vision_config
        self.tower = Tower(scope / "model.vision_tower", vision, scale)
        return vision.hidden_size

    def _features(self, ops: Ops, patches: Patches) -> Array:
        return self.tower(ops, patches)


class Gemma4Unified(Gemma4):
    """It has no tower: each large patch is projected on its own."""

    tensor_renames = (
        *_DECODER_RENAMES,
        (r"model\.embed_vision\.(?=patch_|pos_)", "model.vision_embedder."),
        (r"model\.embed_vision\.multimodal_embedder\.", "model.embed_vision."),
    )

    def _build_encoder(self, scope: Scope, folder: ModelFolder, scale: PixelScale) -> int:
        vision = folder.config.vision_config
        scope = scope / "model.vision_embedder"
        inputs = 3 * vision.model_patch_size**2
        width = vision.mm_embed_dim
        self.scale = scale
        self.pixel_norm = LayerNorm(scope / "patch_ln1", inputs, _LAYER_NORM_EPS)
        self.embed = Linear.stored(scope / "patch_dense", inputs, width, bias=True)
        self.patch_norm = LayerNorm(scope / "patch_ln2", width, _LAYER_NORM_EPS)
        self.positions = scope.weight("pos_embedding", vision.mm_posemb_size, 2, width)
        self.norm = LayerNorm(scope / "pos_norm", width, _LAYER_NORM_EPS)
        return width

    def _features(self, ops: Ops, patches: Patches) -> Array:
        table = self.positions[...]
        x, _ = self.pixel_norm(ops, self.scale.apply(patches.pixels).astype(table.dtype), None)
        x, _ = self.patch_norm(ops, self.embed(ops, x), None)
        row, column, *_ = patches.places.T
        places = table.at[column, 0].get(mode="clip") + table.at[row, 1].get(mode="clip")
        x, _ = self.norm(ops, x, places)
        return x


def _decoder(scope: Scope, folder: ModelFolder) -> GemmaDecoder:
    config = folder.config
    return GemmaDecoder(
        scope / "model.language_model",
        scope / "lm_head",
        config.text_config,
        tied=config.tie_word_embeddings,
    )
