"""No program copies a weight or a cache, in any family or precision.

XLA's choices depend on sizes, so the models have their real widths, and two layers.
"""

import json
import re
import shutil
from collections import defaultdict

import jax
import jax.numpy as jnp
import pytest

from jaxmm import LLM, SamplingParams
from jaxmm.common.units import MIB, PAGE
from jaxmm.engine.setup import open_model, set_up_planner
from jaxmm.memory.cards import CARDS, compile_only_mesh
from jaxmm.models.families import FAMILIES
from jaxmm.ops.rowwise import rotary_kv_write
from jaxmm.options.settings import Settings
from jaxmm.runtime.compiler_options import compiler_options
from jaxmm.runtime.limits import Limits
from tests.runtime.copies import find_copies
from tests.support import DATA, QUANTISED, SHARED, needs_gpu_compiler, needs_shared, user

CONFIGS = SHARED / "model-configs"
MTP = {"speculative_config": {"method": "mtp"}}
NGRAM = {"speculative_config": {"method": "ngram"}}
# These are applied to each token, element by element, so every result holds them.
VECTORS = re.compile(r"bias|norm|taps|rates|kv_scales|scalar|bounds|beside-gains|^token-")
# A patch of 14 by 14 pixels has 588 values, which XLA pads to 592. That is 1.5 MB a vision call.
PATCH_WEIGHTS = ("embed-project-weight", "video-project-weight")

QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
PUBLISHED = [
    "granite-docling-258M",
    "SmolVLM2-2.2B-Instruct",
    "InternVL2-2B",
    "InternVL3-38B-hf",
    "Phi-3-vision-128k-instruct",
    "Qwen2-VL-2B-Instruct",
    "Qwen2.5-VL-7B-Instruct",
    "Qwen3-VL-8B-Instruct",
    "Qwen3-VL-30B-A3B-Instruct",
    "Qwen3-Omni-30B-A3B-Instruct",
    "Qwen3.5-9B",
    "Qwen3.5-35B-A3B",
    "GLM-4.1V-9B-Thinking",
    "GLM-OCR",
    "PaddleOCR-VL",
    "Mistral-Small-3.1-24B-Instruct-2503",
    "gemma-3-27b-it",
    "gemma-4-E4B-it",
    "gemma-4-12B-it",
    "gemma-4-26B-A4B-it",
]
PRECISIONS = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    # Neither kind of quantisation reaches the encoders.
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8", "language_model_only": True},
    "int4": {"quantization": "int4", "language_model_only": True},
}
STORED_QUANTISED = [
    "Qwen2-VL-2B-Instruct-AWQ",
    "Qwen3-VL-30B-A3B-Instruct-FP8",
    "Qwen3.5-27B-FP8",
    "Qwen3.5-27B-GPTQ-Int4",
    "Qwen3.6-27B-W4A16",
    "Qwen3.6-27B-NVFP4",
    "Qwen3.6-35B-A3B-NVFP4",
    "Ministral-3-8B-Instruct-2512",
    "Gemma-4-26B-A4B-NVFP4",
    "Gemma-4-31B-IT-NVFP4",
]
OTHER_SETTINGS = {
    "mtp": ("Qwen3.5-9B", MTP),
    "mtp-one-kv-head-a-card": ("Qwen3.5-35B-A3B", MTP | {"tensor_parallel_size": 2}),
    "mtp-float32": ("Qwen3.5-2B", MTP | {"dtype": "float32"}),
    "mtp-fp8": ("Qwen3.5-27B-FP8", MTP | {"kv_cache_dtype": "fp8"}),
    "mtp-xla": ("Qwen3.5-9B", MTP | {"kernels": "xla", "tensor_parallel_size": 4}),
    "ngram": ("Qwen3-VL-8B-Instruct", NGRAM),
    "triton": ("Qwen3-VL-8B-Instruct", {"kernels": "triton"}),
    "xla": ("Qwen3-VL-8B-Instruct", {"kernels": "xla"}),
    "two-cards": ("Qwen3-VL-8B-Instruct", {"tensor_parallel_size": 2}),
}
# The text models share the decoders above. These hold each format, and each other way to open one.
TINY_FOLDERS = [
    *sorted(QUANTISED.iterdir()),
    *sorted(file.parent for file in DATA.glob("checkpoints/*/config.json")),
]


