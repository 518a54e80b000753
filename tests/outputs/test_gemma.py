"""Gemma 4's replies: parsed at any split, and held to grammars."""

import json
import random

import jsonschema_rs
import numpy as np
import pytest

from jaxmm import RequestError, SamplingParams
from jaxmm.chat.expectation import Expectation
from jaxmm.outputs.grammar import Grammars
from jaxmm.outputs.job import Job
from jaxmm.scheduler.prompt import Prompt
from jaxmm.scheduler.request import Request, Sampling
from tests.chat.dialects import rendered
from tests.chat.gemma import GEMMA_4, GEMMA_4_OPENING, MARKS, Q, call, gemma_tokenizer, thought
from tests.chat.gemma import written as native
from tests.chat.test_conversations import calling, result
from tests.outputs.test_glm_and_mistral import BOTH, NOW, OSLO, STRICT, Model, made, parsed
from tests.support import TOOLS, WEATHER, user

AFTER_RESULT = [*user("Hi"), calling("now"), result("now")]
THINKS = {"reasoning_effort": "high"}


def body(text):
    return f"<|tool_call>{text}<tool_call|>"


def weather(**arguments):
    return [("weather", arguments)]


VALUES = ["", " a\n", "12", 'say "a\\n"', "},days:3}", "<tool_call|>", "x < y", call(*NOW)]
NESTED = {"a b": [1, -2.5e-08, None, True, [], {"c": {}, "xml:lang": "en"}], "d": "e"}
SLIPS = [
    f":weather{{city:{Q}Oslo{Q},days:2}}",
    f"weather{{city:{Q}Oslo{Q},days:2,}}}}",
    f"\ncall: weather {{ city: {Q}Oslo{Q},\n days: 2 }}\n",
    f"call:weather(city:{Q}Oslo{Q},days:2)",
    "call:weather(city='Oslo', days=2)",
    f"call:weather{{{Q}city{Q}:{Q}Oslo{Q},days:{Q}2{Q}}}",
    'call:weather{"city": "Oslo", "days": 2}',
    "call:weather{city:Oslo,days:2}",
]
MALFORMED = [
    *("", "call:", "call:other", "two words", "call:weather{city}", "call:now[1]"),
    *(f"call:weather{{city:{Q}Ber}}", "call:weather{days:1},city:a}", "call:weather{days:[1}"),
]
REPLIES = [
    (thought("Hm.") + "So." + call(*BOTH) + call(*NOW), "Hm.", "So.", [BOTH, NOW]),
    (thought("Hm.") + call(*OSLO) + "\nDone.", "Hm.", "Done.", [OSLO]),
    ("<|channel>thought\n<channel|>Yes.", "", "Yes.", []),
    ("<|channel>thought<channel|>Yes.", "", "Yes.", []),
    ("<|channel>thoughtful<channel|>Yes.", "thoughtful", "Yes.", []),
    ("<|channel>thought\nthought\nHm.", "thought\nHm.", "", []),
    ("thought\nHm.<channel|>Yes.", "Hm.", "Yes.", []),
    (f"thought\nHm.{call(*NOW)}", "Hm.", "", [NOW]),
    ("thought", "", "thought", []),
    ("thoughts\nand deeds", "", "thoughts\nand deeds", []),
    ("<channel|>Yes.<channel|>", "", "Yes.", []),
    ("<|channel>thought\nA" + thought("B") + thought("") + thought("C") + "D", "A\nB\nC", "D", []),
    (f"So. {thought('Hm.')}Yes.", "Hm.", "So. Yes.", []),
    (f"So.<|channel>thought\nHm.{call(*NOW)}Done.", "Hm.", "So.Done.", [NOW]),
    (thought(call(*OSLO)) + "No.", 'call:weather{city:"Oslo"}', "No.", []),
    (call(*OSLO).removesuffix("<tool_call|>"), "", "", [OSLO]),
    (call(*OSLO).removesuffix("<tool_call|>") + call(*NOW) + "<tool_call|>", "", "", [OSLO, NOW]),
    (body("call:now"), "", "", [NOW]),
    (body("call:weather{city:1.50,unit:None}"), "", "", weather(city="1.50", unit=None)),
    (call("my-ns.get:it", NESTED), "", "", [("my-ns.get:it", NESTED)]),
    *[(call("weather", {"city": value}), "", "", weather(city=value)) for value in VALUES],
    *[(body(slip) + call(*NOW), "", "", [BOTH, NOW]) for slip in SLIPS],
    *[("a" + body(bad) + call(*OSLO), "", "a" + bad.replace(Q, '"'), [OSLO]) for bad in MALFORMED],
]


