"""How each protocol takes loop control, and says that a reply ended for repeating itself."""

import json

import httpx
import pytest

from tests.serving.test_conversations import CHAT, COMPLETIONS, choices, events
from tests.support import SMALL, TINY, flags_of, serving, user

DETECTION = {"max_pattern_size": 2, "min_count": 4}
LOOP = {"allowed_token_ids": [97], "repetition_detection": DETECTION}
DEAD_END = {"allowed_token_ids": [97], "vllm_xargs": {"no_repeat_ngram_size": 4, "debug": False}}
each_ending = pytest.mark.parametrize("options", [LOOP, DEAD_END], ids=["loop", "dead end"])
whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


@each_ending
@whole_and_streamed
def test_chats_and_completions(http, options, stream):
    chat = choices(http, CHAT, stream, messages=user("Hi"), logprobs=stream, **options)
    assert "".join(each["delta" if stream else "message"]["content"] for each in chat) == "aaaa"
    completion = choices(http, COMPLETIONS, stream, prompt="Hi", logprobs=0, **options)
    assert [token for each in completion for token in each["logprobs"]["tokens"]] == ["a"] * 4
    why = "repetition_detected" if options is LOOP else None
    for last in (chat[-1], completion[-1]):
        assert (last["finish_reason"], last["stop_reason"]) == ("repetition", why)


@each_ending
@whole_and_streamed
def test_responses(api, options, stream):
    response = api.responses.create(model="tiny", input="Hi", stream=stream, extra_body=options)
    if stream:
        *_, last = response
        assert last.type == "response.incomplete"
        response = last.response
    assert (response.output_text, response.usage.output_tokens) == ("aaaa", 4)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "repetition")


@each_ending
@whole_and_streamed
def test_messages(http, options, stream):
    body = {"messages": user("Hi"), "max_tokens": 99, "stream": stream, **options}
    response = http.post("/v1/messages", json=body)
    if stream:
        *_, last_data = (line for line in response.text.splitlines() if "message_delta" in line)
        ending = json.loads(last_data.removeprefix("data:"))["delta"]
    else:
        ending = response.json()
        assert ending["content"] == [{"type": "text", "text": "aaaa"}]
    assert (ending["stop_reason"], ending["stop_sequence"]) == ("max_tokens", None)
    assert ending["finish_reason"] == "repetition"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"repetition_detection": DETECTION}, "aaaa"),
        ({"vllm_xargs": {"ngram_size": 4}}, "aaaa"),
        ({"no_repeat_ngram_size": 1}, ""),
    ],
)
def test_lightllm(http, options, text):
    parameters = {"regular_constraint": "a{9}", "return_details": True, **options}
    body = {"inputs": "a?", "parameters": parameters}
    whole = http.post("/generate", json=body).json()
    assert (whole["generated_text"], whole["finish_reason"]) == ([text], "repetition")
    assert len(whole["tokens"]) == len(text)
    pieces = events(http.post("/generate_stream", json=body))
    assert "".join(piece["token"]["text"] for piece in pieces) == text
    assert (pieces[-1]["finished"], pieces[-1]["finish_reason"]) == (True, "repetition")


def test_the_metrics_count_it_apart(http):
    def count():
        lines = http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if '="repetition"' in line)

    before = count()
    choices(http, COMPLETIONS, False, prompt="Hi", **LOOP)
    assert count() == before + 1


def test_other_xargs_are_refused_by_name(http):
    response = http.post(CHAT, json={"messages": user("Hi"), "vllm_xargs": {"top_n_sigma": 1}})
    assert response.status_code == 400 and "'top_n_sigma' in vllm_xargs" in response.text


@pytest.mark.slow
def test_a_servers_overrides_give_every_route_its_defaults_and_its_cap(tmp_path):
    flags = ['--override-generation-config={"max_new_tokens": 6}']
    flags += [
        f"--override-generation-config.repetition_detection.{k}={v}" for k, v in DETECTION.items()
    ]
    with (
        serving(tmp_path / "log", TINY, *flags_of(SMALL), *flags) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        body = {"messages": user("Hi"), "allowed_token_ids": [97], "max_tokens": 2040}
        assert http.post(CHAT, json=body).json()["choices"][0]["finish_reason"] == "repetition"
        message = http.post("/v1/messages", json={**body, "repetition_detection": {}}).json()
        assert (message["content"][0]["text"], message["stop_reason"]) == ("a" * 6, "max_tokens")
