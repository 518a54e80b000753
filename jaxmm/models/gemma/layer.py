"""A Gemma decoder layer: a norm after each branch too, and in Gemma 4 perhaps more branches."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmm.models.attention import Attention
from jaxmm.models.decoder_layer import DecoderLayer, layer_kind
from jaxmm.models.experts import Experts
from jaxmm.models.gemma.spec import GemmaLayerSpec
from jaxmm.models.layers import GatedMLP, Linear, RMSNorm
from jaxmm.models.matrix import fp8_use
from jaxmm.models.rotary import CosSin
from jaxmm.models.spec import ExpertSpec
from jaxmm.models.step import Tokens
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Cache, Ops
from jaxmm.ops.handover import Addend, Normed


class GemmaLayer(DecoderLayer):
    spec: GemmaLayerSpec
    mixer: Attention
    mlp: GatedMLP
    after_mixer: RMSNorm
    after_mlp: RMSNorm

    def __init__(self, scope: Scope, spec: GemmaLayerSpec, width: int) -> None:
        super().__init__(scope, spec, width)
        eps = spec.norm.eps
        self.beside = ExpertsBeside(scope, spec.experts, width, eps) if spec.experts else None
        self.own = OwnEmbeddingBranch(scope, spec.own_width, width, eps) if spec.own_width else None
        self.scalar = scope.float32().weight("layer_scalar", 1) if spec.has_scalar else None
        self.kind = layer_kind(self)

    def __call__(
        self,
        ops: Ops,
        x: Addend,
        residual: Array | None,
        tokens: Tokens,
        cos_sin: CosSin,
        caches: list[Array],
    ) -> tuple[Addend, Array, list[Cache]]:
        """The norm after a branch is left to the next norm too, as is the layer's scalar."""
        normed, residual = self.mixer_norm.for_products(ops, x, residual, self.mixer.input_use)
        branch, pages = self.mixer(ops, normed, tokens, cos_sin, *caches)
        attended = self.after_mixer.deferred(branch)
        if self.beside is None:
            branch, residual = self.mlp.after_norm(ops, self.mlp_norm, attended, residual)
        else:
            branch, residual = self.beside(ops, self.mlp, self.mlp_norm, attended, residual)
        last_norm = self.after_mlp
        if self.own is not None:
            assert tokens.own_embeddings is not None
            residual = self.after_mlp.added(ops, branch, residual)
            branch = self.own(ops, residual, tokens.own_embeddings)
            last_norm = self.own.norm
        gain = None if self.scalar is None else self.scalar[...]
        return last_norm.deferred(branch, gain), residual, [pages]


class ExpertsBeside(nnx.Module):
    """Experts that run beside a dense MLP. They and their router each have their own norm."""

    def __init__(self, scope: Scope, spec: ExpertSpec, width: int, eps: float) -> None:
        def router_gain(scale: np.ndarray) -> np.ndarray:
            return scale.astype(np.float32) * width**-0.5

        self.router_norm = scope.arranged(
            (width,), router_gain, scope.tensor("router.scale", width)
        )
        self.gains = scope.float32().weight("router.per_expert_scale", spec.total)
        self.experts = Experts(scope, spec, width, router="router.proj")
        self.input_use = fp8_use(scope.dtype, self.experts.gate_up)
        self.norm = RMSNorm(scope / "pre_feedforward_layernorm_2", width, eps)
        self.dense_end_norm = RMSNorm(scope / "post_feedforward_layernorm_1", width, eps)
        self.end_norm = RMSNorm(scope / "post_feedforward_layernorm_2", width, eps)

    def __call__(
        self, ops: Ops, dense: GatedMLP, dense_norm: RMSNorm, x: Normed, residual: Array
    ) -> tuple[Array, Array]:
        """The sum of their result and the dense MLP's for `x + residual`, and that stream."""
        spec = self.experts.spec
        _, stream, scores = ops.router_norm(
            x, residual, self.router_norm[...], self.norm.eps, "", self.experts.router[...], None
        )
        shares, routes = ops.route(scores.logits, spec.chosen, spec.normalised, self.gains[...])

        normed, _ = dense_norm.for_products(ops, stream, None, dense.input_use)
        of_dense, _ = self.dense_end_norm(ops, dense(ops, normed), None)
        normed, _ = self.norm.for_products(ops, stream, None, self.input_use)
        of_experts = self.experts.routed(ops, normed, shares, routes)
        return self.end_norm.added(ops, of_experts, of_dense), stream


class OwnEmbeddingBranch(nnx.Module):
    """Gates the token's embedding for this layer by the stream. Every device has all of it."""

    def __init__(self, scope: Scope, own_width: int, width: int, eps: float) -> None:
        self.gate = Linear.stored(scope / "per_layer_input_gate", width, own_width, bias=False)
        self.out = Linear.stored(scope / "per_layer_projection", own_width, width, bias=False)
        self.norm = RMSNorm(scope / "post_per_layer_input_norm", width, eps)

    def __call__(self, ops: Ops, stream: Array, embeddings: Array) -> Array:
        gate = jax.nn.gelu(self.gate(ops, stream).astype(jnp.float32))
        return self.out(ops, (gate * embeddings).astype(stream.dtype))