@pytest.mark.parametrize(("written", "reasoning", "text", "calls"), REPLIES)
def test_a_reply_parts_the_same_way_at_every_split(written, reasoning, text, calls):
    expected = rendered(gemma_tokenizer(), AFTER_RESULT, tools=TOOLS)[1]
    splits = [[written[:place], written[place:]] for place in range(len(written) + 1)]
    for pieces in (list(written), *splits):
        assert parsed(expected, pieces) == (reasoning, text, calls), pieces


def test_a_damaged_reply_does_not_depend_on_its_pieces():
    rng = random.Random(0)
    debris = [*MARKS[2:7], "thought\n", "call:", *'{}[](),:"\n <']
    expectations = [
        rendered(gemma_tokenizer(template), AFTER_RESULT, tools=tools, **THINKS)[1]
        for template, tools in [(GEMMA_4, TOOLS), (GEMMA_4, None), (GEMMA_4_OPENING, TOOLS)]
    ]
    for written, *_ in REPLIES * 15:
        for mark in rng.choices(debris, k=rng.randint(1, 3)):
            place = rng.randrange(len(written) + 1)
            written = written[:place] + mark + written[place + rng.randint(0, 6) :]
        expected = rng.choice(expectations)
        assert parsed(expected, list(written)) == parsed(expected, [written]), written


@pytest.fixture(scope="module")
def gemma():
    """Makes a stand-in for the model, at the start of its reply."""
    grammars = {}

    class Gemma(Model):
        def __init__(
            self, params=None, messages=None, template=GEMMA_4, spelled=False, room=9999, **options
        ):
            self.tokenizer = tokenizer = gemma_tokenizer(template, spelled=spelled)
            ends = tokenizer.stop_ids - {None}
            if spelled not in grammars:
                grammars[spelled] = Grammars(tokenizer, 0, ends)
            params = SamplingParams(**params or {})
            expected = options.pop("expected", None)
            expected = expected or rendered(tokenizer, messages or user("Hi"), **options)[1]
            matcher = grammars[spelled].matcher(params, expected)
            self.request = Request(Prompt([0], np.zeros((3, 1)), []), 1 + room, Sampling())
            self.job = Job(self.request, params, tokenizer, ends, matcher, expected=expected)
            self.pieces = []

        @property
        def parts(self):
            return self.reply.reasoning, self.reply.text, made(self.reply.tool_calls)

    yield Gemma
    for each in grammars.values():
        each.close()


@pytest.mark.parametrize(("written", "reasoning", "text", "calls"), REPLIES)
def test_marks_that_are_special_tokens_reach_the_parser(gemma, written, reasoning, text, calls):
    model = gemma(messages=AFTER_RESULT, tools=TOOLS)
    assert model.writes(written, "<|tool_response>" if calls else "<turn|>", "More.")
    assert model.parts == (reasoning, text, calls)
    assert model.reply.finish_reason == ("tool_calls" if calls else "stop")


def test_marks_that_the_model_spells_are_only_text(gemma):
    quoted = thought("a") + call(*OSLO) + "<turn|>"
    start, end = call("weather", {"city": "|x|"}).split("|x|")
    spelled = quoted.encode()
    model = gemma({"stop": "</b>"}, tools=TOOLS)
    assert model.writes("<|channel>", spelled, "<channel|>", spelled, start, spelled, end, "</b>")
    assert model.parts == (quoted, quoted, weather(city=quoted))
    assert model.reply.stop_reason == "</b>"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, 'call:weather{city:"Oslo"}'),
        ({"params": {"skip_special_tokens": False}}, call(*OSLO)),
        ({"expected": Expectation(continues=True)}, "thought\nHm.\ncall:weather{city:Oslo}"),
        ({"tools": TOOLS, "room": 35}, 'call:weather{city:"O'),
    ],
    ids=["no tools", "asked for", "raw prompt", "cut off"],
)
def test_marks_stay_out_of_the_text(gemma, options, text):
    model = gemma(**options)
    assert model.writes(thought("Hm."), call(*OSLO), "<turn|>")
    assert model.parts[1:] == (text, [])


def test_only_after_a_result_does_the_label_alone_open_a_thought(gemma):
    model = gemma(messages=[*AFTER_RESULT, *user("Rhyme.")], **THINKS)
    assert model.writes("thought\nbought<turn|>")
    assert model.parts == ("", "thought\nbought", [])


