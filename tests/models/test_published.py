"""The published models' own files, from the shared folder."""

import json
import shutil

import pytest

from jaxmm import ModelError, plan
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.common.units import GIB
from jaxmm.engine.setup import open_model
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.loading.checkpoint import unmatched
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.families import FAMILIES
from jaxmm.options.settings import Settings
from jaxmm.runtime.resident import PoolSizes, byte_size, resident_shapes
from tests.support import DATA, SHARED, build, needs_gpu_compiler, needs_shared, noise, user

pytestmark = needs_shared
CONFIGS = SHARED / "model-configs"


def stored_names(model, blueprint):
    index = json.loads((CONFIGS / model / "model.safetensors.index.json").read_text())
    return {blueprint.model.canonical_name(name) for name in index["weight_map"]}


@pytest.mark.parametrize(
    "model",
    [
        "Qwen2-VL-7B-Instruct",
        "Qwen2.5-VL-7B-Instruct",
        "Qwen3-VL-8B-Instruct",
        "Qwen3-VL-30B-A3B-Thinking",
        "AIN-Qwen2-VL-7B",
        "RetinaGPT-Qwen3-VL-8B",
        "Uni-MuMER-Qwen2.5-VL-7B",
    ],
)
def test_the_loader_accounts_for_every_tensor(model):
    blueprint = open_model(CONFIGS / model, Settings())
    assert unmatched(blueprint, stored_names(model, blueprint)) == (set(), set())


def test_internvl2_5s_tensors_are_accounted_for():
    """Its config is not at hand. InternVL2-2B's differs in its sizes, and has fewer layers."""
    settings = Settings(hf_overrides={"llm_config": {"num_hidden_layers": 32}})
    blueprint = open_model(CONFIGS / "InternVL2-2B", settings)
    assert unmatched(blueprint, stored_names("InternVL2_5-8B", blueprint)) == (set(), set())


def test_phi3s_prompt_is_tokenized_as_its_processor_does():
    from transformers import AutoTokenizer

    blueprint = open_model(CONFIGS / "Phi-3-vision-128k-instruct", Settings())
    tokenizer = Tokenizer.load(blueprint.folder, blueprint.processors)
    prompt = build(
        PromptBuilder(tokenizer, blueprint.processors, 4096, 2653, {}),
        user(noise(1344, 1008), "Hi?"),
    )
    reference = AutoTokenizer.from_pretrained(blueprint.folder.path, trust_remote_code=False)
    before, after = reference(["<|user|>\n", "\nHi?<|end|>\n<|assistant|>\n"]).input_ids
    assert prompt.token_ids == before + [32044] * 1921 + after
    assert {32000, 32007} <= tokenizer.stop_ids


@pytest.mark.parametrize(
    ("family", "model", "file", "image"),
    [
        ("qwen2-vl", "Qwen2-VL-7B-Instruct", "chat_template.json", "<|vision_end|>"),
        ("qwen2.5-vl", "Qwen2.5-VL-7B-Instruct", "chat_template.json", "<|vision_end|>"),
        ("qwen3-vl", "Qwen3-VL-4B-Instruct", "chat_template.json", "<|vision_end|>"),
        ("internvl-300m", "InternVL3-8B", "tokenizer_config.json", "</img>\n"),
    ],
)
def test_published_chat_templates_place_images(tmp_path, family, model, file, image):
    shutil.copy(CONFIGS / model / "config.json", tmp_path)
    shutil.copy(CONFIGS / model / file, tmp_path / "chat_template.json")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DATA / f"tiny-{family}" / name, tmp_path)
    blueprint = open_model(tmp_path, Settings())
    tokenizer = Tokenizer.load(blueprint.folder, blueprint.processors)
    messages = [{"role": "system", "content": "Be brief."}, *user(noise(64, 64), "Hi?")]
    prompt = build(PromptBuilder(tokenizer, blueprint.processors, 4096, 256, {}), messages)
    text = tokenizer.backend.decode(prompt.token_ids, skip_special_tokens=False)
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n<")
    assert text.endswith(f"{image}Hi?<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    ("family", "model", "ending"),
    [
        (
            "glm4v",
            "GLM-4.1V-9B-Thinking",
            "<|user|>\n<|begin_of_image|>{}<|end_of_image|>Hi?<|assistant|>\n",
        ),
        ("ministral3", "Ministral-3-8B-Instruct-2512", "[/SYSTEM_PROMPT][INST]{}Hi?[/INST]"),
    ],
)
def test_published_templates_of_other_vocabularies_place_images(tmp_path, family, model, ending):
    shutil.copytree(CONFIGS / model, tmp_path, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DATA / f"tiny-{family}" / name, tmp_path)
    blueprint = open_model(tmp_path, Settings())
    tokenizer = Tokenizer.load(blueprint.folder, blueprint.processors)
    builder = PromptBuilder(tokenizer, blueprint.processors, 4096, 256, {})
    prompt = build(builder, user(noise(112, 56), "Hi?"))
    rows = "[IMG]" * 4 + "[IMG_BREAK]" + "[IMG]" * 4 + "[IMG_END]"
    image = "<|image|>" * 8 if family == "glm4v" else rows
    assert tokenizer.decode(prompt.token_ids).endswith(ending.format(image))


