"""Qwen3.5's linear attention: a short convolution, the gated delta rule, and a gated norm.

Every weight is ordered by key head, so that splitting its first axis splits the heads.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxmm.models.layers import Linear
from jaxmm.models.spec import DeltaSpec
from jaxmm.models.splits import Split
from jaxmm.models.step import CacheSpec, Tokens
from jaxmm.models.weights import Scope
from jaxmm.ops.calls import Ops
from jaxmm.ops.delta import causal_conv


class DeltaNet(nnx.Module):
    def __init__(self, at: Scope, spec: DeltaSpec, width: int, eps: float) -> None:
        heads, group, by_head = spec.key_heads, spec.group, at.split(Split(0))
        keys, values = heads * spec.key_dim, heads * group * spec.value_dim
        channels = (2 * keys + values) // heads

        def interleave(*parts: np.ndarray) -> np.ndarray:
            return np.concatenate([part.reshape(heads, -1) for part in parts], axis=1)

        def qkv(stored: np.ndarray) -> np.ndarray:
            return interleave(*np.split(stored, [keys, 2 * keys]))

        projection = at.tensor("in_proj_qkv.weight", heads * channels, width)
        self.qkv = Linear(by_head.arranged((heads, channels, width), qkv, projection))
        self.taps = by_head.arranged(
            (heads, spec.taps, channels),
            lambda stored: qkv(stored).reshape(heads, channels, -1).swapaxes(1, 2),
            at.tensor("conv1d.weight", heads * channels, 1, spec.taps),
        )
        a_and_b = (at.tensor(f"in_proj_{name}.weight", heads * group, width) for name in "ab")
        self.gates = Linear(by_head.arranged((heads, 2, group, width), interleave, *a_and_b))
        rates = (at.tensor(name, heads * group) for name in ("A_log", "dt_bias"))
        self.rates = by_head.wide().arranged((heads, 2, group), interleave, *rates)
        self.z = Linear(by_head.weight("in_proj_z.weight", values, width))
        self.norm, self.eps = at.wide().weight("norm.weight", spec.value_dim), eps
        self.out = Linear(at.split(Split(1)).weight("out_proj.weight", width, values))
        self.caches = (
            CacheSpec("request", (spec.taps - 1, heads, channels), at.dtype, Split(1)),
            CacheSpec(
                "request", (heads, group, spec.key_dim, spec.value_dim), jnp.float32, Split(0)
            ),
        )

    def __call__(
        self, ops: Ops, x: Array, tokens: Tokens, _: object, recent: Array, state: Array
    ) -> tuple[Array, ...]:
        taps = self.taps[...].swapaxes(0, 1)
        qkv, recent = causal_conv(self.qkv(ops, x), taps, recent, tokens.states)
        a, b = jnp.unstack(self.gates(ops, x).astype(jnp.float32), axis=2)
        log_rate, bias = jnp.unstack(self.rates[...], axis=1)
        gates = jnp.stack([-jnp.exp(log_rate) * jax.nn.softplus(a + bias), jax.nn.sigmoid(b)], -1)
        out, state = ops.delta_rule(qkv, gates, state, tokens.states)

        out = out.astype(jnp.float32)
        out *= lax.rsqrt(jnp.mean(out * out, axis=-1, keepdims=True) + self.eps) * self.norm[...]
        out = out.reshape(len(x), -1) * jax.nn.silu(self.z(ops, x).astype(jnp.float32))
        return self.out(ops, out.astype(x.dtype)), recent, state
