"""The language model that every family shares."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmm.errors import ModelError
from jaxmm.folder import require
from jaxmm.models.layers import GatedMLP, Linear, RMSNorm
from jaxmm.models.rotary import Rotary
from jaxmm.models.weights import Scope, Weight
from jaxmm.ops.calls import Ops
from jaxmm.pallas.layout import PagedBatch
from jaxmm.units import PAGE


class Dialect(NamedTuple):
    """How one of transformers' decoders differs from Llama."""

    qkv_bias: bool = False
    qk_norm: bool = False
    fused: bool = False  # the checkpoint holds q, k and v as one tensor, and gate and up as one
    mrope_section: tuple[int, ...] = ()  # the default, if it has three position axes
    interleaved: bool = False  # whether those axes take turns among the rotary pairs


_DIALECTS = {
    "llama": Dialect(),
    "phi3": Dialect(fused=True),
    "qwen2": Dialect(qkv_bias=True),
    "qwen2_vl_text": Dialect(qkv_bias=True, mrope_section=(16, 24, 24)),
    "qwen2_5_vl_text": Dialect(qkv_bias=True, mrope_section=(16, 24, 24)),
    "qwen3": Dialect(qk_norm=True),
    "qwen3_vl_text": Dialect(qk_norm=True, mrope_section=(24, 20, 20), interleaved=True),
}


def dialect_of(model_type: str) -> Dialect:
    if model_type not in _DIALECTS:
        raise ModelError(f"jaxmm does not implement the decoder {model_type!r}.")
    return _DIALECTS[model_type]


class DecoderSpec(NamedTuple):
    vocab: int
    width: int
    inner: int
    layers: int
    kv_heads: int
    group: int  # query heads per KV head
    head_dim: int
    eps: float
    rotary: Rotary
    context: int
    dialect: Dialect

    @classmethod
    def from_config(cls, config: Any) -> "DecoderSpec":
        dialect = dialect_of(config.model_type)
        context, heads = config.max_position_embeddings, config.num_attention_heads
        plain = dict.fromkeys(("attention_bias", "mlp_bias", "use_sliding_window"), False)
        require("a decoder", config, hidden_act="silu", **plain)
        window = getattr(config, "sliding_window", None) or context
        if window < context and getattr(config, "use_sliding_window", True):
            raise ModelError(f"jaxmm does not implement a sliding_window ({window} tokens).")
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        rope = {"mrope_section": dialect.mrope_section, **config.rope_parameters}
        return cls(
            vocab=config.vocab_size,
            width=config.hidden_size,
            inner=config.intermediate_size,
            layers=config.num_hidden_layers,
            kv_heads=config.num_key_value_heads,
            group=heads // config.num_key_value_heads,
            head_dim=head_dim,
            eps=config.rms_norm_eps,
            rotary=Rotary.from_config(rope, head_dim, context, interleaved=dialect.interleaved),
            context=context,
            dialect=dialect,
        )


class CacheSpec(NamedTuple):
    """What one layer keeps between steps: an entry of `shape` for each page or each request."""

    per: Literal["page", "request"]
    shape: tuple[int, ...]
    dtype: Any


class Tokens(NamedTuple):
    """One step's flat token axis."""

    ids: Array  # int32[tokens]
    is_image: Array  # bool[tokens]
    image_rows: Array  # [tokens, n * width]: the embedding, then what to add after each first layer
    positions: Array  # int32[3, tokens]
    long_context: Array  # int32[tokens]
    kv_slots: Array  # int32[tokens]
    batch: PagedBatch


