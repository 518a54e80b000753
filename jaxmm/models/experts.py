"""A mixture of experts. Its memory follows from the count of tokens, never from the routing."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmm.models.layers import GatedMLP
from jaxmm.models.matrix import fp8_use, inner_split, matrix, multiply_grouped
from jaxmm.models.spec import ExpertSpec
from jaxmm.models.splits import Split, padded_to
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops
from jaxmm.ops.handover import Input, Output, Terms


class Experts(nnx.Module):
    """Every device has a slice of each expert's inner width, so none waits on a popular one."""

    def __init__(self, scope: Scope, spec: ExpertSpec, width: int) -> None:
        count = spec.total
        inner = spec.inner
        self.spec = spec
        self.router = scope.weight("gate.weight", count, width)
        gate_up = scope.tensor("experts.gate_up_proj", count, 2 * inner, width)
        down = scope.tensor("experts.down_proj", count, width, inner)
        padded, unit = inner_split(scope, [gate_up], down, plain_multiple=1)
        by_inner = scope.split(Split(2, unit))

        def pad_rows(stored: np.ndarray) -> np.ndarray:
            x = stored.reshape(count, 2, inner, -1)
            return padded_to(x, (count, 2, padded, x.shape[-1]))

        shape = (count, 2, padded, width)
        self.gate_up = matrix(by_inner, shape, pad_rows, gate_up, together=inner)
        self.down = matrix(by_inner, (count, width, padded), np.asarray, down, together=width)
        if spec.shared_inner:
            self.shared = GatedMLP(scope / "shared_expert", width, spec.shared_inner)
            self.shared_gate = scope.weight("shared_expert_gate.weight", 1, width)
        shared = [self.shared.gate_up.weight] if spec.shared_inner else []
        self.input_use = fp8_use(scope.dtype, self.router, self.gate_up, *shared)

    def as_terms(self, ops: Ops, x: Input) -> Output:
        spec = self.spec
        logits = ops.product(x, self.router[...], jnp.float32)
        shares, routes = ops.route(logits, spec.chosen, spec.normalised)
        inner = multiply_grouped(ops, x, self.gate_up, routes, gated=True)
        by_choice = multiply_grouped(ops, inner, self.down, routes).reshape(*shares.shape, -1)
        if not spec.shared_inner and ops.devices == 1:
            return Terms(x.dtype, by_choice, shares)
        out = jnp.sum(by_choice * shares[:, :, None], axis=1)
        if spec.shared_inner:
            share = jax.nn.sigmoid(ops.product(x, self.shared_gate[...], jnp.float32))
            out += share * self.shared.partial_sum(ops, x)
        return ops.all_reduce(out.astype(x.dtype))
