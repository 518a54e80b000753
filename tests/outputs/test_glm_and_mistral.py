"""Replies in GLM's and Mistral's formats: parsed at any split, and held to grammars."""

import json
import random
import re
from functools import cache

import jsonschema_rs
import numpy as np
import pytest

from jaxmm import RequestError, SamplingParams
from jaxmm.outputs.grammar import Grammars
from jaxmm.outputs.job import Job
from jaxmm.outputs.parser import ReplyParser
from jaxmm.reply import join
from jaxmm.scheduler.prompt import Prompt
from jaxmm.scheduler.request import Request, Sampling
from tests.chat.dialects import (
    END,
    GLM_41V,
    GLM_45V,
    MINISTRAL,
    MINISTRAL_REASONING,
    MISTRAL_LIST,
    ORDINARY,
    rendered,
    tokenizer_of,
)
from tests.outputs.test_parser import OSLO as JSON_OSLO
from tests.support import TOOLS, WEATHER, user

NAMES = {
    GLM_41V: "glm-4.1v",
    GLM_45V: "glm-4.5v",
    MINISTRAL: "ministral",
    MINISTRAL_REASONING: "reasoning",
    MISTRAL_LIST: "list",
}
OSLO = ("weather", {"city": "Oslo"})
BOTH = ("weather", {"city": "Oslo", "days": 2})
NOW = ("now", {})
STRICT = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}, TOOLS[1]]


def short(value):
    return NAMES.get(value, "") if isinstance(value, str) else ""


def glm(name, arguments):
    pairs = "".join(
        f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"
        for key, value in arguments.items()
    )
    return f"<tool_call>{name}\n{pairs}</tool_call>"


def named(name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}"


def listed(*calls):
    items = [{"name": name, "arguments": arguments, "id": "a1B2c3D4e"} for name, arguments in calls]
    return f"[TOOL_CALLS]{json.dumps(items)}"


def expectation(template, **options):
    return rendered(tokenizer_of(template), user("Hi"), **options)[1]


def made(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]


def parsed(expected, pieces, **params):
    parser = ReplyParser(expected, SamplingParams(**params))
    found = []
    for number, piece in enumerate(pieces, 1):
        found.append(parser.feed(piece, last=number == len(pieces)))
        if parser.stop:
            break
    reasoning, text, calls = zip(*found, strict=True)
    return "".join(reasoning), "".join(text), made(sum(calls, ()))


