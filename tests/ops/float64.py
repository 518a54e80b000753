"""Every operation written out plainly in NumPy float64, sharing no code with the product."""

import math

import numpy as np


def _softmax_times(scores, v):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def vit_attention(qkv, segments, scale):
    out = np.zeros_like(qkv[:, 0])
    for start, end in set(zip(segments.starts, segments.ends, strict=True)):
        for head in range(qkv.shape[2] if end > start else 0):
            q, k, v = (qkv[start:end, i, head] for i in range(3))
            out[start:end, head] = _softmax_times(q @ k.T * scale, v)
    return out


def paged_attention(q, pages, batch, scale, window=0):
    out = np.zeros_like(q)
    for request, length in enumerate(batch.kv_lengths):
        start, end = batch.query_starts[request : request + 2]
        for token in range(start, min(end, len(q))):
            own = length - (end - token)
            last = own if batch.ahead is None else own + batch.ahead[token]
            seen = np.arange(max(own - window + 1, 0) if window else 0, last + 1)
            page = batch.page_table[request, seen // 64]
            for head in range(q.shape[1]):
                k, v = (pages[page, i, head, seen % 64] for i in range(2))
                out[token, head] = _softmax_times(q[token, head] @ k.T * scale, v)
    return out


prefill_attention = paged_attention


def decode_attention(q, pages, batch, into=None, *, scale, window=0, drafts=0):
    if drafts:  # each token's queries are a decode of their own, over fewer keys
        shorter = [batch._replace(kv_lengths=batch.kv_lengths - n) for n in range(drafts, -1, -1)]
        parts = zip(np.split(q, 1 + drafts, axis=2), shorter, strict=True)
        results = [paged_attention(x, pages, own, scale, window) for x, own in parts]
        return np.concatenate(results, axis=2)
    out = paged_attention(q, pages, batch, scale, window)
    if into is not None:
        out[batch.num_decodes[0] :] = into[batch.num_decodes[0] :]
    return out


def gelu(x, bias, live, form):
    x = x + bias
    if form == "erf":
        return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))
    if form == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / (1 + np.exp(-1.702 * x))


def gated_silu(x, live):
    return x[:, 0] / (1 + np.exp(-x[:, 0])) * x[:, 1]


def gated_gelu(x, live):
    return gelu(x[:, 0], 0, live, "tanh") * x[:, 1]


def rms_norm(x, residual, weight, live, eps):
    if hasattr(x, "branch"):
        gain = 1 if x.gain is None else x.gain
        x = (rms_norm(x.branch, None, x.weight, live, eps)[0] + residual) * gain
    elif residual is not None:
        x = x + residual
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight, x


def layer_norm(x, residual, weight, bias, live, eps):
    x = x if residual is None else x + residual
    spread = np.sqrt(x.var(-1, keepdims=True) + eps)
    return (x - x.mean(-1, keepdims=True)) / spread * weight + bias, x


