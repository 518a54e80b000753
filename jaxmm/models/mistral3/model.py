"""Mistral 3, Ministral 3 and LightOnOCR: Pixtral's rotary tower, a linear merge and an MLP."""

from flax import nnx
from jax import Array

from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder, require
from jaxmm.models.base import Model
from jaxmm.models.decoder import Decoder
from jaxmm.models.dialects import decoder_spec
from jaxmm.models.layers import GeluMLP, RMSNorm, gelu_form
from jaxmm.models.mistral3.config import is_lighton, is_tied
from jaxmm.models.mistral3.processor import LightOnProcessor, PixtralProcessor
from jaxmm.models.patches import CLIP_MEAN_STD, PatchEmbedding, Patches, PatchMerge, PixelScale
from jaxmm.models.repeat import Repeater
from jaxmm.models.vit import VitBlock, VitNames, VitSpec, axial_cos_sin, tower_theta
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops

_EPS = 1e-5
_NAMES = VitNames(
    norms=("attention_norm", "ffn_norm"),
    attention="attention",
    out="o_proj",
    gated_mlp="feed_forward",
)


class Mistral3(Model):
    tensor_renames = (
        (r"language_model\.lm_head\.", "lm_head."),
        (r"(model\.)?language_model\.model\.", "model.language_model."),
        (r"(model\.)?vision_(tower|encoder)\.", "model.vision_tower."),
        (r"(model\.)?(multi_modal_projector|vision_projection)\.", "model.multi_modal_projector."),
    )

    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        self.decoder = Decoder(
            scope / "model.language_model",
            scope / "lm_head",
            decoder_spec(folder.config.text_config),
            tied=is_tied(folder),
        )
        if takes.image:
            self._build_tower(scope / "model.vision_tower", folder)
            self._build_projector(scope / "model.multi_modal_projector", folder)

    def _build_tower(self, tower: Scope, folder: ModelFolder) -> None:
        vision = folder.config.vision_config
        require("a Mistral 3", folder.config, vision_feature_layer=-1)
        require("a vision tower", vision, model_type="pixtral", hidden_act="silu")
        width = vision.hidden_size
        spec = VitSpec(
            width=width,
            inner=vision.intermediate_size,
            heads=vision.num_attention_heads,
            eps=_EPS,
            gelu=None,
            span=0,
            names=_NAMES,
            rms_norm=True,
            qkv_bias=False,
            other_biases=False,
        )
        scale = PixelScale.from_processor(folder.image_settings, *CLIP_MEAN_STD)
        self.embed = PatchEmbedding(
            tower / "patch_conv", vision.patch_size, width, scale, bias=False
        )
        self.first_norm = RMSNorm(tower / "ln_pre", width, _EPS)
        self.head_dim = width // spec.heads
        self.theta = tower_theta(vision)
        layers = tower / "transformer.layers"
        self.blocks = nnx.List(VitBlock(layers / i, spec) for i in range(vision.num_hidden_layers))

    def _build_projector(self, scope: Scope, folder: ModelFolder) -> None:
        config = folder.config
        width = config.vision_config.hidden_size
        outputs = self.decoder.spec.width
        self.norm = RMSNorm(scope / "norm", width, config.text_config.rms_norm_eps)
        shape = (width, width * config.spatial_merge_size**2)
        self.merge = PatchMerge(scope / "patch_merger.merging_layer", shape, width, bias=False)
        self.projector = GeluMLP(
            scope / "linear_1",
            scope / "linear_2",
            (width, outputs, outputs),
            gelu_form(getattr(config, "projector_hidden_act", "gelu")),
            bias=getattr(config, "multimodal_projector_bias", False),
        )

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        return Processors((LightOnProcessor if is_lighton(folder) else PixtralProcessor)(folder))

    def encode_image(self, ops: Ops, patches: Patches) -> Array:
        x, _ = self.first_norm(ops, self.embed(ops, patches.pixels), None)
        residual = None
        cos_sin = axial_cos_sin(patches.places, self.head_dim, self.theta, alternating=True)
        repeat = Repeater(ops)
        for block in self.blocks:
            x, residual = repeat(block, x, residual, patches.windows, cos_sin)
        x, _ = self.norm(ops, x, residual)
        ops, x = self.merge(ops, x)
        return self.projector(ops, x)
