"""Finding the card, and taking its memory."""

import pytest

from jaxmm.common.units import GIB, MIB
from tests.fake_tools import fake_tool
from tests.support import TINY

pytestmark = pytest.mark.slow

CARD_BYTES = 84_942_979_072
CONTEXT_BYTES = 520 * MIB
START = """
import os, jax, pytest
from jaxmm import PlanError, SettingsError
from jaxmm.options.settings import Settings
from jaxmm.memory import pool
from jaxmm.memory.driver import Driver
from jaxmm.memory.target import check_gpu_setup, find_target
from jaxmm.common.units import GIB, MIB
from tests.standin import map_state
"""


@pytest.mark.parametrize(
    ("given", "budget_gib"),
    [({}, 18.5), ({"memory": "4GiB"}, 4), ({"gpu_memory_utilization": 0.1}, 7.75)],
)
def test_the_pool_is_taken_at_once_and_leaves_the_reserve_outside(cards, given, budget_gib):
    free = CARD_BYTES - CONTEXT_BYTES - 60 * GIB
    script = f"""{START}
target = find_target(Settings.parse({given}))
assert target.budget_bytes == {budget_gib} * GIB
taken = {free} - Driver().memory()[0]
assert target.budget_bytes - target.reserve_bytes < taken < target.budget_bytes - 512 * MIB
assert "XLA_CLIENT_MEM_FRACTION" not in os.environ
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
map_state().others_bytes += 300 * MIB
assert target.used_outside_pool() == 300 * MIB
"""
    cards(others_bytes=60 * GIB).passes(script, XLA_PYTHON_CLIENT_PREALLOCATE="false")


@pytest.mark.parametrize(
    ("variables", "threads"), [({}, 1), ({"PJRT_GPU_ENABLE_ASYNC_DISPATCH": "0"}, 0)]
)
def test_xla_has_a_thread_for_launches_unless_that_is_turned_off(cards, variables, threads):
    script = f"""{START}
from pathlib import Path
find_target(Settings())
names = [file.read_text().strip() for file in Path("/proc/self/task").glob("*/comm")]
assert names.count("py_xla_dispatch") == {threads}, names
"""
    cards().passes(script, **variables)


def test_more_than_is_free_is_refused(cards):
    cards(others_bytes=60 * GIB).passes(rf"""{START}
with pytest.raises(SettingsError, match=r"70\.00 GiB is more than the 18\.60 GiB"):
    find_target(Settings.parse({{"memory": "70GiB"}}))
""")


def test_a_pool_that_the_host_program_made_bounds_the_plan(cards):
    script = f"""{START}
held = jax.jit(lambda: jax.lax.empty((1, GIB), "uint8"))()
target = find_target(Settings())
assert 1.5 * GIB < target.budget_bytes - target.reserve_bytes < 2 * GIB
"""
    cards().passes(script, XLA_CLIENT_MEM_FRACTION=str(3 * GIB / CARD_BYTES))


def test_a_second_server_plans_with_what_the_first_left_before_that_has_loaded(cards):
    second = f"{START}\nprint(find_target(Settings()).budget_bytes)"
    done = cards().passes(f"""{START}
import subprocess, sys
find_target(Settings.parse({{"memory": "5GiB"}}))
subprocess.run([sys.executable, "-c", {second!r}], check=True)
""")
    # 9.1 GiB were free. The first took a context and a pool, and the second a context.
    assert int(done.stdout) == 3.75 * GIB


@pytest.mark.parametrize("rival_gib", [74, 78.5])
def test_a_pool_that_a_rival_cut_short_is_not_planned_with(cards, rival_gib):
    cards().passes(f"""{START}
from jaxmm.errors import PoolTooLargeError
take_pool = pool.take_pool

def after_a_rival(*arguments):
    map_state().others_bytes = int({rival_gib} * GIB)
    return take_pool(*arguments)

pool.take_pool = after_a_rival
with pytest.raises(PoolTooLargeError, match="another program is starting on this GPU"):
    find_target(Settings())
""")


