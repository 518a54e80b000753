"""One row's sampling options, and the penalties, biases and bans that they ask for."""

import triton
import triton.language as tl

from jaxmm.ops import sampling_rows

COLUMNS = tl.constexpr(len(sampling_rows.COLUMNS))
SLOT = tl.constexpr(sampling_rows.COLUMNS["slot"])
POSITION = tl.constexpr(sampling_rows.COLUMNS["position"])
TEMPERATURE = tl.constexpr(sampling_rows.COLUMNS["temperature"])
TOP_P = tl.constexpr(sampling_rows.COLUMNS["top_p"])
TOP_K = tl.constexpr(sampling_rows.COLUMNS["top_k"])
MIN_P = tl.constexpr(sampling_rows.COLUMNS["min_p"])
PRESENCE_PENALTY = tl.constexpr(sampling_rows.COLUMNS["presence_penalty"])
FREQUENCY_PENALTY = tl.constexpr(sampling_rows.COLUMNS["frequency_penalty"])
REPETITION_PENALTY = tl.constexpr(sampling_rows.COLUMNS["repetition_penalty"])
TOP_LOGPROBS = tl.constexpr(sampling_rows.COLUMNS["top_logprobs"])
SEED_LOW = tl.constexpr(sampling_rows.COLUMNS["seed_low"])
SEED_HIGH = tl.constexpr(sampling_rows.COLUMNS["seed_high"])
ADJUSTS = tl.constexpr(sampling_rows.COLUMNS["adjusts"])


@triton.jit
def load_float(ptr: tl.tensor) -> tl.tensor:
    """A float32 from an array of int32."""
    return tl.load(ptr).to(tl.float32, bitcast=True)


@triton.jit
def bans_any(banned_ptr: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    WORDS: tl.constexpr = (VOCAB + 31) // 32
    seen = tl.zeros([LANES], tl.uint32)
    for at in range(0, WORDS, LANES):
        words = at + tl.arange(0, LANES)
        seen |= tl.load(banned_ptr + words, words < WORDS, other=0)
    return tl.max(seen, 0) != 0


@triton.jit
def write_adjusted(
    adjusted_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    options_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    banned_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    BIASES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Writes every token as if it had no bias, and then the biased ones again."""
    for at in range(0, VOCAB, LANES):
        tokens = at + tl.arange(0, LANES)
        real = tokens < VOCAB
        logits = tl.load(logits_ptr + tokens, real)
        scores = _adjusted(logits, tokens, real, options_ptr, counts_ptr, banned_ptr)
        tl.store(adjusted_ptr + tokens, scores, real)
    tl.debug_barrier()

    # A row that does not own its slot may name one that does not exist.
    places = tl.arange(0, BIASES)
    biased = tl.load(biases_ptr + places, _owns_slot(options_ptr, places), other=-1)
    in_use = biased >= 0
    biases = tl.load(biases_ptr + BIASES + places, in_use, other=0).to(tl.float32, bitcast=True)
    with_bias = tl.load(logits_ptr + biased, in_use) + biases
    rescored = _adjusted(with_bias, biased, in_use, options_ptr, counts_ptr, banned_ptr)
    tl.store(adjusted_ptr + biased, rescored, in_use)
    tl.debug_barrier()


@triton.jit
def _owns_slot(options_ptr: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """For each token, whether the slot's history is this row's. A scalar breaks the interpreter."""
    return tl.zeros_like(tokens) != tl.load(options_ptr + ADJUSTS)


@triton.jit
def _adjusted(
    logits: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    options_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    banned_ptr: tl.tensor,
) -> tl.tensor:
    has_count = real & _owns_slot(options_ptr, tokens)
    counts = tl.load(counts_ptr + tokens, has_count, other=0).to(tl.int32)
    factor = tl.where(counts > 0, load_float(options_ptr + REPETITION_PENALTY), 1.0)
    written = counts // 2
    logits = tl.where(logits > 0, logits / factor, logits * factor)
    logits -= written * load_float(options_ptr + FREQUENCY_PENALTY)
    logits -= tl.where(written > 0, load_float(options_ptr + PRESENCE_PENALTY), 0.0)
    words = tl.load(banned_ptr + tokens // 32, real, other=0)
    is_banned = words >> (tokens & 31).to(tl.uint32) & 1
    return tl.where(is_banned != 0, -float("inf"), logits)
