"""Each private import and workaround still does its job."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmm import compat
from jaxmm.memory.cards import CARDS, compile_only_mesh, has_cuda_plugin
from jaxmm.ops.kernel import Launch, Tiles
from tests.support import ROOT

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from jaxmm.pallas.triton.call import call  # noqa: E402


@triton.jit
def total(x_ptr, count_ptr, out_ptr, SIZE: tl.constexpr):
    """Sums `count` rows, with a loop bound from memory and a function from Triton's library."""
    result = 0.0
    for row in range(tl.load(count_ptr)):
        result += tl.sum(tl.load(x_ptr + row * SIZE + tl.arange(0, SIZE)))
    tl.store(out_ptr, result)


def launch_total(x, count, interpret):
    launch = Launch(CARDS["h100"].chip, Tiles(warps=1, stages=1), interpret)
    out = jax.ShapeDtypeStruct((1,), x.dtype)
    return call(total, launch, (1,), [x, count], [out], SIZE=x.shape[1])[0]


def interpreted_total(rows, count):
    arrays = np.ones((rows, 8), "f4"), np.array([count], "i4"), np.zeros(1, "f4")
    compat.interpret_triton(total, (1,), arrays, SIZE=8)
    return arrays[2].item()


def lower_for_h100(function, size):
    if not has_cuda_plugin():
        pytest.skip("needs the plan extra")
    sharding = jax.NamedSharding(compile_only_mesh(CARDS["h100"]), jax.P())
    shapes = ((4, size), "f4"), ((1,), "i4")
    return jax.jit(function).lower(*(jax.ShapeDtypeStruct(*s, sharding=sharding) for s in shapes))


def in_fresh_process(code, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_PLATFORMS"} | variables
    command = [sys.executable, "-c", f"import os, sys; from jaxmm import compat; {code}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_jax_starts_quietly_and_without_triton():
    stderr = in_fresh_process(
        "assert not compat.jax_has_started(); compat.start_jax(); assert compat.jax_has_started();"
        "assert 'triton' not in sys.modules"
    )
    assert "Traceback" not in stderr


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter needs JAX 0.12")
@pytest.mark.parametrize(("memory", "value"), [("nan", np.nan), ("zero", 0)])
def test_the_mosaic_interpreter_runs_a_kernel_as_its_options_say(memory, value):
    def write_the_first_row(out_ref):
        out_ref[0] = jnp.ones(128)

    kernel = plgpu.kernel(
        write_the_first_row,
        out_type=jax.ShapeDtypeStruct((2, 128), "f4"),
        interpret=compat.mosaic_interpreter(uninitialized_memory=memory),
    )
    np.testing.assert_array_equal(kernel(), [[1] * 128, [value] * 128])


def test_importing_jax_triton_keeps_the_triton_cache_setting(tmp_path):
    code = "compat.jax_triton(); assert 'TRITON_CACHE_DIR' in os.environ"
    in_fresh_process(code, TRITON_CACHE_DIR=str(tmp_path))


def test_jax_triton_finds_the_nvidia_back_end():
    assert compat.jax_triton().triton_lib.cb.__name__ == "triton.backends.nvidia.compiler"


def test_an_unused_launch_is_dropped():
    def twice(x, count):
        launch_total(x + 1, count, interpret=False)
        return launch_total(x, count, interpret=False)

    assert lower_for_h100(twice, 8).as_text().count("@triton_kernel_call") == 1


def test_ptx_is_of_a_version_that_cuda_12_9_reads():
    from tests.pallas.test_triton_compile import Site, build

    assert ".version 8.8" in build(Site("gelu", "bfloat16", 64), "h100")[0].ptx


def test_the_interpreter_runs_loops_and_library_functions():
    assert interpreted_total(rows=4, count=3) == 24


@pytest.mark.slow
def test_the_interpreter_does_not_import_pytorch_where_it_is_installed(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}", prepend=os.pathsep)
    in_fresh_process(
        "from tests import test_compat; assert test_compat.interpreted_total(4, 3) == 24"
    )


def test_the_interpreter_refuses_to_read_past_an_array():
    with pytest.raises(triton.TritonError, match="outside its arrays"):
        interpreted_total(rows=4, count=5)


def test_the_interpreter_leaves_the_language_as_it_was():
    def language():
        owners = tl, tl.core, tl.math, tl.tensor, triton.JITFunction
        return [{name: getattr(owner, name, None) for name in vars(owner)} for owner in owners]

    before = language()
    interpreted_total(rows=1, count=1)
    assert language() == before


def test_threads_interpret_and_compile_at_once():
    def interpret(count):
        return jax.jit(launch_total, static_argnums=2)(
            np.ones((300, 8), "f4"), np.array([count], "i4"), True
        ).item()

    def lower(size):
        return lower_for_h100(lambda x, count: launch_total(x, count, False), size)

    with ThreadPoolExecutor(6) as pool:
        lowered = [pool.submit(lower, size) for size in (16, 32, 64)]
        assert list(pool.map(interpret, range(290, 300))) == [8 * n for n in range(290, 300)]
        assert all("triton_kernel_call" in future.result().as_text() for future in lowered)


def test_a_direct_call_skips_unused_arguments_uploads_and_donates():
    def function(weights, pool, upload):
        return {"pool": pool + weights[1] * upload}, None

    weights = [jnp.full(3, 7.0), jnp.full(2, 3.0)]
    pool, upload = jnp.ones(2), np.array([1, 2], np.float32)
    compiled = jax.jit(function, donate_argnums=1).lower(weights, pool, upload).compile()
    weights[0].delete()  # JAX's own call would refuse this
    call = compat.direct_call(compiled, weights)
    results, nothing = call(pool, upload)
    assert (results["pool"].tolist(), nothing, pool.is_deleted()) == ([4, 7], None, True)
    weights[1].delete()
    with pytest.raises(jax.errors.JaxRuntimeError):
        call(results["pool"], upload)