def shallow(name, folder):
    """A published model's configs, with two layers in each of its stacks."""

    def cut(section):
        for key in {"num_hidden_layers", "depth", "encoder_layers"} & section.keys():
            section[key] = 2
        for key in {"deepstack_visual_indexes", "fullatt_block_indexes"} & section.keys():
            section[key] = [0]
        if kinds := section.get("layer_types"):
            section["layer_types"] = [kinds[0], kinds[-1]]
        if section.get("model_type") == "gemma3_text":
            section["sliding_window_pattern"] = 2
        if section.get("num_kv_shared_layers"):
            section["layer_types"] *= 2
            section |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
        return section

    shutil.copytree(CONFIGS / name, folder / name, copy_function=shutil.copyfile)
    file = folder / name / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text(), object_hook=cut)))
    return file.parent


def watched(program, blueprint):
    """The matrices and the pools, by the names that JAX gives the program's arguments."""
    found = {}
    for place, name in enumerate(program.reads + program.updates):
        argument = f"arguments[{place}]"
        if name == "weights":
            for index, weight in enumerate(blueprint.names):
                if not (VECTORS.search(weight) or weight in PATCH_WEIGHTS):
                    found[f"{argument}[{index}]"] = weight
        elif name == "caches":
            for index, _ in enumerate(blueprint.caches):
                found[f"{argument}[{index}]"] = f"cache {index}"
        elif name == "images" and blueprint.encoders:
            found[argument] = "the image pool"
    return found


def telling(programs):
    """The largest of each kind, and the smallest where that has one row, which XLA treats apart."""
    by_kind = defaultdict(list)
    for program in programs:
        if {"weights", "caches"} & {*program.reads, *program.updates}:
            by_kind[program.name.rpartition("_")[0]].append(program)
    names = {"decode_1", "sample_1", *(each[-1].name for each in by_kind.values())}
    return [program for program in programs if program.name in names]


def copies_in(folder, settings, only=None):
    settings = Settings(**settings)
    blueprint = open_model(folder, settings)
    model = set_up_planner(blueprint, settings, "h100").programs
    limits = Limits(8192, model.image_tokens(512), max_num_seqs=32, max_num_batched_tokens=1024)
    programs, resident = model.programs(
        limits, pages=4096, snapshots=64 * bool(model.request_bytes)
    )
    chosen = [each for each in programs if each.name in only] if only else telling(programs)
    assert len(chosen) >= len(only or ("decode", "mixed", "sample"))
    return [
        f"{program.name}: {copy}"
        for program in chosen
        for copy in find_copies(
            model.compiler.hlo_text(program, resident), watched(program, blueprint)
        )
    ]


def look_up_and_update(x, weight, pool):
    rows = jax.lax.optimization_barrier(pool[x[:, 0].astype(int)])
    return pool.at[x[:, 1].astype(int)].set(rows @ weight.T)


def in_a_loop(function):
    return lambda x, w, pool: jax.lax.while_loop(
        lambda pool: pool[0, 0] < 9, lambda pool: function(x, w, pool), pool
    )


def stack_the_weight(x, weight, pool):
    return pool.at[x[:16, 0].astype(int)].set(x.reshape(16, -1) @ jnp.concat([weight, -weight]))


def reverse_the_pool(_, __, pool):
    return pool[::-1]


