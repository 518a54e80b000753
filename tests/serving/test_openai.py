"""The official client's sampling options, structured output, tools and reasoning."""

import json
import re
from typing import Literal

import jsonschema_rs
import openai
import pydantic
import pytest

from tests.support import HOUSE, TINY, TOOLS, WEATHER, data_url, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of completions
PICTURE = {"url": data_url(HOUSE.read_bytes()), "detail": "low"}
PENALTIES = json.loads((TINY / "penalties.json").read_text())["all"]
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'


@pytest.fixture(params=["whole", "streamed"])
def chat(request, api):
    """Streams are put together by the client's own accumulator."""

    def chat(messages=user("Hi"), script=None, thinking=False, extra=(), **options):  # noqa: B008
        variables = {"enable_thinking": thinking, **({"script": script} if script else {})}
        options = {"model": "tiny", "messages": messages, "max_completion_tokens": 400, **options}
        options["extra_body"] = {"chat_template_kwargs": variables, **dict(extra)}
        if request.param == "whole":
            return api.chat.completions.create(**options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in api.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return chat


def test_choices_seeds_and_usage(chat):
    options = {
        "n": 3,
        "seed": 7,
        "max_completion_tokens": 6,
        "extra": {"ignore_eos": True, "min_p": 0.01},
    }
    first, second = (chat(user(PICTURE, "x" * 100), **options) for _ in range(2))
    texts = [choice.message.content for choice in first.choices]
    assert texts == [choice.message.content for choice in second.choices] and len(set(texts)) == 3
    usage, details = second.usage, second.usage.prompt_tokens_details
    assert (usage.completion_tokens, details.image_tokens, details.cached_tokens) == (18, 16, 128)
    assert 128 < usage.prompt_tokens == usage.total_tokens - 18 < 192


def test_stops_biases_and_whole_characters(chat):
    [choice] = chat(script="🦜𠜎 STO STOP x", stop=["STOP"]).choices
    assert (choice.message.content, choice.finish_reason) == ("🦜𠜎 STO ", "stop")
    [choice] = chat(script="abc", extra={"stop_token_ids": [99]}).choices
    assert choice.message.content == "ab"
    [choice] = chat(logit_bias={"256": 100, "65": 70}, extra={"min_tokens": 3}).choices
    assert (choice.message.content, choice.finish_reason) == ("AAA", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_completions_with_every_penalty_match_transformers(api, stream):
    options = dict(PENALTIES["options"])
    extra = {"repetition_penalty": options.pop("repetition_penalty"), "ignore_eos": True}
    text = bytes(PENALTIES["prompt_ids"]).decode()
    for prompt in (text, [text, text], PENALTIES["prompt_ids"], [PENALTIES["prompt_ids"]] * 2):
        reply = api.completions.create(
            model="tiny",
            prompt=prompt,
            temperature=0,
            logprobs=2,
            stream=stream,
            extra_body=extra,
            **options,
        )
        choices = [c for chunk in (reply if stream else [reply]) for c in chunk.choices]
        last = max(choice.index for choice in choices)
        assert last == (len(prompt) == 2)
        tokens = [token for c in choices if c.index == last for token in c.logprobs.tokens]
        assert tokens == [
            chr(i) if i < 128 else f"bytes:\\x{i:02x}" for i in PENALTIES["token_ids"][:16]
        ]
        tops = [top for c in choices for top in c.logprobs.top_logprobs]
        assert len(tops) == 16 * (1 + last) and all(2 <= len(top) <= 3 for top in tops)


def test_completions_echo(api):
    reply = api.completions.create(
        model="tiny", prompt=["a", "b"], n=2, echo=True, max_tokens=1, logit_bias={"33": 100}
    )
    assert [choice.text for choice in reply.choices] == ["a!", "a!", "b!", "b!"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 4)
    with pytest.raises(openai.BadRequestError, match="option suffix"):
        api.completions.create(model="tiny", prompt="a", suffix="b")


class Receipt(pydantic.BaseModel):
    shop: str = pydantic.Field(max_length=8)
    currency: Literal["EUR", "NOK"]
    items: list[bool] = pydantic.Field(max_length=3)


def test_the_client_parses_a_reply_into_its_class(api):
    reply = api.chat.completions.parse(
        model="tiny", messages=user(PICTURE), response_format=Receipt, max_tokens=200
    )
    assert isinstance(reply.choices[0].message.parsed, Receipt)


def test_structured_output(chat):
    reply = chat(response_format={"type": "json_object"}, logit_bias={"125": 100})
    assert json.loads(reply.choices[0].message.content) == {}
    for extra in (
        {"structured_outputs": {"regex": r"\d{4}-[ab]"}},
        {"guided_choice": ["1234-a", "0000-b"]},
    ):
        assert re.fullmatch(r"\d{4}-[ab]", chat(extra=extra).choices[0].message.content)
    with pytest.raises(openai.BadRequestError, match="cannot be compiled"):
        chat(
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "x", "schema": {"type": "x"}},
            }
        )


def test_a_tool_round_trip_with_an_image_in_the_result(chat):
    [choice] = chat(
        script=f"One moment.\n{OSLO}\n{OSLO.replace('Oslo', 'Bodø')}<end>", tools=TOOLS
    ).choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "One moment.")
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "Bodø"]
    assert len({call.id for call in calls}) == 2 and calls[1].function.name == "weather"

    results = [{**user("Map:", PICTURE)[0], "role": "tool", "tool_call_id": c.id} for c in calls]
    reply = chat([*user("Hi"), choice.message.model_dump(), *results], "Rain.<end>", tools=TOOLS)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Rain.", "stop")
    assert reply.usage.prompt_tokens_details.image_tokens == 32


def test_tool_choice(chat):
    named = {"type": "function", "function": {"name": "weather"}}
    message = chat(tools=TOOLS, tool_choice=named, seed=0).choices[0].message
    [call] = message.tool_calls
    jsonschema_rs.validate(WEATHER, json.loads(call.function.arguments))
    assert not message.content
    [choice] = chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, seed=0).choices
    assert choice.finish_reason == "tool_calls" and len(choice.message.tool_calls) == 1
    message = chat(script=f"{OSLO}<end>", tools=TOOLS, tool_choice="none").choices[0].message
    assert (message.content, message.tool_calls) == (OSLO, None)


def test_reasoning_has_its_own_field_and_a_format_binds_only_the_answer(chat):
    thought = "Hm, {not JSON.\n</think>"
    reply = chat(
        script=thought, thinking=True, extra={"structured_outputs": {"choice": ["yes", "no"]}}
    )
    message = reply.choices[0].message
    assert message.reasoning == message.reasoning_content == "Hm, {not JSON."
    assert message.content in ("yes", "no")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(thought)
    assert chat(script=f"{thought}<end>").choices[0].message.content == thought
