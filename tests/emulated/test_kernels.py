"""Each kernel's default tiles, executed from its PTX for each target, against NumPy in float64."""

import jax
import numpy as np
import pytest

from jaxmm.memory.cards import CARDS
from jaxmm.ops import backends, samples
from jaxmm.ops.handover import MOST_RUNS
from jaxmm.ops.kernel import Site
from tests.emulator import emulate
from tests.ops import float64
from tests.ops.test_backends import TOLERANCE, exactly
from tests.ops.test_gemma_forms import every_site, samples_of
from tests.ops.test_handover import ROUNDING_SITES, check_rounded
from tests.ops.test_quantised import FORMATS, nearest_fp8
from tests.support import needs_gpu_compiler

pytestmark = [needs_gpu_compiler, pytest.mark.matrix]

TARGETS = {"a100-80gb": "sm_80", "l4": "sm_89", "h100": "sm_90a"}
COMPILERS = {"triton": "triton", "pallas": "mosaic"}

every_card = pytest.mark.parametrize("card", TARGETS)
attention_backends = pytest.mark.parametrize(
    ("backend", "card"), [*[("triton", card) for card in TARGETS], ("pallas", "h100")]
)


def run(backend, card, site, sample, *, sms=None, tiling=0):
    """A card of fewer SMs gives each persistent block several tasks."""
    chip = CARDS[card].chip
    chip = chip._replace(sms=sms or chip.sms)
    with emulate() as emulation:
        kernel = backends.bind(site.op, backends.choices(backend, site, chip)[tiling], chip)
        result = jax.tree.map(np.asarray, kernel(*sample.args, **sample.options))
    assert emulation.kernels(COMPILERS[backend])
    assert {ran.target for ran in emulation.launches} == {TARGETS[card]}
    return result


