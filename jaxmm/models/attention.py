"""A decoder layer's attention over paged keys and values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmm.common.units import PAGE
from jaxmm.models.layers import Linear, norm_weight
from jaxmm.models.matrix import Matrix, fp8_use, matrix, stored_matrix
from jaxmm.models.rotary import CosSin
from jaxmm.models.spec import AttentionSpec, QueryGrowth
from jaxmm.models.splits import HeadSplit, Split
from jaxmm.models.step import CacheSpec, Tokens
from jaxmm.models.weights import Scope, Weight
from jaxmm.ops.calls import Ops
from jaxmm.ops.handover import Input, Output
from jaxmm.ops.layout import Fp8Pages


class Attention(nnx.Module):
    def __init__(self, scope: Scope, spec: AttentionSpec, width: int) -> None:
        query_width = spec.kv_heads * spec.group * spec.head_dim
        self.qkv = _fused_qkv(scope, spec, width)
        self.gate = Linear(_gate_weight(scope, spec, width)) if spec.output_gate else None
        projections = [self.qkv, self.gate] if self.gate else [self.qkv]
        self.input_use = fp8_use(scope.dtype, *(each.weight for each in projections))
        self.qk_norm = _qk_norm_weight(scope, spec) if spec.qk_norm else None
        self.spec = spec
        self.out = Linear(stored_matrix(scope.split(Split(1)), "o_proj", width, query_width))
        # They do not depend on --kv-cache-dtype, so that a converted checkpoint serves either.
        has_scales = scope.precision.scheme and not spec.shares_kv
        self.kv_scales = _kv_scales(scope) if has_scales else None
        self.fp8_kv = scope.precision.fp8_kv
        page_shape = (2, spec.kv_heads, PAGE, spec.head_dim)
        page_dtype = jnp.uint8 if self.fp8_kv else scope.dtype
        cache = CacheSpec("page", page_shape, page_dtype, Split(1))
        self.caches: tuple[CacheSpec, ...] = () if spec.shares_kv else (cache,)

    def __call__(
        self, ops: Ops, x: Input, tokens: Tokens, cos_sin: CosSin, pages: Array
    ) -> tuple[Output, Array]:
        """The output, then the updated pages."""
        spec = self.spec
        q, pages = self.write(ops, x, tokens.kv_slots, cos_sin, pages)
        if spec.query_growth:
            q = _grown(q, tokens.positions[0], spec.query_growth)
        scales = self._scales()
        kv = pages if scales is None else Fp8Pages(pages, scales)
        batch = tokens.batch._replace(ahead=tokens.ahead if spec.images_both_ways else None)
        out = ops.paged_attention(q, kv, batch, spec.scale or spec.head_dim**-0.5, spec.window)
        out = out.reshape(len(x), -1)
        if self.gate is not None:
            gate = jax.nn.sigmoid(self.gate(ops, x).astype(jnp.float32))
            out = (out * gate).astype(x.dtype)
        return self.out.as_terms(ops, out), pages

    def write(
        self, ops: Ops, x: Input, slots: Array, cos_sin: CosSin, pages: Array
    ) -> tuple[Array, Array]:
        """The queries, and the pages with these tokens' keys and values, if it has its own."""
        spec = self.spec
        qkv = self.qkv(ops, x)
        qk_norm = None if self.qk_norm is None else self.qk_norm[...].reshape(-1, spec.head_dim)
        rotate = partial(
            ops.rotary_kv_write,
            eps=spec.norm.eps,
            kv_members=len(spec.products) - 1,
            norm_values=spec.norm_values,
        )
        if spec.shares_kv:
            q, _ = rotate(qkv, cos_sin, None, slots, qk_norm, None)
            return q, pages
        return rotate(qkv, cos_sin, pages, slots, qk_norm, self._scales())

    def take_kv_scales(self, owner: "Attention") -> None:
        """For a layer that reads the owner's pages."""
        if owner.kv_scales is not None:
            self.kv_scales = nnx.data(nnx.clone(owner.kv_scales))

    def _scales(self) -> Array | None:
        if not self.fp8_kv:
            return None
        return jnp.ones(2) if self.kv_scales is None else self.kv_scales[...]