@needs_gpu_compiler
@pytest.mark.parametrize(
    ("function", "copied"),
    [
        (look_up_and_update, set()),
        (stack_the_weight, {"weight"}),
        (in_a_loop(reverse_the_pool), {"pool"}),
    ],
    ids=["none", "weight", "pool-in-a-loop"],
)
def test_a_planted_copy_is_found(function, copied):
    sharding = jax.NamedSharding(compile_only_mesh(CARDS["h100"]), jax.P())
    shapes = [jax.ShapeDtypeStruct((n, 256), "bfloat16", sharding=sharding) for n in (32, 256, 999)]
    jitted = jax.jit(lambda x, weight, pool: function(x, weight, pool), donate_argnums=2)
    text = jitted.lower(*shapes).compile(compiler_options()).as_text()
    copies = find_copies(text, {"weight": "weight", "pool": "pool"})
    assert {copy.partition(" ->")[0] for copy in copies} == copied


@needs_gpu_compiler
@pytest.mark.slow
def test_qwen3_5_with_drafts_copies_nothing(tmp_path):
    """Its layers multiply one input by several weights, which XLA would join at every step."""
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_5_9B))
    assert not copies_in(tmp_path, MTP, only=["decode_8"])


def test_the_cpu_writes_a_lone_kv_head_in_place_though_nothing_reads_it():
    """A draft layer's pages are so, in every step that has no drafts."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("tp",)), jax.P())

    def write(qkv, angles, pages, slots):
        return rotary_kv_write(qkv, angles, angles, pages, slots, None, eps=1e-6)[1]

    types = ((4, 1, 6, 256), "f4"), ((4, 32), "f4"), ((512, 2, 1, PAGE, 256), "f4"), ((4,), "i4")
    shapes = [jax.ShapeDtypeStruct(*each, sharding=sharding) for each in types]
    compiled = jax.jit(write, donate_argnums=2, out_shardings=sharding).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < MIB


@pytest.mark.matrix
def test_qwen3_5_with_drafts_and_a_long_context_starts_on_the_cpu():
    limits = {"max_model_len": 8192, "hf_overrides": {"max_position_embeddings": 8192}}
    folder = DATA / "tiny-qwen3.5-moe"
    with LLM(folder, dtype="float32", max_num_seqs=4, **limits, **MTP) as llm:
        reply = llm.chat(user("Hello"), SamplingParams(max_tokens=4, ignore_eos=True))
    assert len(reply.token_ids) == 4


@needs_shared
def test_the_cases_hold_every_family():
    folders = [*(CONFIGS / name for name in PUBLISHED), *TINY_FOLDERS]
    kinds = {json.loads((folder / "config.json").read_text())["model_type"] for folder in folders}
    other_names = {"qwen3_omni_moe_thinker", "glm46v", "lighton_ocr"}
    assert kinds | other_names == FAMILIES.keys()


@needs_gpu_compiler
@pytest.mark.matrix
class TestEveryFamily:
    @needs_shared
    @pytest.mark.parametrize("precision", PRECISIONS)
    @pytest.mark.parametrize("name", PUBLISHED)
    def test_in_each_precision(self, tmp_path, name, precision):
        if name.startswith("gemma-3") and precision == "float16":
            pytest.skip("Gemma 3 refuses float16")
        assert not copies_in(shallow(name, tmp_path), PRECISIONS[precision])

    @needs_shared
    @pytest.mark.parametrize("name", STORED_QUANTISED)
    def test_as_published_quantised(self, tmp_path, name):
        assert not copies_in(shallow(name, tmp_path), {"language_model_only": True})

    @needs_shared
    @pytest.mark.parametrize(("name", "settings"), OTHER_SETTINGS.values(), ids=OTHER_SETTINGS)
    def test_with_other_settings(self, tmp_path, name, settings):
        assert not copies_in(shallow(name, tmp_path), settings | {"language_model_only": True})

    @pytest.mark.parametrize("folder", TINY_FOLDERS, ids=lambda folder: folder.name)
    def test_as_tiny_checkpoints(self, folder):
        assert not copies_in(folder, {"language_model_only": True}, only=["decode_8", "sample_8"])
