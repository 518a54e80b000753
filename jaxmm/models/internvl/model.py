"""InternVL: InternViT over square tiles and a pixel shuffle, in either checkpoint format."""

from typing import NamedTuple

from flax import nnx
from jax import Array

from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder, require
from jaxmm.models.base import Model
from jaxmm.models.decoder import Decoder
from jaxmm.models.dialects import decoder_spec
from jaxmm.models.internvl.config import decoder_type, is_original, read_config
from jaxmm.models.internvl.processor import InternVLProcessor
from jaxmm.models.internvl.video import InternVLVideo
from jaxmm.models.layers import GeluMLP, LayerNorm, gelu_form
from jaxmm.models.patches import ClassToken, PatchEmbedding, Patches, PixelScale
from jaxmm.models.repeat import Repeater
from jaxmm.models.vit import VitBlock, VitNames, VitSpec
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops

_IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CONNECTOR_EPS = 1e-5


class _Names(NamedTuple):
    """Where a checkpoint format keeps the tower's tensors."""

    embeddings: str
    patch: str
    token: str
    positions: str
    layers: str
    block: VitNames
    connector: tuple[str, str, str]


_ORIGINAL = _Names(
    embeddings="vision_model.embeddings",
    patch="patch_embedding",
    token="class_embedding",
    positions="position_embedding",
    layers="vision_model.encoder.layers",
    block=VitNames(
        norms=("norm1", "norm2"), attention="attn", qkv=("qkv",), out="proj", gains=("ls1", "ls2")
    ),
    connector=("mlp1.0", "mlp1.1", "mlp1.3"),
)
_TRANSFORMERS = _Names(
    embeddings="vision_tower.embeddings",
    patch="patch_embeddings.projection",
    token="cls_token",
    positions="position_embeddings",
    layers="vision_tower.encoder.layer",
    block=VitNames(
        norms=("layernorm_before", "layernorm_after"),
        attention="attention",
        out="projection_layer",
        gains=("lambda_1", "lambda_2"),
    ),
    connector=(
        "multi_modal_projector.layer_norm",
        "multi_modal_projector.linear_1",
        "multi_modal_projector.linear_2",
    ),
)


class InternVL(Model):
    tensor_renames = (
        (r"model\.language_model\.", "language_model.model."),
        (r"model\.", ""),
        (r"lm_head\.", "language_model.lm_head."),
        # InternLM2's names.
        (r"language_model\.output\.", "language_model.lm_head."),
        (r"(.*)\.tok_embeddings\.", r"\1.embed_tokens."),
        (r"(.*)\.attention\.w(qkv|o)\.", r"\1.self_attn.\2_proj."),
        (r"(.*)\.feed_forward\.w1\.", r"\1.mlp.gate_proj."),
        (r"(.*)\.feed_forward\.w2\.", r"\1.mlp.down_proj."),
        (r"(.*)\.feed_forward\.w3\.", r"\1.mlp.up_proj."),
        (r"(.*)\.attention_norm\.", r"\1.input_layernorm."),
        (r"(.*)\.ffn_norm\.", r"\1.post_attention_layernorm."),
    )
    unused_tensors = ("*.embeddings.mask_token",)

    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        config = read_config(folder)
        self.decoder = Decoder(
            scope / "language_model.model",
            scope / "language_model.lm_head",
            decoder_spec(config.text_config, decoder_type(folder)),
            tied=config.tie_word_embeddings,
        )
        if takes.image:
            self._build_tower(scope, folder)

    def _build_tower(self, scope: Scope, folder: ModelFolder) -> None:
        config = read_config(folder)
        vision = config.vision_config
        names = _ORIGINAL if is_original(folder) else _TRANSFORMERS
        require(
            "an InternVL", config, vision_feature_layer=-1, vision_feature_select_strategy="default"
        )
        require(
            "an InternViT", vision, use_mean_pooling=True, use_absolute_position_embeddings=True
        )
        width = vision.hidden_size
        side = vision.image_size[0] // vision.patch_size[0]
        spec = VitSpec(
            width=width,
            inner=vision.intermediate_size,
            heads=vision.num_attention_heads,
            eps=vision.layer_norm_eps,
            gelu=gelu_form(vision.hidden_act),
            span=1 + side**2,
            names=names.block,
            rms_norm=vision.norm_type == "rms_norm",
            qkv_bias=vision.attention_bias,
            qk_norm=vision.use_qk_norm,
        )
        inputs = scope / names.embeddings
        scale = PixelScale.from_processor(folder.image_settings, *_IMAGENET_MEAN_STD)
        self.embed = PatchEmbedding(inputs / names.patch, vision.patch_size[0], width, scale)
        token = inputs.tensor(names.token, 1, 1, width)
        positions = inputs.tensor(names.positions, 1, spec.span, width)
        self.token = ClassToken(scope, token, positions, side)
        self.blocks = nnx.List(
            VitBlock(scope / names.layers / i, spec) for i in range(vision.num_hidden_layers)
        )

        self.merged = round(1 / config.downsample_ratio) ** 2
        outputs = config.text_config.hidden_size
        norm, up, down = (scope / name for name in names.connector)
        self.norm = LayerNorm(norm, width * self.merged, _CONNECTOR_EPS)
        form = gelu_form(config.projector_hidden_act)
        self.connector = GeluMLP(up, down, (width * self.merged, outputs, outputs), form)

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        images = InternVLProcessor(folder)
        return Processors(images, InternVLVideo(folder, images))

    def encode_image(self, ops: Ops, patches: Patches) -> Array:
        tower_ops, x, tiles = self.token.add(ops, self.embed(ops, patches.pixels), patches)
        residual = None
        repeat = Repeater(tower_ops)
        for block in self.blocks:
            x, residual = repeat(block, x, residual, tiles)
        x = self.token.remove(x, residual, patches).reshape(-1, len(self.norm.weight))
        ops = ops.over(ops.live // self.merged)
        x, _ = self.norm(ops, x, None)
        return self.connector(ops, x)
