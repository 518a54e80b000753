"""Every program of the published model, compiled for real cards."""

import json
import re
from collections import Counter

import jax
import jax.numpy as jnp
import pytest

from jaxmm import PlanError
from jaxmm.common.units import MIB, PAGE
from jaxmm.engine.setup import open_model, set_up_planner
from jaxmm.options.settings import Settings
from jaxmm.runtime.limits import Limits
from jaxmm.runtime.program import Program
from jaxmm.runtime.resident import byte_size
from tests.support import DATA, TINY, needs_gpu_compiler

DECODER_LAYERS, VIT_LAYERS = 30, 12


@needs_gpu_compiler
@pytest.mark.parametrize(("gpu", "attention"), [("h100", "pallas"), ("a100-80gb", "triton")])
@pytest.mark.parametrize(
    "limits",
    [
        pytest.param({"max_num_seqs": 4, "max_num_batched_tokens": 128}, id="few-buckets"),
        pytest.param({}, id="defaults", marks=pytest.mark.matrix),
    ],
)
@pytest.mark.slow
def test_every_program_compiles_with_our_kernels_and_an_aliased_pool(
    smolvlm, own_cache, capfd, gpu, attention, limits
):
    settings = Settings(**limits)
    planner = set_up_planner(open_model(smolvlm, settings), settings, gpu)
    plan, model = planner.plan(), planner.programs
    assert any("kernels are assumed" in note for note in plan.notes)
    assert plan.fits and plan.budget_bytes - 2 * MIB < plan.total_bytes <= plan.budget_bytes
    assert plan.kv_cache_bytes == plan.kv_cache_tokens * DECODER_LAYERS * 2 * 3 * 64 * 2
    assert plan.weights_bytes == 2 * 256_484_928
    assert "remat" not in capfd.readouterr().err
    assert len(plan.kernels) == 9
    for op, backend in plan.kernels.items():
        assert backend == (attention if op.endswith("attention") else "triton")

    # How often each stage must call attention kernels, and then the others.
    calls = {
        "vision": (VIT_LAYERS, 3 * VIT_LAYERS + 1),
        "decode": (DECODER_LAYERS, 4 * DECODER_LAYERS + 1),
        "mixed": (2 * DECODER_LAYERS, 4 * DECODER_LAYERS + 1),
    }
    executables = model.executables(plan.limits, plan.kv_cache_tokens // PAGE, snapshots=0)
    # The forecast compiled only the largest, and must have found the peak of them all.
    memories = [executable.memory for executable in executables]
    assert set(plan.programs) < set(memories)
    assert max(memory.temp_bytes for memory in memories) == plan.peak_program.temp_bytes
    for program, compiled, _ in executables:
        targets = re.findall(r'custom_call_target="(mosaic|triton)', compiled.as_text())
        attentions, others = calls.get(program.name.split("_")[0], (0, 0))
        if attention == "pallas":
            assert targets.count("mosaic") >= attentions and targets.count("triton") >= others
        else:
            assert targets.count("triton") >= attentions + others and "mosaic" not in targets
        if program.stage == "text":
            analysis = compiled.memory_analysis()
            assert analysis.alias_size_in_bytes >= plan.kv_cache_bytes
            assert analysis.temp_size_in_bytes < plan.kv_cache_bytes / DECODER_LAYERS / 10

    final = {program.name: program.temp_bytes for program in plan.programs}
    for probed in model.probe(plan.limits).programs:  # over another pool
        assert final[probed.name] == probed.temp_bytes


@needs_gpu_compiler
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixed_128", {}),
        ("sample_8", {}),
        ("sample_8", {"kernels": "xla"}),
        ("decode_8", {"tensor_parallel_size": 2}),
        ("verify_8", {"speculative_config": {"method": "ngram"}}),
    ],
    ids=["mixed", "sampler", "xla-sampler", "two-cards", "drafts"],
)
@pytest.mark.slow
def test_a_program_is_one_cuda_graph_so_the_host_never_waits_inside_it(tmp_path, name, changes):
    settings = Settings(**changes)
    model = set_up_planner(open_model(TINY, settings), settings, "h100").programs
    programs, resident = model.programs(Limits(2048, 16, 8, 128), pages=8)
    [program] = [program for program in programs if program.name == name]
    options = {**model.compiler.options(program), "xla_dump_to": str(tmp_path)}
    model.compiler.lower(program, resident).compile(options)
    [dump] = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (\w+)", dump.read_text(), re.M) == ["kCommandBuffer"]


