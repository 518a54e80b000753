"""Requests in the shapes that Codex CLI and Claude Code send. test_real_agents.py runs those."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response

from tests.serving.conftest import KEY
from tests.serving.test_newer_apis import count, script
from tests.support import user

NO_ARGUMENTS = {"type": "object"}
BILLING = "x-anthropic-billing-header: turn="
KEEP_ALL = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
GOALS = {
    "type": "namespace",
    "name": "goals",
    "description": "Plans.",
    "tools": [{"type": "function", "name": "get", "parameters": NO_ARGUMENTS, "strict": False}],
}
PATCH = {"type": "custom", "name": "patch", "description": "Edits."}


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client.beta.messages


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call><end>"


def text_block(text, **more):
    return {"type": "text", "text": text, **more}


def chat_tool(name, **more):
    return {"type": "function", "function": {"name": name, **more, "parameters": NO_ARGUMENTS}}


def counted(claude, messages, **options):
    return claude.count_tokens(model="tiny", messages=messages, **options).input_tokens


def test_a_conversation_like_codexs_is_cached(api):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    items = [message("developer", "Work with care. " * 60), message("developer", "No network.")]
    items.append(message("user", "Go."))
    shares = []
    for written in (call("goals__get"), "A.<end>", "B.<end>", call("goals__get"), "C.<end>"):
        with api.responses.stream(
            model="tiny",
            input=items,
            tools=[GOALS, {"type": "web_search", "external_web_access": False}],
            tool_choice="auto",
            reasoning={"summary": "auto"},
            store=False,
            include=["reasoning.encrypted_content"],
            prompt_cache_key="one thread",
            extra_body={**script(written)["extra_body"], "client_metadata": {"turn": len(items)}},
            max_output_tokens=70,
        ) as events:
            response = events.get_final_response()
        shares.append(
            response.usage.input_tokens_details.cached_tokens / response.usage.input_tokens
        )
        [item] = response.output
        if item.type == "function_call":
            assert (item.namespace, item.name) == ("goals", "get")
            items.append(item.model_dump(exclude_none=True))
            items.append({"type": "function_call_output", "call_id": item.call_id, "output": "ok"})
        else:
            items += [message("assistant", response.output_text), message("user", "On.")]
        items.append(message("developer", f"{len(items)}"))
    assert min(shares[2:]) > 0.9


def test_a_conversation_like_claude_codes_is_cached(claude):
    cached = {"cache_control": {"type": "ephemeral"}}
    messages = user("Go.")
    shares = []
    for turn, written in enumerate((call("Read"), "A.<end>", "B.<end>", call("Read"), "C.<end>")):
        messages.append({"role": "system", "content": [text_block(f"{turn}", **cached)]})
        with claude.stream(
            model="tiny",
            system=[
                text_block(f"{BILLING}{turn};"),
                text_block("Be of some help. " * 65, **cached),
            ],
            messages=messages,
            tools=[
                {"name": "Read", "input_schema": NO_ARGUMENTS},
                {"name": "Later", "input_schema": NO_ARGUMENTS, "defer_loading": True},
            ],
            metadata={"user_id": "someone"},
            max_tokens=32_000,
            thinking={"type": "adaptive", "display": "omitted"},
            context_management=KEEP_ALL,
            output_config={"effort": "high"},
            **script(f"Hm.</think>{written}"),
        ) as events:
            reply = events.get_final_message()
        hit = reply.usage.cache_read_input_tokens
        shares.append(hit / (hit + reply.usage.input_tokens))
        [block] = reply.content
        answer = text_block("On.")
        if block.type == "tool_use":
            answer = {"type": "tool_result", "tool_use_id": block.id, "content": "ok"}
        messages += [
            {"role": "assistant", "content": [block]},
            {"role": "user", "content": [answer]},
        ]
    assert min(shares[2:]) > 0.9


@pytest.mark.parametrize(
    "system",
    [
        f"{BILLING}1\nBe brief.",
        [text_block(f"{BILLING}1\nBe brief.")],
        [text_block(f"{BILLING}1"), text_block("Be brief.")],
    ],
)
def test_the_billing_line_is_dropped_and_the_rest_stays(api, claude, http, system):
    def with_system(content):
        return [{"role": "system", "content": content}, *user("Hi")]

    tokens = len("system: Be brief.|user: Hi|assistant:")  # each | is the end token
    assert counted(claude, user("Hi"), system=system) == tokens
    assert count(http, with_system(system)) == tokens
    response = api.responses.create(model="tiny", input=with_system(system), max_output_tokens=1)
    assert response.usage.input_tokens == tokens


def test_only_a_system_message_loses_the_billing_line(claude):
    assert counted(claude, user(BILLING), system=BILLING) == len(f"user: {BILLING}|assistant:")


def test_a_later_system_message_keeps_its_place_in_every_protocol(api, claude, http):
    start = [{"role": "system", "content": "In place. " * 14}, *user("Hi " * 30)]
    later = [*start, {"role": "system", "content": "Now."}]
    api.chat.completions.create(model="tiny", messages=later, max_tokens=1)
    whole_pages = count(http, later) // 64 * 64
    reply = claude.create(
        model="tiny", system=start[0]["content"], messages=later[1:], max_tokens=1
    )
    assert reply.usage.cache_read_input_tokens == whole_pages
    response = api.responses.create(model="tiny", input=later, max_output_tokens=1)
    assert response.usage.input_tokens_details.cached_tokens == whole_pages


def test_a_system_message_may_last_for_one_turn(claude):
    passing = {"role": "system", "content": "Now.", "clear_at": "next_user_message"}
    assert counted(claude, [*user("a"), passing]) == len("user: a|system: Now.|assistant:")
    assert counted(claude, [*user("a"), passing, *user("b")]) == len("user: a|user: b|assistant:")


def test_a_deferred_tool_is_described_where_it_is_loaded_and_can_then_be_forced(claude, http):
    tools = [
        {"name": "Find", "input_schema": NO_ARGUMENTS},
        {"name": "Later", "input_schema": NO_ARGUMENTS, "defer_loading": True},
    ]
    listed = [chat_tool("Find")]
    assert counted(claude, user("Go"), tools=tools) == count(http, user("Go"), tools=listed)

    use = {"type": "tool_use", "id": "1", "name": "Find", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "Later"}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    messages = [*user("Go"), {"role": "assistant", "content": [use]}]
    messages.append({"role": "user", "content": [result]})
    described = f"This tool can now be called: {json.dumps(chat_tool('Later')['function'])}\n"
    as_chat = [
        *user("Go"),
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "Find"}}]},
        {"role": "tool", "tool_call_id": "1", "content": described},
    ]
    assert counted(claude, messages, tools=tools) == count(http, as_chat, tools=listed)
    asked = {"model": "tiny", "tools": tools, "max_tokens": 99, **script(call("Later"))}
    reply = claude.create(messages=messages, tool_choice={"type": "any"}, **asked)
    assert reply.content[0].name == "Later"


def test_a_system_message_adds_and_removes_tools(claude):
    def forced(*changes):
        messages = [*user("Go"), {"role": "system", "content": list(changes)}]
        choice = {"type": "tool", "name": "New"}
        asked = {"model": "tiny", "max_tokens": 99, "tool_choice": choice, **script(call("New"))}
        return claude.create(messages=messages, **asked).content[0].name

    new = {"type": "tool_definition", "definition": {"name": "New", "input_schema": NO_ARGUMENTS}}
    addition = {"type": "tool_addition", "tool": new}
    assert forced(addition) == "New"
    with pytest.raises(anthropic.BadRequestError, match="not among the tools"):
        forced(
            addition, {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "New"}}
        )


def test_messages_leaves_out_a_hosted_tool_and_shows_what_a_hosted_search_would_find(claude, http):
    tools = [
        {"type": "tool_search_tool_regex_20251119", "name": "search"},
        {"name": "Later", "input_schema": NO_ARGUMENTS, "defer_loading": True},
    ]
    expected = count(http, user("Go"), tools=[chat_tool("Later")])
    assert counted(claude, user("Go"), tools=tools) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_takes_text(api, http, stream):
    asked = {"model": "tiny", "tools": [{**GOALS, "tools": [PATCH]}], "max_output_tokens": 99}
    asked |= script(call("goals__patch", input='+ "a"\n'))
    choice = {"type": "custom", "name": "patch"}
    response = api.responses.create(input="Go", tool_choice=choice, stream=stream, **asked)
    if stream:
        events = {event.type.removeprefix("response."): event for event in response}
        assert events["output_item.added"].item.input == ""
        assert events["custom_tool_call_input.delta"].delta == '+ "a"\n'
        assert events["custom_tool_call_input.done"].input == '+ "a"\n'
        response = events["completed"].response
    [item] = Response.model_validate(response.to_dict()).output
    assert (item.type, item.namespace, item.name) == ("custom_tool_call", "goals", "patch")
    assert item.input == '+ "a"\n'

    output = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "ok"}
    again = api.responses.create(
        model="tiny", input=[*user("Go"), item.to_dict(), output], max_output_tokens=1
    )
    history = call("goals__patch", input=item.input).removesuffix("<end>")
    prompt = f"user: Go|assistant: {history}|user: <tool_response>\nok\n</tool_response>|assistant:"
    assert again.usage.input_tokens == len(prompt)


def test_a_custom_tools_regex_is_enforced(api):
    tool = {**PATCH, "format": {"type": "grammar", "syntax": "regex", "definition": "a{3}|b"}}
    added = {"type": "additional_tools", "role": "developer", "tools": [tool]}
    asked = {"model": "tiny", "input": [added, *user("Go")], "max_output_tokens": 99}
    assert (
        api.responses.create(**asked, **script(call("patch", input="aaa"))).output[0].input == "aaa"
    )
    with pytest.raises(openai.BadRequestError, match="output format"):
        api.responses.create(**asked, **script(call("patch", input="aaab")))


def test_a_thinking_budget_on_every_protocol(api, claude):
    only_a = {"allowed_token_ids": [ord("a")]}
    budget = {"extra_body": {"thinking_token_budget": 3, **only_a}}
    thinking = {"type": "enabled", "budget_tokens": 3}
    asked = {"model": "tiny", "messages": user("Hi"), "max_tokens": 13}
    thought, text = claude.create(**asked, thinking=thinking, extra_body=only_a).content
    assert (thought.thinking, text.text) == ("aaa", "aa")
    message = (
        api.chat.completions.create(**asked, reasoning_effort="low", **budget).choices[0].message
    )
    assert (message.reasoning, message.content) == ("aaa", "aa")
    response = api.responses.create(
        model="tiny", input="Hi", max_output_tokens=13, reasoning={"effort": "low"}, **budget
    )
    assert (response.output[0].content[0].text, response.output_text) == ("aaa", "aa")


def test_a_failure_in_a_stream_of_responses_is_its_last_event(api):
    extra = {**script("ax")["extra_body"], "guided_choice": ["abc"]}
    *_, last = api.responses.create(model="tiny", input="Go", stream=True, extra_body=extra)
    assert (last.type, last.response.error.code) == ("response.failed", "invalid_prompt")
