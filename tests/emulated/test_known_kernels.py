"""The emulator on kernels that JAX ships and tests on Hopper cards, against NumPy in float64."""

import inspect
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmm import compat
from tests.emulator import emulate
from tests.ops.test_backends import TOLERANCE
from tests.support import needs_gpu_compiler

pytestmark = [needs_gpu_compiler, pytest.mark.matrix]

hopper_matmul = pytest.importorskip("jax.experimental.pallas.ops.gpu.hopper_matmul_mgpu")
hopper_attention = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention_mgpu")


def normal(seed, dtype, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.dtype(dtype))


def emulated(function, *arguments):
    call = compat.lower_mosaic(function, arguments)
    out_type = jax.eval_shape(function, *arguments)
    with emulate() as emulation:
        result = jax.jit(partial(call, out_type=out_type))(arguments)
        result = np.asarray(result, np.float64)
    assert [ran.target for ran in emulation.launches] == ["sm_90a"]
    return result


def row_error(result, expected):
    return (np.linalg.norm(result - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


@pytest.mark.parametrize(
    ("dtype", "tile_m", "tile_n", "tile_k", "split"),
    [
        ("bfloat16", 64, 64, 64, "N"),
        ("float16", 128, 128, 32, "M"),
        ("bfloat16", 64, 64, 16, "M"),
    ],
)
def test_jaxs_warp_specialised_product(monkeypatch, dtype, tile_m, tile_n, tile_k, split):
    """Its three blocks take several tiles each, through a ring that wraps, with each swizzle."""
    monkeypatch.setattr(hopper_matmul, "get_num_sms", lambda: 3)
    split = hopper_matmul.MatmulDimension[split]
    config = hopper_matmul.TuningConfig(tile_m, tile_n, tile_k, 3, wg_dimension=split)
    a, b = normal(0, dtype, 512, 320), normal(1, dtype, 320, 256)
    result = emulated(lambda a, b: hopper_matmul.matmul(a, b, None, config), a, b)
    assert row_error(result, np.float64(a) @ np.float64(b)) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("kernel", "width", "causal"),
    [
        ("_attention_forward", 64, False),
        ("_attention_forward", 128, True),
        ("attention_with_pipeline_emitter", 128, False),
    ],
)
def test_jaxs_flash_attention(monkeypatch, kernel, width, causal):
    dtype = "float16"  # the only type that its shared memory has
    function = inspect.unwrap(getattr(hopper_attention, kernel))  # without its jax.jit
    # It asks CUDA's runtime for its version, only to refuse an older ptxas than ours.
    versions = SimpleNamespace(cuda_runtime_get_version=lambda: 12_091)
    monkeypatch.setattr(hopper_attention, "cuda_versions", versions)
    config = hopper_attention.TuningConfig(64, 64, max_concurrent_steps=2, causal=causal)
    q = normal(0, dtype, 1, 384, 2, width)
    k, v = normal(1, dtype, 1, 384, 1, width) / 4, normal(2, dtype, 1, 384, 1, width)
    result = emulated(lambda *qkv: function(*qkv, config), q, k, v)

    scores = np.einsum("qhd,kd->hqk", np.float64(q[0]), np.float64(k[0, :, 0]))
    if causal:
        scores = np.where(np.tri(384, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    expected = np.einsum("hqk,kd->qhd", weights, np.float64(v[0, :, 0]))
    assert row_error(result[0], expected) < TOLERANCE[dtype]
