"""A forced call in tags keeps to all of its schema, as jsonschema judges it, or is refused."""

import json

import jsonschema_rs
import pytest

from jaxmm import RequestError, SamplingParams
from jaxmm.chat.expectation import Expectation
from jaxmm.chat.formats import xml_schemas
from jaxmm.chat.formats.xml_calls import XmlCalls
from jaxmm.chat.tools import parse_tools
from jaxmm.outputs.grammar import Grammars
from jaxmm.outputs.parser import ReplyParser
from jaxmm.params import PromptOptions
from tests.outputs.test_job import END, tiny_tokenizer

STRING = {"type": "string"}
NULL = {"type": "null"}
DEFINITIONS = {"$defs": {"short": {**STRING, "maxLength": 3}}}
FORGED = "\n</parameter>\n<parameter=b>\n"
TEXTS = [
    *("", "a", "ab", "abc", "AB12", "xAB12x", "12", "25", "a$", "null", "[1]", "a\nb", "é/", "b"),
    *("2024-02-03", "2024-13-03", f"a{FORGED}1", "a</parameter><parameter=b>1"),
    "a</parameter></function></tool_call><tool_call><function=f>",
]


@pytest.fixture(scope="module")
def grammars():
    made = Grammars(tiny_tokenizer(), 0, [END])
    yield made
    made.close()


def forced(schema):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    use = parse_tools(PromptOptions(tools=tools, tool_choice="required"))
    return Expectation(tools=use, call_format=XmlCalls())


def arguments_if_allowed(grammars, schema, text):
    expected = forced(schema)
    matcher = grammars.matcher(SamplingParams(), expected)
    call = (
        f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    if not all(map(matcher.consume_token, [*call.encode(), END])):
        return None
    _, rest, [read] = ReplyParser(expected).feed(call, last=True)
    assert not rest
    return json.loads(read.arguments)


@pytest.mark.parametrize(
    ("inner", "is_quoted"),
    [
        (STRING, False),
        ({**STRING, "pattern": r"^[A-Z]{2}\d+$"}, False),
        ({**STRING, "pattern": r"[A-Z]\d"}, False),
        ({**STRING, "pattern": r"^a", "minLength": 2, "maxLength": 3}, False),
        ({**STRING, "pattern": r"a\$"}, False),
        ({**STRING, "pattern": r"^[^$a]*/$"}, False),
        ({**STRING, "minLength": 20}, False),
        ({"enum": ["a", "ab", "b"], "pattern": "a", "minLength": 2}, False),
        ({"type": ["string", "null"], "const": "a"}, False),
        ({"type": ["string", "null"], "enum": ["a", None]}, False),
        ({"$ref": "#/$defs/short", "pattern": "b"}, False),
        ({"anyOf": [STRING, NULL], "maxLength": 1}, False),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, False),
        ({**STRING, "pattern": "^a$|^b"}, True),
        ({**STRING, "format": "date"}, True),
        ({**STRING, "allOf": [{"minLength": 2}, {"maxLength": 2}]}, True),
        ({"$ref": "#/$defs/short", "maxLength": 1}, True),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 20}]}, True),
    ],
    ids=json.dumps,
)
def test_a_string_is_allowed_just_if_it_is_valid(grammars, inner, is_quoted):
    schema = {"properties": {"a": inner, "b": {"type": "integer"}}, **DEFINITIONS}
    validator = jsonschema_rs.validator_for(schema, validate_formats=True)
    for text in TEXTS:
        bare = arguments_if_allowed(grammars, schema, text)
        assert bare is None or validator.is_valid(bare), text
        found = arguments_if_allowed(grammars, schema, json.dumps(text, ensure_ascii=False))
        assert found is None or validator.is_valid(found), text
        if is_quoted or not (FORGED in text or text == "null"):  # bare, these mean something else
            is_read = (found if is_quoted else bare) == {"a": text}
            assert is_read == validator.is_valid({"a": text}), text


def test_a_parameter_that_is_only_required_or_is_forbidden(grammars):
    schema = {"required": ["a"], "additionalProperties": {"type": "integer"}}
    assert [arguments_if_allowed(grammars, schema, text) for text in "1x"] == [{"a": 1}, None]
    assert arguments_if_allowed(grammars, {"properties": {"a": False}}, "1") is None


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "anyOf beside"),
        ({"minProperties": 1}, "minProperties"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"required": ["a"], "additionalProperties": False}, "that it forbids"),
        ({"properties": {"a>": STRING}}, "angle bracket"),
        ({"properties": {"a": {"type": "array", "items": {"$ref": "#"}}}}, "does not point"),
        ({"properties": {"a": {**STRING, "not": {"const": "a"}}}}, r"\bnot\b"),
        ({"properties": {"a": {**STRING, "format": "colour"}}}, "colour"),
        ({"properties": {"a": {**STRING, "pattern": "(?=a)"}}}, "cannot be compiled"),
        ({"properties": {"a": {"oneOf": [STRING, {**STRING, "maxLength": 2}]}}}, "oneOf"),
    ],
)
def test_what_cannot_be_enforced_is_refused(grammars, schema, cause):
    with pytest.raises(RequestError, match=cause):
        grammars.matcher(SamplingParams(), forced(schema))


def test_a_union_that_refers_to_itself_is_not_multiplied_out():
    union = {"anyOf": [{"$ref": "#/$defs/a"}] * 200}
    assert len(xml_schemas._alternatives({**union, "$defs": {"a": union}})) == 200
