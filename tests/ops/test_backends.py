"""One suite for every back end, against float64. Kernels run in their interpreters."""

import jax
import numpy as np
import pytest

from jaxmm.memory.cards import CARDS
from jaxmm.ops import backends, samples
from jaxmm.ops.handover import Fp8Rows, Normed, Terms
from jaxmm.ops.kernel import Site
from jaxmm.ops.layout import Fp8Pages
from jaxmm.ops.scaled import ScaledWeight
from jaxmm.ops.selection import Selection
from tests.ops import float64

CHIP = CARDS["h100"].chip
# The largest error in any row, relative to that row's size: a few roundings of the type.
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}

ROWWISE = [
    ("xla", "float32"),
    pytest.param("xla", "bfloat16", marks=pytest.mark.slow),
    pytest.param("triton", "float32", marks=pytest.mark.slow),
    ("triton", "float16"),
]
rowwise_backends = pytest.mark.parametrize(("backend", "dtype"), ROWWISE)
attention_backends = pytest.mark.parametrize(
    ("backend", "dtype"), [*ROWWISE, pytest.param("pallas", "bfloat16", marks=pytest.mark.slow)]
)
PALLAS_IN_THE_MATRIX = pytest.param("pallas", "bfloat16", marks=pytest.mark.matrix)
window_backends = pytest.mark.parametrize(
    ("backend", "dtype"), [("xla", "float32"), ("triton", "float16"), PALLAS_IN_THE_MATRIX]
)
kernel_backends = pytest.mark.parametrize(
    ("backend", "dtype"),
    [pytest.param("triton", "float16", marks=pytest.mark.slow), PALLAS_IN_THE_MATRIX],
)
# Head size, group and window: Phi-3, Gemma 3 27B, and Gemma 4's 31B and E2B.
WINDOWED_SHAPES = [(96, 1, 2047), (128, 2, 1024), (256, 2, 1024), (256, 8, 512)]
# Every decoder head size, and every count of query heads per KV head.
decoder_shapes = pytest.mark.parametrize(
    ("width", "group"),
    [(64, 3), (96, 1)]
    + [pytest.param(*shape, marks=pytest.mark.slow) for shape in ((128, 7), (256, 8))]
    + [
        pytest.param(*shape, marks=pytest.mark.matrix)
        for shape in ((128, 2), (128, 4), (64, 5), (128, 6), (128, 16))
    ],
)


def run(backend, site, sample, chip=CHIP):
    if backend == "triton":
        pytest.importorskip("triton")
    if backend == "pallas" and jax.__version_info__ < (0, 12):
        pytest.skip("the Mosaic GPU interpreter needs JAX 0.12")
    choice = backends.choices(backend, site, chip)[0]
    return backends.bind(site.op, choice, chip, interpret=True)(*sample.args, **sample.options)


def exactly(argument):
    if isinstance(argument, ScaledWeight):
        return float64.dequantised(argument)
    if isinstance(argument, Fp8Rows):
        return float64.fp8(argument.codes) * argument.scales[:, None]
    if isinstance(argument, Normed):
        return Normed(*map(exactly, (argument.branch, argument.weight, argument.gain)))
    if isinstance(argument, Terms):
        shares = 1 if argument.shares is None else argument.shares[:, :, None]
        total = (argument.values.astype(np.float64) * shares).sum(axis=1)
        if argument.shared is None:
            return total
        return total + argument.shared.astype(np.float64) * argument.shared_share
    if isinstance(argument, Fp8Pages):
        return float64.fp8(argument.codes) * argument.scales[:, None, None, None]
    return jax.tree.map(lambda x: x if x.dtype == np.int32 else x.astype(np.float64), argument)


def check(backend, site, sample, chip=CHIP):
    result = run(backend, site, sample, chip)
    exact = map(exactly, sample.args)
    expected = getattr(float64, site.op)(*exact, **sample.options)
    types = {site.result_dtype or site.dtype}
    if site.op.startswith(("delta", "router_norm")):
        types.add("float32")  # the state, the gates or the scores
    if site.op == "route":
        types.add("int32")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result)} == types
    for got, wanted in zip(sample.defined(result), sample.defined(expected), strict=True):
        assert got.shape == wanted.shape
        error = np.linalg.norm(np.asarray(got, np.float64) - wanted, axis=-1) / np.linalg.norm(
            wanted, axis=-1
        )
        assert error.max(initial=0) < TOLERANCE[site.dtype]


