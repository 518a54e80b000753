"""PaddleOCR-VL: SigLIP at native resolution, with learned and rotary positions, and ERNIE 4.5."""

from flax import nnx
from jax import Array

from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.base import Model
from jaxmm.models.decoder import Decoder
from jaxmm.models.dialects import decoder_spec
from jaxmm.models.layers import GeluMLP, LayerNorm, gelu_form
from jaxmm.models.paddleocr.processor import PaddleOCRProcessor
from jaxmm.models.patches import CLIP_MEAN_STD, PatchEmbedding, Patches, PixelScale
from jaxmm.models.repeat import Repeater
from jaxmm.models.stretching import BILINEAR, stretched
from jaxmm.models.vit import VitBlock, VitSpec, axial_cos_sin, tower_theta
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops

_PROJECTOR_EPS = 1e-5
_PUBLISHED_MEAN_STD = 0.5, 0.5


class PaddleOCR(Model):
    unused_tensors = ("visual.vision_model.head.*", "*.packing_position_embedding.weight")
    tensor_renames = (
        (r"model\.language_model\.", "model."),
        (r"model\.visual\.", "visual."),
        (r"model\.projector\.", "mlp_AR."),
    )

    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        config = folder.config
        # transformers' class overrules the published file, which rightly says that it is not tied.
        tied = folder.read("config.json").get("tie_word_embeddings", config.tie_word_embeddings)
        self.decoder = Decoder(
            scope / "model", scope / "lm_head", decoder_spec(config.text_config), tied=tied
        )
        if takes.image:
            self._build_tower(scope, folder)

    def _build_tower(self, scope: Scope, folder: ModelFolder) -> None:
        vision = folder.config.vision_config
        width = vision.hidden_size
        spec = VitSpec(
            width=width,
            inner=vision.intermediate_size,
            heads=vision.num_attention_heads,
            eps=vision.layer_norm_eps,
            gelu=gelu_form(vision.hidden_act),
            span=0,
        )
        tower = scope / "visual.vision_model"
        settings = folder.image_settings
        mean_std = CLIP_MEAN_STD if settings else _PUBLISHED_MEAN_STD
        scale = PixelScale.from_processor(settings, *mean_std)
        self.embed = PatchEmbedding(
            tower / "embeddings.patch_embedding", vision.patch_size, width, scale
        )
        side = vision.image_size // vision.patch_size
        self.positions = tower.weight("embeddings.position_embedding.weight", side**2, width)
        self.head_dim = width // spec.heads
        self.theta = tower_theta(vision)
        self.blocks = nnx.List(
            VitBlock(tower / "encoder.layers" / i, spec) for i in range(vision.num_hidden_layers)
        )
        self.norm = LayerNorm(tower / "post_layernorm", width, spec.eps)

        projector = scope / "mlp_AR"
        self.merged = vision.spatial_merge_size**2
        widths = width * self.merged, width * self.merged, self.decoder.spec.width
        self.projector_norm = LayerNorm(projector / "pre_norm", width, _PROJECTOR_EPS)
        self.projector = GeluMLP(projector / "linear_1", projector / "linear_2", widths, "erf")

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        return Processors(PaddleOCRProcessor(folder))

    def encode_image(self, ops: Ops, patches: Patches) -> Array:
        x = self.embed(ops, patches.pixels)
        residual = stretched(self.positions[...], patches.places, BILINEAR)
        cos_sin = axial_cos_sin(patches.places, self.head_dim, self.theta)
        repeat = Repeater(ops)
        for block in self.blocks:
            x, residual = repeat(block, x, residual, patches.crops, cos_sin)
        x, _ = self.norm(ops, x, residual)
        x, _ = self.projector_norm(ops, x, None)
        x = x.reshape(len(x) // self.merged, -1)
        return self.projector(ops.over(ops.live // self.merged), x)
