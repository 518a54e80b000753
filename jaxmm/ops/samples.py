"""Seeded inputs for checking and timing operations.

They are as hostile as the contracts allow: pages are shuffled, and all unused memory holds NaN.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmm.common.units import PAGE, cdiv
from jaxmm.ops import fp8
from jaxmm.ops.delta import ConvWeights
from jaxmm.ops.handover import Fp8Rows, Normed, Terms
from jaxmm.ops.kernel import Site, WeightFormat
from jaxmm.ops.layout import Fp8Pages, PagedBatch, Routes, Segments, StateBatch
from jaxmm.ops.low_rank import Factors
from jaxmm.ops.sampler import History
from jaxmm.ops.sampling_rows import NO_SLOT, SAMPLING
from jaxmm.ops.scaled import ScaledWeight, part_types
from jaxmm.params import MAX_BIASES, MAX_TOP_LOGPROBS

_BASE = 64
_DIGITS = _BASE ** np.arange(4, dtype=np.int32)
_KV_SCALES: Any = np.array([0.7371, 1.9173], np.float32)  # round ones would make ties
# The layouts of the most usual checkpoints.
USUAL_FORMATS = {
    "fp8": WeightFormat("fp8", 0, fp8_inputs=True),
    "fp8 blocks": WeightFormat("fp8", 128, shared_by=128, fp8_inputs=True),
    "int4": WeightFormat("int4", 128),
    "nvfp4": WeightFormat("nvfp4", 16),
}
USUAL_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}  # Qwen's defaults
_OTHER_SAMPLING: list[dict[str, Any]] = [
    {"top_logprobs": MAX_TOP_LOGPROBS},
    {"temperature": 1, "top_p": 0.5},
    {"temperature": 1.5},
    {"temperature": 2, "min_p": 0.05, "top_k": 5000, "top_logprobs": 3},
    {"adjusts": 1, "presence_penalty": 2, "frequency_penalty": 0.5},
    {"adjusts": 1, "repetition_penalty": 1.3, **USUAL_SAMPLING},
]


class Sample(NamedTuple):
    """One call of an operation, as NumPy arrays."""

    args: tuple[Any, ...]
    options: dict[str, Any]
    rows: slice  # where the results are defined
    in_place: int | None = None  # the argument that is updated, and returned last

    def defined(self, result: Any) -> list[Any]:
        """The parts of a result that the contract defines: its real rows, and all of a pool.

        FP8 codes come as their values. Each index is a row of its own, in digits that are not 0,
        so that any other index is far from it.
        """
        parts = []
        leaves = jax.tree.leaves(result)
        for leaf in leaves:
            if leaf.ndim == 1 and jnp.issubdtype(leaf.dtype, jnp.integer):
                parts.append(1 + leaf[:, None] // _DIGITS % _BASE)
                continue
            values = fp8.widen(leaf) if leaf.dtype == np.uint8 else leaf
            values = values[:, None] if values.ndim == 1 else values  # the scales of `Fp8Rows`
            is_pool = self.in_place is not None and leaf is leaves[-1]
            parts.append(values if is_pool else values[self.rows])
        return parts


def _normal(site: Site, seed: int, *shape: int, live: int | None = None) -> np.ndarray:
    """Normal values in the site's type, and NaN from row `live` on."""
    # A pool of a prime size, repeated, is far quicker than gigabytes of fresh numbers.
    pool = np.random.default_rng(seed).standard_normal(min(math.prod(shape), 1_000_003), np.float32)
    x = np.resize(pool.astype(jnp.dtype(site.dtype)), shape)
    if live is not None:
        x[live:] = np.nan
    return x


def _weights(site: Site, seed: int, *shape: int) -> np.ndarray:
    return _normal(site._replace(dtype=site.weight_dtype or site.dtype), seed, *shape)


def _fp8_codes(x: np.ndarray) -> Any:
    return x.astype(jnp.float8_e4m3fn).view(np.uint8)


