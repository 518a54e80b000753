"""Language models: the decoders that the other families have, on their own."""

from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.base import Model
from jaxmm.models.decoder import Decoder
from jaxmm.models.dialects import decoder_spec
from jaxmm.models.phi3_vision.config import as_phi3
from jaxmm.models.weights import Scope


class TextOnly(Model):
    unused_tensors = ("mtp.*",)  # Qwen3.5's draft layer, if it is not asked for
    tensor_renames = ((r"model\.language_model\.", "model."),)

    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        stated = folder.read("config.json")
        config = folder.parse(as_phi3(stated) if stated["model_type"] == "phi3" else stated)
        self.decoder = Decoder(
            scope / "model",
            scope / "lm_head",
            decoder_spec(config),
            tied=config.tie_word_embeddings,
        )
