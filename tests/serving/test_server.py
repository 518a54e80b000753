"""The official client against a real `jaxmm serve` process on loopback."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from tests.support import (
    DATA,
    GIVEN_POOL,
    HOUSE,
    TINY,
    data_url,
    encoded,
    expected_cases,
    flags_of,
    noise,
    serving,
    tight,
    user,
    wait_until,
)

pytestmark = pytest.mark.slow

PICTURE = {"url": data_url(HOUSE.read_bytes())}
CASE = expected_cases(TINY / "expected.json")["tiled_image"]
ASK = {
    "model": "tiny",
    "messages": user(PICTURE, CASE["messages"][0]["content"][1]["text"]),
    "max_tokens": 32,
    "temperature": 0,
    "extra_body": {"mm_processor_kwargs": CASE["mm_processor_kwargs"], "ignore_eos": True},
}


@pytest.fixture(scope="module")
def url(replicas, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    flags = "--served-model-name tiny --dtype float32 --max-image-tokens 80"
    flags += f" --max-num-seqs 4 --max-num-batched-tokens 32 -dp {replicas}"
    with serving(log, TINY, *flags.split(), *flags_of(GIVEN_POOL)) as server:
        yield server.url
    assert "Traceback" not in log.read_text()


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


def metric(url, name):
    """Of a lone server, or the sum of its replicas'."""
    values = re.findall(rf"^{name}\S* (\S+)$", httpx.get(f"{url}/metrics").text, re.M)
    assert values
    return sum(map(float, values))


def test_a_reply_matches_transformers(client):
    reply = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2)
    [choice] = reply.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert choice.message.content == CASE["text"]
    assert reply.usage.prompt_tokens == len(CASE["prompt_ids"])
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 32
    entries = choice.logprobs.content
    np.testing.assert_allclose([entry.logprob for entry in entries], CASE["logprobs"], atol=1e-3)
    assert all(entry.top_logprobs[0].bytes == entry.bytes for entry in entries)
    assert all(len(entry.top_logprobs) == 2 for entry in entries)


def test_streams_side_by_side_give_the_same_text(client):
    def stream(_):
        options = {"include_usage": True}
        return list(client.chat.completions.create(**ASK, stream=True, stream_options=options))

    with ThreadPoolExecutor(4) as pool:
        for *chunks, last in pool.map(stream, range(4)):
            assert "".join(chunk.choices[0].delta.content for chunk in chunks) == CASE["text"]
            assert chunks[0].choices[0].delta.role == "assistant"
            assert chunks[-1].choices[0].finish_reason == "length"
            assert (last.choices, last.usage.completion_tokens) == ([], 32)


def test_models_health_and_metrics(client, url):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert httpx.get(f"{url}/health").status_code == 200
    before = metric(url, "vllm:generation_tokens_total")
    client.chat.completions.create(**ASK)
    assert metric(url, "vllm:generation_tokens_total") == before + 32
    assert metric(url, "jaxmm_compilations_after_ready_total") == 0
    assert metric(url, "jaxmm_peak_planned_bytes") > 0
    assert np.isnan(metric(url, "jaxmm_peak_measured_bytes"))  # the CPU's allocator keeps none


