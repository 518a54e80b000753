"""Random walks through each grammar, whose results other libraries judge."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema_rs
import numpy as np
import pytest

from jaxmm import RequestError, SamplingParams
from jaxmm.chat.expectation import Expectation
from jaxmm.chat.formats.json_calls import JsonCalls
from jaxmm.chat.formats.xml_calls import XmlCalls
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.chat.tools import parse_tools
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.idefics3.processor import Idefics3Processor
from jaxmm.outputs.grammar import Grammars
from jaxmm.outputs.parser import ReplyParser
from jaxmm.params import PromptOptions
from tests.support import TINY, TOOLS

END = 256
SCHEMAS = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in TOOLS}


@pytest.fixture(scope="module", params=["spelled", "tokens"])
def tokenizer(request):
    """With the marks of a call spelled in bytes, and as tokens of their own, as Qwen has them."""
    folder = ModelFolder(TINY)
    tokenizer = Tokenizer.load(folder, Processors(Idefics3Processor(folder)))
    if request.param == "tokens":
        tokenizer.size += tokenizer.backend.add_tokens(["<tool_call>", "</tool_call>"])
    return tokenizer


def walks(tokenizer, expected=Expectation(), start="", **params):  # noqa: B008
    matcher = Grammars(tokenizer, 0, [END]).matcher(SamplingParams(**params), expected)
    is_xml = isinstance(expected.call_format, XmlCalls)
    for seed in range(30):
        rng, own, tokens = np.random.default_rng(seed), matcher.restarted(), []
        forced = tokenizer.backend.encode(start).ids
        while END not in tokens:
            allowed = np.unpackbits(
                np.frombuffer(own.compute_bitmask(), np.uint8), bitorder="little"
            )
            odds = allowed * 1.0
            odds[[END, *b'"}]']] *= 30  # or most walks would never end
            if len(tokens) % 40 == 39 and not forced and odds[list(b"xyz")].all():
                forced = [*b"\n</parameter>\n"] if is_xml else []
            usable = forced and allowed[forced[0]]
            tokens.append(
                forced.pop(0) if usable else int(rng.choice(len(odds), p=odds / odds.sum()))
            )
            forced = forced if usable else []
            assert own.consume_token(tokens[-1]) and len(tokens) < 20_000
        yield tokenizer.backend.decode(tokens[:-1], skip_special_tokens=False)


def test_answers_keep_to_their_format(tokenizer):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMAS["weather"]}}
    for text in walks(tokenizer, response_format=form):
        jsonschema_rs.validate(SCHEMAS["weather"], json.loads(text))
    for text in walks(tokenizer, response_format={"type": "json_object"}):
        assert isinstance(json.loads(text), dict)
    for text in walks(tokenizer, structured_outputs={"regex": r'^\d{2}/"[a-c]+\n?$'}):
        assert re.fullmatch(r'[0-9]{2}/"[a-c]+\n?', text)
    choices = ["yes", "yes, sir", 'a "b"\\\n', "🦜"]
    assert set(walks(tokenizer, structured_outputs={"choice": choices})) == set(choices)


@pytest.mark.parametrize("form", [JsonCalls(), XmlCalls()], ids=["json", "xml"])
@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "now"}),
        ({"type": "function", "function": {"name": "weather"}}, {"weather"}),
    ],
)
def test_a_forced_call_parses_and_keeps_to_its_schema(tokenizer, form, choice, names):
    use = parse_tools(PromptOptions(tools=TOOLS, tool_choice=choice))
    expected, called = Expectation(tools=use, call_format=form), set()
    for text in walks(tokenizer, expected):
        _, rest, calls = ReplyParser(expected).feed(text, last=True)
        assert not rest and calls and (use.parallel or len(calls) == 1), text
        for call in calls:
            jsonschema_rs.validate(SCHEMAS[call.name], json.loads(call.arguments))
            called.add(call.name)
    assert called == names


def test_a_strict_tool_leaves_text_free_and_binds_a_call(tokenizer):
    tools = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
    expected = Expectation(tools=parse_tools(PromptOptions(tools=tools)))
    assert all(text.startswith("Just words") for text in walks(tokenizer, expected, "Just words"))
    for text in walks(tokenizer, expected, "Well.<tool_call>"):
        _, rest, [call, *_] = ReplyParser(expected).feed(text, last=True)
        assert rest == "Well."
        jsonschema_rs.validate(SCHEMAS["weather"], json.loads(call.arguments))


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"json": {"type": "bogus"}}, "cannot be compiled.*bogus"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#/nowhere"}}, "cannot be compiled"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "cannot be compiled"),
        ({"json": "{"}, "not valid"),
        ({"json": [1]}, "must be an object"),
        ({"regex": "(a"}, "cannot be compiled"),
        ({"regex": "a", "choice": ["b"]}, "It has regex and choice"),
        ({"choice": []}, "It has choice"),
        ({"grammar": "root ::= x"}, "It has grammar"),
    ],
)
def test_a_format_that_cannot_be_compiled_is_refused(tokenizer, outputs, message):
    with pytest.raises(RequestError, match=message):
        next(walks(tokenizer, structured_outputs=outputs))


def chain(links):
    definitions = {
        f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}, {"const": i}]} for i in range(links)
    }
    return {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{links}": {"type": "null"}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth > 1 else {}


def wide(count):
    return {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(count)}}


@pytest.mark.parametrize(
    ("make", "most"), [(chain, 390), (nested, 64), pytest.param(wide, 4990, marks=pytest.mark.slow)]
)
def test_a_schema_just_within_the_limits_cannot_crash_and_one_beyond_is_refused(
    tokenizer, make, most
):
    def compile_one(size):
        params = SamplingParams(structured_outputs={"json": make(size)})
        return Grammars(tokenizer, 0, [END]).matcher(params, Expectation())

    with ThreadPoolExecutor(1) as worker:  # with the stack that a request's worker has
        error = worker.submit(compile_one, most).exception()
    assert error is None or "cannot be compiled" in str(error)
    with pytest.raises(RequestError, match="may nest 64 deep"):
        compile_one(10 * most)
