"""A mixture of experts. Its memory follows from the count of tokens, never from the routing."""

import numpy as np
from flax import nnx
from jax import Array

from jaxmm.models.layers import GatedMLP, RMSNorm
from jaxmm.models.matrix import fp8_use, inner_split, matrix, multiply_grouped
from jaxmm.models.spec import ExpertSpec
from jaxmm.models.splits import Split, padded_to
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops
from jaxmm.ops.handover import Input, Output, Terms, plain
from jaxmm.ops.layout import Routes


class Experts(nnx.Module):
    """Every device has a slice of each expert's inner width, so none waits on a popular one."""

    def __init__(self, scope: Scope, spec: ExpertSpec, width: int, router: str = "gate") -> None:
        count = spec.total
        inner = spec.inner
        self.spec = spec
        self.router = scope.weight(f"{router}.weight", count, width)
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

    def after_norm(
        self, ops: Ops, norm: RMSNorm, x: Output, residual: Array
    ) -> tuple[Output, Array]:
        """The result for the norm of `x + residual`, and that sum."""
        spec = self.spec
        routers = self.router[...], self.shared_gate[...] if spec.shared_inner else None
        normed, residual, scores = ops.router_norm(
            x, residual, norm.weight[...], norm.eps, self.input_use, *routers
        )
        shares, routes = ops.route(scores.logits, spec.chosen, spec.normalised)
        return self.routed(ops, normed, shares, routes, scores.shared_share), residual

    def routed(
        self, ops: Ops, x: Input, shares: Array, routes: Routes, shared_share: Array | None = None
    ) -> Output:
        """The result for rows whose experts have been chosen."""
        spec = self.spec
        inner = multiply_grouped(ops, x, self.gate_up, routes, gated=True, gelu_gate=spec.gelu_gate)
        by_choice = multiply_grouped(ops, inner, self.down, routes).reshape(*shares.shape, -1)
        shared = self.shared.partial_sum(ops, x) if spec.shared_inner else None
        terms = Terms(x.dtype, by_choice, shares, shared, shared_share)
        return terms if ops.devices == 1 else ops.all_reduce(plain(terms))
