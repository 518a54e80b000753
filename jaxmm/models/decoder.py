"""The language model that every family shares."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmm.errors import ModelError
from jaxmm.models.layers import GatedMLP, Linear, RMSNorm
from jaxmm.models.rotary import Rotary
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops
from jaxmm.pallas.layout import PagedBatch
from jaxmm.units import PAGE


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

    @classmethod
    def from_config(cls, config: Any) -> "DecoderSpec":
        implemented = {
            "model_type": "llama",
            "hidden_act": "silu",
            "attention_bias": False,
            "mlp_bias": False,
        }
        for key, value in implemented.items():
            if (found := getattr(config, key, value)) != value:
                raise ModelError(f"jaxmm does not implement a decoder whose {key} is {found!r}.")
        return cls(
            vocab=config.vocab_size,
            width=config.hidden_size,
            inner=config.intermediate_size,
            layers=config.num_hidden_layers,
            kv_heads=config.num_key_value_heads,
            group=config.num_attention_heads // config.num_key_value_heads,
            head_dim=config.head_dim,
            eps=config.rms_norm_eps,
            rotary=Rotary.from_config(config.rope_parameters, config.head_dim),
            context=config.max_position_embeddings,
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
    image_rows: Array  # [tokens, image row width]; the embedding comes first in a wider row
    positions: Array  # int32[3, tokens]
    kv_slots: Array  # int32[tokens]
    batch: PagedBatch


class Attention(nnx.Module):
    def __init__(self, at: Scope, spec: DecoderSpec) -> None:
        kv_heads, group, head_dim, width = spec.kv_heads, spec.group, spec.head_dim, spec.width

        def by_kv_head(*qkv: np.ndarray) -> np.ndarray:
            # One product serves all three, and splitting the first axis splits the heads.
            return np.concatenate([part.reshape(kv_heads, -1) for part in qkv], axis=1)

        stored = (
            at.tensor(f"{name}_proj.weight", kv_heads * heads * head_dim, width)
            for name, heads in (("q", group), ("k", 1), ("v", 1))
        )
        self.qkv = Linear(at.arranged((kv_heads, group + 2, head_dim, width), by_kv_head, *stored))
        self.out = Linear.stored(at / "o_proj", kv_heads * group * head_dim, width, bias=False)
        self.cache = CacheSpec("page", (2, kv_heads, PAGE, head_dim), at.dtype)

    def __call__(
        self, ops: Ops, x: Array, tokens: Tokens, turn: tuple[Array, Array], pages: Array
    ) -> tuple[Array, Array]:
        q, pages = ops.rotary_kv_write(self.qkv(ops, x), *turn, pages, tokens.kv_slots)
        attended = ops.paged_attention(q, pages, tokens.batch, q.shape[-1] ** -0.5)
        return self.out(ops, attended.reshape(len(x), -1)), pages


class DecoderLayer(nnx.Module):
    def __init__(self, at: Scope, spec: DecoderSpec) -> None:
        self.mixer_norm = RMSNorm(at / "input_layernorm", spec.width, spec.eps)
        self.mixer = Attention(at / "self_attn", spec)
        self.mlp_norm = RMSNorm(at / "post_attention_layernorm", spec.width, spec.eps)
        self.mlp = GatedMLP(at / "mlp", spec.width, spec.inner)


class Decoder(nnx.Module):
    def __init__(self, at: Scope, head_at: Scope | None, spec: DecoderSpec) -> None:
        """Without `head_at`, the output layer is tied to the embedding."""
        self.spec = spec
        self.embedding = at.weight("embed_tokens.weight", spec.vocab, spec.width)
        self.layers = nnx.List(DecoderLayer(at / "layers" / i, spec) for i in range(spec.layers))
        self.norm = RMSNorm(at / "norm", spec.width, spec.eps)
        self.head = head_at.weight("weight", spec.vocab, spec.width) if head_at else None

    @property
    def caches(self) -> list[CacheSpec]:
        return [layer.mixer.cache for layer in self.layers]

    def __call__(self, ops: Ops, tokens: Tokens, caches: list[Array]) -> tuple[Array, list[Array]]:
        """Final hidden states, `[tokens, width]`, and the updated caches."""
        text = jnp.take(self.embedding[...], tokens.ids, axis=0, mode="clip")
        x = jnp.where(tokens.is_image[:, None], tokens.image_rows[:, : self.spec.width], text)
        turn, residual, updated = self.spec.rotary(tokens.positions), None, []
        # Unrolled, because a scan over layers would copy the whole KV cache.
        for layer, cache in zip(self.layers, caches, strict=True):
            x, residual = layer.mixer_norm(ops, x, residual)
            x, cache = layer.mixer(ops, x, tokens, turn, cache)
            x, residual = layer.mlp_norm(ops, x, residual)
            x = layer.mlp(ops, x)
            updated.append(cache)
        return self.norm(ops, x, residual)[0], updated

    def logits(self, ops: Ops, hidden: Array) -> Array:
        head = self.embedding if self.head is None else self.head
        return ops.linear(hidden, head[...], jnp.float32)
