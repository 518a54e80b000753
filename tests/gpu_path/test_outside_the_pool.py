"""Memory that runs short beside XLA's pool, with the real client's own errors."""

import re

import pytest

from jaxmm.common.units import GIB, MIB
from tests.support import TINY, flags_of

pytestmark = pytest.mark.slow

FEW_PROGRAMS = {
    "kernels": "triton",
    "max_num_seqs": 1,
    "max_num_batched_tokens": 16,
    "max_image_tokens": 16,
    "max_model_len": 128,
    "kv_cache_memory_bytes": "1MiB",
}
NEVER = 1000 * GIB


@pytest.mark.parametrize(
    ("need", "devices", "cause"),
    [
        ("blas_needs_bytes", 1, "(?i)blas"),
        ("graph_needs_bytes", 1, "(?i)graph"),
        ("module_needs_bytes", 1, "CUBIN"),
        ("nccl_needs_bytes", 2, "NCCL"),
    ],
)
def test_a_start_names_the_shortage_and_says_what_to_set(cards, need, devices, cause):
    cards(gpus=devices, **{need: NEVER}).passes(f"""
import re, pytest
from jaxmm import LLM, PlanError
with pytest.raises(PlanError, match="outside XLA's pool.*gpu_memory_utilization=0") as raised:
    LLM({str(TINY)!r}, tensor_parallel_size={devices}, **{FEW_PROGRAMS})
assert re.search({cause!r}, str(raised.value)), raised.value
""")


def test_a_constant_that_finds_no_room_is_a_shortage_outside_the_pool(cards):
    """This XLA keeps a program's constants in a module of code, so loading that is what fails."""
    cards().passes("""
import jax, numpy as np, pytest
from jaxmm.options.settings import Settings
from jaxmm.memory.target import find_target
from jaxmm.runtime.shortage import shortage
from tests.standin import map_state

find_target(Settings())
table = np.random.default_rng(0).random(64, np.float32)
lowered = jax.jit(lambda: table).lower()
map_state().module_needs_bytes = 1 << 40
with pytest.raises(RuntimeError) as raised:
    lowered.compile({"xla_gpu_autotune_level": 0})().block_until_ready()
assert shortage(raised.value) == "outside"
""")


def test_a_command_starts_again_with_a_pool_that_leaves_enough(cards):
    hungry = cards(blas_needs_bytes=1200 * MIB)
    done = hungry.run(
        "-m", "jaxmm", "generate", *flags_of(FEW_PROGRAMS), "--max-tokens=2", TINY, "Hi"
    )
    assert done.returncode == 0, done.output
    assert len(re.findall("Starting again", done.stderr)) == 1


def test_a_graph_that_cannot_be_built_while_serving(cards):
    cards().passes(f"""
import logging, jax, pytest
from jaxmm import LLM, EngineError, SamplingParams
from tests.standin import map_state
from tests.support import user

state = map_state()
params = SamplingParams(max_tokens=8, ignore_eos=True)

def lose_the_graphs():
    # XLA drops every graph of the process when it loads another program that has one.
    def chain(x):
        for _ in range(8):
            x = jax.lax.optimization_barrier(x + 1)
        return x
    jax.jit(chain).lower(1.0).compile()
    state.graph_needs_bytes = {NEVER}

def relent(record):
    state.graph_needs_bytes = 0
    return True

with LLM({str(TINY)!r}, **{FEW_PROGRAMS}) as llm:
    lose_the_graphs()
    logging.getLogger("jaxmm").addFilter(relent)  # when the engine warns, the shortage ends
    assert len(llm.chat(user("Hi"), params).token_ids) == 8
    assert llm.stats.rebuilds == 1
    built = state.graph_builds
    llm.chat(user("Hi again"), params)
    assert state.graph_builds == built

    logging.getLogger("jaxmm").removeFilter(relent)
    lose_the_graphs()
    with pytest.raises(EngineError, match="outside XLA's pool.*gpu_memory_utilization"):
        llm.chat(user("Hi"), params)
    assert "Recorded commands" not in llm.stats.error
""")