@pytest.mark.parametrize("start", ["", "<|channel>thought\n"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_template_may_open_the_thought_after_a_result(gemma, start, choice):
    options = {"tools": TOOLS, "tool_choice": choice, **THINKS}
    model = gemma(messages=AFTER_RESULT, template=GEMMA_4_OPENING, **options)
    assert model.writes(start, "Hm.<channel|>", call(*NOW), "<|tool_response>")
    assert model.parts == ("Hm.", "", [NOW])


@pytest.mark.parametrize("before", ["", thought("Hm."), "<|channel>thought\nHm."])
@pytest.mark.parametrize(
    "options",
    [{"tools": TOOLS, "tool_choice": "required", **THINKS}, {"tools": STRICT, **THINKS}],
    ids=["required", "strict"],
)
def test_a_grammar_takes_calls_as_the_model_writes_them(gemma, before, options):
    calls = call(*BOTH) + call(*NOW)
    model = gemma(**options)
    assert model.writes(before, calls, "<|tool_response>")
    assert model.parts == ("Hm." if before else "", "", [BOTH, NOW])
    assert not gemma(**options).writes(before, calls.replace("days:2", "days:20"))
    assert not gemma(**options, parallel_tool_calls=False).writes(before, calls)
    assert gemma(**options).writes(before, "Words.<turn|>") == ("tool_choice" not in options)


def test_a_strict_call_may_follow_a_thought_with_no_opening_mark(gemma):
    model = gemma(messages=AFTER_RESULT, tools=STRICT)
    assert model.writes("thought\nHm.<channel|>", call(*BOTH), "<|tool_response>")
    assert model.parts == ("Hm.", "", [BOTH])


def test_an_output_format_applies_after_a_thought_that_was_asked_for(gemma):
    params = {"response_format": {"type": "json_object"}}
    answer = json.dumps({"a": "<|channel> <tool_call|>"})
    model = gemma(params, **THINKS)
    assert model.writes(thought("Hm."), answer.encode(), "<turn|>")
    assert model.parts == ("Hm.", answer, [])
    assert not gemma(params, **THINKS).writes(thought("Hm."), "Yes")
    assert not gemma(params).writes("<|channel>")


@pytest.mark.parametrize("params", [{}, {"structured_outputs": {"choice": ["a"]}}])
@pytest.mark.parametrize("text", ["", "Hm."])
@pytest.mark.parametrize("template", [GEMMA_4, GEMMA_4_OPENING], ids=["model", "prompt"])
def test_a_budget_closes_the_thought_for_good(gemma, template, text, params):
    model = gemma({"thinking_token_budget": len(text), **params}, AFTER_RESULT, template, **THINKS)
    assert model.writes("<|channel>thought\n" if template == GEMMA_4 else "", text)
    assert np.flatnonzero(model.allowed()).tolist() == model.tokenizer.encode("<channel|>", [])
    assert model.writes("<channel|>") and not model.writes("<|channel>")
    assert model.writes("a<turn|>")
    assert model.parts == (text, "a", [])
    assert model.reply.reasoning_tokens == len(model.reply.token_ids) - 2


def forced(schema, name="f"):
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}}]
    return {"tools": tools, "tool_choice": {"type": "function", "function": {"name": name}}}


STRING = {"type": "string"}
INTEGER = {"type": "integer"}
NULL = {"type": "null"}
DEFINITIONS = {
    "tree": {"type": "object", "additionalProperties": {"$ref": "#/$defs/tree"}},
    "short": {**STRING, "maxLength": 1},
}
PAIR = {"type": "object", "properties": {"c": INTEGER, "B": STRING, "a": INTEGER}}
CLOSED = {**PAIR, "additionalProperties": False}
SAMPLES = [
    *("", "a", "ab", "12", "null", "2024-02-03", 0, 12, -1.5, True, None),
    *([], [1], [1, 2], [1, 2, 3], ["a"], [["a"], {"k": None}]),
    *({}, {"a": 1}, {"a": "1"}, {"B": "b"}, {"c": 1}, {"a": 1, "c": 2}, {"B": "b", "c": 2}),
    *({"a": 1, "B": "b", "c": 2}, {"a": 1, "z z": "s"}, {"x": {"y": {}}}),
]


