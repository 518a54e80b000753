"""What is particular to the Triton kernels, interpreted. `tests/ops` checks the contracts."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxmm.common.units import PAGE
from jaxmm.memory.cards import CARDS
from jaxmm.ops import backends, samples
from jaxmm.ops.kernel import Site, Tiles, WeightFormat
from jaxmm.ops.layout import PagedBatch
from jaxmm.options.speculation import MOST_DRAFTS
from tests.ops import float64
from tests.ops.test_backends import TOLERANCE

pytest.importorskip("triton")

from jaxmm.pallas.triton import decode, prefill

# The product has no kernel, and tests/ops/test_sampler.py has the sampler's.
OPERATIONS = [op for op in backends.REFERENCES if op not in ("product", "sample")]

H100 = CARDS["h100"].chip


def site_of(op, *sizes, **options):
    weights = WeightFormat("int4", 32) if op == "scaled_product" else None
    return Site(op, *sizes, weights=weights, **options)


def sample_for(site):
    if site.op == "scaled_product":
        return samples.scaled(site, 37, 19)
    if site.op == "vit_attention":
        return samples.packed(site, [64, 9, 50] if site.span else [3, 290], rows=301)
    if site.op.endswith("attention"):
        return samples.paged(site, [300, 5], [(45, 175), (2, 2)], requests=5, tokens=50)
    if site.op == "rotary_kv_write":
        return samples.rotary(site._replace(rotary_half=site.width // 4, qk_norm=True), 5, 3)
    if site.op == "grouped_product":
        return samples.routed(site, 37, 19)
    if site.op == "route":
        return samples.routing(site, 37, 19)
    if site.op == "router_norm":
        return samples.router_norm(site, 8, 5)
    if site.op == "add_low_rank":
        return samples.adapted(site, 259)
    if site.op == "delta_conv":
        return samples.convolved(site, 3, requests=5)
    if site.op == "delta_verify":
        return samples.drafted(site, (3, 1, 4), 5, 12)
    if site.op.startswith("delta"):
        return samples.recurrent(site, 2, (70, 5) if site.op == "delta_prefill" else (), 5, 96)
    return samples.rowwise(site, 37, 19)


def run(site, sample, choice=None, chip=H100):
    choice = choice or backends.choices("triton", site, chip)[0]
    return backends.bind(site.op, choice, chip, interpret=True)(*sample.args, **sample.options)


def check(site, sample, choice=None, chip=H100):
    exact = jax.tree.map(lambda x: x if x.dtype == np.int32 else x.astype(np.float64), sample.args)
    expected = sample.defined(getattr(float64, site.op)(*exact, **sample.options))
    for got, wanted in zip(sample.defined(run(site, sample, choice, chip)), expected, strict=True):
        error = np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
        assert error.max() < TOLERANCE[site.dtype], choice


def batch_of(decodes, chunks=()):
    counts, lengths = zip(*[(1, length) for length in decodes], *chunks, strict=True)
    arrays = np.cumsum([0, *counts]), lengths, [[0]] * len(counts), [len(decodes)]
    return PagedBatch(*(jax.numpy.asarray(x, np.int32) for x in arrays))


@pytest.mark.parametrize(
    "site",
    [
        Site("vit_attention", "bfloat16", 80),
        Site("vit_attention", "bfloat16", 80, span=64),
        Site("prefill_attention", "bfloat16", 96, 1, 3),
        Site("prefill_attention", "float32", 16, 1, 2),
        Site("decode_attention", "bfloat16", 96, 2, 20),
        Site("rotary_kv_write", "bfloat16", 96, 3, 5),
        Site("rms_norm", "bfloat16", 80, 3),
        Site("layer_norm", "bfloat16", 1152),
        Site("gelu", "bfloat16", 1100),
        Site("gated_silu", "bfloat16", 1100),
        Site("grouped_product", "bfloat16", 160, 4, 2, outputs=144),
        Site("grouped_product", "bfloat16", 160, 4, 2, outputs=144, gated=True),
        Site("router_norm", "bfloat16", 1152, outputs=7, shared_expert=True),
        Site("route", "float32", 12, group=4),
        Site("add_low_rank", "bfloat16", 160, 2, 32, outputs=144),
        Site("delta_conv", "bfloat16", 640, 2, 3, outputs=4),
        Site("delta_prefill", "bfloat16", 128, 1, 2, outputs=128),
        Site("delta_decode", "bfloat16", 128, 1, 2, outputs=128),
        Site("delta_verify", "bfloat16", 128, 1, 2, outputs=128),
    ],
    ids=lambda site: f"{site.op}-{site.width}-{site.span}",
)
@pytest.mark.slow
def test_every_candidate_tiling_is_correct(site):
    chips = H100, CARDS["a100-80gb"].chip
    choices = {choice for chip in chips for choice in backends.choices("triton", site, chip)}
    assert choices
    for choice in choices:
        check(site, sample_for(site), choice)


def test_the_narrow_tiling_for_many_drafts_is_correct():
    site = Site("decode_attention", "bfloat16", 256, 1, 16 * 8, drafts=7)
    [choice] = backends.choices("triton", site, CARDS["l4"].chip)
    assert choice.tiles.columns == 16
    check(site, sample_for(site), choice)


@pytest.mark.matrix
@pytest.mark.parametrize("op", ["prefill_attention", "decode_attention"])
@pytest.mark.parametrize(("width", "window"), [(256, 70), (512, 0), (512, 70)])
def test_every_tiling_of_wide_heads_and_windows_is_correct(op, width, window):
    site = Site(op, "float16", width, 1, 4, window=window, looks_ahead=op == "prefill_attention")
    chips = [CARDS[card].chip for card in ("h100", "a100-80gb", "l4", "b200")]
    choices = {choice for chip in chips for choice in backends.choices("triton", site, chip)}
    assert len(choices) > 1
    for choice in choices:
        check(site, sample_for(site), choice)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_heads_of_512_have_a_tiling_on_every_card_with_the_most_drafts(card, dtype):
    prefill = Site("prefill_attention", dtype, 512, 1, 16)
    decode = Site("decode_attention", dtype, 512, 1, 16 * (1 + MOST_DRAFTS), drafts=MOST_DRAFTS)
    for site in prefill, decode:
        assert 1 <= len(backends.choices("triton", site, CARDS[card].chip)) <= 4


@pytest.mark.parametrize("op", sorted({*OPERATIONS} - {"decode_attention", "add_low_rank"}))
def test_padding_rows_are_never_written(op):
    site = site_of(op, "float32", 64, outputs=64)
    sample = sample_for(site)
    sample = sample._replace(args=jax.tree.map(np.nan_to_num, sample.args))
    out = np.asarray(jax.tree.leaves(run(site, sample))[0])
    assert np.isfinite(out[sample.rows]).all()
    padding = np.delete(out, sample.rows, axis=0)
    assert 0 < len(padding) < len(out) and np.isnan(padding).all()


def test_a_row_with_no_adapter_keeps_its_value_whatever_its_input():
    site = Site("add_low_rank", "float32", 64, 2, 16, outputs=64)
    sample = sample_for(site)
    y, _, x, slots = sample.args
    assert np.isnan(x[slots < 0]).all() and (slots < 0).any()
    np.testing.assert_array_equal(run(site, sample)[slots < 0], y[slots < 0])


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_head_size_has_a_few_tilings_on_every_card(card, dtype):
    for op in OPERATIONS:
        for width in (64, 128) if op.startswith("delta") else (64, 80, 96, 128, 256):
            site = site_of(op, dtype, width, 2, 16, outputs=width)
            assert 1 <= len(backends.choices("triton", site, CARDS[card].chip)) <= 4


@pytest.mark.parametrize("width", [8, 72, 112, 512])
def test_attention_declines_a_head_that_it_cannot_split(width):
    assert not backends.choices("triton", Site("vit_attention", "bfloat16", width), H100)


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def prefill_work(batch, tokens, group, rows, capacity):
    return prefill.work_lists(batch, tokens, group, Tiles(rows), capacity)[0]


def test_prefill_skips_decodes_and_starts_with_its_longest_tiles():
    batch = batch_of([9000], [(100, 100), (10, 5000)])
    work = np.asarray(prefill_work(batch, tokens=128, group=2, rows=128, capacity=1))
    assert work[:3, [0, 4, 5]].tolist() == [[2, 202, 222], [1, 130, 202], [1, 2, 130]]
    assert (work[3:, 1] >= work[3:, 2]).all()


@pytest.mark.parametrize(("kv_heads", "group"), [(8, 4), (4, 7), (4, 8), (32, 1)])
def test_a_short_turn_after_a_long_history_fills_the_card(kv_heads, group):
    site = Site("prefill_attention", "bfloat16", 128, kv_heads, group)
    batch = batch_of([], [(32, 16_384 + 32)])
    for choice in backends.choices("triton", site, H100):
        capacity = prefill.most_parts(H100, kv_heads)
        work = np.asarray(prefill_work(batch, 96, group, choice.tiles.rows, capacity))
        blocks = kv_heads * np.sum(work[:, 1] < work[:, 2])
        assert 100 <= blocks <= H100.sms


def test_a_prefills_tiles_walk_only_their_windows():
    work, _ = jax.jit(prefill.work_lists, static_argnums=(1, 2, 3, 4, 5))(
        batch_of([], [(4096, 5120)]), 4096, 2, Tiles(128, 32), 8, 1024
    )
    _, lows, highs, _, first_rows, *_ = np.asarray(work)[:64].T
    # A tile has 64 tokens. The first of them is at 1,024 + its number, and sees 1,023 keys back.
    assert sorted(first_rows) == list(range(0, 8192, 128))
    assert (lows == first_rows // 2).all() and (highs == lows + 1024 + 64).all()


def test_a_decode_starts_at_the_tile_that_its_window_does():
    items, _ = decode_items([100, 1024 + 31, 1024 + 63], capacity=1, reach=1024, columns=32)
    assert sorted(items[:, :3].tolist()) == [[0, 0, 100], [1, 0, 1055], [2, 32, 1087]]


def decode_items(lengths, capacity, reach=0, columns=PAGE):
    work_lists = jax.jit(decode.work_lists, static_argnums=(1, 2, 3, 4))
    work, merges = map(np.asarray, work_lists(batch_of(lengths), 1, capacity, reach, columns))
    return work[work[:, 1] < work[:, 2]], merges[merges[:, 2] < merges[:, 3]]


def test_one_long_decode_fills_the_card():
    items, merges = decode_items([32_768], capacity=99)
    assert merges.tolist() == [[0, 1, 0, 99]]
    assert set(items[:, 2] - items[:, 1]) == {5 * PAGE, 6 * PAGE}


def test_decodes_that_fill_the_card_are_not_split():
    items, merges = decode_items([4096] * 64, capacity=99)
    assert (len(items), len(merges)) == (64, 0)


def test_a_long_decode_among_many_short_ones_is_split():
    items, merges = decode_items([500] * 127 + [100_000], capacity=99)
    assert merges[:, 0].tolist() == [127]
    assert (items[:, 2] - items[:, 1]).max() < 2000


@pytest.mark.parametrize("room", [1, 2, 7, 99])
def test_decode_items_cover_every_key_once(room):
    rng = np.random.default_rng(room)
    for _ in range(20):
        lengths = (2 ** rng.uniform(0, 15, 12)).astype(int)
        items, merges = decode_items(lengths, room)
        for request, length in enumerate(lengths):
            _, lows, highs, parts = np.array(sorted(items[items[:, 0] == request].tolist())).T
            assert [*lows, length] == [0, *highs]
            merged = [range(first, stop) for owner, _, first, stop in merges if owner == request]
            assert list(parts) == list(merged[0] if merged else [-1])
        assert items[:, 3].max() < room


@pytest.mark.parametrize("short", [0, 255])
def test_the_longest_decodes_do_not_overflow(short):
    lengths = [1] * short + [262_144] * (256 - short)
    items, _ = decode_items(lengths, capacity=4 * 188)
    assert np.bincount(items[:, 0], items[:, 2] - items[:, 1]).tolist() == lengths


def test_decode_merges_more_parts_than_one_tile_holds():
    site = Site("decode_attention", "float32", 16, 1, 2)
    check(site, samples.paged(site, [70 * PAGE + 1, 3, 400], [], requests=3, tokens=3))


def test_decode_on_a_card_that_one_request_fills():
    site = Site("decode_attention", "float32", 64, 4, 2)
    check(site, sample_for(site), chip=H100._replace(sms=1))
