"""Idefics3 and SmolVLM: a SigLIP tower over square tiles, a pixel shuffle and a Llama decoder."""

from jax import Array

from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.decoder import Decoder
from jaxmm.models.dialects import decoder_spec
from jaxmm.models.idefics3.processor import Idefics3Processor
from jaxmm.models.idefics3.video import SmolVLMVideo
from jaxmm.models.layers import Linear
from jaxmm.models.patches import Patches
from jaxmm.models.siglip import WithSiglip
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops


class Idefics3(WithSiglip):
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
        self.build_siglip(scope / "model.vision_model", folder)
        self.connector = Linear.stored(
            scope / "model.connector.modality_projection.proj",
            config.vision_config.hidden_size * config.scale_factor**2,
            config.text_config.hidden_size,
            bias=False,
        )

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        images = Idefics3Processor(folder)
        takes_video = folder.config.model_type == "smolvlm"
        return Processors(images, SmolVLMVideo(folder, images) if takes_video else None)

    def encode_image(self, ops: Ops, patches: Patches) -> Array:
        x = self.run_siglip(ops, patches)
        # The patches that merge are neighbours already, so the pixel shuffle is a reshape.
        return self.connector(ops, x.reshape(-1, self.connector.weight.shape[-1]))