def _scaled_weight(site: Site, *outputs: int) -> ScaledWeight:
    """Its elements are about 1 in size, and it has every code but FP8's NaN."""
    assert site.weights
    rng = np.random.default_rng(1)
    count = 100_003  # a prime, repeated as in `_normal`
    codes = rng.integers(2**16, size=count)
    scales = rng.uniform(0.02, 0.2, count)  # whose last bits serve as int4's zero points
    if site.weights.kind == "fp8":
        codes[codes % 128 == 127] = 0
        scales /= 10
    elif site.weights.kind == "nvfp4":
        scales = _fp8_codes(scales * 2000)
    pools = {"codes": codes, "scales": scales, "gains": rng.uniform(1e-3, 2e-3, count)}
    types = part_types(site.weights, (*outputs, site.width))
    parts = {name: np.resize(pools[name].astype(t.dtype), t.shape) for name, t in types.items()}
    return ScaledWeight(site.weights, **parts)


def _product_input(site: Site, rows: int, live: int) -> np.ndarray | Fp8Rows:
    """Where a kernel may round rows to FP8, they are such that it loses nothing.

    Otherwise that rounding, of about 3%, would hide a kernel's faults.
    """
    # The product of two sums over a wide row would overflow float16.
    size = 2.0 ** -(site.width.bit_length() // 2) if site.gated else 1
    if not (site.weights and site.weights.fp8_inputs):
        x = _normal(site, 0, rows, site.width, live=live)
        return x * np.array(size, x.dtype) if site.gated else x
    x = np.clip(100 * _normal(site._replace(dtype="float32"), 0, rows, site.width), -400, 400)
    x[np.arange(rows), np.arange(rows) % site.width] = fp8.LARGEST
    scales = size * 2.0 ** -(5 + np.arange(rows, dtype=np.float32) % 5)
    scales[live:] = np.nan
    rounded = x.astype(jnp.float8_e4m3fn).astype(np.float32)
    values = (rounded * scales[:, None]).astype(jnp.dtype(site.dtype))
    return Fp8Rows(values, _fp8_codes(x), scales) if site.fp8_input else values


def _attention_options(site: Site) -> dict[str, Any]:
    return {"scale": site.scale or site.width**-0.5}


def _ints(values: Any) -> Any:
    return np.asarray(values, np.int32)


def _terms(site: Site, rows: int, live: int, runs: int) -> Terms:
    dtype = jnp.dtype(site.dtype)
    if site.has_shares:
        shares = np.random.default_rng(0).uniform(0, 1, (rows, site.terms)).astype(np.float32)
        shares[live:] = np.nan
        terms = Terms(dtype, _normal(site, 0, rows, site.terms, site.width, live=live), shares)
        if not site.shared_expert:
            return terms
        shared = _normal(site, 4, rows, site.width, live=live)
        return replace(terms, shared=shared, shared_share=1 - shares[:, :1])
    own = site._replace(dtype="float32") if runs > 1 else site
    return Terms(dtype, _normal(own, 0, rows, runs, site.width, live=live))


def rowwise(site: Site, rows: int, live: int, runs: int = 3) -> Sample:
    """A call of a norm or an activation."""
    shape: tuple[int, ...] = (rows, site.width)
    if site.op in ("gated_silu", "gated_gelu"):
        shape = (rows, 2, site.width)
    elif site.heads > 1:
        shape = (rows, site.heads, site.width)
    x: Any = _normal(site, 0, *shape, live=live)
    if site.terms:
        x = _terms(site, rows, live, runs)
    if site.is_normed:
        gain = np.array([0.37], np.float32) if site.has_gain else None
        x = Normed(x, _weights(site, 5, site.width), gain)
    fp8_use = {"fp8_use": site.fp8_result} if site.fp8_result else {}
    added = _normal(site, 1, *shape, live=live) if site.residual else None
    weight = _weights(site, 2, site.width)
    bias = _weights(site, 3, site.width)
    calls: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
        "gelu": ((x, bias), {"form": site.form}),
        "gated_silu": ((x,), fp8_use),
        "gated_gelu": ((x,), fp8_use),
        "rms_norm": ((x, added, weight), {"eps": site.eps, **fp8_use}),
        "layer_norm": ((x, added, weight, bias), {"eps": site.eps}),
    }
    args, options = calls[site.op]
    return Sample((*args, _ints([live])), options, slice(live))


