"""The small layers that the decoder and the vision towers share."""

import numpy as np
from flax import nnx
from jax import Array

from jaxmm.errors import ModelError
from jaxmm.models.weights import Scope, Weight
from jaxmm.ops.calls import Ops
from jaxmm.ops.rowwise import GeluForm

_GELU_FORMS: dict[str, GeluForm] = {
    "gelu": "erf",
    "gelu_new": "tanh",
    "gelu_pytorch_tanh": "tanh",
    "quick_gelu": "quick",
}


def gelu_form(activation: str) -> GeluForm:
    if activation not in _GELU_FORMS:
        raise ModelError(f"jaxmm does not implement the activation {activation!r}.")
    return _GELU_FORMS[activation]


class Linear(nnx.Module):
    """The weight is `[*out, in]`: the checkpoint's order, and the quicker one on a CPU."""

    def __init__(self, weight: Weight, bias: Weight | None = None) -> None:
        self.weight, self.bias = weight, bias

    @classmethod
    def stored(cls, at: Scope, inputs: int, outputs: int, *, bias: bool) -> "Linear":
        return cls(
            at.weight("weight", outputs, inputs), at.weight("bias", outputs) if bias else None
        )

    def __call__(self, ops: Ops, x: Array) -> Array:
        y = ops.linear(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, at: Scope, width: int, eps: float) -> None:
        self.weight, self.eps = at.weight("weight", width), eps

    def __call__(self, ops: Ops, x: Array, residual: Array | None) -> tuple[Array, Array]:
        """The norm of `x + residual`, and that sum."""
        return ops.rms_norm(x, residual, self.weight[...], self.eps)


class LayerNorm(nnx.Module):
    def __init__(self, at: Scope, width: int, eps: float) -> None:
        self.weight, self.bias, self.eps = at.weight("weight", width), at.weight("bias", width), eps

    def __call__(self, ops: Ops, x: Array, residual: Array | None) -> tuple[Array, Array]:
        """The norm of `x + residual`, and that sum."""
        return ops.layer_norm(x, residual, self.weight[...], self.bias[...], self.eps)


class GeluMLP(nnx.Module):
    def __init__(self, at: Scope, width: int, inner: int, form: GeluForm) -> None:
        self.up = Linear.stored(at / "fc1", width, inner, bias=False)
        self.up_bias = at.weight("fc1.bias", inner)  # the GELU kernel adds it
        self.down = Linear.stored(at / "fc2", inner, width, bias=True)
        self.form = form

    def __call__(self, ops: Ops, x: Array) -> Array:
        return self.down(ops, ops.gelu(self.up(ops, x), self.up_bias[...], self.form))


class GatedMLP(nnx.Module):
    def __init__(self, at: Scope, width: int, inner: int) -> None:
        stored = (at.tensor(f"{name}_proj.weight", inner, width) for name in ("gate", "up"))
        self.gate_up = Linear(at.arranged((2, inner, width), lambda *two: np.stack(two), *stored))
        self.down = Linear.stored(at / "down_proj", inner, width, bias=False)

    def __call__(self, ops: Ops, x: Array) -> Array:
        return self.down(ops, ops.gated_silu(self.gate_up(ops, x)))