@pytest.mark.parametrize(
    ("tiny", "model", "image"),
    [
        ("gemma3", "gemma-3-4b-it", "\n\n<start_of_image>{}<end_of_image>\n\n"),
        ("gemma4-31b", "gemma-4-31B-it", "<|image>{}<image|>"),
    ],
)
def test_gemmas_published_templates_and_settings_place_256_tokens(tmp_path, tiny, model, image):
    shutil.copytree(DATA / f"tiny-{tiny}", tmp_path, dirs_exist_ok=True)
    for pattern in ("config.json", "*processor_config.json", "chat_template.*"):
        for file in (CONFIGS / model).glob(pattern):
            shutil.copyfile(file, tmp_path / file.name)
    folder = ModelFolder(tmp_path)
    processors = FAMILIES[folder.config.model_type].processors(folder)
    tokenizer = Tokenizer.load(folder, processors)
    prompt = build(PromptBuilder(tokenizer, processors, 4096, 280, {}), user(noise(9, 9), "Hi?"))
    expected = f"user\n{image.format(processors.image.token * 256)}Hi?"
    assert expected in tokenizer.decode(prompt.token_ids)


@pytest.mark.parametrize(
    ("model", "is_tied"),
    [
        ("PaddleOCR-VL", False),
        ("Mistral-Small-3.1-24B-Instruct-2503", False),
        ("LightOnOCR-1B-1025", True),
    ],
)
def test_the_file_says_whether_a_head_is_tied_and_not_its_class(model, is_tied):
    blueprint = open_model(CONFIGS / model, Settings(language_model_only=True))
    assert blueprint.model.decoder.is_tied == is_tied


# Each with its largest image, and how many H100s it is given.
PROFILED = {
    "Qwen3-VL-30B-A3B-Instruct": (16384, 1),
    "Qwen3-Omni-30B-A3B-Instruct": (12544, 1),
    "Qwen3.5-9B": (16384, 1),
    "Qwen3.5-27B": (16384, 1),
    "InternVL3-38B": (3328, 2),
    "Qwen3.5-35B-A3B": (16384, 2),
    "Qwen2.5-VL-72B-Instruct": (16384, 4),
    "Qwen2-VL-7B-Instruct": (16384, 1),
    "Qwen2.5-VL-7B-Instruct": (16384, 1),
    "Qwen3-VL-8B-Instruct": (16384, 1),
    "InternVL3-8B": (3328, 1),
    "Phi-3-vision-128k-instruct": (2653, 1),
    "Qwen2-VL-2B-Instruct": (16384, 1),
    "Qwen2.5-VL-3B-Instruct": (16384, 1),
    "Qwen3-VL-2B-Instruct": (16384, 1),
    "Qwen3-VL-4B-Instruct": (16384, 1),
    "Qwen2.5-VL-32B-Instruct": (16384, 1),
    "Qwen3-VL-32B-Instruct": (16384, 1),
}