class Attention(nnx.Module):
    def __init__(self, at: Scope, spec: DecoderSpec) -> None:
        kv_heads, group, head_dim, width = spec.kv_heads, spec.group, spec.head_dim, spec.width

        shape = kv_heads, group + 2, head_dim
        rows = {name: kv_heads * n * head_dim for name, n in (("q", group), ("k", 1), ("v", 1))}

        def by_kv_head(*stored: np.ndarray) -> np.ndarray:
            # One product serves all three, and splitting the first axis splits the heads.
            qkv = np.split(stored[0], [rows["q"], -rows["v"]]) if len(stored) == 1 else stored
            return np.concatenate([part.reshape(kv_heads, -1) for part in qkv], axis=1)

        def fused(kind: str, *inputs: int) -> Weight:
            parts = {"qkv": sum(rows.values())} if spec.dialect.fused else rows
            stored = (at.tensor(f"{name}_proj.{kind}", n, *inputs) for name, n in parts.items())
            return at.arranged((*shape, *inputs), by_kv_head, *stored)

        norms = (at.tensor(f"{name}_norm.weight", head_dim) for name in "qk")
        self.qkv = Linear(fused("weight", width), fused("bias") if spec.dialect.qkv_bias else None)
        self.qk_norm = at.stacked(*norms) if spec.dialect.qk_norm else None
        self.eps = spec.eps
        self.out = Linear.stored(at / "o_proj", kv_heads * group * head_dim, width, bias=False)
        self.cache = CacheSpec("page", (2, kv_heads, PAGE, head_dim), at.dtype)

    def __call__(
        self, ops: Ops, x: Array, tokens: Tokens, turn: tuple[Array, Array], pages: Array
    ) -> tuple[Array, Array]:
        qkv, norm = self.qkv(ops, x), None if self.qk_norm is None else self.qk_norm[...]
        q, pages = ops.rotary_kv_write(qkv, turn, pages, tokens.kv_slots, norm, self.eps)
        attended = ops.paged_attention(q, pages, tokens.batch, q.shape[-1] ** -0.5)
        return self.out(ops, attended.reshape(len(x), -1)), pages


class DecoderLayer(nnx.Module):
    def __init__(self, at: Scope, spec: DecoderSpec) -> None:
        self.mixer_norm = RMSNorm(at / "input_layernorm", spec.width, spec.eps)
        self.mixer = Attention(at / "self_attn", spec)
        self.mlp_norm = RMSNorm(at / "post_attention_layernorm", spec.width, spec.eps)
        self.mlp = GatedMLP(at / "mlp", spec.width, spec.inner, fused=spec.dialect.fused)


class Decoder(nnx.Module):
    def __init__(self, at: Scope, head_at: Scope, spec: DecoderSpec, *, tied: bool) -> None:
        self.spec = spec
        self.embedding = at.weight("embed_tokens.weight", spec.vocab, spec.width)
        self.layers = nnx.List(DecoderLayer(at / "layers" / i, spec) for i in range(spec.layers))
        self.norm = RMSNorm(at / "norm", spec.width, spec.eps)
        self.head = None if tied else head_at.weight("weight", spec.vocab, spec.width)
        # A checkpoint may store a tied output layer all the same.
        names = head_at.tensor("weight").name, at.tensor("embed_tokens.weight").name
        self.tied_tensors = (names,) if tied else ()

    @property
    def caches(self) -> list[CacheSpec]:
        return [layer.mixer.cache for layer in self.layers]

    def __call__(self, ops: Ops, tokens: Tokens, caches: list[Array]) -> tuple[Array, list[Array]]:
        """Final hidden states, `[tokens, width]`, and the updated caches."""
        text = jnp.take(self.embedding[...], tokens.ids, axis=0, mode="clip")
        is_image, count = tokens.is_image[:, None], tokens.image_rows.shape[1] // self.spec.width
        embedding, *deep_features = jnp.split(tokens.image_rows, count, axis=1)
        x = jnp.where(is_image, embedding, text)
        turn, residual, updated = self.spec.rotary(tokens.positions, tokens.long_context), None, []
        # Unrolled, because a scan over layers would copy the whole KV cache.
        for layer, cache in zip(self.layers, caches, strict=True):
            x, residual = layer.mixer_norm(ops, x, residual)
            x, cache = layer.mixer(ops, x, tokens, turn, cache)
            x, residual = layer.mlp_norm(ops, x, residual)
            x = layer.mlp(ops, x)
            if deep_features:
                x = jnp.where(is_image, x + deep_features.pop(0), x)
            updated.append(cache)
        return self.norm(ops, x, residual)[0], updated

    def logits(self, ops: Ops, hidden: Array) -> Array:
        head = self.embedding if self.head is None else self.head
        return ops.linear(hidden, head[...], jnp.float32)
