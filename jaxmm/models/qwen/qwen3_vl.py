"""Qwen3-VL: Qwen2-VL's tower with interpolated positions, and features from several depths.

Qwen3-Omni's thinker and Qwen3.5 have the same tower, the second without those features.
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmm.media.parts import AUDIO
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.decoder import Decoder
from jaxmm.models.dialects import decoder_spec
from jaxmm.models.layers import GeluMLP, LayerNorm, gelu_form
from jaxmm.models.patches import Patches, PixelScale
from jaxmm.models.qwen.audio import AudioTower
from jaxmm.models.qwen.audio_processor import OmniAudioProcessor
from jaxmm.models.qwen.config import deepstack_blocks, read_config
from jaxmm.models.qwen.qwen2_vl import EPS, NAMES, QwenModel
from jaxmm.models.repeat import Repeater
from jaxmm.models.stretching import BILINEAR, stretched
from jaxmm.models.vit import VitBlock, VitSpec, axial_cos_sin
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops


class Merger(nnx.Module):
    """Joins neighbouring patches into one row. Its norm is over a patch, or over the whole row."""

    def __init__(
        self, scope: Scope, width: int, merged: int, outputs: int, norm_width: int
    ) -> None:
        self.norm = LayerNorm(scope / "norm", norm_width, EPS)
        self.merged = merged
        widths = width * merged, width * merged, outputs
        self.mlp = GeluMLP(scope / "linear_fc1", scope / "linear_fc2", widths, "erf")

    def __call__(self, ops: Ops, x: Array, residual: Array) -> Array:
        rows = len(x) // self.merged
        patches_per_norm = len(self.norm.weight) // x.shape[1]
        x = x.reshape(len(x) // patches_per_norm, -1)
        residual = residual.reshape(x.shape)
        x, _ = self.norm(ops.over(ops.live // patches_per_norm), x, residual)
        return self.mlp(ops.over(ops.live // self.merged), x.reshape(rows, -1))


class Qwen3VL(QwenModel):
    unused_tensors: tuple[str, ...] = ("mtp.*",)  # Qwen3.5's draft layer, if it is not asked for
    deep_after: tuple[int, ...] = ()  # the blocks whose output the decoder's early layers get

    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        config = read_config(folder)
        self.decoder = Decoder(
            scope / "model.language_model",
            scope / "lm_head",
            decoder_spec(config.text_config),
            tied=getattr(config, "tie_word_embeddings", False),
        )
        if takes.image:
            self._build_tower(scope, folder, takes)

    def _build_tower(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        config = read_config(folder)
        vision = config.vision_config
        width = vision.hidden_size
        spec = VitSpec(
            width=width,
            inner=vision.intermediate_size,
            heads=vision.num_heads,
            eps=EPS,
            gelu=gelu_form(vision.hidden_act),
            span=0,
            names=NAMES._replace(mlp=("mlp.linear_fc1", "mlp.linear_fc2")),
        )

        tower = scope / "model.visual"
        scale = PixelScale.from_processor(folder.image_settings, 0.5, 0.5)
        self._build_input(tower, vision, width, scale, takes, bias=True)
        self.positions = tower.weight("pos_embed.weight", vision.num_position_embeddings, width)
        self.blocks = nnx.List(VitBlock(tower / "blocks" / i, spec) for i in range(vision.depth))

        merged = vision.spatial_merge_size**2
        outputs = self.decoder.spec.width
        self.merger = Merger(tower / "merger", width, merged, outputs, width)
        self.deep_after = deepstack_blocks(config)
        self.deep_mergers = nnx.List(
            Merger(tower / "deepstack_merger_list" / i, width, merged, outputs, width * merged)
            for i in range(len(self.deep_after))
        )

    @property
    def image_row_width(self) -> int:
        return self.decoder.spec.width * (1 + len(self.deep_after))

    def _tower(self, ops: Ops, x: Array, patches: Patches) -> Array:
        residual = stretched(self.positions[...], patches.places, BILINEAR, align_corners=True)
        cos_sin = axial_cos_sin(patches.places, self.head_dim, self.theta)
        deep_features = []
        repeat = Repeater(ops)
        for index, block in enumerate(self.blocks):
            x, residual = repeat(block, x, residual, patches.crops, cos_sin)
            if index in self.deep_after:
                merger = self.deep_mergers[self.deep_after.index(index)]
                deep_features.append(merger(ops, x, residual))
        return jnp.concat([self.merger(ops, x, residual), *deep_features], axis=1)


class Qwen3Omni(Qwen3VL):
    """Qwen3-Omni's thinker, which also hears."""

    unused_tensors: tuple[str, ...] = ("talker.*", "code2wav.*")
    tensor_renames = (
        (r"thinker\.", ""),
        (r"model\.audio_tower\.", "audio_tower."),
        (r"visual\.", "model.visual."),
        (r"model\.(layers|embed_tokens|norm)\.", r"model.language_model.\1."),
        (r"model\.visual\.merger_list\.", "model.visual.deepstack_merger_list."),
        (r"(.*merger.*)\.ln_q\.", r"\1.norm."),
        (r"(.*merger.*)\.mlp\.0\.", r"\1.linear_fc1."),
        (r"(.*merger.*)\.mlp\.2\.", r"\1.linear_fc2."),
    )

    def __init__(self, scope: Scope, folder: ModelFolder, takes: Processors) -> None:
        super().__init__(scope, folder, takes)
        if takes.audio:
            self.audio = AudioTower(scope / "audio_tower", read_config(folder).audio_config)
        else:
            self.unused_tensors += ("audio_tower.*",)

    @classmethod
    def processors(cls, folder: ModelFolder) -> Processors:
        config = read_config(folder)
        seeing = super().processors(folder)
        if config.audio_config.output_dim != config.text_config.hidden_size:
            return seeing.without({AUDIO: "its audio tower does not match its decoder"})
        return Processors(seeing.image, seeing.video, OmniAudioProcessor(folder))

    def encode_audio(self, ops: Ops, patches: Patches) -> Array:
        rows = self.audio(ops, patches)
        # Sound adds nothing to the decoder's early layers.
        return jnp.pad(rows, ((0, 0), (0, self.image_row_width - rows.shape[1])))
