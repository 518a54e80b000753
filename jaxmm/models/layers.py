"""The small layers that the decoder and the vision towers share."""

import numpy as np
from flax import nnx
from jax import Array

from jaxmm.errors import ModelError
from jaxmm.models.weights import Scope, Tensor, Weight
from jaxmm.ops.calls import Ops
from jaxmm.ops.rowwise import GeluForm
from jaxmm.units import cdiv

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


def scale_rows(x: np.ndarray, gain: np.ndarray | None = None) -> np.ndarray:
    return x if gain is None else (x.astype(np.float32).T * gain.astype(np.float32)).T


class Linear(nnx.Module):
    """The weight is `[*out, in]`: the checkpoint's order, and the quicker one on a CPU."""

    def __init__(self, weight: Weight, bias: Weight | None = None) -> None:
        self.weight, self.bias = weight, bias

    @classmethod
    def stored(
        cls, at: Scope, inputs: int, outputs: int, *, bias: bool, gain: Tensor | None = None
    ) -> "Linear":
        """`gain` scales each output. It is folded into the weights, where it costs nothing."""

        def load(name: str, *shape: int) -> Weight:
            if gain is None:
                return at.weight(name, *shape)
            return at.arranged(shape, scale_rows, at.tensor(name, *shape), gain)

        return cls(load("weight", outputs, inputs), load("bias", outputs) if bias else None)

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
    def __init__(
        self,
        up: Scope,
        down: Scope,
        widths: tuple[int, int, int],
        form: GeluForm,
        gain: Tensor | None = None,
    ) -> None:
        inputs, inner, outputs = widths
        self.up = Linear.stored(up, inputs, inner, bias=False)
        self.up_bias = up.weight("bias", inner)  # the GELU kernel adds it
        self.down = Linear.stored(down, inner, outputs, bias=True, gain=gain)
        self.form = form

    def __call__(self, ops: Ops, x: Array) -> Array:
        return self.down(ops, ops.gelu(self.up(ops, x), self.up_bias[...], self.form))


class GatedMLP(nnx.Module):
    def __init__(
        self, at: Scope, width: int, inner: int, *, bias: bool = False, fused: bool = False
    ) -> None:
        """`fused` says that the checkpoint holds gate and up as one tensor."""
        # Rows that are not a multiple of 16 bytes keep cuBLAS off its fastest kernels.
        padded = cdiv(inner, 8) * 8

        def pad_inner(x: np.ndarray, leading: int) -> np.ndarray:
            x = x.reshape(leading, inner, -1)
            return x if padded == inner else np.pad(x, ((0, 0), (0, padded - inner), (0, 0)))

        def gate_up(kind: str, *inputs: int) -> Weight:
            parts = {"gate_up": 2 * inner} if fused else {"gate": inner, "up": inner}
            stored = (at.tensor(f"{name}_proj.{kind}", n, *inputs) for name, n in parts.items())
            shape = 2, padded, *inputs
            return at.arranged(shape, lambda *x: pad_inner(np.concatenate(x), 2), *stored)

        down = at.tensor("down_proj.weight", width, inner)
        self.gate_up = Linear(gate_up("weight", width), gate_up("bias") if bias else None)
        self.down = Linear(
            at.arranged((width, padded), lambda w: pad_inner(w, width), down),
            at.weight("down_proj.bias", width) if bias else None,
        )

    def __call__(self, ops: Ops, x: Array) -> Array:
        return self.down(ops, ops.gated_silu(self.gate_up(ops, x)))
