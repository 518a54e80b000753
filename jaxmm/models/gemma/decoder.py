"""Gemma's language model: scaled embeddings, perhaps one more for each layer, and capped logits."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxmm.models.attention import Attention
from jaxmm.models.decoder import Decoder
from jaxmm.models.gemma.layer import GemmaLayer
from jaxmm.models.gemma.spec import gemma_spec
from jaxmm.models.layers import Linear
from jaxmm.models.splits import ALIGNED, Split
from jaxmm.models.step import Tokens
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops
from jaxmm.ops.rowwise import unit_rms


class GemmaDecoder(Decoder):
    layer_class = GemmaLayer
    layers: nnx.List[Any]

    def __init__(self, scope: Scope, head_scope: Scope, config: Any, *, tied: bool) -> None:
        super().__init__(scope, head_scope, gemma_spec(config), tied=tied)
        self.logit_cap = config.final_logit_softcapping
        self.own = OwnEmbeddings(scope, config) if self.layers[0].spec.own_width else None

        owners: dict[int | None, Attention] = {}  # by window
        unused = []
        for index, layer in enumerate(self.layers):
            attention = layer.spec.mixer
            if attention.shares_kv:
                layer.mixer.take_kv_scales(owners[attention.window])
                unused.append(f"{scope.prefix}layers.{index}.self_attn.[kv]_*")
            else:
                owners[attention.window] = layer.mixer
        self.unused_tensors = tuple(unused)  # which the published checkpoints have all the same

    def embed(self, ops: Ops, ids: Array) -> Array:
        return _scaled(super().embed(ops, ids), self.spec.width)

    def own_embeddings(self, ops: Ops, tokens: Tokens, embeddings: Array) -> Sequence[Array | None]:
        if self.own is None:
            return super().own_embeddings(ops, tokens, embeddings)
        return self.own(ops, tokens, embeddings)

    def capped(self, logits: Array) -> Array:
        return self.logit_cap * jnp.tanh(logits / self.logit_cap) if self.logit_cap else logits


class OwnEmbeddings(nnx.Module):
    """A token's embedding for each layer: a row of a table, and a projection of its usual one."""

    def __init__(self, scope: Scope, config: Any) -> None:
        self.width = config.hidden_size_per_layer_input
        total = config.num_hidden_layers * self.width
        self.table = scope.split(Split(0, ALIGNED)).weight(
            "embed_tokens_per_layer.weight", config.vocab_size_per_layer_input, total
        )
        projection = scope / "per_layer_model_projection"
        self.project = Linear.stored(projection, config.hidden_size, total, bias=False)
        self.norm = scope.weight("per_layer_projection_norm.weight", self.width)
        self.eps = config.rms_norm_eps
        self.image_id = config.pad_token_id  # whose row an image's tokens take

    def __call__(self, ops: Ops, tokens: Tokens, embeddings: Array) -> list[Array]:
        """Each layer's, `[tokens, width]`."""
        by_layer = (len(embeddings), -1, self.width)
        ids = jnp.where(tokens.is_image, self.image_id, tokens.ids)
        rows = _scaled(ops.look_up(self.table[...], ids), self.width).reshape(by_layer)
        projected = self.project(ops, embeddings).reshape(by_layer).astype(jnp.float32)
        normed = unit_rms(projected * embeddings.shape[1] ** -0.5, self.eps) * self.norm[...]
        # Without the barrier, XLA would repeat all this within each layer's product.
        own = lax.optimization_barrier(((normed + rows) * 2**-0.5).astype(rows.dtype))
        return list(own.swapaxes(0, 1))


def _scaled(rows: Array, width: int) -> Array:
    """By the root of the width, which is rounded to the model's type first, as in training."""
    return rows * jnp.asarray(width**0.5, rows.dtype)
