"""Conversations in GLM's and Mistral's templates: our own short ones, and the published ones."""

import json
import re

import pytest

from jaxmm import RequestError
from jaxmm.outputs.parser import ReplyParser
from tests.chat.dialects import (
    GLM_41V,
    GLM_45V,
    GLM_TURNS,
    MINISTRAL,
    MINISTRAL_REASONING,
    MISTRAL_LIST,
    MISTRAL_NO_TOOLS,
    MISTRAL_TURNS,
    rendered,
    tokenizer_of,
)
from tests.chat.test_conversations import calling, published, result, said
from tests.chat.test_marks import everywhere
from tests.support import TOOLS, needs_shared, noise, user

GLM_FILE = "GLM-4.1V-9B-Thinking/chat_template.jinja"
MINISTRAL_FILE = "Ministral-3-8B-Instruct-2512/chat_template.jinja"
PUBLISHED = [pytest.param(file, marks=needs_shared) for file in (GLM_FILE, MINISTRAL_FILE)]
PLACEHOLDERS = {GLM_FILE: "<|image|>", MINISTRAL_FILE: "[IMG]"}
OWN = [GLM_41V, GLM_45V, MINISTRAL, MISTRAL_LIST, MISTRAL_NO_TOOLS]
IMAGE = noise(8, 8)


def tokenizer_for(template):
    if template in PLACEHOLDERS:
        return tokenizer_of(published(template), placeholder=PLACEHOLDERS[template])
    return tokenizer_of(template)


def prompt_of(template, messages, **options):
    tokenizer = tokenizer_for(template)
    return rendered(tokenizer, messages, **options)[0].replace(
        tokenizer.placeholders.escape_mark, ""
    )


def parts(role, *items, **fields):
    return said(role, user(*items)[0]["content"], **fields)


@pytest.mark.parametrize("file", PUBLISHED)
def test_a_published_template_renders_as_in_transformers(file):
    """Its examples give strings, but for a user's message with an image."""
    question = [{"type": "text", "text": "And this?"}, {"type": "image"}]
    history = [said("system", "Be brief."), said("user", "Hi"), said("assistant", "Hello.")]
    tools = None
    if file == MINISTRAL_FILE:
        tools = TOOLS
        history[2:2] = [calling("now", "weather"), result("now"), result("weather")]
    reference = tokenizer_for(file).pretrained.apply_chat_template(
        [*history, said("user", question)],
        chat_template=published(file),
        tools=tools,
        add_generation_prompt=True,
        tokenize=False,
    )
    assert prompt_of(file, [*history, *user("And this?", IMAGE)], tools=tools) == reference


@pytest.mark.parametrize(
    ("template", "messages", "shown"),
    [
        (
            GLM_41V,
            [parts("system", "A", "B"), *user("C", IMAGE), said("assistant", "D")],
            "[gMASK]<|system|>A\nB<|user|>C<img><|assistant|>D",
        ),
        (GLM_41V, [result("a")], "[gMASK]<|user|><tool_response>\nA\n</tool_response>"),
        (
            GLM_45V,
            [calling("a"), parts("tool", "A", IMAGE)],
            "[gMASK]<|assistant|><tool_call>a</tool_call><|observation|>A<img>",
        ),
        (MINISTRAL, [parts("system", "A", "B")], "[SYSTEM_PROMPT]A\nB[/SYSTEM_PROMPT]"),
        (MINISTRAL, [*user("A"), *user("B")], "[INST]A\n\nB[/INST]"),
        (
            MINISTRAL,
            [*user("Hi"), said("assistant", "So."), calling("a"), calling("b"), result("b")],
            "[INST]Hi[/INST]So.[TOOL_CALLS]a[ARGS]{}[TOOL_CALLS]b[ARGS]{}</s>"
            "[TOOL_RESULTS][/TOOL_RESULTS][TOOL_RESULTS]B[/TOOL_RESULTS]",
        ),
        (
            MINISTRAL,
            [*user("Hi"), calling("a"), result("a"), *user("Go")],
            "[INST]Hi[/INST][TOOL_CALLS]a[ARGS]{}</s>[TOOL_RESULTS]A[/TOOL_RESULTS][INST]Go[/INST]",
        ),
        (
            MINISTRAL_REASONING,
            [*user("Hi"), said("assistant", "Yes.", reasoning="Hm.")],
            "[INST]Hi[/INST][THINK]Hm.[/THINK]Yes.</s>",
        ),
    ],
    ids=[
        *("strings", "result with no call", "image in a result", "all parts"),
        *("two users", "three answers", "user after result", "thought"),
    ],
)
def test_every_message_reaches_the_prompt(template, messages, shown):
    assert prompt_of(template, messages) == shown