@pytest.mark.slow
def test_drafts_are_counted_under_vllms_names(tmp_path):
    config = '--speculative-config={"method": "ngram", "num_speculative_tokens": 2}'
    flags = "--max-num-seqs=1", "--max-num-batched-tokens=32", "--language-model-only", config
    with serving(tmp_path / "log", TINY, *flags, *flags_of(GIVEN_POOL)) as server:
        body = {"prompt": "aaaa", "max_tokens": 30, "allowed_token_ids": [97]}
        reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()
        assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("a" * 30, 30)
        assert httpx.get(f"{server.url}/v1/plan").json()["speculative_method"] == "ngram"
        steps, drafted, accepted = (
            metric(server.url, f"vllm:spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
        first = metric(server.url, r'vllm:\S*accepted_tokens_per_pos_total\S*position="0"')
        assert 8 <= first == steps < accepted == drafted <= 2 * steps
        assert metric(server.url, "vllm:generation_tokens_total") == 30


def test_fifty_small_images_or_one_largest_and_no_more_than_the_limit(tmp_path):
    folder = DATA / "tiny-qwen2-vl"
    flags = *flags_of(tight(folder)), "--limit-mm-per-prompt=image=50"
    with serving(tmp_path / "log", folder, *flags) as server:

        def ask(*images):
            messages = user(*({"url": data_url(encoded(image))} for image in images))
            body = {"messages": messages, "max_tokens": 2, "ignore_eos": True}
            return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60).json()

        text = len("user: ") + 1 + len("assistant:")
        small = [noise(32, 32, seed) for seed in range(51)]
        assert ask(*small[:50])["usage"]["prompt_tokens"] == text + 50 * (4 + 2)
        # The thinnest shape overshoots max_pixels, which alone would allow 100 embeddings.
        assert ask(noise(4000, 20))["usage"]["prompt_tokens"] == text + 141 + 2
        assert "At most 50 image" in ask(*small)["error"]["message"]
        assert metric(server.url, "jaxmm_compilations_after_ready_total") == 0


def test_one_request_can_lower_its_image_tokens(client):
    def prompt_tokens(image, **body):
        ask = {**ASK, "messages": user(image), "max_tokens": 1, "extra_body": body}
        return client.chat.completions.create(**ask).usage.prompt_tokens

    low = prompt_tokens({**PICTURE, "detail": "low"})
    assert prompt_tokens(PICTURE, max_image_tokens=16) == low < prompt_tokens(PICTURE)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"messages": user("Hi", {"url": data_url(b"%PDF")})}, r"content\[1\]: .*not a readable"),
        ({"messages": user({"url": data_url(encoded(noise(99, 99), "JPEG")[:-128])})}, "cut short"),
        ({"messages": user({"url": str(HOUSE)})}, "must be an http"),
        ({"messages": user({"url": HOUSE.as_uri()})}, "need --allowed-local-media-path"),
        ({"messages": user("x" * 2040)}, "^This model's maximum context length is 2048 tokens"),
        ({"extra_body": {"max_image_tokens": 272}}, "planned for 80"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"n": 0}, "^n must be"),
        ({"logit_bias": {"999": 1}}, "logit_bias has a token id above"),
        ({"extra_body": {"use_beam_search": True}}, "option use_beam_search"),
        (
            {"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}},
            "cannot set chat_template",
        ),
        ({"tool_choice": "required"}, "no tools"),
    ],
)
def test_bad_requests_get_a_400_that_names_the_cause(client, change, message, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**{**ASK, **change}, stream=stream)
    assert re.search(message, caught.value.body["message"])
    assert client.chat.completions.create(**{**ASK, "max_tokens": 1}).choices


def test_another_model_and_a_body_that_is_not_json_are_refused(client, url):
    with pytest.raises(openai.NotFoundError, match="tiny"):
        client.chat.completions.create(**{**ASK, "model": "other"})
    headers = {"content-type": "application/json"}
    reply = httpx.post(f"{url}/v1/chat/completions", content="{", headers=headers)
    assert reply.status_code == 400 and "JSON" in reply.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_are_aborted_whether_running_or_queued(url, stream):
    body = json.dumps({"messages": user("Go"), "ignore_eos": True, "stream": stream})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    before = metric(url, "vllm:generation_tokens_total")
    connections = [socket.create_connection(("127.0.0.1", httpx.URL(url).port)) for _ in range(12)]
    for connection in connections:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    wait_until(lambda: metric(url, "vllm:num_requests_waiting") > 0)
    for connection in connections:
        connection.close()
    gauges = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")
    wait_until(lambda: not any(metric(url, f"vllm:{name}") for name in gauges))
    assert metric(url, "vllm:generation_tokens_total") - before < 4000  # two would reach 2,000 each
