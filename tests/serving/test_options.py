"""No protocol accepts an option and ignores it. The options come from the clients' own types.

The engine here only records what it is asked. The library's tests show what it does with that.
"""

import asyncio
import re
import types
import typing
from collections.abc import Iterable
from unittest.mock import AsyncMock, MagicMock

import anthropic.types.beta.message_create_params as beta_messages
import anthropic.types.message_create_params as messages
import httpx
import openai.types.chat.completion_create_params as chat
import openai.types.completion_create_params as completions
import openai.types.responses.response_create_params as responses
import pytest
from typing_extensions import get_type_hints, is_typeddict

from jaxmm.chat.tools import parse_tools
from jaxmm.params import PromptOptions, SamplingParams
from jaxmm.reply import Reply, TokenLogprob
from jaxmm_serving import options, service
from jaxmm_serving.app import create_app

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
LIGHTLLM = "/generate"
HELLO = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HELLO, "max_tokens": 9},
    LIGHTLLM: {"inputs": "Hi"},
}
CLIENT_TYPES = [
    (CHAT, chat.CompletionCreateParamsStreaming),
    (COMPLETIONS, completions.CompletionCreateParamsStreaming),
    (RESPONSES, responses.ResponseCreateParamsStreaming),
    (MESSAGES, messages.MessageCreateParamsStreaming),
    (MESSAGES, beta_messages.MessageCreateParamsStreaming),
]
SENT_AS_HEADERS = {"betas", "user_profile_id", "workspace_id"}
HARMLESS = {
    *("metadata", "user", "safety_identifier", "diagnostics"),  # labels
    *("service_tier", "speed", "inference_geo", "billing_policy", "fallback_credit_token"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("store", "storage_routing", "prediction", "stream_options.include_obfuscation"),
    *("reasoning.summary", "reasoning.generate_summary", "thinking.block_binding"),
}
GROUPS = {"reasoning", "text", "thinking", "output_config", "stream_options"}  # of more options
SCHEMA = {"type": "json_schema", "name": "a", "schema": {}}
# Values for the options of which `example` would make one that is malformed, or asks for nothing.
VALUES = {
    "logit_bias": {"1": 1},
    "repetition_detection": {"max_pattern_size": 1, "min_count": 2},
    "vllm_xargs": {"ngram_size": 2},
    "parallel_tool_calls": False,
    "add_generation_prompt": False,
    "skip_special_tokens": False,
    "truncation": "auto",
    "modalities": ["audio"],
    "output_config.format": SCHEMA,
    "text.format": SCHEMA,
    "thinking.display": "omitted",
    "context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]},
    "resumption": {"type": "enabled"},
    "image": {"context_compression": "enabled"},
    "tools": [{"type": "function", "name": "f"}],
    "tool_choice": "none",
    "model": "other",
    (MESSAGES, "tools"): [{"name": "f", "input_schema": {}}],
    (MESSAGES, "tool_choice"): {"type": "none"},
    (CHAT, "logprobs"): True,
    (LIGHTLLM, "skip_special_tokens"): True,
}
NEEDS = {
    "top_logprobs": {"logprobs": True},
    "stream_options": {"stream": True},
    "thinking": {"thinking": {"type": "enabled"}},
}


class Probe:
    def __init__(self, monkeypatch):
        monkeypatch.setattr(service, "stream_bursts", self._answer)
        llm = MagicMock(generation_config={"do_sample": True})
        llm.plan.max_model_len = 100
        llm._engine.adapters.get.return_value = None
        monkeypatch.setattr("jaxmm_serving.app.Metrics", MagicMock())
        self._transport = httpx.ASGITransport(create_app(llm, "tiny"))
        self.asked = None

    async def _answer(self, llm, prompts, params, keywords, patience_seconds):
        of_the_call = keywords.pop("lora_request"), keywords.pop("priority")
        self.asked = prompts, params, PromptOptions.parse(keywords), of_the_call
        logprobs = None if params.logprobs is None else [TokenLogprob(1, b"a", -1.0)]
        yield [Reply("a", [1], 1, "stop", reasoning="Hm.", logprobs=logprobs)]

    def post(self, path, beside=None, **fields):
        """LightLLM's `fields` are its parameters, and others stand `beside` those."""
        given = {"parameters": fields} if path == LIGHTLLM else fields
        client = httpx.AsyncClient(transport=self._transport, base_url="http://localhost")
        return asyncio.run(client.post(path, json=BODIES.get(path, {}) | given | (beside or {})))

    def outcome(self, path, fields):
        """What the engine is asked and what the client gets, but for ids and echoed options."""
        response = self.post(path, **fields)
        if response.status_code != 200:
            return response.json()["error"]["message"]
        text = re.sub(r'"(id|created)": [^,]+', "", response.text)
        if not fields.get("stream") and path == RESPONSES:
            text = [item["type"] for item in response.json()["output"]]
        return self.asked, "streamed" if fields.get("stream") and path == RESPONSES else text

    def is_ignored(self, path, name, kind):
        group, _, member = name.partition(".")
        value = VALUES.get((path, name), VALUES.get(name, example(kind)))
        before = NEEDS.get(group, {}) if member or group == "top_logprobs" else {}
        after = {group: {**before.get(group, {}), member: value} if member else value}
        outcome = self.outcome(path, before | after)
        if isinstance(outcome, str):
            is_named = (member or group) in outcome or name == "n"
            assert is_named and re.search("not support|has no|has the|cannot|n is 1", outcome), name
            return False
        return outcome == self.outcome(path, before)


@pytest.fixture
def probe(monkeypatch):
    options._log.cache_clear()
    return Probe(monkeypatch)


def members(kind):
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return (
        [each for each in typing.get_args(kind) if each is not type(None)] if is_union else [kind]
    )


def example(kind):
    """A value of a type, which is unlikely to be its default."""
    kind = members(kind)[0]
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return arguments[-1]
    if is_typeddict(kind):
        return {next(iter(kind.__annotations__)): "a"}
    if origin and hasattr(origin, "items"):
        return {"a": "b"}
    if origin and issubclass(origin, Iterable):
        return [example(arguments[0])]
    return {bool: True, int: 2, float: 0.5}.get(kind, "a")


def options_of(client_type):
    for name, kind in get_type_hints(client_type).items():
        if name not in GROUPS:
            yield name, kind
            continue
        for member in members(kind):
            for inner, inner_kind in get_type_hints(member).items():
                if inner != "type":
                    yield f"{name}.{inner}", inner_kind


@pytest.mark.parametrize("path", BODIES)
def test_a_field_that_changes_nothing_is_seen_to_be_ignored(probe, path):
    """If two answers never compared equal, the next tests would pass whatever was ignored."""
    assert probe.is_ignored(path, "made_up", str)
    assert path == LIGHTLLM or probe.is_ignored(path, "stream_options.made_up", str)


@pytest.mark.parametrize(("path", "client_type"), CLIENT_TYPES, ids=range(len(CLIENT_TYPES)))
def test_each_option_of_a_client_has_an_effect_or_is_refused(probe, path, client_type, caplog):
    walked = dict(options_of(client_type))
    names = walked.keys() - SENT_AS_HEADERS - {"messages", "prompt" if path == COMPLETIONS else ""}
    ignored = {name for name in names if probe.is_ignored(path, name, walked[name])}
    assert len(names) > 15 and ignored <= HARMLESS
    assert "unknown field" not in caplog.text


@pytest.mark.parametrize("path", BODIES)
def test_each_option_of_the_library_has_an_effect_or_is_refused(probe, path):
    walked = get_type_hints(SamplingParams) | get_type_hints(PromptOptions)
    ignored = {name for name, kind in walked.items() if probe.is_ignored(path, name, kind)}
    if path == COMPLETIONS:  # it has no template and no media
        ignored -= {"chat_template_kwargs", "max_image_tokens"}
        ignored -= {"media_io_kwargs", "mm_processor_kwargs"}
    assert ignored == {"spaces_between_special_tokens"}  # which changes nothing in the library too


@pytest.mark.parametrize("path", BODIES)
def test_vllms_formats_and_templates_have_an_effect_or_are_refused(probe, path):
    walked = {"guided_json": str, "guided_regex": str, "guided_choice": list[str]}
    if path != COMPLETIONS:  # it has no template
        walked |= {"chat_template": str, "documents": list[dict[str, str]]}
    assert not [name for name, kind in walked.items() if probe.is_ignored(path, name, kind)]


@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_field_is_accepted_and_logged_once_as_text(probe, path, caplog):
    fields = {"cache_slat": "secret", "a\nFORGED \x1b[0m" + "b" * 999: 1}
    assert [probe.post(path, **fields).status_code for _ in range(2)] == [200, 200]
    misspelt, forged = [line for line in caplog.messages if "unknown field" in line]
    assert misspelt.endswith("'cache_slat'.") and path in misspelt
    assert forged.isprintable() and len(forged) < 200 and "secret" not in caplog.text


def test_unknown_fields_fill_neither_the_log_nor_memory(probe, caplog):
    for request in range(80):
        probe.post(CHAT, **{f"field {request} {number}": 1 for number in range(100)})
    assert len([line for line in caplog.messages if "unknown field" in line]) == 80 * 16
    assert options._log.cache_info().currsize == 1024


def test_a_route_that_counts_tokens_passes_over_a_format(probe, monkeypatch):
    monkeypatch.setattr(service.Service, "tokenize", AsyncMock(return_value=[1]))
    body = {"messages": HELLO, "guided_regex": "a"}
    assert probe.post("/tokenize", **body).json()["count"] == 1


def test_an_empty_salt_is_refused(probe):
    assert "cache_salt is empty" in probe.post(CHAT, cache_salt="").text


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_hosted_tool_is_left_out_and_logged_once(probe, path, caplog):
    hosted = {"tools": [{"type": "web_search", "name": "web_search"}]}
    assert probe.outcome(path, hosted) == probe.outcome(path, hosted) == probe.outcome(path, {})
    assert caplog.text.count("leaves out this one: 'web_search'") == 1


def test_messages_does_not_take_a_tool_in_openais_shape_for_a_hosted_one(probe):
    response = probe.post(MESSAGES, tools=[{"type": "function", "function": {"name": "f"}}])
    assert response.status_code == 400 and "input_schema" in response.text


def test_allowed_tools_may_name_namespaces_their_tools_and_hosted_tools(probe):
    def namespace(name, *members):
        tools = [{"type": "function", "name": member} for member in members]
        return {"type": "namespace", "name": name, "description": "", "tools": tools}

    tools = [namespace("a", "f", "g"), namespace("b", "f", "h"), namespace("c", "i")]
    listed = [
        {"type": "function", "name": "h"},
        {"type": "function", "name": "f", "namespace": "a"},
    ]
    listed += [{"type": "namespace", "name": "c"}, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": listed}
    probe.post(RESPONSES, tools=tools, tool_choice=choice)
    assert set(parse_tools(probe.asked[2]).allowed) == {"a__f", "b__h", "c__i"}


def test_a_small_body_of_tools_cannot_become_a_huge_prompt(probe):
    tool = {"name": "f", "description": "d" * 1000, "input_schema": {}, "defer_loading": True}
    references = [{"type": "tool_reference", "tool_name": "f"}] * 9
    probe.post(MESSAGES, tools=[tool], messages=[{"role": "user", "content": references}])
    assert str(probe.asked[0]).count(tool["description"]) == 1
    long = {"type": "namespace", "name": "n" * 251, "tools": []}
    assert "over 250 characters" in probe.post(RESPONSES, tools=[long]).text


@pytest.mark.parametrize("path", BODIES)
def test_every_route_passes_on_a_priority(probe, path):
    assert probe.post(path, beside={"priority": -3}).status_code == 200
    assert probe.asked[-1] == (None, -3)
