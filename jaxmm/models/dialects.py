"""Reads the config of one of transformers' decoders as a `DecoderSpec`."""

from dataclasses import replace
from typing import Any, NamedTuple

from jaxmm.errors import ModelError
from jaxmm.model_files.folder import require
from jaxmm.models.rotary import Rotary, stretched_context
from jaxmm.models.spec import (
    AttentionSpec,
    DecoderSpec,
    DeltaSpec,
    ExpertSpec,
    LayerSpec,
    MLPSpec,
    NormNames,
    NormSpec,
    QueryGrowth,
)


class Dialect(NamedTuple):
    """How a decoder differs from Llama in ways that its config leaves unsaid. One trait a field."""

    qkv_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = False
    zero_centered_norms: bool = False
    norm_names: NormNames = NormNames()
    fused_mlp: bool = False  # the checkpoint holds gate and up as one tensor
    fused_qkv: bool = False  # it holds q, k and v as one tensor
    grouped_qkv: bool = False  # it holds q, k and v as one tensor, a KV head's after another's
    mrope_section: tuple[int, ...] = ()  # the default, if it has three position axes
    interleaved: bool = False  # whether those axes alternate among the rotary pairs
    adjacent_pairs: bool = False  # a rotary pair is two neighbours, and not one from each half
    growing_queries: bool = False  # they are scaled by their position, as in Llama 4
    windowed: bool = False  # the config's sliding_window holds for every layer
    experts: bool = False
    delta_layers: bool = False  # the config's layer_types says which layers use the delta rule


_QWEN2_VL = Dialect(qkv_bias=True, mrope_section=(16, 24, 24))
_QWEN3_VL = Dialect(qk_norm=True, mrope_section=(24, 20, 20), interleaved=True)
_QWEN3_5 = _QWEN3_VL._replace(
    mrope_section=(11, 11, 10), output_gate=True, zero_centered_norms=True, delta_layers=True
)
_GLM = Dialect(
    norm_names=NormNames(after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"),
    fused_mlp=True,
    mrope_section=(8, 12, 12),
    adjacent_pairs=True,
)
_DIALECTS = {  # by the decoder's model_type
    "glm4v_text": _GLM._replace(qkv_bias=True),
    "glm_ocr_text": _GLM,
    "internlm2": Dialect(grouped_qkv=True),
    "llama": Dialect(),
    "ministral3": Dialect(growing_queries=True, windowed=True),
    "mistral": Dialect(windowed=True),
    "paddleocr_vl_text": Dialect(mrope_section=(16, 24, 24)),
    "phi3": Dialect(fused_mlp=True, fused_qkv=True, windowed=True),
    "qwen2": Dialect(qkv_bias=True),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": Dialect(qk_norm=True),
    "qwen3_moe": Dialect(qk_norm=True, experts=True),
    "qwen3_vl_text": _QWEN3_VL,
    "qwen3_vl_moe_text": _QWEN3_VL._replace(experts=True),
    "qwen3_omni_moe_text": _QWEN3_VL._replace(experts=True),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(experts=True),
}


def decoder_spec(config: Any, model_type: str | None = None) -> DecoderSpec:
    """`model_type` is for a decoder that transformers lacks, whose config passes for Llama's."""
    dialect = _DIALECTS.get(model_type or config.model_type)
    if dialect is None:
        raise ModelError(f"jaxmm does not implement the decoder {config.model_type!r}.")
    _refuse_unimplemented(config, dialect)

    context = config.max_position_embeddings
    norm = NormSpec(config.rms_norm_eps, dialect.zero_centered_norms)
    attention = _attention(config, dialect, norm)
    rope = {"mrope_section": dialect.mrope_section, **config.rope_parameters}
    rotary = Rotary.from_config(rope, attention.head_dim, context, interleaved=dialect.interleaved)
    if dialect.adjacent_pairs:
        attention = replace(attention, adjacent_pairs=len(rotary.axes))
    context = max(context, stretched_context(rope))
    if dialect.windowed and (config.sliding_window or context) < context:
        attention = replace(attention, window=config.sliding_window)
    delta_layers = _delta_layers(config) if dialect.delta_layers else set()

    layers = []
    for index in range(config.num_hidden_layers):
        mixer = _delta(config) if index in delta_layers else attention
        mlp = _mlp(config, dialect, index)
        layers.append(LayerSpec(mixer, mlp, norm, dialect.norm_names, rotary))
    return DecoderSpec(
        vocab=config.vocab_size,
        width=config.hidden_size,
        context=context,
        layers=tuple(layers),
        final_norm=norm,
        rotary=rotary,
    )


def _refuse_unimplemented(config: Any, dialect: Dialect) -> None:
    require(
        "a decoder",
        config,
        hidden_act="silu",
        attn_output_gate=dialect.output_gate,
        mlp_bias=False,
        use_bias=False,
        use_sliding_window=False,
    )
    if not dialect.qkv_bias:
        require("a decoder", config, attention_bias=False)
    gate = getattr(config, "output_gate_type", None)
    if gate not in (None, "swish", "silu"):
        raise ModelError(f"jaxmm does not implement a decoder whose output_gate_type is {gate!r}.")


def _attention(config: Any, dialect: Dialect, norm: NormSpec) -> AttentionSpec:
    heads = config.num_attention_heads
    return AttentionSpec(
        kv_heads=config.num_key_value_heads,
        group=heads // config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        qkv_bias=dialect.qkv_bias,
        qk_norm=dialect.qk_norm,
        norm=norm,
        output_gate=dialect.output_gate,
        fused=dialect.fused_qkv or dialect.grouped_qkv,
        grouped=dialect.grouped_qkv,
        query_growth=_query_growth(config.rope_parameters) if dialect.growing_queries else None,
    )


def _query_growth(rope: dict[str, Any]) -> QueryGrowth | None:
    rate = rope.get("llama_4_scaling_beta")
    return QueryGrowth(rate, rope["original_max_position_embeddings"]) if rate else None


def _delta_layers(config: Any) -> set[int]:
    kinds = set(config.layer_types)
    if "full_attention" not in kinds or not kinds <= {"full_attention", "linear_attention"}:
        raise ModelError(f"jaxmm does not implement the layer_types {sorted(kinds)}.")
    return {index for index, kind in enumerate(config.layer_types) if kind == "linear_attention"}


def _delta(config: Any) -> DeltaSpec:
    return DeltaSpec(
        key_heads=config.linear_num_key_heads,
        group=config.linear_num_value_heads // config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        eps=config.rms_norm_eps,
    )


def _mlp(config: Any, dialect: Dialect, index: int) -> MLPSpec | ExpertSpec:
    if config.model_type == "qwen3_5_moe_text":  # every layer has experts, and a shared one
        return _experts(config, config.shared_expert_intermediate_size)
    if dialect.experts:
        is_sparse = (index + 1) % config.decoder_sparse_step == 0
        if is_sparse and index not in config.mlp_only_layers:
            return _experts(config, shared_inner=0)
    return MLPSpec(config.intermediate_size, dialect.fused_mlp)


def _experts(config: Any, shared_inner: int) -> ExpertSpec:
    return ExpertSpec(
        total=config.num_experts,
        chosen=config.num_experts_per_tok,
        inner=config.moe_intermediate_size,
        shared_inner=shared_inner,
        # Of transformers' routers, only these two read the setting.
        normalised=config.model_type not in ("qwen3_moe", "qwen3_omni_moe_text")
        or config.norm_topk_prob,
    )