@needs_gpu_compiler
@pytest.mark.parametrize("name", ["verify_8", "mixed_128", "copy_state"])
@pytest.mark.slow
def test_drafts_and_snapshots_copy_no_pool_of_a_hybrid(tmp_path, name):
    settings = Settings(speculative_config={"method": "mtp"})
    blueprint = open_model(DATA / "tiny-qwen3.5-moe", settings)
    model = set_up_planner(blueprint, settings, "h100").programs
    programs, resident = model.programs(Limits(2048, 16, 8, 128), pages=2**14, snapshots=2**18)
    [program] = [program for program in programs if program.name == name]
    options = {**model.compiler.options(program), "xla_dump_to": str(tmp_path)}
    memory = model.compiler.lower(program, resident).compile(options).memory_analysis()
    pools = [size for size in map(byte_size, resident["caches"]) if size > 64 * MIB]
    assert len(pools) > 2 and memory.temp_size_in_bytes < min(pools)
    [dump] = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (\w+)", dump.read_text(), re.M) == ["kCommandBuffer"]


def compile_without_copies(folder, layers, name):
    """Dumps one program of a decoder of Qwen2.5-VL-7B's shape into `folder`."""
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28}
    sizes |= {"num_key_value_heads": 4, "num_hidden_layers": layers}
    config = {"model_type": "qwen2_5_vl", "text_config": sizes}
    (folder / "config.json").write_text(json.dumps(config))
    model = set_up_planner(open_model(folder, Settings()), Settings(), "h100").programs
    programs, resident = model.programs(Limits(2048, 16, 8, 128), pages=4096)
    [program] = [program for program in programs if program.name == name]
    options = {**model.compiler.options(program), "xla_dump_to": str(folder)}
    compiled = model.compiler.lower(program, resident).compile(options)
    # Beyond cuBLAS's workspace, there is no room for the smallest matrix or a layer's pages.
    assert compiled.memory_analysis().temp_size_in_bytes < (32 + 24) * MIB


@needs_gpu_compiler
@pytest.mark.parametrize(("name", "most"), [("decode_8", 10), ("mixed_128", 13)])
@pytest.mark.slow
def test_a_layer_takes_few_launches_and_copies_no_weight_or_page(tmp_path, name, most):
    """From the difference between two depths."""

    def launches(layers):
        (folder := tmp_path / str(layers)).mkdir()
        compile_without_copies(folder, layers, name)
        [dump] = folder.glob("*thunk_sequence_after_thunk_passes.txt")
        return Counter(re.findall(r"^\s+\d+: k(\w+)", dump.read_text(), re.M))

    each = launches(3) - launches(2)
    print(name, dict(each))
    assert 8 <= each.total() <= most


@needs_gpu_compiler
@pytest.mark.slow
def test_a_towers_biases_are_added_by_its_products():
    settings = Settings()
    model = set_up_planner(open_model(DATA / "tiny-qwen3-vl", settings), settings, "h100").programs
    programs, resident = model.programs(Limits(2048, 16, 8, 128), pages=8)
    tower = next(program for program in programs if program.stage == "vision")
    lines = model.compiler.hlo_text(tower, resident).splitlines()
    products = [line for line in lines if "__cublas" in line]
    gelus = [line for line in lines if "triton_kernel_call" in line and "jit(gelu)" in line]
    gelus = [line for line in gelus if "custom_call_target" in line]
    plain = [product for product in products if '"epilogue":"BIAS' not in product]
    assert len(plain) == len(gelus) < len(products)  # a GELU adds its own


@needs_gpu_compiler
@pytest.mark.parametrize("name", ["decode_1", "sample_1"])
@pytest.mark.slow
def test_a_lone_request_copies_no_weight(tmp_path, name):
    compile_without_copies(tmp_path, 1, name)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_a_pool_that_is_not_updated_in_place_is_refused():
    program = Program("shrinks", "text", lambda pool: (pool[1:], None), (), ("caches",), ())
    resident = {"caches": jax.ShapeDtypeStruct((64, 64), jnp.float32)}
    planner = set_up_planner(open_model(TINY, Settings()), Settings())
    with pytest.raises(PlanError, match="shrinks would copy caches"):
        planner.programs.compiler.compile([program], resident)
