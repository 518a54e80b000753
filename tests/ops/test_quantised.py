"""Products with quantised weights, and attention over FP8 pages, against float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmm.memory.cards import CARDS
from jaxmm.ops import backends, samples
from jaxmm.ops.kernel import Site, WeightFormat
from jaxmm.ops.scaled import ScaledWeight, part_types, scaled_product
from jaxmm.ops.selection import Selection
from tests.ops import float64
from tests.ops.test_backends import TOLERANCE, check, exactly, run

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")  # the maximum of a padding row

MATRIX = pytest.mark.matrix
FORMATS = {
    "fp8-channel": WeightFormat("fp8", 0, fp8_inputs=True),
    "fp8-block": WeightFormat("fp8", 128, 8, fp8_inputs=True),
    "fp8-weight-only": WeightFormat("fp8", 32, 8),
    "int4-128": WeightFormat("int4", 128),
    "int4-32": WeightFormat("int4", 32),
    "int4-channel": WeightFormat("int4", 0),
    "nvfp4": WeightFormat("nvfp4", 16),
}
# The interpreter is slowest over float32's small tiles.
BACKENDS = [
    ("xla", "float32"),
    pytest.param("xla", "bfloat16", marks=pytest.mark.slow),
    pytest.param("triton", "float32", marks=MATRIX),
    ("triton", "float16"),
]
rowwise_backends = pytest.mark.parametrize(("backend", "dtype"), BACKENDS)
every_format = pytest.mark.parametrize("weights", FORMATS.values(), ids=FORMATS)


@rowwise_backends
@every_format
@pytest.mark.parametrize(
    ("width", "outputs", "rows", "live"),
    [
        (1248, 72, 1, 1),  # the inputs are cut into runs, and the last group is short
        (256, 600, 5, 3),
        (96, 136, 300, 140),
    ],
)
def test_scaled_product(backend, dtype, weights, width, outputs, rows, live):
    site = Site("scaled_product", dtype, width, outputs=outputs, weights=weights)
    site = site._replace(few_rows=rows < 256, result_dtype="float32" if rows == 5 else "")
    check(backend, site, samples.scaled(site, rows, live))


@pytest.mark.parametrize(
    ("card", "name", "field"), [("h100", "fp8-block", "parts"), ("l4", "int4-128", "unroll")]
)
def test_a_prefills_tile_in_two_parts_or_two_steps(card, name, field):
    pytest.importorskip("triton")
    site = Site("scaled_product", "float16", 256, outputs=256, weights=FORMATS[name])
    chip = CARDS[card].chip
    assert getattr(backends.choices("triton", site, chip)[0].tiles, field) == 2
    check("triton", site, samples.scaled(site, 300, 100), chip)


def test_tiles_cover_more_rows_than_one_band():
    site = Site("scaled_product", "float32", 32, outputs=72, weights=FORMATS["nvfp4"])
    check("triton", site, samples.scaled(site, 300, 299))


@rowwise_backends
@every_format
@pytest.mark.parametrize(
    ("group", "rows", "live", "few_rows"), [(2, 9, 7, True), (1, 150, 140, False)]
)
def test_scaled_grouped_product(backend, dtype, weights, group, rows, live, few_rows):
    site = Site("grouped_product", dtype, 160, 3, group, outputs=72, weights=weights)
    site = site._replace(few_rows=few_rows)
    check(backend, site, samples.routed(site, rows, live))


def nearest_fp8(x):
    """By search among all the finite codes."""
    values = float64.fp8(np.arange(127))
    return np.sign(x) * values[np.abs(np.abs(x)[..., None] - values).argmin(axis=-1)]


@pytest.mark.parametrize(("card", "rounds"), [("h100", True), ("l4", True), ("a100-80gb", False)])
def test_inputs_are_rounded_to_fp8_row_by_row_on_cards_that_multiply_it(card, rounds):
    pytest.importorskip("triton")
    site = Site("scaled_product", "float16", 256, outputs=64, weights=FORMATS["fp8-block"])
    _, weight, live = samples.scaled(site, 4, 3).args
    sizes = np.array([[1e-3], [29], [0], [np.nan]])
    x = (np.random.default_rng(0).standard_normal((4, 256)) * sizes).astype(np.float16)
    chip = CARDS[card].chip
    kernel = backends.bind(site.op, backends.choices("triton", site, chip)[0], chip, interpret=True)
    result = np.asarray(kernel(x, weight, live, dtype="float32"))

    exact = x[:2].astype(np.float64)
    if rounds:
        scales = np.abs(exact).max(axis=1, keepdims=True) / 448
        exact = nearest_fp8(exact / scales) * scales
    expected = exact @ float64.dequantised(weight).T
    error = np.linalg.norm(result[:2] - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert error.max() < TOLERANCE["float32"]
    assert not result[2].any()


@every_format
def test_the_reference_never_widens_a_whole_matrix(weights):
    weight = ScaledWeight(weights, **part_types(weights, (65_536, 1024)))
    x = jax.ShapeDtypeStruct((4, 1024), jnp.bfloat16)
    memory = scaled_product.lower(x, weight, np.array([4])).compile().memory_analysis()
    assert 0 < memory.temp_size_in_bytes < 65_536 * 1024 // 4


@pytest.mark.parametrize(
    ("backend", "dtype"), [*BACKENDS, pytest.param("pallas", "bfloat16", marks=MATRIX)]
)
@pytest.mark.parametrize(
    ("width", "group"), [(96, 1), pytest.param(128, 7, marks=pytest.mark.slow)]
)
def test_attention_over_fp8_pages(backend, dtype, width, group):
    site = partial(Site, dtype=dtype, width=width, heads=2, group=group, fp8_kv=True)
    prefill, decode = site("prefill_attention"), site("decode_attention")
    check(backend, prefill, samples.paged(prefill, [70], [(2, 2), (37, 190)], 4, tokens=64))
    check(backend, decode, samples.paged(decode, [1, 64, 1100], [(3, 9)], 5, tokens=8))


@pytest.mark.parametrize("op", ["prefill_attention", "decode_attention"])
def test_hopper_presumes_pallas_over_fp8_pages_and_tries_triton_too(op):
    pytest.importorskip("triton")
    site = Site(op, "bfloat16", 128, heads=8, group=4, fp8_kv=True)
    candidates = Selection("auto", CARDS["h100"].chip, gpu=True).candidates(site)
    assert list(dict.fromkeys(each.backend for each in candidates)) == ["pallas", "triton", "xla"]


@rowwise_backends
def test_keys_and_values_take_the_nearest_fp8_code_and_large_ones_saturate(backend, dtype):
    site = Site("rotary_kv_write", dtype, 96, 2, 3, fp8_kv=True, rotary_half=16)
    sample = samples.rotary(site, 21, 13)
    qkv, cos, sin, pages, slots, _, scales = sample.args
    qkv[0, :, -2:] *= 3000
    qkv[1, :, -2:] /= 300  # to FP8's subnormal values
    qkv[2, :, -1, :2] = np.inf, -np.inf
    q, written = run(backend, site, sample)

    arguments = *map(exactly, (qkv, cos, sin)), float64.fp8(pages), slots, None, scales
    expected_q, expected = float64.rotary_kv_write(*arguments, **sample.options)
    np.testing.assert_allclose(
        np.float64(q[:13]), expected_q[:13], rtol=TOLERANCE[dtype], atol=1e-5
    )
    assert np.abs(expected).max() > 5000
    np.testing.assert_array_equal(float64.fp8(written), nearest_fp8(expected.clip(-1e4, 1e4)))
