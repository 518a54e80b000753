"""The small layers that the decoder and the vision towers share."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmm.errors import ModelError
from jaxmm.models.matrix import Matrix, fp8_use, inner_split, matrix, multiply, multiply_as_terms
from jaxmm.models.splits import ALIGNED, Split, padded_to
from jaxmm.models.weights import Scope, Tensor, Weight
from jaxmm.ops.calls import Ops
from jaxmm.ops.handover import Addend, Fp8Use, Input, Normed, Output, plain
from jaxmm.ops.low_rank import Factors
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


def unbiased_gelu(ops: Ops, x: Array, form: GeluForm) -> Array:
    return ops.gelu(x, jnp.zeros(x.shape[-1], x.dtype), form)


def scale_rows(x: np.ndarray, gain: np.ndarray | None = None) -> np.ndarray:
    """Multiplies each row of a weight, or each element of a bias, by its gain."""
    if gain is None:
        return x
    return (x.astype(np.float32).T * gain.astype(np.float32)).T


def norm_weight(scope: Scope, *tensors: Tensor, zero_centered: bool = False) -> Weight:
    """A norm's weight, or the weights of several norms stacked."""
    shape = tensors[0].shape if len(tensors) == 1 else (len(tensors), *tensors[0].shape)
    if zero_centered:
        # In 16 bits, adding 1 would lose the weight's low digits.
        return scope.float32().arranged(
            shape, lambda *x: np.stack(x).astype(np.float32) + 1, *tensors
        )
    return scope.arranged(shape, lambda *x: np.stack(x), *tensors)


class Linear(nnx.Module):
    """The weight is `[*out, in]`: the checkpoint's order, and the quicker one on a CPU."""

    factors: Factors | None = None  # of unmerged adapters, while a program is traced

    def __init__(self, weight: Matrix, bias: Weight | None = None) -> None:
        self.weight = weight
        self.bias = bias
        # If the devices divide its inputs, each computes a part of the sum.
        self.row_parallel = weight.split is not None and weight.split.axis == len(weight.shape) - 1

    @classmethod
    def stored(
        cls, scope: Scope, inputs: int, outputs: int, *, bias: bool, gain: Tensor | None = None
    ) -> "Linear":
        """`gain` scales each output. It is folded into the weights, where it costs nothing."""
        gains = [gain] if gain else []
        shape = (outputs, inputs)
        weight = scope.arranged(shape, scale_rows, scope.tensor("weight", *shape), *gains)
        if not bias:
            return cls(weight)
        stored_bias = scope.tensor("bias", outputs)
        return cls(weight, scope.split(None).arranged((outputs,), scale_rows, stored_bias, *gains))

    def __call__(self, ops: Ops, x: Input) -> Array:
        y = self.partial_sum(ops, x)
        if self.row_parallel:
            y = ops.all_reduce(y)
        if self.bias is None:
            return y
        # cuBLASLt adds a bias as it writes its result, but only one that is added while flat.
        return (y.reshape(len(y), -1) + self.bias[...].ravel()).reshape(y.shape)

    def partial_sum(self, ops: Ops, x: Input) -> Array:
        """This device's part of the sum, with no bias."""
        y = multiply(ops, x, self.weight)
        return y if self.factors is None else ops.add_low_rank(y, self.factors, x)

    def as_terms(self, ops: Ops, x: Input) -> Output:
        """The same, for a result that goes straight to a norm."""
        if self.bias is not None or self.factors is not None or ops.devices > 1:
            return self(ops, x)
        return multiply_as_terms(ops, x, self.weight)