def rotary_kv_write(
    qkv, cos, sin, pages, slots, qk_norm, kv_scales, eps, kv_members=2, norm_values=False
):
    group = qkv.shape[2] - kv_members
    q, k, v = qkv[:, :, :group].copy(), qkv[:, :, group : group + 1].copy(), qkv[:, :, -1]
    if norm_values:
        v = rms_norm(v, None, 1, None, eps)[0]
    half = cos.shape[1]
    for i, x in enumerate((q, k) if kv_members else (q,)):
        if qk_norm is not None:
            x[:] = rms_norm(x, None, qk_norm[i], None, eps)[0]
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * (cos + 1j * sin)[:, None, None]
        x[..., :half], x[..., half : 2 * half] = turned.real, turned.imag
    if not kv_members:
        return q, None
    if kv_scales is not None:  # the caller rounds
        k, v = k / kv_scales[0], v / kv_scales[1]
    pages = pages.copy()
    for token, slot in enumerate(slots):
        if slot >= 0:
            pages[slot // 64, :, :, slot % 64] = k[token, :, 0], v[token]
    return q, pages


def product(x, weight):
    return x @ weight.T


def fp8(codes):
    """float8_e4m3fn: a sign, four bits of exponent with a bias of 7, and three of mantissa."""
    codes = np.asarray(codes, np.int64)
    exponent, mantissa = codes >> 3 & 15, codes & 7
    size = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    return np.where(codes & 127 == 127, np.nan, np.where(codes >> 7, -size, size))


def fp4(codes):
    """float4_e2m1fn: a sign, two bits of exponent with a bias of 1, and one of mantissa."""
    exponent, mantissa = codes >> 1 & 3, codes & 1
    size = np.where(exponent, (2 + mantissa) * 2.0 ** (exponent - 2), mantissa / 2)
    return np.where(codes >> 3, -size, size)


def dequantised(weight):
    """A `ScaledWeight`, by the table at the top of ops/scaled.py."""
    kind, group, shared_by, *_ = weight.format
    inputs = np.arange(weight.shape[-1])
    codes = np.asarray(weight.codes, np.int64)
    if kind != "fp8":
        codes = codes[..., inputs // 32 * 8 + inputs % 8] >> inputs % 32 // 8 * 4 & 15

    def by_input(part):
        by_group = np.moveaxis(np.asarray(part, np.float64), 0, -1)
        return by_group[..., inputs // (group or len(inputs))]

    if kind == "fp8":
        return fp8(codes) * by_input(weight.scales).repeat(shared_by, axis=-2)
    if kind == "int4":
        bits = np.asarray(weight.scales).view(np.uint32)
        return (codes - by_input(bits % 16)) * by_input((bits - bits % 16).view(np.float32))
    return fp4(codes) * fp8(by_input(weight.scales)) * np.asarray(weight.gains)[..., None]


def scaled_product(x, weight, live, dtype):
    return product(x, weight)


def router_norm(x, residual, weight, router, shared_gate, live, eps):
    normed, summed = rms_norm(x, residual, weight, live, eps)
    share = None if shared_gate is None else 1 / (1 + np.exp(-normed @ shared_gate.T))
    return normed, summed, (normed @ router.T, share)


def route(logits, live, gains, chosen, normalised):
    scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    best = np.argsort(-logits, kind="stable")[:, :chosen]
    shares = np.take_along_axis(scores, best, 1)
    if normalised:
        shares = shares / shares.sum(1, keepdims=True)
    if gains is not None:
        shares = shares * gains[best]
    best[live[0] :] = logits.shape[1]
    ends = np.cumsum(np.bincount(best.ravel(), minlength=logits.shape[1] + 1)[:-1])
    order = np.argsort(best.ravel(), kind="stable")
    return shares, (order, ends)


def grouped_product(x, weights, routes, gated=False, gelu_gate=False):
    if gated:
        halves = [grouped_product(x, weights[:, half], routes) for half in (0, 1)]
        return (gated_gelu if gelu_gate else gated_silu)(np.stack(halves, axis=1), None)
    out = np.zeros((len(routes.order), weights.shape[1]))
    for matrix, pairs in zip(weights, np.split(routes.order, routes.ends), strict=False):
        out[pairs] = x[pairs * len(x) // len(out)] @ matrix.T
    return out


def add_low_rank(y, factors, x, slots, count):
    out = y.copy()
    for row in np.flatnonzero(slots >= 0):
        entry = factors.first[0] + slots[row]
        out[row] += factors.up[entry] @ (factors.down[entry] @ x[row])
    return out


def delta_conv(x, raw_gates, pool, weights, batch):
    qkv, pool = np.zeros_like(x), pool.copy()
    for request, slot in enumerate(batch.slots[: batch.num_decodes[0]]):
        window = np.concatenate([pool[slot], x[request, None]])
        total = np.einsum("thc,htc->hc", window, weights.taps)
        qkv[request] = total / (1 + np.exp(-total))
        pool[slot] = window[1:]
    g = -np.exp(weights.rates[:, 0]) * np.log1p(np.exp(raw_gates[:, :, 0] + weights.rates[:, 1]))
    return qkv, np.stack([g, 1 / (1 + np.exp(-raw_gates[:, :, 1]))], axis=-1), pool


def _delta_rule(qkv, gates, state, batch, requests):
    """Token by token."""
    state, (*_, group, key_dim, value_dim) = state.copy(), state.shape
    out = np.zeros((*gates.shape[:3], value_dim))
    for request in requests:
        for token in range(*batch.query_starts[request : request + 2]):
            own = state[batch.slots[request]]
            if batch.fresh[request] and token == batch.query_starts[request]:
                own[:] = 0
            for head, member in np.ndindex(own.shape[:2]):
                q, k, v = np.split(qkv[token, head], [key_dim, 2 * key_dim])
                q, k, v = q / np.sqrt(q @ q + 1e-6), k / np.sqrt(k @ k + 1e-6), v.reshape(group, -1)
                (g, beta), matrix = gates[token, head, member], own[head, member]
                matrix *= np.exp(g)
                matrix += np.outer(k, beta * (v[member] - k @ matrix))
                out[token, head, member] = q @ matrix / np.sqrt(key_dim)
    return out, state


def delta_decode(qkv, gates, state, batch):
    return _delta_rule(qkv, gates, state, batch, range(batch.num_decodes[0]))


def delta_prefill(qkv, gates, state, batch):
    return _delta_rule(qkv, gates, state, batch, range(batch.num_decodes[0], len(batch.slots)))


def delta_verify(qkv, gates, state, batch, kept):
    out, _ = _delta_rule(qkv, gates, state, batch, range(batch.num_decodes[0]))
    for request in range(batch.num_decodes[0]):
        starts = batch.query_starts.copy()
        starts[request + 1] = starts[request] + kept[request]
        _, state = _delta_rule(qkv, gates, state, batch._replace(query_starts=starts), [request])
    return out, state
