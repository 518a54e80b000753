"""Responses and Messages through the official clients, and vLLM's smaller routes."""

import base64
import json

import anthropic
import httpx
import numpy as np
import openai
import pytest

from jaxmm import __version__
from tests.documents import pdf_of
from tests.serving.conftest import KEY
from tests.support import HOUSE, TINY, WEATHER, data_url, expected_cases, user, wait_until

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
THOUGHT_TEXT_CALL = f"Hm.</think>Look.{CALL}<end>"
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
SCHEMA["additionalProperties"] = False
PICTURE = base64.b64encode(HOUSE.read_bytes()).decode()


def script(text, **more):
    return {"extra_body": {"chat_template_kwargs": {"script": text, **more}}}


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


def count(http, messages, **options):
    return http.post("/tokenize", json={"messages": messages, **options}).json()["count"]


CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
CHAT_CALL = {"name": "weather", "arguments": '{"city": "Oslo", "days": 2}'}
AS_CHAT = [
    {"role": "system", "content": "Be brief."},
    *user({"url": data_url(HOUSE.read_bytes())}, "Weather?"),
    {
        "role": "assistant",
        "content": "Look.",
        "reasoning": "Hm.",
        "tool_calls": [{"id": "1", "type": "function", "function": CHAT_CALL}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "Rain."},
]


@pytest.mark.parametrize("stream", [False, True])
def test_responses_with_an_image_a_thought_a_call_and_its_output(api, http, stream):
    def create(**body):
        if not stream:
            return api.responses.create(model="tiny", **body)
        with api.responses.stream(model="tiny", **body) as events:
            seen = list(events)
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        texts = [event.delta for event in seen if event.type == "response.output_text.delta"]
        assert "".join(texts) == seen[-1].response.output_text
        return seen[-1].response

    image = {"type": "input_image", "image_url": data_url(HOUSE.read_bytes()), "detail": "auto"}
    asked = [{"role": "user", "content": [image, {"type": "input_text", "text": "Weather?"}]}]
    tools = [{"type": "function", "name": "weather", "parameters": WEATHER}]
    common = {"instructions": "Be brief.", "tools": tools}
    first = create(
        input=asked, **common, max_output_tokens=200, reasoning={"effort": "low"},
        **script(THOUGHT_TEXT_CALL),
    )  # fmt: skip
    thought, _, call = first.output
    assert (first.status, thought.content[0].text, first.output_text) == (
        "completed",
        "Hm.",
        "Look.",
    )
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo", "days": 2})
    assert first.usage.output_tokens_details.reasoning_tokens > 0

    items = [item.model_dump(exclude_none=True) for item in first.output]
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    second = create(input=[*asked, *items, output], **common, max_output_tokens=3, **script("Wet."))
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert second.usage.input_tokens == count(http, AS_CHAT, tools=CHAT_TOOLS)


def test_responses_with_a_schema_and_a_pdf(api):
    pdf = {"type": "input_file", "filename": "a.pdf", "file_data": data_url(pdf_of("a"))}
    text = {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    reply = api.responses.create(
        model="tiny", input=[{"role": "user", "content": [pdf]}], text=text
    )
    assert json.loads(reply.output_text) == {"a": 1} and reply.usage.input_tokens > 100


def test_responses_takes_vllms_sampling_options(api):
    choice = {"structured_outputs": {"choice": ["yes"]}}
    assert api.responses.create(model="tiny", input="Hi", extra_body=choice).output_text == "yes"


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"store": True}, "store"),
        ({"extra_body": {"priority": 1}}, "priority"),
        ({"extra_body": {"n": 2}}, "one choice"),
        ({"extra_body": {"allowed_token_ids": []}}, "allowed_token_ids is empty"),
        ({"input": [{"role": "user", "content": [{"type": "file", "pages": "2"}]}]}, "'pages'"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        (
            {
                "input": [
                    {"role": "user", "content": [{"type": "input_image", "image_url": str(HOUSE)}]}
                ]
            },
            "must be an http",
        ),
    ],
)
def test_responses_refuses_by_name(api, body, name):
    with pytest.raises(openai.BadRequestError, match=name):
        api.responses.create(**{"model": "tiny", "input": "Hi", **body})


