"""Seeded damage to every kind of input. Only jaxmm's own refusal may come of it."""

import copy
import json
import random
from collections import Counter

import pillow_heif
import pytest
from PIL import Image

from jaxmm import RequestError, SamplingParams
from jaxmm.chat.expectation import Expectation
from jaxmm.chat.formats.json_calls import JsonCalls, PromptedJsonCalls
from jaxmm.chat.formats.xml_calls import XmlCalls
from jaxmm.chat.nesting import levels
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.chat.tools import parse_tools
from jaxmm.intake.defaults import Defaults
from jaxmm.intake.job_builder import JobBuilder
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.media.picture import Picture
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.idefics3.processor import Idefics3Processor
from jaxmm.outputs.parser import ReplyParser
from jaxmm.params import PromptOptions
from tests.support import (
    DECODERS,
    TINY,
    TOOLS,
    WEATHER,
    data_url,
    encoded,
    noise,
    user,
    with_opened_media,
)

pytestmark = pytest.mark.filterwarnings("ignore")
ODD = [
    None,
    True,
    0,
    -1,
    2**70,
    1.5,
    float("nan"),
    "",
    "data:,",
    "\0",
    "\ud800",
    "<image>",
    [],
    {},
    [[]],
    {"a": {}},
]


def outcomes(attempt, rounds):
    found = Counter()
    for seed in range(rounds):
        try:
            attempt(random.Random(seed))
            found["accepted"] += 1
        except RequestError:
            found["refused"] += 1
    return found.keys()


def spliced(rng, data):
    for _ in range(rng.randint(1, 3)):
        at, source = (rng.randrange(len(data) + 1) for _ in "ab")
        data = (
            data[:at]
            + data[source : source + rng.choice([0, 1, 4])]
            + data[at + rng.choice([0, 1, 4]) :]
        )
    return data


def mutated(rng, value):
    value = copy.deepcopy(value)
    for _ in range(rng.randint(1, 2)):
        place = rng.choice([each for level in levels(value) for each in level if each])
        key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
        place[key] = copy.deepcopy(rng.choice(ODD))
    return value


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_images_and_data_urls(format, monkeypatch):
    monkeypatch.setattr("jaxmm.media.picture.MAX_PIXELS", 10**6)  # to keep it quick
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(noise(12, 9), format, exif=exif.tobytes())

    def attempt(rng):
        url = "data:" + spliced(rng, data_url(data)[5:])
        picture = Picture(spliced(rng, data) if rng.random() < 0.8 else url, DECODERS)
        assert picture.decode().size == picture.size

    assert outcomes(attempt, 400) == {"accepted", "refused"}


@pytest.mark.parametrize("form", [PromptedJsonCalls(), XmlCalls()], ids=["json", "xml"])
@pytest.mark.slow
def test_messages_tools_and_options(form):
    folder = ModelFolder(TINY)
    processor = Idefics3Processor(folder)
    prompts = PromptBuilder(
        Tokenizer.load(folder, Processors(processor)), Processors(processor), 2048, 80, {}
    )
    builder = JobBuilder(prompts, Defaults({}), 277)
    builder.tokenizer.template.call_format = form
    call = {"id": "1", "function": {"name": "now", "arguments": '{"a": 1}'}}
    image = {"url": data_url(encoded(noise(3, 3))), "detail": "low", "max_image_tokens": 16}
    valid = {
        "messages": [
            *user("Hi", image),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "x"},
        ],
        "options": {
            "tools": TOOLS,
            "tool_choice": {"allowed_tools": {"mode": "auto", "tools": copy.deepcopy(TOOLS[:1])}},
            "chat_template_kwargs": {"a": 1},
            "mm_processor_kwargs": {"size": {"longest_edge": 64}},
        },
        "params": {
            "stop": ["a"],
            "stop_token_ids": [1],
            "logit_bias": {"1": 1},
            "n": 2,
            "structured_outputs": {"json": copy.deepcopy(WEATHER)},
        },
    }

    def attempt(rng):
        part = rng.choice(list(valid))
        given = {**valid, part: mutated(rng, valid[part])}
        params, options = SamplingParams(**given["params"]), PromptOptions.parse(given["options"])
        builder.build(with_opened_media(prompts, given["messages"]), params, options, 0)

    assert outcomes(attempt, 1200) == {"accepted", "refused"}


@pytest.mark.parametrize(
    ("form", "body", "arguments"),
    [
        (
            JsonCalls(),
            '{"name": "weather", "arguments": {"days": [1, 2e9], "city": "\\ud800"}}',
            {"days": [1, 2e9], "city": "\ud800"},
        ),
        (
            XmlCalls(),
            "<function=weather>\n<parameter=days>\n[1]\n</parameter>\n</function>",
            {"days": [1]},
        ),
    ],
    ids=["json", "xml"],
)
def test_whatever_a_model_writes_is_parsed(form, body, arguments):
    call = f"<tool_call>{body}</tool_call>"
    seen = Counter()

    def attempt(rng):
        tools = parse_tools(PromptOptions(tools=mutated(rng, TOOLS)))
        parser = ReplyParser(Expectation(may_think=True, tools=tools, call_format=form))
        written = spliced(rng, f"<think>a</think>b{call}")
        calls = parser.feed(written, last=True).calls
        read = [(each.name, json.loads(each.arguments)) for each in calls]
        assert all(isinstance(given, dict) for _, given in read)
        if call in written and "</think>" in written:
            assert read == [("weather", arguments)], written
            seen["intact call"] += 1
        elif read:
            seen["damaged call that is read"] += 1
        else:
            seen["no call"] += 1

    assert outcomes(attempt, 2000) == {"accepted", "refused"}
    assert seen.keys() == {"intact call", "damaged call that is read", "no call"}
