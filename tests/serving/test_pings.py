"""A stream that has nothing to send pings, and the official clients read it as before."""

import asyncio
from types import SimpleNamespace

from anthropic._streaming import SSEDecoder
from openai import omit
from openai._models import construct_type
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent

from jaxmm.intake.backlog import Backlog
from jaxmm.reply import Reply, ToolCall
from jaxmm_serving import outbox
from jaxmm_serving.protocols.anthropic import messages
from jaxmm_serving.protocols.openai import chat, responses
from jaxmm_serving.reply_memory import ReplyMemory
from jaxmm_serving.usage import Usage
from tests.support import user


def streamed(monkeypatch, route, body, ping):
    """The engine begins only after two pings, and writes one call until there have been four."""
    monkeypatch.setattr(outbox, "PING_SECONDS", 0.001)
    sent = bytearray()

    async def send(message):
        sent.extend(message.get("body", b""))

    async def bursts():
        yield []
        while sent.count(ping) < 2:
            await asyncio.sleep(0)
        while sent.count(ping) < 4:
            await asyncio.sleep(0)
            yield [Reply("", [1], 1, None)]
        yield [Reply("", [1], 1, "tool_calls", tool_calls=(ToolCall("now", "{}", "1"),))]

    async def run():
        service = SimpleNamespace(
            check=lambda body: None,
            stream=lambda *arguments, **options: bursts(),
            receive=asyncio.Event().wait,
            reply_memory=ReplyMemory(Backlog(None)),
            usage=Usage(),
            model_name="tiny",
            max_model_len=1024,
        )
        response = await route(body, service)
        scope = {"state": {"record": SimpleNamespace()}}
        await asyncio.wait_for(response(scope, service.receive, send), 20)

    asyncio.run(run())
    return [event for event in SSEDecoder().iter_bytes(iter([bytes(sent)])) if event.data]


def test_a_chat_gets_comments(monkeypatch):
    body = chat.ChatRequest(messages=user("Hi"), stream=True)
    _, call, done = streamed(monkeypatch, chat.chat_completions, body, b": ping\n\n")
    assert (call.json()["choices"][0]["finish_reason"], done.data) == ("tool_calls", "[DONE]")


def test_messages_gets_ping_events(monkeypatch):
    body = messages.MessagesRequest(messages=user("Hi"), max_tokens=9, stream=True)
    events = streamed(monkeypatch, messages.messages, body, b"event: ping\n")
    kinds = [event.event for event in events if event.event != "ping"]
    blocks = [f"content_block_{what}" for what in ("start", "delta", "stop")]
    assert kinds == ["message_start", *blocks, "message_delta", "message_stop"]


def test_a_response_is_said_to_be_in_progress(monkeypatch):
    body = responses.ResponsesRequest(input="Hi", stream=True)
    events = streamed(monkeypatch, responses.responses, body, b"event: response.in_progress\n")
    assert [event.json()["sequence_number"] for event in events] == list(range(len(events)))
    assert [event.event for event in events].count("response.created") == 1
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        seen = state.handle_event(construct_type(type_=ResponseStreamEvent, value=event.json()))
    assert [item.name for item in seen[-1].response.output] == ["now"]


def test_a_request_that_waits_for_its_first_token_is_pinged(http):
    held_up = {"script": "a", "pause": outbox.PING_SECONDS + 1}
    body = {"messages": user("Hi"), "max_tokens": 1, "chat_template_kwargs": held_up}
    text = http.post("/v1/chat/completions", json={**body, "stream": True}).text
    assert text.startswith(": ping\n\n") and '"content": "a"' in text