@pytest.mark.parametrize("used", [1, 2])
def test_only_the_gpus_in_use_get_a_context(cards, used):
    four = cards(gpus=4)
    four.passes(f"""{START}
target = find_target(Settings(tensor_parallel_size={used}))
assert target.mesh.size == {used}
assert target.with_count(4).mesh.size == 4 and not target.with_count(8)
with pytest.raises(SettingsError, match="JAX has been given {used}.*jax_cuda_visible_devices"):
    find_target(Settings(tensor_parallel_size=4))
with pytest.raises(SettingsError, match="needs 8 GPUs, and 4 are visible"):
    find_target(Settings(tensor_parallel_size=8))
""")
    assert four.counts().contexts == used


def test_the_gpu_that_jax_was_given_is_the_one_measured(cards):
    four = cards(gpus=4)
    four.passes(f"""{START}
jax.config.update("jax_cuda_visible_devices", "2")
target = find_target(Settings())
assert target.mesh.devices[0].local_hardware_id == 2 and Driver().memory()[0] < 2 * GIB
""")
    assert four.counts().contexts == 1


def test_a_broken_driver_is_named_and_nothing_is_served(cards):
    done = cards(init_error=803).run("-m", "jaxmm", "serve", TINY, "--port=0")
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)" in line and "JAX_PLATFORMS=cpu" in line


@pytest.mark.parametrize(
    ("driver", "variables", "gpu", "name"),
    [
        ({"init_error": 803}, {"JAX_PLATFORMS": "cpu"}, None, "cpu"),
        ({"gpus": 0}, {}, None, "cpu"),
        ({"init_error": 803}, {}, "l4", "l4"),
    ],
    ids=["on-purpose", "no-card", "forecast"],
)
def test_the_cpu_and_forecasts_need_no_working_driver(cards, driver, variables, gpu, name):
    script = f"{START}\nassert find_target(Settings(), {gpu!r}).name == {name!r}"
    cards(**driver).passes(script, **variables)


def test_a_gpu_on_which_jax_cannot_start_is_not_swapped_for_the_cpu(cards):
    script = f"""{START}
with pytest.raises(PlanError, match="JAX could not start on it.*JAX_PLATFORMS=cpu"):
    find_target(Settings())
"""
    cards().passes(script, XLA_PYTHON_CLIENT_COLLECTIVE_MEM_SIZE_MB="many")


def test_settings_that_defeat_the_plan_are_refused_before_the_card_is_touched(cards):
    untouched = cards()
    untouched.passes(f"""{START}
import jaxmm
for name, value in [
    ("XLA_PYTHON_CLIENT_ALLOCATOR", "platform"),
    ("XLA_PYTHON_CLIENT_ALLOCATOR", "VMM"),
    ("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async"),
    ("TF_FORCE_UNIFIED_MEMORY", "1"),
    ("XLA_FLAGS", "--xla_gpu_command_buffer_update_mode=SKIP_TEMP"),
    ("XLA_FLAGS", "--xla_gpu_temp_buffer_use_separate_color"),
]:
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SettingsError, match=name):
        patch.setenv(name, value)
        jaxmm.plan({str(TINY)!r})
os.environ.update(XLA_PYTHON_CLIENT_ALLOCATOR="bfc", TF_FORCE_UNIFIED_MEMORY="0")
check_gpu_setup(Settings())
os.environ.update(dict.fromkeys(pool.POOL_VARIABLES, "0.5"))
with pytest.raises(SettingsError, match="only one of"):
    check_gpu_setup(Settings())
""")
    assert untouched.counts().contexts == 0


def test_a_ptxas_that_jax_distrusts_is_refused(cards, tmp_path):
    fake_tool(tmp_path / "site/nvidia/cuda_nvcc/bin/ptxas", "12.8.93")
    cards().passes(f"""import sys; sys.path.insert(0, {str(tmp_path / "site")!r})
{START}
import jaxmm
with pytest.raises(SettingsError, match="12.8.93 cannot be trusted.*12.9.86"):
    jaxmm.plan({str(TINY)!r})
check_gpu_setup(Settings(kernels="xla"))
""")
