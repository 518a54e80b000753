import json
import random

import pytest

from jaxmm import RequestError
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.media.processor import ImageSizing
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.idefics3.processor import Idefics3Processor
from tests.support import DATA, TINY, build, encoded, noise, tiny_copy, user

PHOTO = noise(400, 300)


@pytest.fixture(scope="module")
def builder():
    """Tiles are 64 pixels and 16 embeddings. The cap of 80 is four tiles and the whole."""
    folder = ModelFolder(TINY)
    processor = Idefics3Processor(folder)
    return PromptBuilder(
        Tokenizer.load(folder, Processors(processor)), Processors(processor), 512, 80, {}
    )


def embeddings(prompt):
    return [len(image.indices) for image in prompt.images]


def test_tile_grids_equal_the_reference_processors(tmp_path):
    folder = tiny_copy(tmp_path, lambda config: config["vision_config"].update(image_size=16))
    (folder / "processor_config.json").unlink()
    processor = Idefics3Processor(ModelFolder(folder))
    sizes = json.loads((DATA / "idefics3-sizes.json").read_text())["sizes"]
    for width, height, edge, rows, columns in sizes:
        layout = processor.layout(
            width, height, processor.sizing(None, {"size": {"longest_edge": edge}})
        )
        assert layout.sizes[-1] == (max(columns, 1) * 16, max(rows, 1) * 16)
        assert layout.embeddings == rows * columns + 1


def test_the_stated_worst_case_is_reached_and_never_passed(builder):
    rng = random.Random(0)
    processor = builder.processors.image
    for cap in (None, *range(16, 300, 7)):
        sizing = ImageSizing(cap, {})
        sizes = [(rng.randint(1, 3000), rng.randint(1, 3000)) for _ in range(300)]
        most = max(processor.layout(*size, sizing).embeddings for size in sizes)
        assert most == processor.largest(sizing).embeddings <= (cap or 272)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (22, 3), (332, 27), (1093, 5), (4000, 3000)])
def test_odd_sizes_give_as_many_embeddings_as_slots(builder, size):
    prompt = build(builder, user(noise(*size)))
    slots = prompt.token_ids.count(builder.tokenizer.slot_ids["image"])
    assert 16 <= slots == prompt.images[0].patches // 4 <= 80


@pytest.mark.parametrize(
    ("image", "request_options", "expected"),
    [
        ({}, {}, 80),
        ({"detail": "low"}, {}, 16),
        ({"detail": "high"}, {"max_image_tokens": 16}, 16),
        ({"max_image_tokens": 80}, {"max_image_tokens": 16}, 80),
        ({"max_dynamic_patch": 1}, {}, 16),
        ({}, {"max_image_tokens": 100}, 80),
        ({}, {"mm_processor_kwargs": {"size": {"longest_edge": 64}}}, 16),
        ({}, {"mm_processor_kwargs": {"max_pixels": 64 * 64}}, 16),
        ({}, {"mm_processor_kwargs": {"do_image_splitting": False}}, 16),
    ],
)
def test_size_settings_are_honoured(builder, image, request_options, expected):
    prompt = build(builder, user({"url": PHOTO, **image}), **request_options)
    assert embeddings(prompt) == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_image_tokens": 272}, r"content\[0\].*208 tokens.*planned for 80"),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 192}}}, "160 tokens"),
        ({"mm_processor_kwargs": {"size": 64}}, "longest_edge"),
        ({"mm_processor_kwargs": {"num_crops": 4}}, "does not take 'num_crops'"),
        ({"mm_processor_kwargs": {"do_image_splitting": True}}, "208 tokens"),
        ({"max_image_tokens": 15}, "at least 16"),
    ],
)
def test_size_settings_that_cannot_be_honoured_are_refused(builder, options, message):
    with pytest.raises(RequestError, match=message):
        build(builder, user(PHOTO), **options)


@pytest.mark.parametrize("parts", [["a <image> b"], ["<image>", PHOTO, "<image>"], ["<ima", "ge>"]])
def test_a_typed_image_token_is_plain_text(builder, parts):
    prompt = build(builder, user(*parts))
    assert prompt.token_ids.count(builder.tokenizer.slot_ids["image"]) == sum(embeddings(prompt))
    spelled = bytes(token for token in prompt.token_ids if token < 256).decode().replace("\n", "")
    assert spelled == f"user: {''.join(p for p in parts if isinstance(p, str))}assistant:"


def test_images_may_stand_in_any_turn_and_only_their_total_counts(builder):
    small = {"url": PHOTO, "detail": "low"}
    messages = [*user(small, "a"), {"role": "assistant", "content": None}, *user(*[small] * 9)]
    messages[-1]["role"] = "tool"
    assert embeddings(build(builder, messages)) == [16] * 10


def test_a_long_prompt_is_refused_with_its_numbers_before_any_decoding(builder):
    undecodable = encoded(PHOTO, "JPEG")[:2000]
    text = len(build(builder, user(PHOTO, "x" * 300)).token_ids) - 80
    opening = "^This model's maximum context length is 512 tokens. "
    with pytest.raises(RequestError, match=f"{opening}.*{text} of text, 80 of images and 200 of"):
        build(builder, user(undecodable, "x" * 300), max_tokens=200)
    with pytest.raises(RequestError, match=r"^messages\[0\].content\[0\]: the image is damaged"):
        build(builder, user(undecodable))


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one"),
        ("hello", "must be a list"),
        ([{"role": "boss", "content": "x"}], r"messages\[0\].*role"),
        ([{"role": "user"}], "content must be"),
        ([{"role": "user", "content": [{"type": "hologram"}]}], "hologram"),
        ([{"role": "user", "content": [{"type": "text"}]}], "text must be"),
        ([{"role": "user", "content": "\ud83d"}], "surrogate"),
        (user({}), "has no image"),
        (user({"url": PHOTO, "detail": "max"}), "detail"),
        (user({"url": PHOTO, "max_pixels": 1}), "max_pixels"),
    ],
)
def test_malformed_messages_are_named(builder, messages, message):
    with pytest.raises(RequestError, match=message):
        build(builder, messages)