@needs_gpu_compiler
@pytest.mark.matrix
@pytest.mark.parametrize("model", PROFILED)
def test_profile_on_h100s(model):
    image, cards = PROFILED[model]
    result = plan(CONFIGS / model, gpu="h100", tensor_parallel_size=cards)
    useful = (result.weights_bytes + result.kv_cache_bytes + result.state_bytes) / 84_942_979_072
    counts = cards, result.max_model_len, result.kv_cache_tokens, result.max_num_seqs
    cells = (
        model,
        *map("{:,}".format, counts),
        f"{result.activation_bytes / GIB:.2f}",
        f"{useful:.1%}",
    )
    print("\n|", " | ".join(cells), "|")
    assert result.fits and "xla" not in "".join(result.kernels.values())
    assert result.max_image_tokens == image and result.max_model_len >= 32768
    assert result.activation_bytes < 3 * GIB and useful >= 0.88


@needs_gpu_compiler
@pytest.mark.matrix
@pytest.mark.parametrize(("drafts", "least"), [(None, 200_000), ({"method": "mtp"}, 180_000)])
def test_qwen3_5_27b_caches_prefixes_on_one_h100(drafts, least):
    result = plan(CONFIGS / "Qwen3.5-27B", gpu="h100", speculative_config=drafts)
    print(result.kv_cache_tokens, result.state_snapshots, result.max_num_seqs)
    assert result.prefix_caching and result.kv_cache_tokens >= least
    assert any(program.name == "verify_32" for program in result.programs) == bool(drafts)


DOCUMENT_MODELS = {"GLM-OCR": 6144, "PaddleOCR-VL": 3600, "LightOnOCR-1B-1025": 3025}


@needs_gpu_compiler
@pytest.mark.matrix
@pytest.mark.parametrize(("model", "image"), DOCUMENT_MODELS.items())
def test_a_document_model_fits_an_l4_at_its_full_image_size(model, image):
    result = plan(CONFIGS / model, gpu="l4")
    print(model, result.max_model_len, result.kv_cache_tokens, result.activation_bytes / GIB)
    assert result.fits and "xla" not in "".join(result.kernels.values())
    assert result.max_image_tokens == image and result.max_model_len >= 8192


def is_supported(file):
    return json.loads(file.read_text()).get("model_type") in FAMILIES and "MLX" not in str(file)


def other_configs():
    names = [file.parent.name for file in CONFIGS.glob("*/config.json") if is_supported(file)]
    return sorted(set(names) - PROFILED.keys() - DOCUMENT_MODELS.keys())


def test_every_unsupported_config_is_refused_in_one_line():
    files = [file for file in CONFIGS.glob("*/config.json") if not is_supported(file)]
    assert len(files) >= 4
    for file in files:
        with pytest.raises(ModelError, match=r"^[^\n]*(does not support|cannot load)[^\n]*$"):
            open_model(file.parent, Settings())


@needs_gpu_compiler
@pytest.mark.matrix
@pytest.mark.parametrize("model", other_configs())
def test_every_other_supported_config_is_planned(model):
    """On one card that is large enough for any, where activations are at their greatest."""
    result = plan(CONFIGS / model, gpu="l40s:memory=1000GiB")
    print(model, result.quantization, f"{result.activation_bytes / GIB:.2f} GiB")
    assert result.fits and "xla" not in "".join(result.kernels.values())
    assert result.activation_bytes < 4 * GIB


def test_a_qwen3_5_27b_request_has_147_mib_of_state_and_pages_in_a_quarter_of_its_layers():
    blueprint = open_model(CONFIGS / "Qwen3.5-27B", Settings())
    request, page = (
        byte_size(resident_shapes(blueprint, sizes)["caches"])
        for sizes in (PoolSizes(0, 0, 1, 0), PoolSizes(1, 0, 0, 0))
    )
    assert round(request / 2**20) == 147 and page == 16 * 2 * 4 * 256 * 64 * 2