def router_norm(site: Site, rows: int, live: int, runs: int = 3) -> Sample:
    """A call of `router_norm`, whose logits are about 1 in size."""
    norm = rowwise(site._replace(op="rms_norm"), rows, live, runs=runs)
    routers = _normal(site, 4, site.outputs + 1, site.width)
    routers *= np.array(site.width**-0.5, routers.dtype)
    shared_gate = routers[-1:] if site.shared_expert else None
    *inputs, live_rows = norm.args
    return norm._replace(args=(*inputs, routers[:-1], shared_gate, live_rows))


def rotary(site: Site, tokens: int, live: int) -> Sample:
    """A call of `rotary_kv_write`."""
    half = site.rotary_half or site.width // 2
    rng = np.random.default_rng(0)
    qkv = _normal(site, 0, tokens, site.heads, site.group + site.kv_members, site.width, live=live)
    angles = rng.uniform(0, 7, (tokens, half)).astype(np.float32)
    pages = _normal(site, 1, cdiv(tokens, PAGE) + 2, 2, site.heads, PAGE, site.width)
    slots = _ints(rng.permutation(len(pages) * PAGE)[:tokens])
    slots[live:] = -1
    weights = _weights(site, 2, 2, site.width) if site.qk_norm else None
    kv_scales = None
    if site.fp8_kv:
        pages = _fp8_codes(pages)
        kv_scales = _KV_SCALES
    inputs = qkv, np.cos(angles), np.sin(angles)
    options = {"eps": site.eps, "kv_members": site.kv_members, "norm_values": site.norm_values}
    if site.kv_members == 0:
        q_norm = None if weights is None else weights[:1]
        return Sample((*inputs, None, slots, q_norm, None), options, slice(live))
    return Sample((*inputs, pages, slots, weights, kv_scales), options, slice(live), in_place=3)


def packed(site: Site, lengths: Sequence[int], rows: int) -> Sample:
    """A call of `vit_attention`: segments of these lengths, padded to `rows`."""
    ends = np.cumsum(lengths)
    live = int(ends[-1])

    def by_row(bounds: np.ndarray) -> Any:
        return _ints(np.pad(np.repeat(bounds, lengths), (0, rows - live), constant_values=live))

    segments = Segments(by_row(ends - lengths), by_row(ends))
    qkv = _normal(site, 0, rows, 3, site.heads, site.width, live=live)
    return Sample((qkv, segments), _attention_options(site), slice(live))


