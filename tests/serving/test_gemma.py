"""Gemma 4's thoughts and calls through each protocol's own client, with a scripted tiny model."""

import json

import anthropic
import openai
import pytest
import tokenizers

from tests.chat.gemma import GEMMA_4, MARKS, call, thought
from tests.serving.conftest import SCRIPTED
from tests.serving.test_newer_apis import script
from tests.support import SMALL, TOOLS, WEATHER, flags_of, serving, tiny_copy, user

pytestmark = pytest.mark.slow

OSLO = {"city": "<Oslo>", "days": 2}
FIRST = script(thought("Hm. " * 20) + "So." + call("weather", OSLO) + "<|tool_response>More.")
SECOND = script("thought\nWet.<channel|>Rain.<turn|>More.")  # which lacks its opening mark
THOUGHT = ("Hm. " * 20).strip()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """The marks take the places of tokens for an image's tiles."""
    folder = tiny_copy(tmp_path_factory.mktemp("gemma"))
    text = (folder / "tokenizer.json").read_text()
    tiles = [f"<row_{row}_col_{column}>" for row in (2, 3, 4) for column in (1, 2, 3, 4)]
    for tile, mark in zip(tiles, MARKS, strict=True):
        text = text.replace(json.dumps(tile), json.dumps(mark))
    backend = tokenizers.Tokenizer.from_str(text)
    backend.add_special_tokens(MARKS)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(GEMMA_4.replace("<img>", "<image>"))
    flags = [*flags_of(SMALL), "--served-model-name=tiny", "--enable-auto-tool-choice"]
    flags += ["--tool-call-parser=gemma4", "--reasoning-parser=gemma4"]
    with serving(folder / "log", folder, *flags, program=SCRIPTED) as server:
        yield server.url
    assert "Traceback" not in server.log.read_text()


@pytest.fixture
def api(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions(api, stream):
    def create(messages, given):
        body = {"model": "tiny", "messages": messages, "reasoning_effort": "low", **given}
        if not stream:
            return api.chat.completions.create(tools=TOOLS, **body)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in api.chat.completions.create(
            tools=TOOLS, stream=True, stream_options=usage, **body
        ):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    messages = user(f"Weather? {stream}")
    first = create(messages, FIRST)
    said = first.choices[0].message
    [made] = said.tool_calls
    assert (said.reasoning, said.content) == (THOUGHT, "So.")
    assert json.loads(made.function.arguments) == OSLO
    assert first.choices[0].finish_reason == "tool_calls"
    messages += [said.model_dump(), {"role": "tool", "tool_call_id": made.id, "content": "Rain"}]
    second = create(messages, SECOND)
    [choice] = second.choices
    assert (choice.message.reasoning, choice.message.content) == ("Wet.", "Rain.")
    assert choice.finish_reason == "stop"
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_responses(api, stream):
    def create(items, given):
        tools = [{"type": "function", "name": "weather", "parameters": WEATHER}]
        body = {"model": "tiny", "input": items, "tools": tools, **given}
        if not stream:
            return api.responses.create(reasoning={"effort": "low"}, **body)
        with api.responses.stream(reasoning={"effort": "low"}, **body) as events:
            return events.get_final_response()

    items = [{"role": "user", "content": "Weather?"}]
    first = create(items, FIRST)
    reasoning, _, made = first.output
    assert (reasoning.content[0].text, first.output_text) == (THOUGHT, "So.")
    assert (made.name, json.loads(made.arguments)) == ("weather", OSLO)
    items += [item.model_dump(exclude_none=True) for item in first.output]
    items.append({"type": "function_call_output", "call_id": made.call_id, "output": "Rain"})
    second = create(items, SECOND)
    assert (second.output[0].content[0].text, second.output_text) == ("Wet.", "Rain.")


@pytest.mark.parametrize("stream", [False, True])
def test_messages(url, stream):
    def create(messages, given):
        tools = [{"name": "weather", "input_schema": WEATHER}]
        body = {"model": "tiny", "messages": messages, "tools": tools, "max_tokens": 300, **given}
        body["thinking"] = {"type": "enabled", "budget_tokens": 200}
        with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
            if not stream:
                return client.messages.create(**body)
            with client.messages.stream(**body) as events:
                return events.get_final_message()

    messages = [{"role": "user", "content": "Weather?"}]
    first = create(messages, FIRST)
    reasoning, text, made = first.content
    assert (reasoning.thinking, text.text, made.input) == (THOUGHT, "So.", OSLO)
    assert first.stop_reason == "tool_use"
    output = {"type": "tool_result", "tool_use_id": made.id, "content": "Rain"}
    messages.append({"role": "assistant", "content": first.content})
    second = create([*messages, {"role": "user", "content": [output]}], SECOND)
    assert (second.content[0].thinking, second.content[1].text) == ("Wet.", "Rain.")
    assert second.stop_reason == "end_turn"


def test_the_random_model_ends_its_thought_on_budget_and_makes_a_valid_call(api):
    schema = {"properties": {"sky": {"enum": ["clear", "grey"]}}, "required": ["sky"]}
    body = script("<|channel>thought\nHm.")["extra_body"] | {"thinking_token_budget": 3}
    reply = api.chat.completions.create(
        model="tiny",
        messages=user("Weather?"),
        tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}],
        tool_choice={"type": "function", "function": {"name": "f"}},
        reasoning_effort="low",
        extra_body=body,
    )
    said = reply.choices[0].message
    [made] = said.tool_calls
    assert (said.reasoning, said.content or "") == ("Hm.", "")
    assert json.loads(made.function.arguments) in ({"sky": "clear"}, {"sky": "grey"})