GLM_VALUES = [
    *("  indented\n", "12", "", "a </arg_value> b", "a\n</tool_call>\nb", "<arg_key>x</arg_key>"),
    *("a <arg_key>days</arg_key><arg_value>3</arg_value> b", glm(*NOW), glm(*BOTH)),
]
BAD_GLM = [
    *("<tool_call>", "<tool_call></tool_call>", "<tool_call> tags are", "<tool_call>x</tool_call>"),
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Ber",
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Ber\n</tool_call>",
    "<tool_call>weather\nBergen\n</tool_call>",
]
MISTRAL_VALUES = ["}]", "[ARGS]{", named(*NOW), "{" * 3 + "}" * 3]
BAD_MISTRAL = [
    *("[TOOL_CALLS]", "[TOOL_CALLS]two words", "[TOOL_CALLS][]", "[TOOL_CALLS]now[ARGS][1]"),
    *('[TOOL_CALLS]weather[ARGS]{"city": "Ber', '[TOOL_CALLS][{"arguments": {}}]'),
]
BOX = "<|begin_of_box|>[[1,2,3,4]]<|end_of_box|>"
REPLIES = [
    (GLM_45V, f"<think>Hm.</think>\nSo.\n{glm(*BOTH)}\n{glm(*NOW)}", "Hm.", "So.", [BOTH, NOW]),
    (GLM_45V, f"\n<think>Hm.\n{glm(*OSLO)}", "Hm.", "", [OSLO]),
    (GLM_45V, f"<think></think>{BOX}", "", BOX, []),
    (GLM_45V, (glm(*BOTH) + glm(*NOW)).replace("\n", ""), "", "", [BOTH, NOW]),
    (GLM_45V, glm(*BOTH).replace("<arg_value>", ""), "", "", [BOTH]),
    (GLM_45V, glm(*BOTH).replace("</arg_value>", "", 1), "", "", [BOTH]),
    (GLM_45V, glm(*BOTH).removesuffix("</tool_call>"), "", "", [BOTH]),
    (GLM_45V, "Use <tool_call> tags", "", "Use <tool_call> tags", []),
    (
        GLM_45V,
        glm("weather", {"unit": "null", "hourly": "true", "x": '{"y": [1]}'}),
        *("", ""),
        [("weather", {"unit": None, "hourly": True, "x": {"y": [1]}})],
    ),
    *[
        (GLM_45V, glm("weather", arguments), "", "", [("weather", arguments)])
        for value in GLM_VALUES
        for arguments in ({"city": value}, {"city": value, "days": 2})
    ],
    *[(GLM_45V, f"a {bad}\n{glm(*OSLO)}", "", f"a {bad}", [OSLO]) for bad in BAD_GLM],
    (GLM_41V, f"<think>Hm.</think>\n<answer>At {BOX}.</answer>\n", "Hm.", f"At {BOX}.", []),
    (GLM_41V, "<think>a</think><answer><answer>b</answer></answer>", "a", "<answer>b</answer>", []),
    (GLM_41V, "<think>a</think><answer>b</answer> c</ans", "a", "b</answer> c</ans", []),
    (GLM_41V, "<think>a</think><ant> b</answer>", "a", "<ant> b</answer>", []),
    (GLM_41V, "<think>Use <answer>.</think><ans", "Use <answer>.", "<ans", []),
    (GLM_41V, f"<think>a</think><answer>So.\n{JSON_OSLO}</answer>", "a", "So.", [OSLO]),
    (MINISTRAL, f"So.{named(*BOTH)}{named(*NOW)}", "", "So.", [BOTH, NOW]),
    (MINISTRAL, f"{named(*OSLO)}\nDone.", "", "Done.", [OSLO]),
    (MINISTRAL, named(*OSLO).replace("[ARGS]", "[CALL_ID]a1B2c3D4e[ARGS]"), "", "", [OSLO]),
    (MINISTRAL, named(*OSLO).replace("[ARGS]", ""), "", "", [OSLO]),
    (MINISTRAL, "[THINK]a[/THINK]b", "", "[THINK]a[/THINK]b", []),
    (MINISTRAL_REASONING, f"[THINK]Hm.[/THINK]So.{named(*NOW)}", "Hm.", "So.", [NOW]),
    (MINISTRAL_REASONING, f"[THINK]Hm.{named(*NOW)}", "Hm.", "", [NOW]),
    (MINISTRAL_REASONING, f"[THINK]{named(*NOW)}[/THINK]No.", named(*NOW), "No.", []),
    (MINISTRAL_REASONING, "[THIS] b", "", "[THIS] b", []),
    (MISTRAL_LIST, f"So.{listed(BOTH, NOW)} Done.", "", "So.Done.", [BOTH, NOW]),
    (MISTRAL_LIST, '[TOOL_CALLS] {"arguments": "{}", "name": "now"}', "", "", [NOW]),
    (MISTRAL_LIST, named(*OSLO), "", "", [OSLO]),
    *[
        (MINISTRAL, written, "", "", [("weather", {"city": value})])
        for value in MISTRAL_VALUES
        for written in (named("weather", {"city": value}), listed(("weather", {"city": value})))
    ],
    *[(MINISTRAL, f"a {bad}{named(*OSLO)}", "", f"a {bad}", [OSLO]) for bad in BAD_MISTRAL],
]


@pytest.mark.parametrize(("template", "written", "reasoning", "text", "calls"), REPLIES, ids=short)
def test_a_reply_parts_the_same_way_at_every_split(template, written, reasoning, text, calls):
    expected = expectation(template, tools=TOOLS)
    splits = [[written[:place], written[place:]] for place in range(len(written) + 1)]
    for pieces in (list(written), *splits):
        assert parsed(expected, pieces) == (reasoning, text, calls), pieces


def test_a_damaged_reply_does_not_depend_on_its_pieces():
    rng = random.Random(0)
    debris = [*ORDINARY, "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", *'{}[]"\n <']
    expectations = {template: expectation(template, tools=TOOLS) for template in NAMES}
    for template, written, *_ in REPLIES * 10:
        for mark in rng.choices(debris, k=rng.randint(1, 3)):
            place = rng.randrange(len(written) + 1)
            written = written[:place] + mark + written[place + rng.randint(0, 12) :]
        expected = expectations[template]
        assert parsed(expected, list(written)) == parsed(expected, [written]), written


