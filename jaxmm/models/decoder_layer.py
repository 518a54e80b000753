"""One layer of a decoder: a mixer and an MLP, each behind a norm and perhaps before another."""

from collections.abc import Hashable

from flax import nnx
from jax import Array

from jaxmm.models.attention import Attention
from jaxmm.models.delta import DeltaNet
from jaxmm.models.experts import Experts
from jaxmm.models.layers import GatedMLP, RMSNorm
from jaxmm.models.matrix import quantised_matrices
from jaxmm.models.rotary import CosSin
from jaxmm.models.spec import DeltaSpec, ExpertSpec, LayerSpec, NormSpec
from jaxmm.models.step import Tokens
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Cache, Ops
from jaxmm.ops.handover import Addend, plain


class DecoderLayer(nnx.Module):
    def __init__(self, scope: Scope, spec: LayerSpec, width: int) -> None:
        self.spec = spec
        names = spec.norm_names
        self.mixer_norm = rms_norm(scope / names.before_mixer, spec.norm, width)
        self.mixer: Attention | DeltaNet
        if isinstance(spec.mixer, DeltaSpec):
            self.mixer = DeltaNet(scope / "linear_attn", spec.mixer, width)
        else:
            self.mixer = Attention(scope / "self_attn", spec.mixer, width)

        self.mlp_norm = rms_norm(scope / names.before_mlp, spec.norm, width)
        self.mlp: GatedMLP | Experts
        if isinstance(spec.mlp, ExpertSpec):
            self.mlp = Experts(scope / "mlp", spec.mlp, width)
        else:
            inner, fused, gelu_gate = spec.mlp.inner, spec.mlp.fused, spec.mlp.gelu_gate
            self.mlp = GatedMLP(scope / "mlp", width, inner, fused=fused, gelu_gate=gelu_gate)

        self.after_mixer, self.after_mlp = (
            rms_norm(scope / name, spec.norm, width) if name else None
            for name in (names.after_mixer, names.after_mlp)
        )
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
        """The stream is `x + residual`. The sum is left to the next norm, which fuses it."""
        normed, residual = self.mixer_norm.for_products(ops, x, residual, self.mixer.input_use)
        out, *updated = self.mixer(ops, normed, tokens, cos_sin, *caches)
        if self.after_mixer is not None:
            out, _ = self.after_mixer(ops, plain(out), None)
        out, residual = self.mlp.after_norm(ops, self.mlp_norm, out, residual)
        if self.after_mlp is not None:
            out, _ = self.after_mlp(ops, plain(out), None)
        return out, residual, list(updated)


def layer_kind(layer: DecoderLayer) -> Hashable:
    """For the `Repeater`: its spec, and the formats of its matrices."""
    return layer.spec, tuple((path, found.type) for path, found in quantised_matrices(layer))


def rms_norm(scope: Scope, spec: NormSpec, width: int) -> RMSNorm:
    return RMSNorm(scope, width, spec.eps, zero_centered=spec.zero_centered)