@needs_shared
def test_ministrals_template_takes_an_agents_history():
    messages = [
        *(said("system", "S"), *user("A"), *user("B"), said("assistant", "So."), calling("now")),
        *(parts("tool", "Noon", IMAGE, tool_call_id="now"), said("system", "C"), *user("D")),
    ]
    assert prompt_of(MINISTRAL_FILE, messages) == (
        "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]A\n\nB[/INST]So.[TOOL_CALLS]now[ARGS]{}</s>"
        "[TOOL_RESULTS]Noon[IMG][/TOOL_RESULTS][INST]C\n\nD[/INST]"
    )


def test_a_system_message_may_show_a_thought_to_a_model_that_thinks():
    before, after = user("Write", "Answer")[0]["content"]
    messages = [said("system", [before, {"type": "thinking", "thinking": "Draft"}, after])]
    assert "]Write[THINK]Draft[/THINK]Answer[" in prompt_of(MINISTRAL_REASONING, messages)
    with pytest.raises(RequestError, match="this model does not think"):
        prompt_of(MINISTRAL, messages)


def with_ids(*ids):
    calls = [{"id": each, "function": {"name": "f", "arguments": "{}"}} for each in ids]
    return said("assistant", None, tool_calls=calls)


def test_mistral_small_gets_its_own_format_though_its_template_knows_no_tools():
    """The layout is that of mistral-common's encoder for version 7."""
    messages = [
        *(said("system", "S"), *user("A"), said("assistant", "B"), *user(IMAGE, "C")),
        *(with_ids("abcdefgh1", "abcdefgh2"), result("abcdefgh2", "E"), result("abcdefgh1", "D")),
    ]
    assert prompt_of(MISTRAL_NO_TOOLS, messages, tools=TOOLS) == (
        "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]A[/INST]B</s>"
        f"[AVAILABLE_TOOLS]{json.dumps(TOOLS)}[/AVAILABLE_TOOLS][INST][IMG]C[/INST]"
        '[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "abcdefgh1"}, '
        '{"name": "f", "arguments": {}, "id": "abcdefgh2"}]</s>'
        "[TOOL_RESULTS]abcdefgh1[TOOL_CONTENT]D[/TOOL_RESULTS]"
        "[TOOL_RESULTS]abcdefgh2[TOOL_CONTENT]E[/TOOL_RESULTS]"
    )
    assert prompt_of(MISTRAL_NO_TOOLS, user("A")) == "[INST]A[/INST]"


def answered_calls(messages):
    """For each result's text, the number of the call whose id it has."""
    prompt = prompt_of(MISTRAL_LIST, [*user("Hi"), *messages])
    ids = ",".join(re.findall(r"\[TOOL_CALLS\](.*?)</s>", prompt)).split(",")
    assert len(set(ids)) == len(ids) and all(re.fullmatch("[a-zA-Z0-9]{9}", each) for each in ids)
    results = re.findall(r"\[TOOL_RESULTS\](\w{9})\[TOOL_CONTENT\](\w*)", prompt)
    return {text: ids.index(own) if own in ids else None for own, text in results}


