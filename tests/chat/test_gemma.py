"""Conversations in Gemma's templates: our own short ones, and the published ones."""

import json

import pytest

from jaxmm import RequestError
from jaxmm.outputs.parser import ReplyParser
from tests.chat.dialects import rendered
from tests.chat.gemma import (
    GEMMA_3,
    GEMMA_3_MARKS,
    GEMMA_4,
    MARKS,
    Q,
    call,
    gemma_tokenizer,
    thought,
)
from tests.chat.test_conversations import calling, published, result, said
from tests.chat.test_glm_and_mistral import IMAGE, parts
from tests.chat.test_marks import everywhere
from tests.support import TOOLS, needs_shared, user

LARGE = "gemma-4-31B-it/chat_template.jinja"
SMALL = "gemma-4-E2B-it/chat_template.jinja"
THIRD = "gemma-3-4b-it/chat_template.json"
PLACEHOLDERS = {LARGE: "<|image|>", SMALL: "<|image|>", THIRD: "<start_of_image>"}
FOURS = [pytest.param(GEMMA_4, id="own"), pytest.param(SMALL, marks=needs_shared)]
THREES = [pytest.param(GEMMA_3, id="own"), pytest.param(THIRD, marks=needs_shared)]
ARGUMENTS = {"city": ' "Tromsø",\n}\\n', "days": 2, "more": {"a b": [1.5, True, None, [], {}]}}
ASKED = "<|turn>user\nHi<turn|>\n<|turn>model\n"


def tokenizer_for(template):
    if template in PLACEHOLDERS:
        return gemma_tokenizer(published(template), PLACEHOLDERS[template])
    return gemma_tokenizer(template)


def prompt_of(template, messages, **options):
    """With no first mark, and with each image as in our own templates."""
    tokenizer = tokenizer_for(template)
    text = rendered(tokenizer, messages, **options)[0]
    text = text.replace(tokenizer.placeholders.escape_mark, "").removeprefix("<bos>")
    return text.replace(PLACEHOLDERS.get(template, "<img>"), "<img>")


def with_calls(*calls, text=None, **fields):
    listed = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    return said("assistant", text, tool_calls=listed, **fields)


def answer(name, text):
    return f"<|tool_response>response:{name}{{value:{Q}{text}{Q}}}<tool_response|>"


@needs_shared
@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("file", [LARGE, SMALL, THIRD])
def test_a_published_template_renders_as_in_transformers(file, thinks):
    tokenizer = tokenizer_for(file)
    first = [said("system", "Be brief."), said("user", "Hi"), said("assistant", "Hello.")]
    steps = []
    tools = None
    if file != THIRD:
        tools = TOOLS
        steps = [
            with_calls(("now", {}), ("weather", ARGUMENTS), reasoning_content="Hm."),
            *(result("now"), result("weather"), with_calls(("now", {})), result("now")),
        ]
        first[2:2] = steps
    question = said("user", [{"type": "image"}, {"type": "text", "text": "And this?"}])
    reference = tokenizer.pretrained.apply_chat_template(
        [*first, question, *steps],
        chat_template=published(file),
        tools=tools,
        add_generation_prompt=True,
        tokenize=False,
        enable_thinking=thinks,
    )
    messages = [*first, *user(IMAGE, "And this?"), *steps]
    effort = "low" if thinks else None
    assert rendered(tokenizer, messages, tools=tools, reasoning_effort=effort)[0] == reference


@pytest.mark.parametrize("template", FOURS)
@pytest.mark.parametrize(
    ("messages", "shown"),
    [
        (
            [with_calls(("a", {}), text="So.", reasoning="Hm."), result("a")],
            thought("Hm.") + "So." + call("a", {}) + answer("a", "A"),
        ),
        (
            [calling("a", "b"), parts("tool", "A", IMAGE, IMAGE, tool_call_id="a"), result("b")],
            call("a", {}) + call("b", {}) + answer("a", "A") + "<img><img>" + answer("b", "B"),
        ),
        (
            [calling("a", "b"), said("tool", "A"), said("tool", "B")],
            call("a", {}) + call("b", {}) + answer("a", "A") + answer("b", "B"),
        ),
        (
            [calling("a"), result("a"), said("assistant", "So."), result("a", "More")],
            call("a", {}) + answer("a", "A") + "So." + answer("a", "More"),
        ),
        (
            [said("assistant", "So."), *user("Hi"), said("tool", "A", name="a")],
            "So.<turn|>\n" + ASKED + answer("a", "A"),
        ),
        ([said("assistant", "A"), said("assistant", "B"), *user("Hi")], "A\n\nB<turn|>\n" + ASKED),
    ],
    ids=["text", "images", "no ids", "late result", "result with no call", "two answers"],
)
def test_every_message_reaches_gemma_4(template, messages, shown):
    assert prompt_of(template, [*user("Hi"), *messages]) == ASKED + shown


@pytest.mark.parametrize("template", FOURS)
def test_a_parameter_is_declared_though_it_is_named_like_a_keyword(template):
    def declared(*names):
        inner = {name: {"type": "string"} for name in names}
        items = {"type": "object", "properties": inner}
        properties = {**inner, "u": items, "v": {"type": "array", "items": items}}
        function = {"name": "f", "parameters": {"type": "object", "properties": properties}}
        return prompt_of(template, user("Hi"), tools=[{"type": "function", "function": function}])

    misspelt = declared("descriptio~", "typ~")
    assert declared("description", "type") == misspelt.replace("o~", "on").replace("p~", "pe")


