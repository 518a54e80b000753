"""Qwen3.5's linear attention: a short convolution, the gated delta rule, and a gated norm.

Every weight is ordered by key head, so that splitting its first axis splits the heads.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxmm.models.layers import Linear
from jaxmm.models.matrix import fp8_use, matrix, stored_matrix
from jaxmm.models.rotary import CosSin
from jaxmm.models.spec import DeltaSpec
from jaxmm.models.splits import Split
from jaxmm.models.step import CacheSpec, Tokens
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Cache, Ops
from jaxmm.ops.delta import ConvWeights
from jaxmm.ops.handover import Input, Output


class DeltaNet(nnx.Module):
    def __init__(self, scope: Scope, spec: DeltaSpec, width: int) -> None:
        heads = spec.key_heads
        value_heads = heads * spec.group
        key_width = heads * spec.key_dim
        value_width = value_heads * spec.value_dim
        channels = (2 * key_width + value_width) // heads  # one key head's q, k and v
        by_head = scope.split(Split(0))

        def interleave(*parts: np.ndarray) -> np.ndarray:
            return np.concatenate([part.reshape(heads, -1) for part in parts], axis=1)

        def qkv_by_head(stored: np.ndarray) -> np.ndarray:
            return interleave(*np.split(stored, [key_width, 2 * key_width]))

        def taps_by_head(stored: np.ndarray) -> np.ndarray:
            return qkv_by_head(stored).reshape(heads, channels, -1).swapaxes(1, 2)

        projection = scope.tensor("in_proj_qkv.weight", heads * channels, width)
        run = math.gcd(spec.key_dim, spec.value_dim)
        shape = (heads, channels, width)
        self.qkv = Linear(matrix(by_head, shape, qkv_by_head, projection, together=run))
        convolution = scope.tensor("conv1d.weight", heads * channels, 1, spec.taps)
        self.taps = by_head.arranged((heads, spec.taps, channels), taps_by_head, convolution)

        a = scope.tensor("in_proj_a.weight", value_heads, width)
        b = scope.tensor("in_proj_b.weight", value_heads, width)
        self.gates = Linear(by_head.arranged((heads, 2, spec.group, width), interleave, a, b))
        log_rate = scope.tensor("A_log", value_heads)
        bias = scope.tensor("dt_bias", value_heads)
        self.rates = by_head.float32().arranged((heads, 2, spec.group), interleave, log_rate, bias)

        self.z = Linear(stored_matrix(by_head, "in_proj_z", value_width, width, together=run))
        self.input_use = fp8_use(scope.dtype, self.qkv.weight, self.gates.weight, self.z.weight)
        self.norm = scope.float32().weight("norm.weight", spec.value_dim)
        self.eps = spec.eps
        self.out = Linear(stored_matrix(scope.split(Split(1)), "out_proj", width, value_width))

        conv_shape = (spec.taps - 1, heads, channels)
        state_shape = (heads, spec.group, spec.key_dim, spec.value_dim)
        self.caches = (
            CacheSpec("request", conv_shape, scope.dtype, Split(1)),
            CacheSpec("request", state_shape, jnp.float32, Split(0)),
        )

    def __call__(
        self, ops: Ops, x: Input, tokens: Tokens, _cos_sin: CosSin, conv_state: Array, state: Array
    ) -> tuple[Output, Cache, Cache]:
        """The output, then the two updated states."""
        weights = ConvWeights(self.taps[...], self.rates[...])
        qkv, gates, new_conv_state = ops.delta_arguments(
            self.qkv(ops, x), self.gates(ops, x), conv_state, weights, tokens.states
        )
        out, new_state = ops.delta_rule(qkv, gates, state, tokens.states)

        out = out.astype(jnp.float32)
        out *= lax.rsqrt(jnp.mean(out * out, axis=-1, keepdims=True) + self.eps) * self.norm[...]
        out = out.reshape(len(x), -1) * jax.nn.silu(self.z(ops, x).astype(jnp.float32))
        result = self.out.as_terms(ops, out.astype(x.dtype))
        return result, new_conv_state, new_state
