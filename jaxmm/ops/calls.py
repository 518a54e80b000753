"""The operations as models call them. The modules beside this one hold their contracts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmm.ops.delta import ConvWeights, delta_arguments
from jaxmm.ops.experts import FEW_PAIRS, ROUTER_NORM_ROWS
from jaxmm.ops.handover import (
    MOST_RUNS,
    Addend,
    Fp8Rows,
    Fp8Use,
    Input,
    Normed,
    Output,
    Terms,
    plain,
)
from jaxmm.ops.kernel import Site
from jaxmm.ops.layout import Fp8Pages, PagedBatch, Routes, Scores, Segments, StateBatch, owners
from jaxmm.ops.low_rank import Factors
from jaxmm.ops.recent import RecentInputs
from jaxmm.ops.rowwise import GeluForm
from jaxmm.ops.sampler import History
from jaxmm.ops.scaled import FEW_ROWS, ScaledWeight
from jaxmm.ops.selection import Selection

AXIS = "tp"  # the mesh's only axis, for tensor parallelism


class PendingInputs(NamedTuple):
    """A pool of recent inputs, and those of a step whose drafts have not been judged."""

    pool: Array
    inputs: RecentInputs


class PendingState(NamedTuple):
    """The arguments of the delta rule in such a step. The state is as it was before it."""

    qkv: Array
    gates: Array
    state: Array
    batch: StateBatch


# What a layer returns for each of its pools. Pages need not wait, as a request's length hides the
# keys of wrong drafts. `Ops.keep` makes an array of the others.
type Cache = Array | PendingInputs | PendingState


@dataclass(frozen=True)
class Ops:
    """One forward pass's operations, each on the back end that was chosen for it."""

    selection: Selection
    live: Array  # int32[1]: how many rows are not padding
    devices: int = 1  # among which the model is divided
    decode_only: bool = False
    drafts: int = 0  # the most that follow a decode's token
    adapter_slots: int = 0
    adapters: Array | None = None  # int32[rows], or [1] for all: each one's slot, or -1 for none

    def over(self, live: Array) -> "Ops":
        """The same operations for arrays with another count of real rows.

        Kernels trust `live`, and would overrun an array that is shorter.
        """
        return replace(self, live=live)

    def product(
        self, x: Input, weight: Array | ScaledWeight, dtype: DTypeLike | None = None
    ) -> Array:
        """`x[rows, in]` times `weight[*out, in]`, in `dtype` or else the type of `x`."""
        result_dtype = jnp.dtype(dtype).name if dtype else ""
        if isinstance(weight, ScaledWeight):
            kernel = self._scaled_kernel(x, weight, result_dtype=result_dtype)
            return kernel(x, weight, self.live, dtype=dtype)
        outputs = math.prod(weight.shape[:-1])
        kernel = self._kernel("product", x, outputs=outputs, result_dtype=result_dtype)
        return kernel(plain(x), weight, dtype=dtype)

    def product_as_terms(self, x: Input, weight: ScaledWeight) -> Output:
        """For a result that goes straight to a norm. Only few rows are ever cut into runs."""
        if len(x) > FEW_ROWS:
            return self.product(x, weight)
        return self._scaled_kernel(x, weight, as_terms=True)(x, weight, self.live, as_terms=True)

    def add_low_rank(self, y: Array, factors: Factors, x: Input) -> Array:
        """Adds to a product's result what each row's adapter changes in it."""
        assert self.adapters is not None
        _, outputs, rank = factors.up.shape
        count = self.adapter_slots
        kernel = self._kernel("add_low_rank", x, heads=count, group=rank, outputs=outputs)
        slots = jnp.broadcast_to(self.adapters, len(x))
        return kernel(y.reshape(len(y), -1), factors, plain(x), slots, count=count).reshape(y.shape)

    def gelu(self, x: Array, bias: Array, form: GeluForm) -> Array:
        kernel = self._kernel("gelu", x, form=form, weight_dtype=bias.dtype.name)
        return kernel(x, bias, self.live, form=form)

    def gated_silu(self, x: Array, fp8_use: Fp8Use = "") -> Input:
        return self._kernel("gated_silu", x, fp8_result=fp8_use)(x, self.live, fp8_use=fp8_use)

    def gated_gelu(self, x: Array, fp8_use: Fp8Use = "") -> Input:
        return self._kernel("gated_gelu", x, fp8_result=fp8_use)(x, self.live, fp8_use=fp8_use)

    def rms_norm(
        self, x: Addend, residual: Array | None, weight: Array, eps: float, fp8_use: Fp8Use = ""
    ) -> tuple[Input, Array]:
        kernel = self._norm("rms_norm", x, residual, weight, eps, fp8_result=fp8_use)
        return kernel(x, residual, weight, self.live, fp8_use=fp8_use)

    def router_norm(
        self,
        x: Addend,
        residual: Array,
        weight: Array,
        eps: float,
        fp8_use: Fp8Use,
        router: Array,
        shared_gate: Array | None,
    ) -> tuple[Input, Array, Scores]:
        """`rms_norm` and the router's products, which for few rows are one launch."""
        if len(x) <= ROUTER_NORM_ROWS:
            details = {"outputs": len(router), "shared_expert": shared_gate is not None}
            kernel = self._norm(
                "router_norm", x, residual, weight, eps, fp8_result=fp8_use, **details
            )
            return kernel(x, residual, weight, router, shared_gate, self.live, fp8_use=fp8_use)
        normed, summed = self.rms_norm(x, residual, weight, eps, fp8_use)
        times = partial(self.product, normed, dtype=jnp.float32)
        shared_share = None if shared_gate is None else jax.nn.sigmoid(times(shared_gate))
        return normed, summed, Scores(times(router), shared_share)

    def layer_norm(
        self, x: Array, residual: Array | None, weight: Array, bias: Array, eps: float
    ) -> tuple[Array, Array]:
        kernel = self._norm("layer_norm", x, residual, weight, eps)
        return kernel(x, residual, weight, bias, self.live)

    def rotary_kv_write(
        self,
        qkv: Array,
        cos_sin: tuple[Array, Array],
        pages: Array | None,
        slots: Array,
        qk_norm: Array | None,
        kv_scales: Array | None,
        eps: float,
        *,
        kv_members: int = 2,
        norm_values: bool = False,
    ) -> tuple[Array, Array]:
        cos, sin = cos_sin
        _, kv_heads, members, _ = qkv.shape  # a KV head's members are its queries, key and value
        group = members - kv_members
        options = {"eps": eps, "kv_members": kv_members, "norm_values": norm_values}
        details: dict[str, Any] = {"rotary_half": cos.shape[-1], **options}
        if qk_norm is not None:
            details |= {"qk_norm": True, "weight_dtype": qk_norm.dtype.name}
        details["fp8_kv"] = kv_scales is not None
        kernel = self._kernel("rotary_kv_write", qkv, heads=kv_heads, group=group, **details)
        return kernel(qkv, cos, sin, pages, slots, qk_norm, kv_scales, **options)

    def vit_attention(self, qkv: Array, segments: Segments, scale: float, span: int) -> Array:
        kernel = self._kernel("vit_attention", qkv, heads=qkv.shape[2], span=span, scale=scale)
        return kernel(qkv, segments, scale=scale)

    def paged_attention(
        self,
        q: Array,
        pages: Array | Fp8Pages,
        batch: PagedBatch,
        scale: float,
        window: int | None = None,
    ) -> Array:
        """Decodes and prefill chunks each go to the kernel that suits them.

        The query at index p of its request sees only the keys after `p - window`.
        """
        _, kv_heads, group, _ = q.shape
        fp8_kv = isinstance(pages, Fp8Pages)
        options = {"scale": scale, "window": window or 0}
        details = {"heads": kv_heads, "group": group, "fp8_kv": fp8_kv, **options}
        if self.drafts:
            details |= {"group": group * (1 + self.drafts), "drafts": self.drafts}
        decode = partial(self._kernel("decode_attention", q, **details), **options)
        causal = batch._replace(ahead=None)
        if self.drafts:
            grouped = _by_request(q, batch, 1 + self.drafts)
            return _by_token(decode(grouped, pages, causal, drafts=self.drafts), batch, q)
        if self.decode_only:
            return decode(q, pages, causal)
        looks_ahead = batch.ahead is not None
        prefill = self._kernel("prefill_attention", q, looks_ahead=looks_ahead, **details)
        return decode(q, pages, causal, prefill(q, pages, batch, **options))

    def delta_arguments(
        self, x: Array, raw_gates: Array, pool: Array, weights: ConvWeights, batch: StateBatch
    ) -> tuple[Array, Array, Cache]:
        """The rule's `qkv` and `gates`, and the updated pool of its convolution's inputs."""
        if self.decode_only and not self.drafts:
            _, heads, _, group = raw_gates.shape
            taps = weights.taps.shape[1]
            kernel = self._kernel("delta_conv", x, heads=heads, group=group, outputs=taps)
            return kernel(x, raw_gates, pool, weights, batch)
        inputs = RecentInputs.after(pool, x, batch)
        return *delta_arguments(inputs, raw_gates, weights), self.remember(inputs, pool)

    def delta_rule(
        self, qkv: Array, gates: Array, state: Array, batch: StateBatch
    ) -> tuple[Array, Cache]:
        """The results and the updated state. Decodes, drafts and prefills each have a kernel."""
        if self.drafts:
            verify = self._delta_kernel("delta_verify", qkv, state)
            out, state = verify(qkv, gates, state, batch, jnp.zeros_like(batch.slots))
            return out, PendingState(qkv, gates, state, batch)
        requests = len(batch.slots)
        decode = self._delta_kernel("delta_decode", qkv, state)
        decoded, state = decode(qkv[:requests], gates[:requests], state, batch)
        if self.decode_only:
            return decoded, state
        prefill = self._delta_kernel("delta_prefill", qkv, state)
        out, state = prefill(qkv, gates, state, batch)
        return _with_decodes(out, decoded, batch.num_decodes), state

    def remember(self, inputs: RecentInputs, pool: Array) -> Cache:
        """The pool, with each request's last inputs."""
        if self.drafts:
            return PendingInputs(pool, inputs)
        return inputs.stored(pool, jnp.diff(inputs.batch.query_starts))

    def keep(self, cache: Cache, kept: Array) -> Array:
        """A pool as it is after only the first `kept[request]` of a step's tokens."""
        if isinstance(cache, PendingInputs):
            return cache.inputs.stored(cache.pool, kept)
        if isinstance(cache, PendingState):
            _, state = self._delta_kernel("delta_verify", cache.qkv, cache.state)(*cache, kept)
            return state
        return cache

    def route(
        self, logits: Array, chosen: int, normalised: bool, gains: Array | None = None
    ) -> tuple[Array, Routes]:
        details = {"group": chosen, "normalised": normalised, "has_gain": gains is not None}
        kernel = self._kernel("route", logits, **details)
        return kernel(logits, self.live, gains, chosen=chosen, normalised=normalised)

    def grouped_product(
        self,
        x: Input,
        weights: Array | ScaledWeight,
        routes: Routes,
        *,
        gated: bool,
        gelu_gate: bool = False,
    ) -> Array:
        x = x if isinstance(weights, ScaledWeight) else plain(x)
        experts = weights.shape[0]
        kernel = self._kernel(
            "grouped_product",
            x,
            heads=experts,
            group=len(routes.order) // len(x),
            outputs=math.prod(weights.shape[1:-1]),
            few_rows=len(routes.order) <= FEW_PAIRS * experts,
            weights=weights.format if isinstance(weights, ScaledWeight) else None,
            gated=gated,
            gelu_gate=gelu_gate,
            fp8_input=isinstance(x, Fp8Rows),
        )
        return kernel(x, weights, routes, gated=gated, gelu_gate=gelu_gate)

    def sample(
        self, logits: Array, table: Array, history: History, banned: Array
    ) -> tuple[Array, Array]:
        return self._kernel("sample", logits)(logits, table, history, banned)

    def all_reduce(self, x: Array) -> Array:
        return lax.psum(x, AXIS) if self.devices > 1 else x

    def all_gather(self, x: Array) -> Array:
        """The devices' columns, side by side."""
        return lax.all_gather(x, AXIS, axis=1, tiled=True) if self.devices > 1 else x

    def look_up(self, table: Array, ids: Array) -> Array:
        """The rows `ids` of a table that is divided among the devices by rows."""
        first_id = lax.axis_index(AXIS) * len(table) if self.devices > 1 else 0
        ids -= first_id
        rows = table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return self.all_reduce(rows)

    def _norm(
        self, op: str, x: Addend, residual: Array | None, weight: Array, eps: float, **details: Any
    ) -> Callable[..., Any]:
        if isinstance(x, Normed):
            details |= {"is_normed": True, "has_gain": x.gain is not None}
            x = x.branch
        if isinstance(x, Terms) and x.shares is None:
            details |= {"terms": MOST_RUNS}
        elif isinstance(x, Terms):
            details |= {"terms": x.values.shape[1], "has_shares": True}
            details |= {"shared_expert": x.shared is not None}
        kernel = self._kernel(
            op,
            x,
            heads=math.prod(x.shape[1:-1]),
            residual=residual is not None,
            weight_dtype=weight.dtype.name,
            eps=eps,
            **details,
        )
        return partial(kernel, eps=eps)

    def _scaled_kernel(self, x: Input, weight: ScaledWeight, **details: Any) -> Callable[..., Any]:
        return self._kernel(
            "scaled_product",
            x,
            outputs=math.prod(weight.shape[:-1]),
            weights=weight.format,
            few_rows=len(x) <= FEW_ROWS,
            fp8_input=isinstance(x, Fp8Rows),
            **details,
        )

    def _delta_kernel(self, op: str, qkv: Array, state: Array) -> Callable[..., Any]:
        _, heads, group, key_dim, value_dim = state.shape
        site = Site(op, qkv.dtype.name, key_dim, heads, group, outputs=value_dim)
        return self.selection.bind(site)

    def _kernel(self, op: str, x: Input | Addend, **details: Any) -> Callable[..., Any]:
        """The function for the site whose type and width are those of `x`."""
        site = Site(op, x.dtype.name, x.shape[-1], **details)
        return self.selection.bind(site)