class RMSNorm(nnx.Module):
    def __init__(
        self, scope: Scope, width: int, eps: float, *, zero_centered: bool = False
    ) -> None:
        stored = scope.tensor("weight", width)
        self.weight = norm_weight(scope, stored, zero_centered=zero_centered)
        self.eps = eps

    def __call__(self, ops: Ops, x: Addend, residual: Array | None) -> tuple[Array, Array]:
        """The norm of `x + residual`, and that sum."""
        out, summed = self.for_products(ops, x, residual, "")
        return plain(out), summed

    def for_products(
        self, ops: Ops, x: Addend, residual: Array | None, use: Fp8Use
    ) -> tuple[Input, Array]:
        return ops.rms_norm(x, residual, self.weight[...], self.eps, use)

    def deferred(self, x: Output, gain: Array | None = None) -> Normed:
        """The norm of a branch's result, for the next norm to take as it adds the residual."""
        return Normed(x, self.weight[...], gain)

    def added(self, ops: Ops, x: Output, residual: Array) -> Array:
        """The norm of `x`, plus `residual`. It is the sum that a next norm would give."""
        _, summed = self(ops, self.deferred(x), residual)
        return summed


class LayerNorm(nnx.Module):
    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        self.weight = scope.weight("weight", width)
        self.bias = scope.weight("bias", width)
        self.eps = eps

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
        *,
        bias: bool = True,
    ) -> None:
        inputs, inner, outputs = widths
        up = up.split(Split(0, ALIGNED))
        down = down.split(Split(1, ALIGNED))
        self.up = Linear.stored(up, inputs, inner, bias=False)
        self.up_bias = up.weight("bias", inner) if bias else None  # the GELU kernel adds it
        self.down = Linear.stored(down, inner, outputs, bias=bias, gain=gain)
        self.form = form

    def __call__(self, ops: Ops, x: Array) -> Array:
        x = self.up(ops, x)
        if self.up_bias is None:
            return self.down(ops, unbiased_gelu(ops, x, self.form))
        return self.down(ops, ops.gelu(x, self.up_bias[...], self.form))


class GatedMLP(nnx.Module):
    def __init__(
        self,
        scope: Scope,
        width: int,
        inner: int,
        *,
        bias: bool = False,
        fused: bool = False,
        gelu_gate: bool = False,
    ) -> None:
        """`fused` says that the checkpoint holds gate and up as one tensor."""
        parts = {"gate_up": 2 * inner} if fused else {"gate": inner, "up": inner}
        ups = [scope.tensor(f"{name}_proj.weight", rows, width) for name, rows in parts.items()]
        down = scope.tensor("down_proj.weight", width, inner)
        padded, unit = inner_split(scope, ups, down, plain_multiple=ALIGNED)
        by_inner = scope.split(Split(1, unit))

        def pad_rows(*stored: np.ndarray) -> np.ndarray:
            x = np.concatenate(stored).reshape(2, inner, -1)
            return padded_to(x, (2, padded, x.shape[-1]))

        biases = [scope.tensor(f"{name}_proj.bias", rows) for name, rows in parts.items()]
        self.gate_up = Linear(
            matrix(by_inner, (2, padded, width), pad_rows, *ups, together=inner),
            by_inner.arranged((2, padded), pad_rows, *biases) if bias else None,
        )
        self.down = Linear(
            matrix(by_inner, (width, padded), np.asarray, down, together=width),
            scope.weight("down_proj.bias", width) if bias else None,
        )
        self.input_use = fp8_use(scope.dtype, self.gate_up.weight)
        self.gelu_gate = gelu_gate

    def __call__(self, ops: Ops, x: Input) -> Array:
        return self.down(ops, self._inner(ops, x))

    def after_norm(
        self, ops: Ops, norm: RMSNorm, x: Addend, residual: Array
    ) -> tuple[Output, Array]:
        """The result for the norm of `x + residual`, and that sum."""
        normed, residual = norm.for_products(ops, x, residual, self.input_use)
        return self.down.as_terms(ops, self._inner(ops, normed)), residual

    def partial_sum(self, ops: Ops, x: Input) -> Array:
        """This device's part of the sum, for a caller that adds more before reducing."""
        return self.down.partial_sum(ops, self._inner(ops, x))

    def _inner(self, ops: Ops, x: Input) -> Input:
        gated = ops.gated_gelu if self.gelu_gate else ops.gated_silu
        return gated(self.gate_up(ops, x), fp8_use(x.dtype, self.down.weight))