@pytest.mark.parametrize("stream", [False, True])
def test_messages_with_an_image_a_thought_a_call_and_its_result(claude, http, stream):
    def create(**body):
        if not stream:
            return claude.messages.create(**body)
        with claude.messages.stream(**body) as events:
            return events.get_final_message()

    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": PICTURE},
    }
    asked = [{"role": "user", "content": [image, {"type": "text", "text": "Weather?"}]}]
    common = {"model": "tiny", "system": "Be brief."}
    common["tools"] = [{"name": "weather", "input_schema": WEATHER}]
    first = create(
        messages=asked, **common, max_tokens=8000, thinking={"type": "adaptive"},
        **script(THOUGHT_TEXT_CALL),
    )  # fmt: skip
    thought, text, call = first.content
    assert (first.stop_reason, thought.thinking, text.text) == ("tool_use", "Hm.", "Look.")
    assert (call.name, call.input) == ("weather", {"city": "Oslo", "days": 2})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain."}
    asked += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = create(messages=asked, **common, max_tokens=9, stop_sequences=["t."], **script("Wet."))
    assert (second.content[0].text, second.stop_sequence) == ("We", "t.")
    tokens = claude.messages.count_tokens(messages=asked, **common).input_tokens
    assert tokens == count(http, AS_CHAT, tools=CHAT_TOOLS)
    assert tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_messages_formats_limits_and_refusals(claude, server):
    common = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20}
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    formatted = claude.messages.create(**common, output_config=config)
    assert (json.loads(formatted.content[0].text), formatted.stop_reason) == ({"a": 1}, "end_turn")
    assert claude.messages.create(**common, **script("a" * 30)).stop_reason == "max_tokens"
    with pytest.raises(anthropic.BadRequestError, match="hosted tool 'web_search_20250305'"):
        claude.messages.create(
            **common,
            tools=[{"type": "web_search_20250305", "name": "web_search"}],
            tool_choice={"type": "tool", "name": "web_search"},
        )
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude.with_options(api_key="wrong").messages.create(**common)
    assert refusal.value.body["type"] == "error"


def test_messages_keeps_the_caches_of_two_salts_apart(claude):
    def cached(salt):
        asked = {"model": "tiny", "messages": user("Salted. " * 20), "max_tokens": 1}
        reply = claude.messages.create(**asked, extra_body={"cache_salt": salt})
        return reply.usage.cache_read_input_tokens

    assert [cached(salt) for salt in "aba"] == [0, 0, 128]


def test_a_documents_title_is_read_and_citations_are_refused(claude, http):
    def tokens(**more):
        source = {"type": "text", "media_type": "text/plain", "data": "Rain."}
        content = [{"type": "document", "source": source, **more}]
        asked = [{"role": "user", "content": content}]
        return claude.messages.count_tokens(model="tiny", messages=asked).input_tokens

    assert tokens(title="Oslo") == count(http, user("Oslo\n", "Rain."))
    with pytest.raises(anthropic.BadRequestError, match="citations"):
        tokens(citations={"enabled": True})


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_with_logprobs_scores_the_prompt(api, max_tokens, stream):
    ids = expected_cases(TINY / "expected.json")["text"]["prompt_ids"][:40]
    expected = json.loads((TINY / "prompt-logprobs.json").read_text())["text"]["logprobs"][:39]
    reply = api.completions.create(
        model="tiny", prompt=ids, echo=True, logprobs=1, max_tokens=max_tokens, stream=stream,
        **script("ab"), temperature=0, logit_bias={"97": 100},
    )  # fmt: skip
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    scores = [score for choice in choices for score in choice.logprobs.token_logprobs]
    assert scores[0] is None and len(scores) == 40 + max_tokens
    np.testing.assert_allclose(scores[1:40], expected, atol=1e-3, rtol=0)
    offsets = [offset for choice in choices for offset in choice.logprobs.text_offset]
    assert offsets == list(range(40 + max_tokens))
    assert "".join(choice.text for choice in choices) == bytes(ids).decode() + "a" * max_tokens
    assert stream or reply.usage.completion_tokens == max_tokens


def test_a_chats_prompt_logprobs_have_vllms_shape(http):
    body = {"messages": user("Hi"), "max_tokens": 1, "prompt_logprobs": 2}
    first, second, *_ = http.post("/v1/chat/completions", json=body).json()["prompt_logprobs"]
    assert first is None and second[str(ord("s"))]["decoded_token"] == "s"
    assert {1, 2} <= {entry["rank"] for entry in second.values()}


def test_the_small_routes_and_request_ids(http, server):
    assert http.get("/version").json() == {"version": __version__}
    assert httpx.post(f"{server.url}/ping").status_code == 200
    assert [http.get(f"/v1/models/{name}").status_code for name in ("tiny", "a/b")] == [200, 404]
    assert http.get("/tokenizer_info").json()["eos_token"] == "<end>"
    lacking = http.post("/v1/moderations", json={}, headers={"X-Request-Id": "trace-7"})
    assert lacking.status_code == 404 and "no model for that" in lacking.text
    assert lacking.headers["x-request-id"] == "trace-7"
    wait_until(lambda: "id=trace-7" in server.log.read_text())
    assert (
        " " not in http.get("/version", headers={"X-Request-Id": "a 200"}).headers["x-request-id"]
    )
