"""What the protocols make of thoughts, offsets, other servers' fields and errors in a stream."""

import json

import pytest
from openai.types import ErrorObject

from tests.serving.conftest import KEY
from tests.serving.test_openai import OSLO
from tests.support import TOOLS, user

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


def events(response):
    lines = response.text.split("\n\n")[:-1]
    return [json.loads(line.removeprefix("data:")) for line in lines if "{" in line]


def choices(http, path, stream, **body):
    response = http.post(path, json={**body, "stream": stream})
    assert response.status_code == 200, response.text
    chunks = events(response) if stream else [response.json()]
    return [choice for chunk in chunks for choice in chunk["choices"]]


def scripted(script, **fields):
    variables = {"script": script}
    return {"messages": user("Hi"), "max_tokens": 200, "chat_template_kwargs": variables, **fields}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "effort", "shown"),
    [
        ("Secret.</think>Yes.<end>", "high", "Yes.<end>"),
        ("<think>Secret.</think>Yes.<end>", "off", "Yes.<end>"),
        (f"Secret.{OSLO}<end>", "high", f"{OSLO}<end>"),
        (f"Secret.{OSLO}</think>Yes.<end>", "high", "Yes.<end>"),
        ("Secret.<end>", "high", ""),
        ("Plain.<end>", "off", "Plain.<end>"),
    ],
    ids=range(6),
)
def test_a_hidden_thought_is_not_in_the_logprobs(http, stream, script, effort, shown):
    body = scripted(script, reasoning_effort=effort, include_reasoning=False, logprobs=True)
    found = choices(http, CHAT, stream, tools=TOOLS[1:], **body)
    tokens = [entry["token"] for choice in found for entry in choice["logprobs"]["content"]]
    assert "".join(tokens) == shown
    assert "Secret" not in json.dumps(found)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_ends_a_thought(http, choice):
    body = scripted(f"Hm.\n{OSLO}<end>", reasoning_effort="low", tools=TOOLS, tool_choice=choice)
    [found] = choices(http, CHAT, False, **body)
    [call] = found["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo", "days": 2}
    assert (found["message"]["reasoning"], found["finish_reason"]) == ("Hm.", "tool_calls")


def test_do_sample_and_max_completion_tokens(http):
    for path, body in ((CHAT, {"messages": user("Hi")}), (COMPLETIONS, {"prompt": "Hi"})):
        body |= {"max_completion_tokens": 20, "ignore_eos": True, "seed": 1}
        greedy = http.post(path, json={**body, "temperature": 0}).json()
        assert greedy["usage"]["completion_tokens"] == 20
        assert choices(http, path, False, **body, do_sample=False) == greedy["choices"]
        assert choices(http, path, False, **body, do_sample=True) != greedy["choices"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "text", "offsets"),
    [
        (None, "éabc", [0, 0, 1, 2, 3]),
        ("abx", "éabc", [0, 0, 1, 2, 3]),
        ("abc", "é", [0, 0, 1, 1, 1]),
    ],
)
def test_offsets_point_into_the_text(http, stream, stop, text, offsets):
    body = {"prompt": "a", "guided_choice": ["éabc"], "max_tokens": 5, "logprobs": 0, "stop": stop}
    found = choices(http, COMPLETIONS, stream, **body)
    assert "".join(choice["text"] for choice in found) == text
    assert [offset for choice in found for offset in choice["logprobs"]["text_offset"]] == offsets


def test_done_follows_an_error_in_a_stream(http):
    response = http.post(CHAT, json=scripted("ax", guided_choice=["abc"], stream=True))
    assert events(response)[-1]["error"]["type"] == "invalid_request_error"
    assert response.text.endswith("}\n\ndata: [DONE]\n\n")


def test_too_many_token_ids_are_refused_for_their_count(http):
    ids = [1] * 100_000 + ["not an id"]
    for path, body in (
        (COMPLETIONS, {"prompt": ids, "echo": True}),
        ("/generate", {"inputs": ids}),
    ):
        assert "maximum context length" in http.post(path, json=body).json()["error"]["message"]
    for prompt in (1, None, {}, [1, "a"], [1.5], [True], [[1], 2], [None]):
        assert http.post(COMPLETIONS, json={"prompt": prompt}).status_code == 400
        assert http.post("/generate", json={"inputs": prompt}).status_code == 400


def generate(http, inputs="a", **parameters):
    """The whole reply, once its tokens have been compared with those of a stream."""
    body = {"inputs": inputs, "parameters": {**parameters, "return_details": True}}
    reply = http.post("/generate", json=body).json()
    streamed = [event["token"] for event in events(http.post("/generate_stream", json=body))]
    for key in ("id", "text", "special"):
        assert [token[key] for token in reply["tokens"]] == [token[key] for token in streamed]
    return reply


def test_lightllm_keeps_the_stop_string_and_never_shows_the_end_token(http):
    reply = generate(http, regular_constraint="éabc", stop_sequences="ab")
    assert (reply["generated_text"], reply["finish_reason"]) == (["éab"], "stop")
    assert [token["text"] for token in reply["tokens"]] == ["", "é", "a", "b"]
    tokens = generate(http, regular_constraint="a")["tokens"]
    assert [(token["text"], token["special"]) for token in tokens] == [("a", False), ("", True)]


def test_lightllm_keeps_special_tokens_unless_asked(http):
    [mark] = http.post("/tokenize", json={"prompt": "<global-img>"}).json()["tokens"]
    others = {str(token): -100 for token in range(277) if token != mark}
    reply = generate(http, logit_bias=others, max_new_tokens=1)
    assert (reply["generated_text"], reply["tokens"][0]["special"]) == (["<global-img>"], True)
    reply = generate(http, logit_bias=others, max_new_tokens=1, skip_special_tokens=True)
    assert reply["generated_text"] == [""]


def test_lightllm_takes_nulls(http):
    names = ("min_new_tokens", "add_special_tokens", "image_max_patch_num", "return_details")
    plain = http.post("/generate", json={"inputs": "a"}).json()["generated_text"]
    for nulls in (
        {"parameters": dict.fromkeys(names), "multimodal_params": {"images": None}},
        {"parameters": None, "multimodal_params": None},
    ):
        reply = http.post("/generate", json={"inputs": "a", **nulls}).json()
        assert reply["generated_text"] == plain


def test_only_lightllm_lowers_a_length_past_the_context(http):
    context = http.get("/v1/plan").json()["max_model_len"]
    prompt = [97] * (context - 3)
    reply = generate(http, prompt, max_new_tokens=65_535, ignore_eos=True)
    assert (reply["count_output_tokens"], reply["finish_reason"]) == (3, "length")
    assert http.post("/generate", json={"inputs": [97] * context}).status_code == 400
    body = {"prompt": prompt, "max_tokens": 4, "clip_max_tokens": True}
    assert http.post(COMPLETIONS, json=body).status_code == 400


@pytest.mark.parametrize(
    ("changes", "key", "code"),
    [
        ({"temperature": -1}, KEY, None),
        ({"max_tokens": 2047}, KEY, "context_length_exceeded"),
        ({"model": "other"}, KEY, "model_not_found"),
        ({}, "wrong", "invalid_api_key"),
    ],
)
def test_an_error_has_the_type_that_openai_gives_it(http, changes, key, code):
    response = http.post(
        CHAT, json=scripted("") | changes, headers={"Authorization": f"Bearer {key}"}
    )
    assert ErrorObject.model_validate(response.json()["error"], strict=True).code == code