def arguments_if_allowed(gemma, schema, text):
    model = gemma(**forced(schema))
    if not model.writes(body(f"call:f{text}"), "<|tool_response>"):
        return None
    _, rest, [(_, arguments)] = model.parts
    assert not rest
    return arguments


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("inner", "is_json"),
    [
        ({}, False),
        ({**CLOSED, "required": ["B"]}, False),
        ({"anyOf": [{"$ref": "#/$defs/short"}, {**INTEGER, "minimum": 1}, NULL]}, False),
        ({**STRING, "format": "date"}, True),
        slow({**STRING, "pattern": r"^\d+$"}, False),
        slow({"type": ["string", "null"], "enum": ["a", "null"]}, False),
        slow({"enum": ["a", None]}, False),
        slow({"type": ["array", "string", "number"], "maxItems": 1}, False),
        slow({"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2}, False),
        slow({"type": "array", "items": INTEGER, "minItems": 2}, False),
        slow(CLOSED, False),
        slow({**CLOSED, "required": ["a", "c"]}, False),
        slow({**PAIR, "additionalProperties": {"anyOf": [STRING, {"type": "object"}]}}, False),
        slow({"allOf": [{"$ref": "#/$defs/tree"}], "description": "A tree."}, False),
        slow({"anyOf": [CLOSED, {"$ref": "#/$defs/tree"}]}, False),
        slow({"enum": ["a", 12, [1]]}, True),
        slow({"type": "array", "prefixItems": [INTEGER], "items": False}, True),
        slow({"$ref": "#/$defs/short", "minLength": 1}, False),
    ],
    ids=json.dumps,
)
def test_a_forced_value_is_allowed_just_if_it_is_valid(gemma, inner, is_json):
    schema = {"properties": {"v": inner}, "required": ["v"], "$defs": DEFINITIONS}
    validator = jsonschema_rs.validator_for(schema, validate_formats=True)
    for value in SAMPLES:
        text = json.dumps(value) if is_json else native(value)
        wanted = {"v": value} if validator.is_valid({"v": value}) else None
        assert arguments_if_allowed(gemma, schema, f"{{v:{text}}}") == wanted, value


def test_a_schema_with_properties_and_no_type_means_an_object(gemma):
    schema = {"properties": {"v": {"properties": {"a": STRING}}}}
    assert arguments_if_allowed(gemma, schema, native({"v": {"a": "b"}})) == {"v": {"a": "b"}}


def test_a_union_may_have_members_in_json_and_in_gemmas_form(gemma):
    members = [{"const": {"k": "a"}}, {**CLOSED, "required": ["B"]}, {**STRING, "format": "date"}]
    schema = {"properties": {"v": {"anyOf": members}}}
    for text, value in [
        ('{"k": "a"}', {"k": "a"}),
        (native({"B": "b"}), {"B": "b"}),
        ('"2024-02-03"', "2024-02-03"),
    ]:
        assert arguments_if_allowed(gemma, schema, f"{{v:{text}}}") == {"v": value}


@pytest.mark.parametrize(
    "rule",
    [{"anyOf": [{"required": ["a"]}]}, {"properties": {"a": INTEGER, "b": {"$ref": "#"}}}],
    ids=["spans parameters", "refers to the whole"],
)
def test_a_call_is_json_if_its_parameters_cannot_be_bound_one_by_one(gemma, rule):
    schema = {"properties": {"a": INTEGER}, **rule}
    assert arguments_if_allowed(gemma, schema, '{"a": 1}') == {"a": 1}
    assert arguments_if_allowed(gemma, schema, '{"a": "1"}') is None


def test_no_other_key_can_replace_a_declared_one(gemma):
    schema = {"properties": {"a": INTEGER, "b:{": INTEGER}, "additionalProperties": True}
    allowed = arguments_if_allowed(gemma, schema, f"{{a:1,{Q}b:{{{Q}:2,{Q}c,{Q}:true}}")
    assert allowed == {"a": 1, "b:{": 2, "c,": True}
    for key in ("a", " a", "a\x1c", Q + "a" + Q, '"a"'):
        assert arguments_if_allowed(gemma, schema, f"{{a:1,{key}:true}}") is None


@pytest.mark.parametrize(
    "inner",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "array", "minItems": "2"},
        {"type": "object", "required": ["a"], "additionalProperties": False},
        {"type": "colour"},
        {"$ref": "#/$defs/missing"},
    ],
    ids=json.dumps,
)
def test_a_schema_that_cannot_be_enforced_is_refused(gemma, inner):
    with pytest.raises(RequestError, match="The output format"):
        gemma(**forced({"properties": {"v": inner}, "required": ["v"]}))


@pytest.mark.parametrize("spelled", [False, slow(True)], ids=["tokens", "spelled"])
def test_any_forced_call_parses_and_keeps_to_its_schema(gemma, spelled):
    for seed in range(8):
        model = gemma(spelled=spelled, **forced(WEATHER, "get{it}"))
        model.walk(np.random.default_rng(seed))
        _, text, [(name, arguments)] = model.parts
        assert (text, name, model.reply.finish_reason) == ("", "get{it}", "tool_calls")
        jsonschema_rs.validate(WEATHER, arguments)