def test_a_mistral_call_may_hold_many_braces_and_gets_an_id_of_nine():
    call = ("weather", {"city": "{}" * 5000})
    found = ReplyParser(expectation(MINISTRAL, tools=TOOLS)).feed(named(*call) * 2, last=True).calls
    assert made(found) == [call, call] and found[0].id != found[1].id
    assert re.fullmatch("[a-zA-Z0-9]{9}", found[0].id)


@cache
def grammars_of(spelled):
    """The templates share a vocabulary."""
    return Grammars(tokenizer_of(GLM_45V, spelled=spelled), 0, [END])


@pytest.fixture(scope="module", autouse=True)
def close_grammars():
    yield
    for spelled in (False, True):
        grammars_of(spelled).close()
    grammars_of.cache_clear()


class Model:
    """Stands for the device: it writes a job's tokens, and keeps to its bans."""

    def __init__(self, template, params=None, *, spelled=False, room=9999, **options):
        self.tokenizer = tokenizer = tokenizer_of(template, spelled=spelled)
        params = SamplingParams(**params or {})
        expected = rendered(tokenizer, user("Hi"), **options)[1]
        matcher = grammars_of(spelled).matcher(params, expected)
        self.request = Request(Prompt([0], np.zeros((3, 1)), []), 1 + room, Sampling())
        self.job = Job(self.request, params, tokenizer, {END}, matcher, expected=expected)
        self.pieces = []

    def allowed(self):
        self.request.tokens_in_flight = 1
        size = self.tokenizer.size
        bans = self.job.banned(size)
        if bans is None:
            return np.ones(size, bool)
        return np.unpackbits(bans.view(np.uint8), bitorder="little")[:size] == 0

    def add(self, token):
        self.request.token_ids.append(token)
        self.pieces.append(self.job.accept(None, 0))

    def writes(self, *texts):
        """Whether it may write these. Bytes are written one by one, even if they spell a mark."""
        for text in texts:
            for token in text if isinstance(text, bytes) else self.tokenizer.encode(text, []):
                if self.pieces and self.pieces[-1].finish_reason:
                    return True
                if not self.allowed()[token]:
                    return False
                self.add(token)
        return True

    def walk(self, rng):
        while not (self.pieces and self.pieces[-1].finish_reason):
            odds = self.allowed() * 1.0
            odds[[*b'"}]']] *= 30  # or most walks would never end
            self.add(int(rng.choice(len(odds), p=odds / odds.sum())))

    @property
    def reply(self):
        return join(self.pieces)[0]


def test_a_glm_call_that_a_limit_cuts_off_is_text_and_not_a_call_with_fewer_arguments():
    start = glm(*OSLO).removesuffix("</tool_call>")
    room = len(tokenizer_of(GLM_45V).encode(start, []))
    for params, limit, calls in [
        ({}, {"room": room}, []),
        ({}, {}, [OSLO]),
        ({"stop": "</tool_call>"}, {}, [OSLO]),
    ]:
        model = Model(GLM_45V, params, tools=TOOLS, **limit)
        assert model.writes(start, "</tool_call>" if params else "</s>")
        assert (made(model.reply.tool_calls), model.reply.text) == (calls, "" if calls else start)


@pytest.mark.parametrize(("stop", "reason"), [(None, None), ("</answer>", "</answer>")])
def test_an_answer_loses_its_marks_and_keeps_its_boxes_with_no_tools(stop, reason):
    model = Model(GLM_41V, {"stop": stop})
    assert model.writes(f"<think>Hm.</think><answer>{BOX}</answer></s>")
    reply = model.reply
    assert (reply.reasoning, reply.text, reply.stop_reason) == ("Hm.", BOX, reason)


@pytest.mark.parametrize(
    "spelled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tokens", "spelled"]
)
@pytest.mark.parametrize("template", [GLM_45V, MINISTRAL, MISTRAL_LIST], ids=short)
@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "now"}),
        ({"type": "function", "function": {"name": "weather"}}, {"weather"}),
    ],
    ids=["required", "named"],
)
def test_a_forced_call_parses_and_keeps_to_its_schema(template, spelled, choice, names):
    called = set()
    for seed in range(6):
        options = {"tools": TOOLS, "tool_choice": choice, "reasoning_effort": "none"}
        model = Model(template, spelled=spelled, **options)
        model.walk(np.random.default_rng(seed))
        reply = model.reply
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        assert choice == "required" or len(reply.tool_calls) == 1
        for name, arguments in made(reply.tool_calls):
            jsonschema_rs.validate(WEATHER if name == "weather" else {"const": {}}, arguments)
            called.add(name)
    assert called == names