def _images_ahead(counts: Sequence[int], tokens: int) -> Any:
    """`PagedBatch.ahead` for requests of so many tokens.

    Each has text, a long image, a short one that touches it, more text, and an image at its end.
    """
    ahead = np.zeros(tokens, np.int32)
    for first, count in zip(np.cumsum([0, *counts]), counts, strict=False):
        for eighths in (1, 5), (5, 6), (7, 8):
            start, end = (first + count * eighth // 8 for eighth in eighths)
            ahead[start:end] = np.arange(end - start)[::-1]
    return ahead


def paged(
    site: Site,
    decodes: Sequence[int],
    chunks: Sequence[tuple[int, int]],
    requests: int,
    tokens: int,
    into: bool = False,
) -> Sample:
    """A call of a paged attention: decodes by KV length, then chunks as (tokens, KV length).

    With `into`, decodes are written among other results, as in a mixed step.
    """
    # A decode's drafts lie in its last page.
    decodes = [length + max(0, site.drafts - (length - 1) % PAGE) for length in decodes]
    work = [(1, length) for length in decodes] + list(chunks)
    work += [(0, 0)] * (requests - len(work))
    counts = [count for count, _ in work]
    lengths = [length for _, length in work]
    page_counts = [cdiv(length, PAGE) for length in lengths]
    pages = _normal(site, 0, sum(page_counts) + 1, 2, site.heads, PAGE, site.width)
    *free, unowned = np.random.default_rng(0).permutation(len(pages))
    pages[unowned] = np.nan
    table = np.full((requests, max(page_counts) + 1), unowned)
    for row, count, length in zip(table, page_counts, lengths, strict=True):
        row[:count] = [free.pop() for _ in range(count)]
        if length % PAGE:
            pages[row[count - 1], :, :, length % PAGE :] = np.nan

    starts = np.cumsum([0, *counts])
    ahead = _images_ahead(counts, tokens) if site.looks_ahead else None
    batch = PagedBatch(_ints(starts), _ints(lengths), _ints(table), _ints([len(decodes)]), ahead)
    live = int(starts[-1])
    q = _normal(site, 1, tokens, site.heads, site.group, site.width, live=live)
    options = _attention_options(site)
    # Scores stay about 1 in size. At Gemma's scale of 1, a single key would take all the weight.
    q *= np.array(site.width**-0.5 / options["scale"], q.dtype)
    if site.window:
        options["window"] = site.window
    if site.drafts:
        options["drafts"] = site.drafts
    kv: Any = pages
    if site.fp8_kv:
        kv = Fp8Pages(_fp8_codes(pages), _KV_SCALES)
    if into:
        args = q, kv, batch, _normal(site, 2, *q.shape)
        return Sample(args, options, slice(tokens), in_place=3)
    if site.op == "decode_attention":
        return Sample((q[:requests], kv, batch), options, slice(len(decodes)))
    return Sample((q, kv, batch), options, slice(len(decodes), live))


def scaled(site: Site, rows: int, live: int) -> Sample:
    """A call of `scaled_product`."""
    args = _product_input(site, rows, live), _scaled_weight(site, site.outputs), _ints([live])
    return Sample(args, {"dtype": site.result_dtype or None}, slice(live))


def routed(site: Site, rows: int, live: int, in_use: int = 0) -> Sample:
    """A call of `grouped_product`. Pairs go to `in_use` experts, or all. Plain others are NaN."""
    rng = np.random.default_rng(0)
    pairs = rows * site.group
    real = live * site.group
    experts = rng.choice(rng.permutation(site.heads)[: in_use or None], pairs)
    experts[real:] = site.heads
    counts = np.bincount(experts, minlength=site.heads + 1)[:-1]
    weights: np.ndarray | ScaledWeight
    outputs = (2, site.outputs // 2) if site.gated else (site.outputs,)
    if site.weights:
        weights = _scaled_weight(site, site.heads, *outputs)
    else:
        weights = _normal(site, 1, site.heads, *outputs, site.width)
        weights[counts == 0] = np.nan
    routes = Routes(_ints(np.argsort(experts)), _ints(np.cumsum(counts)))
    args = _product_input(site, rows, live), weights, routes
    return Sample(args, {"gated": site.gated, "gelu_gate": site.gelu_gate}, slice(real))


def routing(site: Site, rows: int, live: int) -> Sample:
    """A call of `route`. Its logits are multiples of a quarter, so that many are tied."""
    logits = np.round(8 * _normal(site, 0, rows, site.width, live=live)) / 4
    options = {"chosen": site.group, "normalised": site.normalised}
    gains = np.linspace(0.5, 2, site.width, dtype=np.float32) if site.has_gain else None
    return Sample((logits, _ints([live]), gains), options, slice(live))


def recurrent(
    site: Site, decodes: int, chunks: Sequence[int], requests: int, tokens: int
) -> Sample:
    """A call of the delta rule: decodes, then prefills of these lengths, every other one fresh."""
    rng = np.random.default_rng(0)
    counts = [1] * decodes + list(chunks)
    starts = np.cumsum([0, *counts] + [0] * (requests - len(counts)))
    live = int(starts[-1])
    heads = (site.heads, site.group)
    qkv = _normal(
        site, 0, tokens, site.heads, 2 * site.width + site.group * site.outputs, live=live
    )
    qkv[:, :, : 2 * site.width] += 1  # real keys are far from orthogonal
    # Heads range from forgetting within a few tokens to remembering for thousands.
    rates = np.geomspace(1e-3, 1, math.prod(heads)).reshape(heads)
    g = -rng.exponential(1, (tokens, *heads)) * rates
    gates = np.stack([g, rng.uniform(0, 1, g.shape)], axis=-1).astype(np.float32)
    gates[live:] = np.nan

    state = _normal(
        site._replace(dtype="float32"), 1, requests + 1, *heads, site.width, site.outputs
    )
    slots = rng.permutation(requests + 1)[:requests]
    fresh = np.zeros(requests, bool)
    slots[len(counts) :] = slots[0]  # padding names a slot that is in use
    fresh[decodes : len(counts) : 2] = True
    batch = StateBatch(_ints(starts), _ints(slots), _ints(fresh), _ints([decodes]))
    if site.op == "delta_decode":
        args = qkv[:requests], gates[:requests], state, batch
        return Sample(args, {}, slice(decodes), in_place=2)
    state[slots[fresh]] = np.nan
    return Sample((qkv, gates, state, batch), {}, slice(decodes, live), in_place=2)


def adapted(site: Site, rows: int) -> Sample:
    """A call of `add_low_rank`, for the second matrix of a pool.

    The first rows take every slot and none in turn, as decodes do. Later ones come in runs.
    """
    count = site.heads
    places = np.arange(rows)
    slots = np.where(places < 32, places, places // 100) % (count + 1) - 1
    down = _normal(site, 1, 2 * count, site.group, site.width)
    up = _normal(site, 2, 2 * count, site.outputs, site.group)
    # So that the change is about as large as what it is added to.
    down *= np.array(site.width**-0.5, down.dtype)
    up *= np.array(site.group**-0.5, up.dtype)
    x = _normal(site, 0, rows, site.width)
    x[slots < 0] = np.nan
    y = _normal(site, 3, rows, site.outputs)
    args = y, Factors(down, up, _ints([count])), x, _ints(slots)
    return Sample(args, {"count": count}, slice(rows), in_place=0)


def convolved(site: Site, decodes: int, requests: int) -> Sample:
    """A call of `delta_conv`."""
    x = _normal(site, 0, requests, site.heads, site.width, live=decodes)
    raw_gates = _normal(site, 1, requests, site.heads, 2, site.group, live=decodes)
    pool = _normal(site, 2, requests + 1, site.outputs - 1, site.heads, site.width)
    taps: Any = _normal(site, 3, site.heads, site.outputs, site.width)
    rates: Any = _normal(site._replace(dtype="float32"), 4, site.heads, 2, site.group)
    slots = np.random.default_rng(0).permutation(requests + 1)[:requests]
    slots[decodes:] = slots[0]  # padding names a slot that is in use
    starts = np.minimum(np.arange(requests + 1), decodes)
    batch = StateBatch(_ints(starts), _ints(slots), _ints([0] * requests), _ints([decodes]))
    args = x, raw_gates, pool, ConvWeights(taps, rates), batch
    return Sample(args, {}, slice(decodes), in_place=2)


def drafted(site: Site, counts: Sequence[int], requests: int, tokens: int) -> Sample:
    """A call of `delta_verify`, for decodes of so many tokens. They keep none, some or all."""
    qkv, gates, state, batch = recurrent(site, 0, counts, requests, tokens).args
    batch = batch._replace(fresh=0 * batch.fresh, num_decodes=_ints([len(counts)]))
    state = _normal(site._replace(dtype="float32"), 1, *state.shape)
    kept = np.arange(requests) % (np.diff(batch.query_starts) + 1)
    return Sample((qkv, gates, state, batch, _ints(kept)), {}, slice(sum(counts)), in_place=2)


def sampling(site: Site, rows: int, live: int, varied: bool) -> Sample:
    """A call of the sampler. If `varied`, its rows use every option, and every other one bans."""
    rng = np.random.default_rng(0)
    vocab = site.width
    logits = 3 * _normal(site, 0, rows, vocab, live=live)
    kinds = [USUAL_SAMPLING, *_OTHER_SAMPLING] if varied else [USUAL_SAMPLING]
    table = np.zeros(rows, SAMPLING)
    table["slot"] = NO_SLOT
    for row, slot in enumerate(rng.permutation(live)):
        seed_low, seed_high = rng.integers(2**32, size=2)
        values = {"slot": slot, "position": row, "seed_low": seed_low, "seed_high": seed_high}
        values |= {"top_p": 1, "repetition_penalty": 1, **kinds[row % len(kinds)]}
        for name, value in values.items():
            table[name][row] = value

    biases = np.full((live, 2, MAX_BIASES), -1, np.int32)
    biases[:, 0, :9] = rng.permutation(vocab)[:9]
    biases[:, 1, :9] = rng.uniform(0, 16, (live, 9)).astype(np.float32).view(np.int32)
    history = History(rng.integers(6, size=(live, vocab), dtype=np.uint16), biases)
    banned = np.zeros((rows, cdiv(vocab, 32)), np.uint32)
    if varied:
        banned[::2] = rng.integers(2**32, size=banned[::2].shape)
    args = logits, table.view(np.int32).reshape(rows, -1), history, banned
    return Sample(args, {}, slice(live))
