"""The product with a plain weight, and its route through a selection."""

import jax
import numpy as np
import pytest

from jaxmm.memory.cards import CARDS
from jaxmm.ops import backends
from jaxmm.ops.calls import Ops
from jaxmm.ops.kernel import Site
from jaxmm.ops.selection import Selection
from jaxmm.tuning.store import Store
from jaxmm.tuning.tuner import tune
from tests.ops import float64
from tests.ops.test_backends import TOLERANCE

CHIP = CARDS["h100"].chip


def multiply(x, weight, dtype=None, setting="auto", gpu=False):
    return Ops(Selection(setting, CHIP, gpu), live=None).product(x, weight, dtype)


def operands(dtype, rows, width):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((n, width)).astype(jax.numpy.dtype(dtype)) for n in (rows, 600)]


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize(
    ("dtype", "result_dtype", "rows"),
    [("float32", None, 5), ("bfloat16", "float32", 1), ("bfloat16", None, 512)],
)
def test_the_product_matches_float64(gpu, dtype, result_dtype, rows):
    x, weight = operands(dtype, rows, 64)
    expected = float64.product(x.astype(np.float64), weight.astype(np.float64))
    result = multiply(x, weight.reshape(3, 200, -1), result_dtype, gpu=gpu)
    assert result.shape == (rows, 3, 200)
    assert result.dtype == (result_dtype or dtype)
    difference = np.asarray(result, np.float64).reshape(rows, 600) - expected
    error = np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1)
    assert error.max() < TOLERANCE[dtype]


@pytest.mark.parametrize("width", [576, 1536, 3584])
def test_one_row_on_the_cpu_matches_float64_and_copies_no_weight(width):
    x, weight = operands("bfloat16", 1, width)
    expected = float64.product(x.astype(np.float64), weight.astype(np.float64))
    compiled = jax.jit(lambda *args: multiply(*args, "float32")).lower(x, weight).compile()
    difference = np.asarray(compiled(x, weight), np.float64) - expected
    assert np.linalg.norm(difference) < TOLERANCE["float32"] * np.linalg.norm(expected)
    assert compiled.memory_analysis().temp_size_in_bytes < weight.nbytes / 2


@pytest.mark.parametrize("setting", ["auto", "pallas", "triton", "xla"])
def test_on_a_gpu_a_plain_product_is_one_bare_dot(setting):
    x, weight = operands("bfloat16", 4, 64)
    traced = jax.make_jaxpr(lambda *args: multiply(*args, setting=setting, gpu=True))(x, weight)
    assert [equation.primitive.name for equation in traced.eqns] == ["dot_general"]


def test_a_plain_product_is_neither_tried_nor_listed(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path))
    site = Site("product", "bfloat16", 64, outputs=48)
    selection = Selection("triton", CHIP, gpu=True)
    assert selection.candidates(site) == [backends.XLA]
    assert selection.by_operation([site]) == {}
    assert tune([site], selection, Store("card")) == ({}, [], True)