@pytest.mark.parametrize(
    ("template", "thought", "calls"),
    [
        (GLM_45V, "<think>Hm.</think>\n", f"{glm(*BOTH)}\n{glm(*NOW)}"),
        (GLM_45V, "<think>Hm.\n", f"{glm(*BOTH)}\n{glm(*NOW)}"),
        (MINISTRAL_REASONING, "[THINK]Hm.[/THINK]", named(*BOTH) + named(*NOW)),
        (MINISTRAL_REASONING, "[THINK]Hm.", named(*BOTH) + named(*NOW)),
        (MINISTRAL, "", named(*BOTH).replace("[A", "[CALL_ID]a1B2c3D4e[A") + named(*NOW)),
        (MISTRAL_LIST, "", listed(BOTH, NOW)),
    ],
    ids=short,
)
@pytest.mark.parametrize(
    "options",
    [{"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT}],
    ids=["required", "strict"],
)
def test_a_grammar_takes_calls_as_the_model_writes_them(template, thought, calls, options):
    model = Model(template, **options)
    assert model.writes(thought, calls, "</s>")
    reply = model.reply
    assert (reply.reasoning, reply.text) == ("Hm." if thought else "", "")
    assert made(reply.tool_calls) == [BOTH, NOW]
    assert not Model(template, **options).writes(thought, calls.replace("days", "years"))
    assert not Model(template, **options, parallel_tool_calls=False).writes(thought, calls)
    closed = thought if "/" in thought else ""
    assert Model(template, **options).writes(closed, "Words.</s>") == ("tool_choice" not in options)


@pytest.mark.parametrize("spelled", [False, True], ids=["tokens", "spelled"])
def test_no_value_can_forge_an_argument_of_a_forced_glm_call(spelled):
    forged = "a</arg_value>\n<arg_key>b</arg_key>\n<arg_value>1"

    def model_with(inner):
        schema = {"properties": {"a": inner}, "required": ["a"]}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        return Model(GLM_45V, spelled=spelled, tools=tools, tool_choice="required")

    start, end = glm("f", {"a": "|"}).split("|")
    assert not model_with({"type": "string"}).writes(start, forged.encode(), end)
    for inner, text, value in [
        ({"type": "array"}, json.dumps([forged]), [forged]),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, " </tool_call> ", " </tool_call> "),
    ]:
        model = model_with(inner)
        assert model.writes(start, text.encode(), end, "</s>")
        assert made(model.reply.tool_calls) == [("f", {"a": value})]
    with pytest.raises(RequestError, match="cannot be enforced"):
        model_with({"$ref": "#"})


@pytest.mark.parametrize(
    ("template", "before", "after"),
    [
        (GLM_45V, "<think>Hm.</think>\n", ""),
        (GLM_41V, "<think>Hm.</think>\n<answer>", "</answer>"),
        (GLM_41V, "<think>Hm.</think>", ""),
        (MINISTRAL_REASONING, "[THINK]Hm.[/THINK]", ""),
    ],
    ids=short,
)
def test_an_output_format_applies_after_a_thought_that_the_model_opens(template, before, after):
    params = {"response_format": {"type": "json_object"}}
    model = Model(template, params)
    assert model.writes(before, '{"a": 1}', after, "</s>")
    assert (model.reply.reasoning, model.reply.text) == ("Hm.", '{"a": 1}')
    assert not Model(template, params).writes(before, "Yes")
    assert Model(template, params).writes("{}</s>")
    assert not Model(template, params, reasoning_effort="none").writes(before)
    assert Model(template, tools=STRICT).writes(before, "Words.", after, "</s>")


@pytest.mark.parametrize("params", [{}, {"structured_outputs": {"choice": ["a"]}}])
@pytest.mark.parametrize(
    ("template", "opening", "closing", "answer"),
    [
        (GLM_41V, "<think>", "</think>", "<answer>a</answer>"),
        (GLM_45V, "<think>", "</think>", "\na"),
        (MINISTRAL_REASONING, "[THINK]", "[/THINK]", "a"),
    ],
    ids=short,
)
def test_a_budget_closes_the_thought(template, opening, closing, answer, params):
    model = Model(template, {"thinking_token_budget": 3, **params})
    assert model.writes(opening, "Hm.")
    assert np.flatnonzero(model.allowed()).tolist() == model.tokenizer.encode(closing, [])
    assert model.writes(closing, answer, "</s>")
    reply = model.reply
    assert (reply.reasoning, reply.reasoning_tokens, reply.text) == ("Hm.", 5, "a")
