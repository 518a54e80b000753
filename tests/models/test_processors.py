"""The image processors of every family but Idefics3, at the published models' settings."""

import json

import numpy as np
import pytest

from jaxmm import RequestError
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.glm.processor import GlmProcessor
from jaxmm.models.internvl.processor import InternVLProcessor
from jaxmm.models.mistral3.processor import LightOnProcessor, PixtralProcessor
from jaxmm.models.paddleocr.processor import PaddleOCRProcessor
from jaxmm.models.phi3_vision.processor import Phi3VisionProcessor
from jaxmm.models.qwen.processor import QwenProcessor
from tests.support import DATA, build, noise, user

COUNTS = json.loads((DATA / "token-counts.json").read_text())
COUNTS |= json.loads((DATA / "tiny-phi3-vision/token-counts.json").read_text())
COUNTS |= json.loads((DATA / "ocr-token-counts.json").read_text())
# The processor, the model type whose defaults are the published values, and the largest image.
FAMILIES = {
    "qwen2": (QwenProcessor, "qwen2_5_vl", 16384),
    "qwen3": (QwenProcessor, "qwen3_vl", 16384),
    "internvl": (InternVLProcessor, "internvl", 3328),
    "phi3": (Phi3VisionProcessor, "phi3_v", 2653),
    "glm": (GlmProcessor, "glm_ocr", 6144),
    "paddleocr": (PaddleOCRProcessor, "paddleocr_vl", 3600),
    "pixtral": (PixtralProcessor, "mistral3", 3025),
    "lighton": (LightOnProcessor, "lighton_ocr", 3025),
}


@pytest.fixture
def processor(family, tmp_path):
    processor_class, model_type, _ = FAMILIES[family]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    return processor_class(ModelFolder(tmp_path))


@pytest.mark.parametrize("family", FAMILIES)
def test_token_counts_equal_the_references_on_1000_sizes(family, processor):
    sizing = processor.sizing(None, None)
    margin = 60 if family == "lighton" else 0  # its reference gives a very thin image no token
    sizes = np.add(COUNTS["sizes"], margin).tolist()
    counts = [processor.layout(*size, sizing).embeddings for size in sizes]
    assert counts == COUNTS[family] and len(counts) == 1000
    assert max(counts) <= processor.largest(sizing).embeddings == FAMILIES[family][2]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_image_passes_the_worst_case_under_any_limit(family, processor):
    sizes = [*COUNTS["sizes"][:300], (200, 1), (1, 200), (20000, 100), (100, 20000)]
    limits = [
        (processor.min_embeddings, None),
        (777, None),
        (1500, None),
        (None, {"max_pixels": 50_000}),
    ]
    if "min_pixels" in processor.options:
        limits.append((None, {"min_pixels": 200_000, "max_pixels": 200_000}))
    for cap, kwargs in limits:
        sizing = processor.sizing(cap, kwargs)
        worst = processor.largest(sizing).embeddings
        layouts = [processor.layout(*size, sizing) for size in sizes]
        most = max(layout.embeddings + layout.spare_rows for layout in layouts)
        assert most <= worst <= (cap or worst)
        assert min(layout.embeddings for layout in layouts) > 0


@pytest.mark.parametrize(
    ("family", "size", "image", "kwargs", "expected"),
    [
        ("phi3", (1344, 1008), {}, {}, 1921),
        ("phi3", (30, 600), {}, {}, 2653),
        ("phi3", (1344, 1008), {}, {"num_crops": 4}, 757),
        ("phi3", (1344, 1008), {"max_dynamic_patch": 1}, {"num_crops": 4}, 313),
        ("internvl", (1344, 1008), {}, {}, 13 * 256),
        ("internvl", (1344, 1008), {}, {"max_dynamic_patch": 6}, 7 * 256),
        ("internvl", (1344, 1008), {"max_dynamic_patch": 1}, {"max_patches": 6}, 256),
        ("internvl", (64, 64), {}, {"min_dynamic_patch": 4}, 5 * 256),
        ("qwen2", (1120, 560), {}, {"max_pixels": 200 * 28 * 28}, 200),
        ("qwen2", (1120, 560), {"max_image_tokens": 50}, {}, 50),
        ("qwen2", (56, 28), {}, {"size": {"shortest_edge": 200 * 28 * 28}}, 200),
        ("qwen3", (1024, 1024), {"detail": "low"}, {}, 256),
        ("glm", (1120, 560), {}, {"max_pixels": 200 * 28 * 28}, 200),
        ("glm", (1120, 560), {}, {"size": {"longest_edge": 2 * 200 * 28 * 28}}, 200),
        ("paddleocr", (1120, 560), {}, {"size": {"longest_edge": 200 * 28 * 28}}, 200),
        ("pixtral", (1120, 560), {}, {"size": {"longest_edge": 560}}, 200),
        ("pixtral", (1120, 560), {"max_image_tokens": 50}, {}, 50),
        ("lighton", (1120, 560), {}, {"max_pixels": 200 * 28 * 28}, 200),
        ("lighton", (1024, 1024), {"detail": "low"}, {}, 256),
    ],
)
def test_a_request_and_an_image_set_their_own_sizes(
    family, processor, size, image, kwargs, expected
):
    builder = PromptBuilder(
        Tokenizer.of_bytes(Processors(processor)),
        Processors(processor),
        20_000,
        FAMILIES[family][2],
        {},
    )
    prompt = build(builder, user({"url": noise(*size), **image}), mm_processor_kwargs=kwargs)
    [placed] = prompt.images
    assert len(placed.indices) == len(placed.order) == expected
    assert placed.order.max() < placed.rows


@pytest.mark.parametrize("family", ["lighton"])
def test_patches_that_no_token_takes_count_against_the_plan(family, processor):
    processors = Processors(processor)
    builder = PromptBuilder(Tokenizer.of_bytes(processors), processors, 999, 16, {})
    messages = user(noise(9 * 14, 9 * 14))  # 81 patches, of which 64 merge into 16 tokens
    assert build(builder, messages).images[0].rows == 16
    with pytest.raises(RequestError, match="21 tokens, but memory was planned for 16"):
        build(builder, messages, mm_processor_kwargs={"size": {"longest_edge": 200}})


@pytest.mark.parametrize("family", ["internvl"])
def test_more_tiles_at_least_than_at_most_is_refused(family, processor):
    with pytest.raises(RequestError, match="min_dynamic_patch is above"):
        processor.layout(9, 9, processor.sizing(None, {"min_dynamic_patch": 13}))


@pytest.mark.parametrize("family", ["qwen2"])
def test_a_floor_leaves_the_planned_cap_in_force_unless_it_is_above_it(family, processor):
    builder = PromptBuilder(
        Tokenizer.of_bytes(Processors(processor)), Processors(processor), 999, 64, {}
    )
    messages = user(noise(560, 560))
    assert build(builder, messages, mm_processor_kwargs={"min_pixels": 9000}).images[0].rows == 64
    with pytest.raises(RequestError, match="planned for 64"):
        build(builder, messages, mm_processor_kwargs={"min_pixels": 100 * 28 * 28})
