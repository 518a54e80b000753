"""What the cost model counts for attention with a window, against a count of the mask itself."""

import numpy as np
import pytest

from jaxmm.memory.cards import CARDS
from jaxmm.ops import backends
from jaxmm.ops.kernel import Load, Site
from jaxmm.ops.work import least_work, stored_bytes

HEADS, GROUP, WIDTH = 16, 2, 256
KV_BYTES = 2 * HEADS * WIDTH * 2  # of a token


@pytest.mark.parametrize("window", [0, 1, 100])
@pytest.mark.parametrize(("tokens", "length"), [(1, 99), (1, 5000), (70, 130), (300, 900)])
def test_attention_counts_the_keys_that_its_mask_shows(window, tokens, length):
    back = np.arange(length - tokens, length)[:, None] - np.arange(length)
    mask = (back >= 0) & (back < (window or length))
    op = "decode_attention" if tokens == 1 else "prefill_attention"
    site = Site(op, "bfloat16", WIDTH, HEADS, GROUP, window=window)
    load = Load((length,)) if tokens == 1 else Load(chunks=((tokens, length),))
    kv_bytes = mask.any(axis=0).sum() * KV_BYTES
    work = least_work(site, tokens, load)
    assert stored_bytes(site, tokens, load) == kv_bytes
    assert work.bytes == kv_bytes + 2 * tokens * HEADS * GROUP * WIDTH * 2
    assert work.flops == 4 * mask.sum() * HEADS * GROUP * WIDTH


@pytest.mark.parametrize(("backend", "keys"), [("triton", 63 % 32), ("pallas", 63)])
def test_a_decode_is_charged_for_the_tile_in_which_its_window_starts(backend, keys):
    pytest.importorskip("triton")
    chip, load = CARDS["h100"].chip, Load((32_000 + 63,))
    site = Site("decode_attention", "bfloat16", WIDTH, HEADS, GROUP)
    tiles = backends.choices(backend, site, chip)[0].tiles
    extra_bytes = backends.kernels_of(backend)[site.op].extra_bytes
    whole, windowed = (
        extra_bytes(site._replace(window=n), tiles, chip, 1, load) for n in (0, 1024)
    )
    assert windowed - whole == keys * KV_BYTES