def _by_request(q: Array, batch: PagedBatch, most: int) -> Array:
    """Each request's last `most` rows of `q`, as one group. Any that are not its own go unused."""
    rows = batch.query_starts[1:, None] - most + jnp.arange(most)
    grouped = jnp.take(q, rows, axis=0, mode="clip").swapaxes(1, 2)
    return grouped.reshape(len(rows), q.shape[1], -1, q.shape[3])


def _by_token(grouped: Array, batch: PagedBatch, like: Array) -> Array:
    """The reverse of `_by_request`."""
    tokens, kv_heads, group, head_dim = like.shape
    grouped = grouped.reshape(len(grouped), kv_heads, -1, group, head_dim).swapaxes(1, 2)
    request = owners(batch.query_starts, tokens)
    place = grouped.shape[1] - batch.query_starts[1:][request] + jnp.arange(tokens)
    return grouped.at[request, place].get(mode="clip")


def _with_decodes(prefilled: Array, decoded: Array, num_decodes: Array) -> Array:
    """The prefill's results, with the decodes' results in the first `num_decodes` rows."""
    is_decode = jnp.arange(len(decoded))[:, None, None, None] < num_decodes
    merged = jnp.where(is_decode, decoded, prefilled[: len(decoded)])
    return lax.dynamic_update_slice_in_dim(prefilled, merged, 0, axis=0)