def _grown(q: Array, positions: Array, growth: QueryGrowth) -> Array:
    periods = positions.astype(jnp.int32) // growth.period
    gain = 1 + growth.rate * jnp.log1p(periods.astype(jnp.float32))
    return (q * gain[:, None, None, None]).astype(q.dtype)


def _fused_qkv(scope: Scope, spec: AttentionSpec, width: int) -> Linear:
    """One product for q, k and v. Splitting its first axis splits the heads."""
    kv_rows = spec.kv_heads * spec.head_dim
    rows = {name: _q_proj_rows(spec) if name == "q" else kv_rows for name in spec.products}
    if spec.fused:
        rows = {"qkv": sum(rows.values())}
    weights = [scope.tensor(f"{name}_proj.weight", count, width) for name, count in rows.items()]
    biases = [scope.tensor(f"{name}_proj.bias", count) for name, count in rows.items()]

    def by_kv_head(*stored: np.ndarray) -> np.ndarray:
        if spec.grouped:
            return stored[0]
        q, *kv = np.split(stored[0], [-2 * kv_rows, -kv_rows]) if spec.fused else stored
        if spec.output_gate:
            q, _ = _queries_and_gates(q, spec)
        if spec.adjacent_pairs:
            q, kv[0] = _pairs_parted(q, spec), _pairs_parted(kv[0], spec)
        return np.concatenate([part.reshape(spec.kv_heads, -1) for part in (q, *kv)], axis=1)

    kv_members = len(spec.products) - 1
    by_head = scope.split(HeadSplit(kv_members=kv_members))
    outputs = (spec.kv_heads, spec.group + kv_members, spec.head_dim)
    together = 1 if spec.adjacent_pairs else spec.head_dim
    return Linear(
        matrix(by_head, (*outputs, width), by_kv_head, *weights, together=together),
        by_head.arranged(outputs, by_kv_head, *biases) if spec.qkv_bias else None,
    )


def _pairs_parted(rows: np.ndarray, spec: AttentionSpec) -> np.ndarray:
    """Each head's rows in the order that the kernels rotate: pairs' first halves, then the second.

    Queries and keys move alike, so their products do not change.
    """
    rotated = 2 * spec.adjacent_pairs
    order = np.r_[0:rotated:2, 1:rotated:2, rotated : spec.head_dim]
    return rows.reshape(len(rows) // spec.head_dim, spec.head_dim, -1)[:, order]


def _gate_weight(scope: Scope, spec: AttentionSpec, width: int) -> Matrix:
    def gates(q_proj: np.ndarray) -> np.ndarray:
        return _queries_and_gates(q_proj, spec)[1]

    q_proj = scope.tensor("q_proj.weight", _q_proj_rows(spec), width)
    shape = (spec.kv_heads * spec.group * spec.head_dim, width)
    return matrix(scope.split(Split(0)), shape, gates, q_proj, together=spec.head_dim)


def _kv_scales(scope: Scope) -> Weight:
    stored = scope.tensor("k_scale"), scope.tensor("v_scale")
    return scope.float32().arranged((2,), lambda *x: np.stack(x), *stored)


def _qk_norm_weight(scope: Scope, spec: AttentionSpec) -> Weight:
    stored = [scope.tensor(f"{name}_norm.weight", spec.head_dim) for name in spec.products[:2]]
    return norm_weight(scope, *stored, zero_centered=spec.norm.zero_centered)


def _q_proj_rows(spec: AttentionSpec) -> int:
    query_rows = spec.kv_heads * spec.group * spec.head_dim
    return 2 * query_rows if spec.output_gate else query_rows


def _queries_and_gates(q_proj: np.ndarray, spec: AttentionSpec) -> tuple[np.ndarray, np.ndarray]:
    """A gated model's q_proj holds each head's query, then its gate."""
    by_head = q_proj.reshape(spec.kv_heads * spec.group, 2, -1)
    return by_head[:, 0], by_head[:, 1]