@pytest.mark.parametrize(
    ("op", "make", "live"),
    [
        ("gelu", lambda site: samples.rowwise(site, 21, 13), range(13)),
        ("rotary_kv_write", lambda site: samples.rotary(site, 21, 13), range(13)),
        ("vit_attention", lambda site: samples.packed(site, [3, 9], rows=16), range(12)),
        ("decode_attention", lambda site: samples.paged(site, [7, 1], [(3, 9)], 4, 8), range(2)),
        ("prefill_attention", lambda site: samples.paged(site, [7], [(3, 9)], 4, 8), range(1, 4)),
        ("grouped_product", lambda site: samples.routed(site, 9, 7), range(7)),
        ("delta_prefill", lambda site: samples.recurrent(site, 2, [5], 4, 16), range(2, 7)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_live_row_of_a_sample_is_compared(op, make, live):
    """The samples choose the rows that every other test here looks at."""
    sample = make(Site(op, "float32", 64, outputs=64))
    compared, _ = sample.defined([np.arange(32.0), np.zeros(1)])
    assert compared.ravel().tolist() == list(live)


@rowwise_backends
@pytest.mark.parametrize("form", ["erf", "tanh", "quick"])
@pytest.mark.parametrize("width", [96, 4304])
def test_gelu(backend, dtype, form, width):
    site = Site("gelu", dtype, width, form=form)
    check(backend, site, samples.rowwise(site, 21, 13))


@rowwise_backends
@pytest.mark.parametrize("width", [96, 3420])
def test_gated_silu(backend, dtype, width):
    site = Site("gated_silu", dtype, width)
    check(backend, site, samples.rowwise(site, 21, 13))


@rowwise_backends
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize(("width", "heads"), [(576, 1), (3584, 1), (128, 5)])
def test_norms(backend, dtype, op, residual, width, heads):
    site = Site(op, dtype, width, heads, residual=residual)
    check(backend, site, samples.rowwise(site, 21, 13))


@rowwise_backends
@pytest.mark.parametrize(
    ("width", "group", "half", "qk_norm"),
    [(64, 3, 32, False), (96, 1, 48, False), (128, 7, 64, True), (256, 16, 32, True)],
)
def test_rotary_kv_write(backend, dtype, width, group, half, qk_norm):
    site = Site("rotary_kv_write", dtype, width, 2, group, qk_norm=qk_norm, rotary_half=half)
    check(backend, site, samples.rotary(site, 21, 13))


@attention_backends
@pytest.mark.parametrize("width", [64, 80, 128])  # 72 is padded to 80 in the weights
def test_vit_attention_keeps_ragged_segments_apart(backend, dtype, width):
    site = Site("vit_attention", dtype, width, heads=2)
    check(backend, site, samples.packed(site, [1, 130, 4, 200], rows=600))


@pytest.mark.parametrize(
    ("backend", "dtype"), [*ROWWISE, pytest.param("pallas", "bfloat16", marks=pytest.mark.matrix)]
)
def test_vit_attention_over_a_long_segment(backend, dtype):
    site = Site("vit_attention", dtype, 64)
    check(backend, site, samples.packed(site, [1025, 27, 90], rows=1152))


@attention_backends
def test_vit_attention_over_windows(backend, dtype):
    site = Site("vit_attention", dtype, 80, span=64)
    check(backend, site, samples.packed(site, [64, 64, 24, 64, 4, 48, 64, 16], rows=384))


@attention_backends
@decoder_shapes
def test_prefill_attention_in_a_ragged_batch(backend, dtype, width, group):
    site = Site("prefill_attention", dtype, width, 2, group)
    chunks = [(2, 2), (37, 190), (5, 64)]
    check(backend, site, samples.paged(site, [70, 1], chunks, requests=7, tokens=64))


@attention_backends
@pytest.mark.slow
def test_prefill_attention_over_a_long_prefix(backend, dtype):
    site = Site("prefill_attention", dtype, 64, 1, 2)
    check(backend, site, samples.paged(site, [], [(150, 1190), (106, 106)], 2, tokens=256))


@attention_backends
@pytest.mark.parametrize(
    "part", [pytest.param(0, marks=pytest.mark.matrix), 1], ids=["keys", "values"]
)
def test_nan_in_one_requests_pages_does_not_reach_its_neighbours_in_a_tile(backend, dtype, part):
    site = Site("prefill_attention", dtype, 64, 1, 3)
    sample = samples.paged(site, [], [(3, 70), (2, 600), (6, 9)], requests=3, tokens=16)
    _, pages, batch = sample.args
    pages[batch.page_table[1, :10], part] = np.nan
    assert np.isnan(np.asarray(run(backend, site, sample), np.float32)[3:5]).all()
    check(backend, site, sample._replace(rows=np.r_[0:3, 5:11]))


@attention_backends
def test_decodes_are_written_among_a_mixed_steps_other_results(backend, dtype):
    site = Site("decode_attention", dtype, 64, 2, 3)
    check(backend, site, samples.paged(site, [300, 5], [(9, 9)], 4, tokens=16, into=True))


@attention_backends
@decoder_shapes
def test_decode_attention_in_a_ragged_batch(backend, dtype, width, group):
    site = Site("decode_attention", dtype, width, 2, group)
    check(backend, site, samples.paged(site, [1, 64, 131], [(3, 9)], requests=5, tokens=8))


@rowwise_backends
@pytest.mark.parametrize(("width", "group", "drafts"), [(64, 3, 5), (256, 6, 2)])
def test_each_draft_sees_the_keys_up_to_its_own(backend, dtype, width, group, drafts):
    site = Site("decode_attention", dtype, width, 2, group * (1 + drafts), drafts=drafts)
    check(backend, site, samples.paged(site, [1, 64, 129, 700], [], requests=5, tokens=5))


@window_backends
@pytest.mark.parametrize(("window", "looks_ahead"), [(1, False), (70, True), (0, True)])
def test_a_prefill_sees_its_window_and_the_rest_of_each_image(backend, dtype, window, looks_ahead):
    site = Site("prefill_attention", dtype, 64, 1, 2, window=window, looks_ahead=looks_ahead)
    check(backend, site, samples.paged(site, [70], [(150, 400), (9, 9)], 4, tokens=168))


@kernel_backends
@pytest.mark.parametrize(
    ("window", "looks_ahead", "chunks"),
    [
        pytest.param(600, False, [(40, 700), (3, 660)], id="a short turn"),
        pytest.param(0, True, [(600, 1000)], id="text sees none of an image's part"),
        pytest.param(200, True, [(700, 930)], id="an image longer than the window"),
    ],
)
def test_windows_and_images_whose_keys_are_cut(backend, dtype, window, looks_ahead, chunks):
    site = Site("prefill_attention", dtype, 64, window=window, looks_ahead=looks_ahead)
    tokens = sum(count for count, _ in chunks)
    check(backend, site, samples.paged(site, [], chunks, requests=2, tokens=tokens))


@window_backends
@pytest.mark.parametrize("window", [1, 70])
def test_a_decode_sees_only_its_window(backend, dtype, window):
    site = Site("decode_attention", dtype, 64, 1, 2, window=window)
    check(backend, site, samples.paged(site, [1, 70, 71, 133, 600], [], requests=6, tokens=6))


@pytest.mark.parametrize(("backend", "dtype"), [("xla", "float32"), ("triton", "float16")])
@pytest.mark.parametrize("window", [2, 300])
def test_each_draft_has_its_own_window(backend, dtype, window):
    site = Site("decode_attention", dtype, 64, 1, 2 * 3, window=window, drafts=2)
    check(backend, site, samples.paged(site, [1, 300, 301, 333], [], requests=5, tokens=5))


@kernel_backends
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_prefill_kernel_reads_no_page_before_a_tiles_window(backend, dtype):
    """The chunk's first tokens see the NaN in its first two pages, and its last tile must not."""
    site = Site("prefill_attention", dtype, 64, window=70)
    sample = samples.paged(site, [], [(320, 320)], requests=1, tokens=320)
    _, pages, batch = sample.args
    pages[batch.page_table[0, :2]] = np.nan
    check(backend, site, sample._replace(rows=slice(256, 320)))


@pytest.mark.matrix
@pytest.mark.parametrize("fp8_kv", [False, True])
@pytest.mark.parametrize("op", ["prefill_attention", "decode_attention"])
@pytest.mark.parametrize(
    ("backend", "width", "group", "window"),
    [("triton", 512, 4, 0), ("triton", 512, 16, 0)]
    + [(backend, *shape) for backend in ("triton", "pallas") for shape in WINDOWED_SHAPES],
)
def test_wide_heads_and_real_windows(backend, width, group, window, op, fp8_kv):
    site = Site(op, "float16", width, 1, group, window=window, fp8_kv=fp8_kv)
    site = site._replace(looks_ahead=op == "prefill_attention" and width < 512)
    decodes, chunks = [1, window + 41], [(37, window + 90), (5, 5)]
    check(backend, site, samples.paged(site, decodes, chunks, requests=5, tokens=48))


@pytest.mark.slow
def test_a_prefill_of_wide_heads_merges_the_slices_of_its_parts():
    site = Site("prefill_attention", "float16", 512, 1, 4)
    assert backends.choices("triton", site, CHIP)[0].tiles.parts == 2
    check("triton", site, samples.paged(site, [], [(3, 530), (2, 2)], requests=2, tokens=8))


@pytest.mark.slow
def test_drafts_of_wide_heads_take_several_tiles_of_rows():
    site = Site("decode_attention", "float16", 512, 2, 8 * 5, drafts=4)
    assert backends.choices("triton", site, CHIP)[0].tiles.rows < site.group
    check("triton", site, samples.paged(site, [1, 270], [], requests=2, tokens=2))


@pytest.mark.parametrize(("width", "backend"), [(256, "pallas"), (512, "triton")])
def test_asking_for_pallas_leaves_the_widest_heads_to_triton(width, backend):
    pytest.importorskip("triton")
    site = Site("prefill_attention", "bfloat16", width, 2, 4)
    assert Selection("pallas", CHIP, gpu=True).choice(site).backend == backend


@attention_backends
def test_decode_attention_over_one_long_context(backend, dtype):
    site = Site("decode_attention", dtype, 64, 1, 3)
    check(backend, site, samples.paged(site, [2500], [], requests=1, tokens=1))


@attention_backends
@pytest.mark.parametrize("op", ["prefill_attention", "decode_attention"])
def test_paged_attention_finishes_an_empty_step(backend, dtype, op):
    site = Site(op, dtype, 64, 1, 3)
    check(backend, site, samples.paged(site, [], [], requests=2, tokens=16))


@rowwise_backends
@pytest.mark.parametrize(
    ("width", "outputs", "group", "rows", "live", "in_use"),
    [
        (192, 256, 2, 40, 33, 0),
        (72, 136, 1, 300, 290, 0),  # neither size is a whole number of tiles
        (128, 64, 4, 70, 70, 1),  # every pair goes to one expert
        (128, 64, 2, 1, 1, 0),
        (64, 64, 2, 8, 0, 0),
    ],
)
@pytest.mark.parametrize("gated", [False, True])
def test_grouped_product(backend, dtype, width, outputs, group, rows, live, in_use, gated):
    site = Site("grouped_product", dtype, width, 6, group, outputs=outputs, gated=gated)
    check(backend, site, samples.routed(site, rows, live, in_use))


@rowwise_backends
@pytest.mark.parametrize("op", ["delta_prefill", "delta_decode"])
@pytest.mark.parametrize(
    ("sizes", "decodes", "chunks", "tokens"),
    [
        ((128, 1, 3, 128), 2, [150, 64, 1, 70], 300),
        ((32, 2, 1, 64), 3, [9], 16),
        ((16, 1, 1, 16), 1, [62, 65, 128], 256),  # whole chunks in every place of their pool
        ((32, 1, 1, 32), 0, [], 8),
    ],
)
def test_delta_rule_in_a_ragged_batch(backend, dtype, op, sizes, decodes, chunks, tokens):
    site = Site(op, dtype, *sizes[:3], outputs=sizes[3])
    check(backend, site, samples.recurrent(site, decodes, chunks, requests=8, tokens=tokens))


@rowwise_backends
@pytest.mark.parametrize(
    ("channels", "heads", "group", "taps", "decodes"), [(640, 2, 3, 4, 5), (48, 1, 1, 3, 0)]
)
def test_the_convolution_of_decodes(backend, dtype, channels, heads, group, taps, decodes):
    site = Site("delta_conv", dtype, channels, heads, group, outputs=taps)
    check(backend, site, samples.convolved(site, decodes, requests=8))


@rowwise_backends
@pytest.mark.parametrize(
    ("inputs", "outputs", "slots", "rank", "rows"), [(1100, 200, 3, 48, 19), (40, 24, 2, 16, 259)]
)
def test_each_row_takes_its_own_adapter(backend, dtype, inputs, outputs, slots, rank, rows):
    site = Site("add_low_rank", dtype, inputs, slots, rank, outputs=outputs)
    check(backend, site, samples.adapted(site, rows))


@rowwise_backends
def test_the_delta_rule_keeps_only_the_drafts_that_it_is_told_to(backend, dtype):
    site = Site("delta_verify", dtype, 32, 2, 2, outputs=64)
    check(backend, site, samples.drafted(site, [4, 1, 4, 3, 2], requests=7, tokens=20))


@pytest.mark.parametrize("backend", ["xla", "triton"])
@pytest.mark.parametrize(
    ("experts", "chosen", "normalised", "rows", "live"),
    [(7, 3, False, 1, 1), (16, 8, True, 8, 5), (12, 10, True, 210, 207), (4, 2, False, 9, 0)],
)
def test_routing(backend, experts, chosen, normalised, rows, live):
    site = Site("route", "float32", experts, group=chosen, normalised=normalised)
    check(backend, site, samples.routing(site, rows, live))


@pytest.mark.parametrize("backend", ["xla", "triton"])
@pytest.mark.parametrize("rows", [2, 9])
def test_a_token_with_nan_is_routed_within_bounds_and_stays_nan(backend, rows):
    site = Site("route", "float32", 7, group=3, normalised=True)
    sample = samples.routing(site, rows, rows)
    sample.args[0][0] = np.nan
    sample.args[0][1, 2] = np.nan
    shares, (order, ends) = run(backend, site, sample)
    assert np.isnan(shares[:2]).all() and np.isfinite(shares[2:]).all()
    assert sorted(order.tolist()) == list(range(3 * rows)) and ends[-1] == 3 * rows