def check(backend, card, site, sample, **options):
    result = run(backend, card, site, sample, **options)
    expected = getattr(float64, site.op)(*map(exactly, sample.args), **sample.options)
    for got, wanted in zip(sample.defined(result), sample.defined(expected), strict=True):
        assert got.shape == wanted.shape
        errors = np.linalg.norm(np.float64(got) - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
        assert errors.max(initial=0) < TOLERANCE[site.dtype]


@every_card
@pytest.mark.parametrize(
    "site",
    [
        *[Site("gelu", "bfloat16", 4304, form=form) for form in ("erf", "tanh", "quick")],
        Site("gated_silu", "bfloat16", 3420),
        Site("gated_silu", "float16", 96),
        Site("rms_norm", "bfloat16", 3584),
        Site("rms_norm", "bfloat16", 128, heads=5, residual=False),
        Site("rms_norm", "bfloat16", 1152, terms=MOST_RUNS),
        Site("rms_norm", "bfloat16", 576, terms=3, has_shares=True, shared_expert=True),
        Site("layer_norm", "bfloat16", 1152),
        Site("layer_norm", "float32", 576, residual=False),
    ],
    ids=lambda site: f"{site.op}-{site.dtype}-{site.width}-{site.form}",
)
def test_norms_and_activations(card, site):
    check("triton", card, site, samples.rowwise(site, 21, 13))


@every_card
@pytest.mark.parametrize(
    ("width", "group", "half", "qk_norm"),
    [(96, 1, 48, False), (128, 7, 64, True), (256, 8, 32, True)],
)
def test_rotary_kv_write(card, width, group, half, qk_norm):
    site = Site("rotary_kv_write", "bfloat16", width, 2, group, qk_norm=qk_norm, rotary_half=half)
    check("triton", card, site, samples.rotary(site, 21, 13))


@every_card
@every_site
def test_gemmas_forms(card, site):
    site = site._replace(dtype=site.dtype or "bfloat16")
    for sample in samples_of(site):
        check("triton", card, site, sample)


@every_card
def test_keys_and_values_take_the_nearest_fp8_code(card):
    site = Site("rotary_kv_write", "bfloat16", 96, 2, 3, fp8_kv=True, rotary_half=16)
    sample = samples.rotary(site, 21, 13)
    qkv, cos, sin, pages, slots, _, scales = sample.args
    qkv[0, :, -2:] *= 3000  # past the largest code
    qkv[1, :, -2:] /= 300  # to FP8's subnormal values
    _, written = run("triton", card, site, sample)
    arguments = *map(exactly, (qkv, cos, sin)), float64.fp8(pages), slots, None, scales
    _, expected = float64.rotary_kv_write(*arguments, **sample.options)
    np.testing.assert_array_equal(float64.fp8(written), nearest_fp8(expected.clip(-1e4, 1e4)))


@attention_backends
@pytest.mark.parametrize(
    ("dtype", "width"), [("bfloat16", 64), ("bfloat16", 80), ("bfloat16", 128), ("float16", 64)]
)
def test_vit_attention(backend, card, dtype, width):
    """The last segment ends with the array, so Pallas slides its last tile of keys back."""
    site = Site("vit_attention", dtype, width, heads=2)
    check(backend, card, site, samples.packed(site, [1, 130, 4, 200], rows=600), sms=3)
    check(backend, card, site, samples.packed(site, [650, 30], rows=680), sms=3)


@attention_backends
def test_vit_attention_over_windows(backend, card):
    site = Site("vit_attention", "bfloat16", 80, span=64)
    check(backend, card, site, samples.packed(site, [64, 64, 24, 64, 4, 48, 64, 16], rows=384))


decoder_shapes = pytest.mark.parametrize(("width", "group"), [(64, 3), (96, 1), (128, 7), (256, 8)])


@attention_backends
@decoder_shapes
def test_prefill_attention(backend, card, width, group):
    """The second batch has too few tiles for the card, so their keys are cut into parts."""
    site = Site("prefill_attention", "bfloat16", width, 2, group)
    chunks = [(2, 2), (37, 190), (5, 64)]
    check(backend, card, site, samples.paged(site, [70, 1], chunks, 7, tokens=64), sms=6)
    check(backend, card, site, samples.paged(site, [], [(9, 1300)], 7, tokens=64), sms=6)


@attention_backends
@decoder_shapes
def test_decode_attention(backend, card, width, group):
    site = Site("decode_attention", "bfloat16", width, 2, group)
    lengths = [1, 64, 131, 1500]
    check(backend, card, site, samples.paged(site, lengths, [(3, 9)], 6, tokens=8), sms=6)


@attention_backends
def test_a_mixed_step_on_all_of_a_cards_sms(backend, card):
    def site(op):
        return Site(op, "bfloat16", 128, 2, 4)

    load = [2500, 5], [(9, 900), (70, 70)], 4, 96
    prefill, decode = site("prefill_attention"), site("decode_attention")
    check(backend, card, prefill, samples.paged(prefill, *load))
    check(backend, card, decode, samples.paged(decode, *load, into=True))


@pytest.mark.parametrize("backend", COMPILERS)
@pytest.mark.parametrize(
    "site",
    [
        Site("vit_attention", "bfloat16", 64),
        Site("vit_attention", "bfloat16", 80),
        Site("prefill_attention", "bfloat16", 128, 1, 4),
        Site("decode_attention", "bfloat16", 128, 1, 4),
        Site("prefill_attention", "bfloat16", 64, 1, 4, fp8_kv=True),
        Site("prefill_attention", "bfloat16", 128, 1, 4, fp8_kv=True),
        Site("decode_attention", "bfloat16", 128, 1, 4, fp8_kv=True),
        Site("prefill_attention", "bfloat16", 256, 1, 2, window=300, looks_ahead=True),
    ],
    ids=lambda site: f"{site.op}-{site.width}" + "-fp8" * site.fp8_kv,
)
def test_attentions_other_tilings(backend, site):
    """The trials may choose them, and a race can pass a trial."""
    if site.op == "vit_attention":
        sample = samples.packed(site, [70, 600], rows=680)
    else:
        sample = samples.paged(site, [1100, 5], [(50, 700), (9, 9)], 5, tokens=64)
    others = range(1, len(backends.choices(backend, site, CARDS["h100"].chip)))
    assert others
    for tiling in others:
        check(backend, "h100", site, sample, sms=2, tiling=tiling)


@attention_backends
@pytest.mark.parametrize("op", ["prefill_attention", "decode_attention"])
@pytest.mark.parametrize(
    ("dtype", "width", "group"),
    [("float16", 64, 3), ("bfloat16", 96, 1), ("bfloat16", 128, 7), ("bfloat16", 256, 8)],
)
def test_attention_over_fp8_pages(backend, card, op, dtype, width, group):
    site = Site(op, dtype, width, 2, group, fp8_kv=True)
    sample = samples.paged(site, [1, 64, 1100], [(37, 190), (9, 600)], 6, tokens=64)
    check(backend, card, site, sample, sms=4)


@attention_backends
@pytest.mark.parametrize("op", ["prefill_attention", "decode_attention"])
@pytest.mark.parametrize(
    ("width", "group", "window", "images", "fp8_kv"),
    [
        (96, 1, 639, False, False),
        (128, 2, 0, True, False),
        (256, 2, 512, True, False),
        (256, 8, 40, True, True),  # an image is longer than the window
    ],
)
def test_attention_with_windows_and_images(backend, card, op, width, group, window, images, fp8_kv):
    site = Site(op, "bfloat16", width, 1, group, window=window, fp8_kv=fp8_kv)
    site = site._replace(looks_ahead=images and op == "prefill_attention")
    decodes, chunks = [1, window + 1, window + 63], [(90, window + 140), (9, 9)]
    check(backend, card, site, samples.paged(site, decodes, chunks, 6, tokens=104), sms=8)


@every_card
@pytest.mark.parametrize("op", ["prefill_attention", "decode_attention"])
@pytest.mark.parametrize(("group", "fp8_kv"), [(4, False), (16, True)])
def test_attention_with_heads_of_512(card, op, group, fp8_kv):
    """The long request's keys are cut into parts, and the short one's are not."""
    site = Site(op, "bfloat16", 512, 1, group, fp8_kv=fp8_kv)
    sample = samples.paged(site, [1, 300], [(3, 530), (5, 5)], 5, tokens=16)
    check("triton", card, site, sample, sms=8)


@pytest.mark.parametrize("op", ["prefill_attention", "decode_attention"])
def test_other_tilings_of_heads_of_512(op):
    site = Site(op, "bfloat16", 512, 1, 8)
    sample = samples.paged(site, [300], [(3, 200)], 2, tokens=8)
    others = range(1, len(backends.choices("triton", site, CARDS["h100"].chip)))
    assert others
    for tiling in others:
        check("triton", "h100", site, sample, sms=8, tiling=tiling)


@every_card
@pytest.mark.parametrize(
    ("width", "heads", "group", "window"), [(128, 2, 4, 0), (256, 1, 2, 300), (512, 1, 8, 0)]
)
def test_decode_attention_with_drafts(card, width, heads, group, window):
    site = Site("decode_attention", "bfloat16", width, heads, group * 6, drafts=5, window=window)
    check("triton", card, site, samples.paged(site, [1, 64, 129, 700], [], 5, tokens=5))


@every_card
@pytest.mark.parametrize("weights", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(
    ("width", "outputs", "rows", "live"), [(1248, 72, 1, 1), (1024, 136, 300, 140)]
)
def test_scaled_product(card, weights, width, outputs, rows, live):
    site = Site("scaled_product", "bfloat16", width, outputs=outputs, weights=weights)
    site = site._replace(few_rows=rows < 256)
    check("triton", card, site, samples.scaled(site, rows, live))


@pytest.mark.parametrize("name", ["fp8-block", "fp8-channel"])
def test_scaled_product_in_two_parts(name):
    site = Site("scaled_product", "bfloat16", 640, outputs=256, weights=FORMATS[name])
    assert backends.choices("triton", site, CARDS["h100"].chip)[0].tiles.parts == 2
    check("triton", "h100", site, samples.scaled(site, 300, 140))


@pytest.mark.parametrize("width", [32, 224])
def test_an_unrolled_product_takes_an_odd_count_of_steps(width):
    site = Site("scaled_product", "bfloat16", width, outputs=136, weights=FORMATS["int4-32"])
    assert backends.choices("triton", site, CARDS["l4"].chip)[0].tiles.unroll == 2
    check("triton", "l4", site, samples.scaled(site, 300, 140))


@every_card
@pytest.mark.parametrize("name", ["plain", "fp8-block", "int4-128", "nvfp4"])
@pytest.mark.parametrize(("group", "rows", "live"), [(2, 9, 7), (1, 300, 290)])
def test_grouped_product(card, name, group, rows, live):
    site = Site("grouped_product", "bfloat16", 384, 3, group, outputs=144)
    site = site._replace(weights=FORMATS.get(name), few_rows=rows < 256, gated=group > 1)
    check("triton", card, site, samples.routed(site, rows, live))


@every_card
@pytest.mark.parametrize(("rows", "live"), [(1, 1), (8, 5), (700, 690)])
def test_routing(card, rows, live):
    site = Site("route", "float32", 12, group=3, normalised=True)
    check("triton", card, site, samples.routing(site, rows, live))


@every_card
@pytest.mark.parametrize("site", ROUNDING_SITES, ids=lambda site: site.op)
def test_rounding_to_fp8(card, site):
    site = site._replace(dtype="bfloat16")
    sample = samples.rowwise(site, 5, 3)
    check_rounded(site, sample, run("triton", card, site, sample))


@every_card
@pytest.mark.parametrize(
    ("op", "dtype"),
    [("delta_prefill", "bfloat16"), ("delta_prefill", "float16"), ("delta_decode", "bfloat16")],
)
def test_delta_rule(card, op, dtype):
    site = Site(op, dtype, 128, 1, 2, outputs=128)
    check("triton", card, site, samples.recurrent(site, 2, [150, 1, 70], requests=6, tokens=256))


def test_delta_rule_with_a_state_so_small_that_lanes_share_its_sums():
    site = Site("delta_decode", "float16", 32, 2, 2, outputs=16)
    check("triton", "h100", site, samples.recurrent(site, 1, [], requests=1, tokens=1))


@every_card
def test_the_convolution_of_decodes(card):
    site = Site("delta_conv", "bfloat16", 640, 2, 3, outputs=4)
    check("triton", card, site, samples.convolved(site, 3, requests=4))


@every_card
@pytest.mark.parametrize(("inputs", "rank", "rows"), [(1100, 48, 19), (136, 64, 259)])
def test_each_row_takes_its_own_adapter(card, inputs, rank, rows):
    site = Site("add_low_rank", "bfloat16", inputs, 3, rank, outputs=200)
    check("triton", card, site, samples.adapted(site, rows))


@every_card
def test_a_norm_scores_the_experts(card):
    site = Site("router_norm", "bfloat16", 1152, outputs=7, terms=MOST_RUNS, shared_expert=True)
    check("triton", card, site, samples.router_norm(site, 4, 3))


@every_card
def test_a_norm_that_scores_the_experts_rounds_to_fp8_too(card):
    site = Site("router_norm", "bfloat16", 1152, outputs=7, terms=MOST_RUNS, shared_expert=True)
    site = site._replace(fp8_result="also")
    norm = site._replace(op="rms_norm")
    result = run("triton", card, site, samples.router_norm(site, 4, 3))
    check_rounded(norm, samples.rowwise(norm, 4, 3), result)


@every_card
def test_delta_rule_with_drafts(card):
    site = Site("delta_verify", "bfloat16", 128, 1, 2, outputs=128)
    check("triton", card, site, samples.drafted(site, [4, 1, 4, 3, 2], requests=7, tokens=20))


@every_card
def test_sampler_draws_the_references_tokens(card):
    """Its draws depend on the reference's noise, so this compares with XLA's version."""
    site = Site("sample", "float32", 9000)
    sample = samples.sampling(site, 16, 14, varied=True)
    result = run("triton", card, site, sample)
    expected = jax.jit(backends.REFERENCES["sample"])(*sample.args)
    for got, wanted in zip(sample.defined(result), sample.defined(expected), strict=True):
        if np.issubdtype(got.dtype, np.integer):
            np.testing.assert_array_equal(got, wanted)
        else:
            np.testing.assert_allclose(got, wanted, atol=TOLERANCE["float32"])
