"""Tools, thinking and raw prompts, with the published chat templates where those are at hand."""

import json
import shutil

import pytest

from jaxmm import RawPrompt, RequestError
from jaxmm.chat.formats.json_calls import JsonCalls, PromptedJsonCalls
from jaxmm.chat.formats.xml_calls import XmlCalls
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.engine.setup import open_model
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.options.settings import Settings
from jaxmm.outputs.parser import ReplyParser
from tests.support import DATA, SHARED, TOOLS, build, measure, needs_shared, noise, tiny_copy, user

ARGUMENTS = {"city": "Tromsø\n12", "days": 2, "hourly": True}
CALL = {
    "id": "1",
    "type": "function",
    "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)},
}
EXCHANGE = [
    *user("Weather?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {**user("Map:", noise(32, 32))[0], "role": "tool", "tool_call_id": "1"},
]


def builder_of(folder):
    blueprint = open_model(folder, Settings())
    return PromptBuilder(
        Tokenizer.load(blueprint.folder, blueprint.processors),
        blueprint.processors,
        9999,
        999,
        {},
    )


@needs_shared
@pytest.mark.parametrize(
    ("family", "file", "form", "thinking"),
    [
        ("qwen3-vl", "Qwen3-VL-4B-Instruct/chat_template.json", JsonCalls, False),
        ("qwen3-vl", "Qwen3-VL-30B-A3B-Thinking/chat_template.json", JsonCalls, True),
        ("qwen3-vl", "Qwen3.5-0.8B/chat_template.jinja", XmlCalls, False),
        ("qwen2.5-vl", "Qwen2.5-VL-7B-Instruct/chat_template.json", PromptedJsonCalls, False),
        ("internvl-300m", "InternVL3-8B/tokenizer_config.json", JsonCalls, False),
    ],
)
def test_a_call_that_a_published_template_writes_is_read_back(
    tmp_path, family, file, form, thinking
):
    folder = tiny_copy(tmp_path, source=DATA / f"tiny-{family}")
    shutil.copy(SHARED / "model-configs" / file, folder / f"chat_template.{file.split('.')[-1]}")
    builder = builder_of(folder)
    if family.startswith("internvl"):  # this template belongs to the original format
        builder.processors.image.is_always_inline = True
    measured = measure(builder, EXCHANGE, 1, tools=TOOLS)
    prompt = builder.decode(measured)
    assert (type(measured.expected.call_format), measured.expected.thinking) == (form, thinking)
    system, _, call, result, _ = builder.tokenizer.decode(prompt.token_ids).split("<|im_start|>")[
        1:
    ]
    assert json.dumps(TOOLS[0]) in system
    assert result.startswith("user\n<tool_response>\nMap:<") and len(prompt.images) == 1

    parser = ReplyParser(measured.expected._replace(thinking=False))
    _, text, [read] = parser.feed(
        call.removeprefix("assistant\n").removesuffix("<|im_end|>\n"), True
    )
    assert (text, read.name, json.loads(read.arguments)) == ("", "weather", ARGUMENTS)


@pytest.fixture(scope="module")
def qwen():
    return builder_of(DATA / "tiny-qwen3-vl")


def test_an_image_token_typed_in_a_tool_or_a_call_is_plain_text(qwen):
    typed = "<|image_pad|>"
    tools = [{"type": "function", "function": {"name": "f", "description": typed}}]
    call = {"function": {"name": "f", "arguments": {typed: typed}}}
    messages = [*EXCHANGE, {"role": "assistant", "tool_calls": [call]}]
    prompt = build(qwen, messages, tools=tools)
    assert prompt.token_ids.count(qwen.tokenizer.slot_ids["image"]) == 4
    assert qwen.tokenizer.decode(prompt.token_ids).count(typed) == 4 + 3


def test_a_final_message_can_be_continued(qwen):
    messages = [*user("Hi"), {"role": "assistant", "content": "Well,"}]
    prompt = build(qwen, messages, continue_final_message=True)
    assert qwen.tokenizer.decode(prompt.token_ids) == "user: Hi<end>assistant: Well,"


@pytest.mark.parametrize(
    ("family", "place"),
    [
        ("idefics3", "<image>"),
        ("qwen3-vl", "<|vision_start|><|image_pad|><|vision_end|>"),
        ("qwen3-vl", "<|vision_start|><|vision_end|>"),
        ("internvl-300m", "<image>\n"),
        ("internvl-300m", "<img></img>\n"),
    ],
)
def test_a_raw_prompt_equals_the_chat_that_it_spells(family, place):
    builder, image = builder_of(DATA / f"tiny-{family}"), noise(70, 50)
    raw = RawPrompt(f"user: a{place}b<end>assistant:", [image])
    assert build(builder, raw).token_ids == build(builder, user("a", image, "b")).token_ids
    with pytest.raises(RequestError, match="1 places for 2 images"):
        build(builder, RawPrompt(raw.text, [image, image]))
    assert builder.tokenizer.slot_ids["image"] not in build(builder, RawPrompt(raw.text)).token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, r"tools\[0\] must be like"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice is"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x'"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
    ],
)
def test_wrong_options_are_named(qwen, options, message):
    with pytest.raises(RequestError, match=message):
        build(qwen, user("Hi"), **options)
