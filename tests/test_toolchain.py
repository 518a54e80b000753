"""GPU programs are assembled by the wheel's tools, whatever else the machine has."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jaxmm import compat
from jaxmm.common import compilers
from jaxmm.common.compilers import find_ptxas, software
from jaxmm.engine.setup import open_model, set_up_planner
from jaxmm.options.settings import Settings
from jaxmm.runtime.limits import Limits
from jaxmm.tuning.child import TrialProcess
from tests.fake_tools import fake_tool
from tests.support import TINY, needs_gpu_compiler

pytestmark = needs_gpu_compiler


@pytest.fixture
def old_toolkit(tmp_path, monkeypatch):
    """CUDA 12.4, first on PATH and in every variable that names a toolkit."""
    root = tmp_path / "cuda-12.4"
    for name in ("ptxas", "nvlink", "nvcc"):
        fake_tool(root / "bin" / name, "12.4.131")
    libdevice = root / "nvvm/libdevice/libdevice.10.bc"
    libdevice.parent.mkdir(parents=True)
    libdevice.touch()  # a library of no functions, so a program that needs one of them fails
    monkeypatch.setenv("PATH", str(root / "bin"), prepend=os.pathsep)
    for variable in ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"):
        monkeypatch.setenv(variable, str(root))
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(root / "bin/ptxas"))
    monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path / "cache"))
    return root


@pytest.fixture
def found_anew():
    """The key of stored outcomes, as a new process would make it."""

    def forget():
        find_ptxas.cache_clear()
        software.cache_clear()

    yield lambda: forget() or software()
    forget()


def compile_attention():
    """Programs that hold each Mosaic kernel, among Triton's and XLA's own."""
    model = set_up_planner(open_model(TINY, Settings()), Settings(), "h100").programs
    programs, resident = model.programs(Limits(128, 16, 1, 64), pages=8)
    last = {program.stage: program for program in programs}
    texts = [model.compiler.hlo_text(last[stage], resident) for stage in ("vision", "text")]
    return "".join(texts), model.kernels(), software()


@pytest.mark.slow
def test_an_old_ptxas_on_the_path_changes_nothing(old_toolkit):
    with TrialProcess() as child:
        text, kernels, key = child.set_up(compile_attention)
    assert kernels["vit_attention"] == kernels["prefill_attention"] == "pallas"
    assert all(kind in text for kind in ("mosaic_gpu", "triton_kernel_call", " fusion("))
    assert not list(old_toolkit.glob("bin/*.calls"))
    assert key == software()


def test_a_host_program_keeps_its_own_toolkit_but_for_ptxas(old_toolkit):
    before = dict(os.environ)
    compat.use_the_wheels_tools()
    compat.use_the_wheels_tools()
    first, *others = os.get_exec_path()
    assert os.environ | {"PATH": os.pathsep.join(others)} == before
    assert [tool.name for tool in Path(first).iterdir()] == ["ptxas"]
    assert Path(shutil.which("ptxas")).samefile(find_ptxas().path)


def test_importing_jaxmm_leaves_the_path_alone(old_toolkit):
    code = "import os; was = os.environ['PATH']; import jaxmm.llm; assert os.environ['PATH'] == was"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_wheels_ptxas_comes_first_though_the_cache_cannot_be_written(old_toolkit, tmp_path):
    (tmp_path / "cache").write_text("a file, in the folder's place")
    compat.use_the_wheels_tools()
    assert Path(shutil.which("ptxas")).samefile(find_ptxas().path)


@pytest.mark.parametrize("exposed", [".", "cache", "cache/tools"])
def test_no_folder_that_others_could_fill_goes_on_the_path(old_toolkit, tmp_path, exposed):
    (tmp_path / "cache/tools").mkdir(parents=True)
    (tmp_path / exposed).chmod(0o777)
    compat.use_the_wheels_tools()
    assert Path(os.get_exec_path()[0]) == find_ptxas().path.parent


def test_with_no_wheel_outcomes_are_stored_under_the_ptxas_that_runs(
    old_toolkit, found_anew, monkeypatch
):
    with_the_wheel = found_anew()
    monkeypatch.setattr(
        compilers, "_WHEEL_ROOTS", dict.fromkeys(compilers._WHEEL_ROOTS, "nvidia/absent")
    )
    old = found_anew()
    assert find_ptxas() == (old_toolkit / "bin/ptxas", (12, 4, 131), False)
    fake_tool(old_toolkit / "bin/ptxas", "13.1.80")
    assert len({with_the_wheel, old, found_anew()}) == 3
