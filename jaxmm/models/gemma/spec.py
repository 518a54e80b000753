"""Reads a Gemma decoder's config, whose two kinds of layer differ in their heads and rotary."""

from dataclasses import dataclass, replace
from typing import Any

from jaxmm.errors import ModelError
from jaxmm.model_files.folder import require
from jaxmm.models.rotary import Rotary
from jaxmm.models.spec import (
    AttentionSpec,
    DecoderSpec,
    ExpertSpec,
    LayerSpec,
    MLPSpec,
    NormNames,
    NormSpec,
)

_SLIDING = "sliding_attention"
_FULL = "full_attention"
_NORM_NAMES = NormNames(
    after_mixer="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)


@dataclass(frozen=True)
class GemmaLayerSpec(LayerSpec):
    mixer: AttentionSpec
    mlp: MLPSpec
    experts: ExpertSpec | None = None  # beside the MLP
    own_width: int = 0  # of the embedding that each token has for this layer alone, if any
    has_scalar: bool = False  # by which it multiplies the stream as it ends

    @property
    def has_experts(self) -> bool:
        return self.experts is not None


def gemma_spec(config: Any) -> DecoderSpec:
    require(
        "a decoder",
        config,
        hidden_activation="gelu_pytorch_tanh",
        attention_bias=False,
        attn_logit_softcapping=None,
    )
    if not set(config.layer_types) <= {_SLIDING, _FULL}:
        kinds = sorted(set(config.layer_types))
        raise ModelError(f"jaxmm does not implement the layer_types {kinds}.")
    read_layer = _gemma3_layer if config.model_type == "gemma3_text" else _gemma4_layer
    layers = tuple(read_layer(config, index) for index in range(config.num_hidden_layers))
    return DecoderSpec(
        vocab=config.vocab_size,
        width=config.hidden_size,
        context=config.max_position_embeddings,
        layers=layers,
        final_norm=layers[-1].norm,
        rotary=layers[-1].rotary,
    )


def _gemma3_layer(config: Any, index: int) -> GemmaLayerSpec:
    require("a decoder", config, use_bidirectional_attention=False)
    layer = _layer(config, config, index, NormSpec(config.rms_norm_eps, zero_centered=True))
    mixer = replace(layer.mixer, scale=config.query_pre_attn_scalar**-0.5, images_both_ways=True)
    return replace(layer, mixer=mixer)


def _gemma4_layer(config: Any, index: int) -> GemmaLayerSpec:
    require("a decoder", config, use_bidirectional_attention="vision")
    norm = NormSpec(config.rms_norm_eps, zero_centered=False)
    layer = _layer(config, config.per_layer_config[index], index, norm)
    kind = config.layer_types[index]
    owners = max(0, config.num_hidden_layers - config.num_kv_shared_layers)
    shares_kv = index >= owners
    if kind not in config.layer_types[:owners]:
        raise ModelError(f"num_kv_shared_layers leaves no {kind} layer with keys of its own.")
    mixer = replace(
        layer.mixer,
        scale=1.0,
        images_both_ways=kind == _SLIDING and config.use_bidirectional_attention == "vision",
        shares_kv=shares_kv,
        norm_values=not shares_kv,
        keys_as_values=kind == _FULL and config.attention_k_eq_v,
    )
    widening = 2 if shares_kv and config.use_double_wide_mlp else 1
    return replace(
        layer,
        mixer=mixer,
        mlp=replace(layer.mlp, inner=widening * layer.mlp.inner),
        experts=_experts(config) if getattr(config, "enable_moe_block", False) else None,
        own_width=getattr(config, "hidden_size_per_layer_input", 0) or 0,
        has_scalar=True,
    )


def _layer(config: Any, heads: Any, index: int, norm: NormSpec) -> GemmaLayerSpec:
    """What both generations have. `heads` is the config that gives this layer's."""
    kind = config.layer_types[index]
    attention = AttentionSpec(
        kv_heads=heads.num_key_value_heads,
        group=config.num_attention_heads // heads.num_key_value_heads,
        head_dim=heads.head_dim,
        qkv_bias=False,
        qk_norm=True,
        norm=norm,
        output_gate=False,
        fused=False,
        window=config.sliding_window if kind == _SLIDING else None,
    )
    rope = {"mrope_section": (), **config.rope_parameters[kind]}
    if rope.get("rope_type") == "longrope":
        raise ModelError("jaxmm does not implement the rotary scaling 'longrope' for Gemma.")
    context = config.max_position_embeddings
    rotary = Rotary.from_config(rope, heads.head_dim, context, interleaved=False)
    mlp = MLPSpec(config.intermediate_size, fused=False, gelu_gate=True)
    return GemmaLayerSpec(attention, mlp, norm, _NORM_NAMES, rotary)


def _experts(config: Any) -> ExpertSpec:
    return ExpertSpec(
        total=config.num_experts,
        chosen=config.top_k_experts,
        inner=config.moe_intermediate_size,
        shared_inner=0,
        normalised=True,
        gelu_gate=True,
    )
