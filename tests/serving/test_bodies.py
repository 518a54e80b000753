"""Large and badly encoded bodies, and large replies. The application runs in this process."""

import asyncio
import gzip
import json
import threading
import zlib

import httpx
import pytest
from pydantic import ValidationError

from jaxmm import AsyncLLM, RawPrompt, RequestError, SamplingParams
from jaxmm.intake import intake, prompt_builder
from jaxmm_serving import body as body_module
from jaxmm_serving import delivery, json_encoding, parsing, service
from jaxmm_serving.admission import QueueLimits
from jaxmm_serving.app import create_app
from jaxmm_serving.protocols.lightllm import GenerateRequest
from jaxmm_serving.protocols.openai.completions import CompletionRequest
from jaxmm_serving.reply_memory import ReplyMemory
from tests.support import SMALL, TINY, user

CHAT = "/v1/chat/completions"
MIB = 2**20
PADDINGS = {"on the loop": 0, "on a thread": MIB, "in a child": 17 * MIB}


@pytest.fixture(scope="module")
def llm():
    with AsyncLLM(TINY, **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def app(llm):
    return create_app(llm, "tiny", limits=QueueLimits(queued_bytes=8 * MIB, reply_bytes=MIB))


def post(app, path, **request):
    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post(f"http://app{path}", **request)

    return asyncio.run(send())


def threads_that_call(monkeypatch, module, name):
    threads = set()
    real = getattr(module, name)

    def noted(*arguments):
        threads.add(threading.current_thread())
        return real(*arguments)

    monkeypatch.setattr(module, name, noted)
    return threads


@pytest.mark.parametrize("padding", PADDINGS.values(), ids=PADDINGS)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(b"{}", mtime=0), "The body is compressed with gzip."),
        (zlib.compress(b"{}"), "The body is compressed with deflate."),
        ('{"prompt": "é"}'.encode("latin-1"), "The body is not valid UTF-8: byte 12 is 0xe9."),
        (b'{"prompt": ', "The body: JSON decode error."),
        (b"null", "The body: "),  # the rest differs between versions of FastAPI
        (b"[]", "The body: Input should be a valid dictionary or object to extract fields from."),
        (b'{"prompt": 1}', "prompt: Input should be a valid string."),
        (b'{"x": ' + b"9" * 5000 + b"}", "The body has a whole number of over 4,300 digits."),
        (b"[" * 100_000, "JSON may nest 128 deep at most."),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_body_gets_the_same_cause_wherever_it_is_parsed(app, content, message, padding):
    response = post(app, "/tokenize", content=content + b" " * padding)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(message)


def test_a_compression_with_no_signature_is_named_from_its_header(app):
    response = post(app, "/tokenize", content=b"\x0b\x01\x80", headers={"Content-Encoding": "br"})
    assert "compressed with br" in response.json()["error"]["message"]


@pytest.mark.parametrize("padding", PADDINGS.values(), ids=PADDINGS)
def test_a_good_body_means_the_same_wherever_it_is_parsed(app, padding):
    content = json.dumps({"prompt": 'é"\n😀', "add_special_tokens": False}) + " " * padding
    tokens = post(app, "/tokenize", content=content).json()["tokens"]
    assert post(app, "/detokenize", json={"tokens": tokens}).json()["prompt"] == 'é"\n😀'


def test_a_vast_list_of_ids_is_refused_by_its_length_off_the_event_loop(app, llm, monkeypatch):
    with pytest.raises(RequestError) as from_engine:
        asyncio.run(llm.chat(RawPrompt([1] * 250_000), SamplingParams(max_tokens=16)))
    decoding = threads_that_call(monkeypatch, parsing, "decode")
    validating = threads_that_call(monkeypatch, body_module, "levels")
    checking_ids = threads_that_call(monkeypatch, prompt_builder, "check_token_ids")
    response = post(app, "/v1/completions", json={"prompt": [1] * 250_000})
    assert response.json()["error"]["message"] == str(from_engine.value)
    assert not decoding and not checking_ids
    assert validating and threading.main_thread() not in validating


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_many_parts_are_checked_off_the_event_loop(app, monkeypatch, path):
    in_service = threads_that_call(monkeypatch, service, "parse_prompt")
    in_engine = threads_that_call(monkeypatch, intake, "parse_prompt")
    post(app, path, json={"messages": user(*["a"] * 3000)})
    assert in_service and in_engine
    assert threading.main_thread() not in in_service | in_engine


@pytest.mark.parametrize(
    ("model", "given"),
    [
        (CompletionRequest, {"prompt": "a", "stop": [None] * 1000}),
        (CompletionRequest, {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(1000)))}),
        (GenerateRequest, {"inputs": "a", "multimodal_params": {"images": [1] * 1000}}),
    ],
)
def test_validation_stops_at_the_first_wrong_item(model, given):
    with pytest.raises(ValidationError) as caught:
        model.model_validate(given)
    assert caught.value.error_count() <= 4  # one for each member of a union


def test_text_that_grows_as_it_is_parsed_is_counted(app):
    bodies = app.state.metrics._bodies
    bodies.change("another request", MIB)
    try:
        for last, status in (("a", 200), ("😀", 429)):
            body = {"prompt": "a", "x": "a" * 2 * MIB + last}
            assert post(app, "/tokenize", json=body).status_code == status
    finally:
        bodies.change("another request", -MIB)
    assert bodies.held == 0


def test_a_large_reply_is_counted_and_built_off_the_event_loop(app, monkeypatch):
    body = {"messages": user("Go"), "n": 4, "max_tokens": 40, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 20}
    replies = app.state.metrics._replies
    other = ReplyMemory(replies)
    other.add(MIB // 2)
    refused = post(app, CHAT, json=body)
    other.release()
    assert refused.status_code == 429 and "--max-queued-bytes" in refused.text

    building = threads_that_call(monkeypatch, delivery, "join")
    response = post(app, CHAT, json=body)
    assert building and threading.main_thread() not in building
    assert int(response.headers["content-length"]) == len(response.content)
    choices = response.json()["choices"]
    assert [len(choice["logprobs"]["content"]) for choice in choices] == [40] * 4
    assert replies.held == 0


def test_a_reply_in_chunks_is_the_text_that_json_gives():
    entry = {"token": 'é"\ud800', "bytes": [1, 2], "top": [{"a": None}, {}]}
    choices = [{"logprobs": {"content": [entry] * 5000}}, {"logprobs": {}}]
    value = {"choices": choices, "tokens": list(range(10_000)), "empty": [], "mixed": [[1], 2.5]}
    chunks = list(json_encoding.encode_in_chunks(value))
    assert len(chunks) > 1
    assert b"".join(chunks) == json.dumps(value).encode()
