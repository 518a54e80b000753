"""Prompts for a model that has no image processor."""

import pytest
from transformers import AutoTokenizer

from jaxmm import RawPrompt, RequestError, SamplingParams
from jaxmm.chat.messages import parse_prompt
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.intake.defaults import Defaults
from jaxmm.intake.job_builder import JobBuilder
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.params import PromptOptions
from tests.support import build, noise, tiny_copy, user

# Like those of text-only models, it fails on content that is not a string.
TEMPLATE = (
    "{% for message in messages %}{{ message.role + ': ' + message.content + '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_copy(tmp_path_factory.mktemp("text-only"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def builder(folder):
    return PromptBuilder(
        Tokenizer.load(ModelFolder(folder), Processors()), Processors(), 512, 0, {}
    )


def test_a_chat_has_the_tokens_that_transformers_gives_it(folder, builder):
    system = {"role": "system", "content": "Be brief."}
    prompt = build(builder, [system, *user("What is <image>?")])
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [system, {"role": "user", "content": "What is <image>?"}], add_generation_prompt=True
    )["input_ids"]
    assert prompt.token_ids == expected
    assert prompt.positions.tolist() == [list(range(len(expected)))] * 3
    assert prompt.images == []


def test_the_tokenizer_of_bytes_serves_chats_and_raw_prompts():
    builder = PromptBuilder(Tokenizer.of_bytes(Processors()), Processors(), 512, 0, {})
    assert bytes(build(builder, user("Hé")).token_ids).decode() == "user: Héassistant:"
    raw = parse_prompt(RawPrompt("é\0 "))
    [job] = JobBuilder(builder, Defaults({}), 257).build(raw, SamplingParams(), PromptOptions())
    assert job.request.token_ids == list("é\0 ".encode())
    assert builder.host_bytes(builder.measure(raw, PromptOptions()), 1) > 0


@pytest.mark.parametrize(
    ("prompt", "where"),
    [
        (user("Hi", noise(8, 8)), r"messages\[0\].content\[1\]"),
        (RawPrompt("<image>", [noise(8, 8)]), r"images\[0\]"),
    ],
)
def test_an_image_is_refused(builder, prompt, where):
    message = f"takes only text, but {where} is an image"
    with pytest.raises(RequestError, match=message):
        builder.check_count(parse_prompt(prompt).media)
    with pytest.raises(RequestError, match=message):
        build(builder, prompt)


@pytest.mark.parametrize("options", [{"max_image_tokens": 64}, {"mm_processor_kwargs": {"a": 1}}])
def test_image_settings_are_refused(builder, options):
    with pytest.raises(RequestError, match="takes only text, but the request sets"):
        build(builder, user("Hi"), **options)
