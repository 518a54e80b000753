"""The language model that every family shares."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmm.errors import ModelError
from jaxmm.models.decoder_layer import DecoderLayer, rms_norm
from jaxmm.models.draft import DraftLayer
from jaxmm.models.kv_layout import KvLayout, kv_layout
from jaxmm.models.matrix import Matrix, matrix, multiply
from jaxmm.models.repeat import Repeater
from jaxmm.models.spec import DecoderSpec
from jaxmm.models.splits import TokenSplit
from jaxmm.models.step import Tokens
from jaxmm.models.weights import Scope, Weight
from jaxmm.ops.calls import Cache, Ops
from jaxmm.ops.handover import Output, plain


class Decoder(nnx.Module):
    layer_class: ClassVar[Any] = DecoderLayer
    draft: DraftLayer | None = None  # a blueprint adds it, if the settings ask for it

    def __init__(self, scope: Scope, head_scope: Scope, spec: DecoderSpec, *, tied: bool) -> None:
        """`tied` says that the embedding is also the output layer."""
        by_token = TokenSplit()
        shape = (spec.vocab, spec.width)
        self.spec = spec
        self.embedding = scope.split(by_token).weight("embed_tokens.weight", *shape)
        self.layers: nnx.List[DecoderLayer] = nnx.List(
            self.layer_class(scope.quantisable() / "layers" / index, layer, spec.width)
            for index, layer in enumerate(spec.layers)
        )
        self.norm = rms_norm(scope / "norm", spec.final_norm, spec.width)
        self.head = None if tied else _head(head_scope.split(by_token), spec)
        self.is_tied = tied
        own = (scope / name for name in ("embed_tokens", "layers", "norm"))
        self.prefixes = tuple(each.prefix for each in (*own, head_scope))  # of its tensors' names
        self.end_tensors = (
            head_scope.tensor("weight").name,
            scope.tensor("embed_tokens.weight").name,
        )

    def keep_only_rows(self, scope: Scope, tokens: tuple[int, ...]) -> None:
        """Of the output layer, a reranker needs these tokens' rows, and an embedder none."""
        spec = self.spec
        if max(tokens, default=0) >= spec.vocab:
            raise ModelError(
                f"The token {max(tokens)} is scored, but the last is {spec.vocab - 1}."
            )
        stored = scope.tensor(self.end_tensors[0], spec.vocab, spec.width)
        shape = (len(tokens), spec.width)
        rows = scope.float32().arranged(shape, lambda whole: whole[list(tokens)], stored)
        self.head = nnx.data(rows if tokens else None)

    def scored_logits(self, hidden: Array) -> Array:
        """Of the tokens whose rows were kept."""
        assert isinstance(self.head, Weight)
        return self.capped((hidden[:, None] * self.head[...]).sum(axis=-1))

    def kv_layout(self, devices: int) -> KvLayout:
        """The caches of any draft layer come last."""
        layout = kv_layout(list(self.layers), devices)
        return (
            layout._replace(caches=[*layout.caches, *self.draft.caches]) if self.draft else layout
        )

    def __call__(self, ops: Ops, tokens: Tokens, caches: list[Array]) -> tuple[Array, list[Cache]]:
        """Final hidden states, `[tokens, width]`, and the updated caches."""
        is_image = tokens.is_image[:, None]
        features_per_row = tokens.image_rows.shape[1] // self.spec.width
        image_embedding, *deep_features = jnp.split(tokens.image_rows, features_per_row, axis=1)
        embeddings = jnp.where(is_image, image_embedding, self.embed(ops, tokens.ids))

        cos_sin = {}
        for rotary in dict.fromkeys(layer.rotary for layer in self.spec.layers):
            cos_sin[rotary] = rotary(tokens.positions, tokens.long_context)

        x: Output = embeddings
        residual = None
        updated: list[Any] = list(caches)
        repeat = Repeater(ops)
        places = self.kv_layout(ops.devices).places
        by_layer = self.own_embeddings(ops, tokens, embeddings)
        # Unrolled, because a scan over layers would copy the whole KV cache.
        for layer, place, own in zip(self.layers, places, by_layer, strict=True):
            own_tokens = place.addressed(tokens)._replace(own_embeddings=own)
            x, residual, views = repeat(
                layer, x, residual, own_tokens, cos_sin[layer.spec.rotary], place.views(updated)
            )
            place.put_back(views, updated)
            if deep_features:
                x = plain(x)
                x = jnp.where(is_image, x + deep_features.pop(0), x)
        hidden, _ = self.norm(ops, x, residual)
        if self.draft:
            first = len(caches) - len(self.draft.caches)
            updated[first:] = self.draft.follow(ops, tokens, embeddings, hidden, caches[first:])
        return hidden, updated

    def embed(self, ops: Ops, ids: Array) -> Array:
        return ops.look_up(self.embedding[...], ids)

    def own_embeddings(self, ops: Ops, tokens: Tokens, embeddings: Array) -> Sequence[Array | None]:
        """For each layer, in a model that has such."""
        return [None] * len(self.layers)

    def logits(self, ops: Ops, hidden: Array) -> Array:
        """`float32[rows, vocab]`, whole on every device."""
        head = self.embedding if self.head is None else self.head
        padded = ops.all_gather(multiply(ops, hidden, head, jnp.float32))
        return self.capped(padded[:, : self.spec.vocab])

    def capped(self, logits: Array) -> Array:
        """A family may bound them."""
        return logits


def _head(scope: Scope, spec: DecoderSpec) -> Matrix:
    """It is quantised only if it is stored so: no layer after it evens out its errors."""
    if scope.precision.scheme:
        scope = scope.quantisable()
    stored = scope.tensor("weight", spec.vocab, spec.width)
    return matrix(scope, stored.shape, np.asarray, stored)