def test_what_gemma_4_cannot_be_shown_is_refused():
    with pytest.raises(RequestError, match="cannot show media in a message that has tool calls"):
        prompt_of(GEMMA_4, [with_calls(("a", {}), text=user(IMAGE)[0]["content"])])
    with pytest.raises(RequestError, match="a reply cannot continue"):
        prompt_of(GEMMA_4, [calling("a"), said("assistant", "So")], continue_final_message=True)
    with pytest.raises(RequestError, match="no thinking part in a system message"):
        prompt_of(GEMMA_4, [said("system", [{"type": "thinking", "thinking": "Hm."}])])


@pytest.mark.parametrize("template", [*FOURS, pytest.param(LARGE, marks=needs_shared)])
def test_each_step_of_an_agent_extends_the_last_prompt_and_its_reply(template):
    tokenizer = tokenizer_for(template)
    messages = [said("system", "S"), *user("Hi")]
    prompt, expected = rendered(tokenizer, messages, tools=TOOLS, reasoning_effort="low")
    for text in ("", "So.", "Again."):
        sent = {**ARGUMENTS, "more": {"a b": [1.5, True, [], {}]}}
        reply = thought("Hm.") + text + call("weather", sent) + call("now", {})
        parsed = ReplyParser(expected).feed(reply, last=True)
        assert [json.loads(each.arguments) for each in parsed.calls] == [sent, {}]
        calls = [(each.name, each.arguments) for each in parsed.calls]
        messages += [
            with_calls(*calls, text=parsed.text, reasoning=parsed.reasoning),
            *(result("now"), parts("tool", "Rain", IMAGE, tool_call_id="weather")),
        ]
        earlier = prompt
        prompt, expected = rendered(tokenizer, messages, tools=TOOLS, reasoning_effort="low")
        assert prompt.startswith(earlier + reply + "<|tool_response>")
        assert prompt.endswith(answer("now", "NOW"))


@pytest.mark.parametrize("template", FOURS)
def test_a_call_that_the_template_writes_is_read_back(template):
    text = prompt_of(template, [*user("Hi"), with_calls(("weather", ARGUMENTS)), result("weather")])
    expected = rendered(tokenizer_for(template), user("Hi"), tools=TOOLS)[1]
    reply = text.removeprefix(ASKED).removesuffix(answer("weather", "WEATHER"))
    _, rest, [read] = ReplyParser(expected).feed(reply, last=True)
    assert (rest, read.name, json.loads(read.arguments)) == ("", "weather", ARGUMENTS)


@pytest.mark.parametrize(
    ("template", "typed"),
    [
        pytest.param(GEMMA_4, MARKS, id="4"),
        pytest.param(LARGE, MARKS, marks=needs_shared),
        pytest.param(GEMMA_3, GEMMA_3_MARKS, id="3"),
        pytest.param(THIRD, GEMMA_3_MARKS, marks=needs_shared),
    ],
)
def test_every_mark_stays_text_in_messages_results_and_schemas(template, typed):
    tokenizer = tokenizer_for(template)

    def marks(text):
        messages, tools = everywhere(text, text)
        inner = {"type": "string", "description": text, "enum": [text]}
        tools[0]["function"]["parameters"] = {"properties": {text: inner}, "required": [text]}
        ids = tokenizer.encode(rendered(tokenizer, messages, tools=tools)[0], [])
        return [token for token in ids if token > 255], tokenizer.decode(ids).count(text)

    assert marks("".join([*typed, "<bos><eos><img>"])) == marks("Hello")


@pytest.mark.parametrize("template", THREES)
@pytest.mark.parametrize(
    ("messages", "turns"),
    [
        ([parts("system", "A", "B"), said("developer", "C"), *user("D")], ["A\nB\n\nC\n\nD"]),
        ([said("system", "A")], ["A"]),
        ([*user("A"), said("system", "B"), *user("C", IMAGE)], ["A\n\nB\n\nC<img>"]),
        ([*user("A"), *[said("assistant", "B")] * 2, *user("C")], ["A", "B\n\nB", "C"]),
        (
            [*user("Hi"), calling("a", "b"), result("a"), parts("tool", IMAGE), *user("Go")],
            [
                "Hi",
                "".join(
                    f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>'
                    for name in "ab"
                ),
                "<tool_response>A</tool_response>\n\n<tool_response><img></tool_response>\n\nGo",
            ],
        ),
    ],
    ids=["systems", "only a system", "users", "answers", "results"],
)
def test_every_message_reaches_gemma_3(template, messages, turns):
    shown = "".join(
        f"<start_of_turn>{'model' if number % 2 else 'user'}\n{text}<end_of_turn>\n"
        for number, text in enumerate(turns)
    )
    assert prompt_of(template, messages) == shown + "<start_of_turn>model\n"


@pytest.mark.parametrize("template", THREES)
def test_gemma_3_is_told_of_tools_and_cannot_speak_first(template):
    prompt = prompt_of(template, [said("system", "Be brief."), *user("Hi")], tools=TOOLS)
    assert prompt.startswith("<start_of_turn>user\nBe brief.\n\nThese functions")
    assert all(json.dumps(tool) in prompt for tool in TOOLS)
    with pytest.raises(RequestError, match=r"template refused the messages: .*must alternate"):
        prompt_of(template, [said("assistant", "Hello."), *user("Hi")])