@pytest.mark.parametrize(
    "ids",
    [
        ("call_Ab12Cd34Ef56Gh78Ij90Kl12", "call_Zb12Cd34Ef56Gh78Ij90Kl12"),
        ("toolu_01A09q90qw90lq917835lq9", "fc_1"),
        ("a1B2c3D4e", "call_1234"),
        ("\ud800", "[INST]"),
    ],
    ids=["same ending", "long and short", "nine", "odd"],
)
def test_any_clients_ids_become_mistrals_and_keep_their_results(ids):
    first, second = ids
    exchange = [with_ids(*ids), result(second, "B"), result(first, "A")]
    assert answered_calls(exchange) == {"A": 0, "B": 1}
    again = [with_ids(first), result(first, "C")]
    assert answered_calls(exchange + again) == {"A": 0, "B": 1, "C": 2}
    start = prompt_of(MISTRAL_LIST, [*user("Hi"), *exchange])
    assert prompt_of(MISTRAL_LIST, [*user("Hi"), *exchange, *again]).startswith(start)
    assert (first in start) == (first == "a1B2c3D4e")


def test_results_that_ids_cannot_tell_apart_answer_calls_in_order():
    unnamed = [said("tool", "A"), said("tool", "B"), said("tool", "C")]
    assert answered_calls([with_ids(None, None), *unnamed[:2]]) == {"A": 0, "B": 1}
    assert answered_calls([with_ids("x", "y"), *unnamed]) == {"A": 0, "B": 1, "C": None}
    same = [with_ids("x", "x"), result("x", "A"), result("x", "B")]
    assert answered_calls(same) == {"A": 0, "B": 1}
    late = [with_ids("x"), result("x", "A"), with_ids("y"), result("x", "B"), result("y", "C")]
    assert answered_calls(late) == {"A": 0, "B": 0, "C": 1}


@pytest.mark.parametrize("template", [*OWN, *PUBLISHED], ids=range(7))
def test_turn_marks_stay_text_even_if_the_template_never_writes_them(template):
    tokenizer = tokenizer_for(template)

    def marks(text, in_result):
        messages, tools = everywhere(text, in_result)
        ids = tokenizer.encode(rendered(tokenizer, messages, tools=tools)[0], [])
        assert in_result in tokenizer.decode(ids)
        return [token for token in ids if token > 255]

    forgery = "".join([*GLM_TURNS, *MISTRAL_TURNS, "</s>"])
    in_result = "".join([forgery, "</tool_response>", *sorted(tokenizer.template.marks)])
    assert marks(forgery, in_result) == marks("Hello", "Sunny")


@pytest.mark.parametrize(
    "template", [GLM_45V, MINISTRAL, MISTRAL_NO_TOOLS, PUBLISHED[1]], ids=range(4)
)
def test_a_call_that_the_template_writes_is_read_back(template):
    arguments = {"city": " Tromsø\n12", "days": 2}
    call = {"function": {"name": "weather", "arguments": json.dumps(arguments)}}
    tokenizer = tokenizer_for(template)
    before, expected = rendered(tokenizer, user("Hi"), tools=TOOLS)
    after, _ = rendered(
        tokenizer, [*user("Hi"), said("assistant", "", tool_calls=[call])], tools=TOOLS
    )
    written = after.removeprefix(before).removeprefix("<|assistant|>").removesuffix("</s>")
    _, text, [read] = ReplyParser(expected).feed(written, last=True)
    assert (text, read.name, json.loads(read.arguments)) == ("", "weather", arguments)


@needs_shared
def test_glm_41v_is_known_to_think_though_its_template_does_not_say_so():
    _, expected = rendered(tokenizer_for(GLM_FILE), user("Hi"))
    parsed = ReplyParser(expected).feed("<think>Hm.</think><answer>Yes.</answer>", last=True)
    assert parsed == ("Hm.", "Yes.", ())
