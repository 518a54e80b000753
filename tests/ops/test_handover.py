"""Sums that are left to a norm, and rows that are rounded to FP8 for a product."""

import jax
import numpy as np
import pytest

from jaxmm.ops import samples
from jaxmm.ops.handover import MOST_RUNS, plain
from jaxmm.ops.kernel import Site
from jaxmm.ops.samples import USUAL_FORMATS
from tests.ops import float64
from tests.ops.test_backends import TOLERANCE, check, exactly, rowwise_backends, run

ROUNDING_SITES = [
    Site("rms_norm", "float16", 1152, terms=MOST_RUNS, fp8_result="only"),
    Site("rms_norm", "float16", 96, residual=False, fp8_result="also"),
    Site("gated_silu", "float16", 3420, fp8_result="only"),
    Site("gated_gelu", "float16", 704, fp8_result="only"),
]
both_backends = pytest.mark.parametrize("backend", ["xla", "triton"])


def check_rounded(site, sample, result):
    """Each code is within half a step of FP8 of its value, and a row's largest takes the last."""
    options = {name: value for name, value in sample.options.items() if name != "fp8_use"}
    expected = getattr(float64, site.op)(*map(exactly, sample.args), **options)
    if site.op == "rms_norm":
        result, expected = result[0], expected[0]
    result = jax.tree.map(lambda x: np.asarray(x)[sample.rows], result)
    expected = expected[sample.rows]
    largest = np.abs(expected).max(axis=1, keepdims=True)
    rounding = TOLERANCE[site.dtype] * largest / 4  # of the inputs' sum, in the site's type
    np.testing.assert_allclose(448 * result.scales, largest[:, 0], rtol=TOLERANCE[site.dtype])
    assert (np.abs(exactly(result) - expected) <= np.abs(expected) / 16 + rounding).all()
    step = 0 if site.fp8_result == "also" else np.abs(expected) / 16
    assert (np.abs(np.float64(result.values) - expected) <= step + 2 * rounding).all()


@both_backends
@pytest.mark.parametrize("site", ROUNDING_SITES, ids=lambda site: f"{site.op}-{site.fp8_result}")
def test_a_result_is_rounded_to_fp8(backend, site):
    sample = samples.rowwise(site, 21, 13)
    check_rounded(site, sample, run(backend, site, sample))


@rowwise_backends
@pytest.mark.parametrize("runs", [1, 3, MOST_RUNS])
def test_a_norm_adds_a_products_runs(backend, dtype, runs):
    site = Site("rms_norm", dtype, 576, terms=MOST_RUNS)
    check(backend, site, samples.rowwise(site, 21, 13, runs=runs))


@rowwise_backends
@pytest.mark.parametrize("shared", [False, True])
def test_a_norm_adds_experts_by_their_shares(backend, dtype, shared):
    site = Site("rms_norm", dtype, 576, terms=10, has_shares=True, shared_expert=shared)
    check(backend, site, samples.rowwise(site, 21, 13))


@rowwise_backends
@pytest.mark.parametrize(("experts", "terms", "shared"), [(7, 0, False), (16, MOST_RUNS, True)])
def test_a_norm_scores_the_experts(backend, dtype, experts, terms, shared):
    site = Site("router_norm", dtype, 576, outputs=experts, terms=terms, shared_expert=shared)
    check(backend, site, samples.router_norm(site, 8, 5))


@both_backends
def test_a_norm_that_scores_the_experts_rounds_to_fp8_too(backend):
    site = Site("router_norm", "float16", 96, outputs=4, shared_expert=True, fp8_result="also")
    sample = samples.router_norm(site, 8, 5)
    norm = site._replace(op="rms_norm")
    check_rounded(norm, samples.rowwise(norm, 8, 5), run(backend, site, sample))


@both_backends
@pytest.mark.parametrize("format", ["fp8", "fp8 blocks"])
def test_a_product_takes_rounded_rows_and_leaves_its_terms(backend, format):
    site = Site("scaled_product", "float16", 2048, outputs=128, weights=USUAL_FORMATS[format])
    site = site._replace(few_rows=True, fp8_input=True)
    sample = samples.scaled(site, 5, 3)
    terms = run(backend, site, sample._replace(options={"as_terms": True}))
    assert terms.values.shape[1] == (4 if backend == "triton" else 1)
    expected = float64.product(*map(exactly, sample.args[:2]))[:3]
    error = np.linalg.norm(np.float64(plain(terms)[:3]) - expected, axis=1)
    assert (error < TOLERANCE["float16"] * np.linalg.norm(expected, axis=1)).all()


@both_backends
def test_the_experts_take_rounded_rows(backend):
    site = Site("grouped_product", "float16", 256, 3, 2, outputs=256, gated=True, fp8_input=True)
    site = site._replace(weights=USUAL_FORMATS["fp8 blocks"], few_rows=True)
    check(backend, site, samples.routed(site, 9, 7))
