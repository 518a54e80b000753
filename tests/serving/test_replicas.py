"""`jaxmm serve --data-parallel-size 2`. The matrix also runs the lone server's tests on it."""

import json
import os
import re
import signal
import socket
import stat
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.conftest import KEY, SCRIPTED
from tests.serving.test_openai import OSLO
from tests.support import (
    HOUSE,
    SMALL,
    TINY,
    TOOLS,
    data_url,
    expected_cases,
    flags_of,
    jaxmm,
    serving,
    user,
    wait_until,
)

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
PICTURE = {"url": data_url(HOUSE.read_bytes())}


@contextmanager
def two_replicas(folder, model, *flags):
    """Its attribute `sockets` is the folder that it has for temporary files."""
    flags = *flags_of(SMALL), "--data-parallel-size=2", "--served-model-name=tiny", *flags
    with tempfile.TemporaryDirectory() as sockets:  # pytest's paths are too long for a socket
        variables = {**os.environ, "TMPDIR": sockets}
        with serving(folder / "log", model, *flags, program=SCRIPTED, env=variables) as server:
            server.sockets = Path(sockets)
            yield server
    assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def pair(thinker, tmp_path_factory):
    """It has no key. The last test that uses it kills it."""
    with two_replicas(tmp_path_factory.mktemp("pair"), thinker) as server:
        yield server


@pytest.fixture
def client(pair):
    with httpx.Client(base_url=pair.url, timeout=120) as client:
        yield client


def by_replica(client, name):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {int(each.labels["engine"]): each.value for each in samples if each.name == name}


def process_of(server, number):
    ready = re.findall(rf"Replica {number} is ready, as process (\d+)", server.log.read_text())
    return psutil.Process(int(ready[-1]))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def slowly(question, text, **more):
    variables = {"script": text, "pause": 0.02}
    body = {"messages": user(question), "max_tokens": len(text), "chat_template_kwargs": variables}
    return body | more


def streamed_text(response):
    return "".join(re.findall(r'"content": "(.*?)"', response.read().decode()))


def test_no_route_adds_a_worker(client):
    for path in ("/add_worker?url=http://127.0.0.1:1", "/remove_worker", "/workers"):
        assert client.post(path, json={}).status_code == client.get(path).status_code == 404


def test_only_the_servers_user_can_reach_a_replica(pair):
    [folder] = pair.sockets.glob("jaxmm-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    for number in (0, 1):
        process = process_of(pair, number)
        assert not process.net_connections("inet")
        assert str(folder / f"{number}") in {each.laddr for each in process.net_connections("unix")}


def test_an_answer_matches_transformers_whole_and_streamed(client):
    case = expected_cases(TINY / "expected.json")["tiled_image"]
    body = {"messages": user(PICTURE, case["messages"][0]["content"][1]["text"]), "temperature": 0}
    body |= {"max_tokens": 32, "ignore_eos": True}
    body["mm_processor_kwargs"] = case["mm_processor_kwargs"]
    assert client.post(CHAT, json=body).json()["choices"][0]["message"]["content"] == case["text"]
    *events, done, _ = client.post(CHAT, json={**body, "stream": True}).text.split("\n\n")
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    assert "".join(delta["content"] for delta in deltas) == case["text"] and done == "data: [DONE]"


def test_a_strict_tool_and_a_null_max_tokens_reach_the_replica(client):
    def call(strict):
        tool = {"type": "function", "function": {**TOOLS[0]["function"], "strict": strict}}
        script = {"script": OSLO.replace('"days": 2', '"days": 99') + "<end>"}
        body = {"messages": user("Hi"), "tools": [tool], "max_tokens": 200}
        return client.post(CHAT, json={**body, "chat_template_kwargs": script})

    # The schema allows 14 days at most, so its grammar stops the scripted model.
    assert [call(strict).status_code for strict in (False, True)] == [200, 400]
    for given, tokens in (({}, 16), ({"max_tokens": None}, 24)):  # the model's own default is 24
        reply = client.post("/v1/completions", json={"prompt": "a", "ignore_eos": True, **given})
        assert reply.json()["usage"]["completion_tokens"] == tokens


ALLOWED = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "now"}}]}
NAMELESS = {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}


@pytest.mark.parametrize(
    "options",
    [
        {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": ALLOWED}},
        {"response_format": NAMELESS},
        {"reasoning_effort": "off"},
        {"padding": "a" * 2**20},  # the front parses it on a thread
        {"padding": "a" * 17 * 2**20},  # and this in a child process
    ],
    ids=range(5),
)
def test_a_body_that_a_lone_server_takes_is_answered(client, options):
    script = {"chat_template_kwargs": {"script": "1<end>"}}
    reply = client.post(CHAT, json={"messages": user("Hi"), **script, **options})
    assert reply.json()["choices"][0]["message"]["content"] == "1"


def test_bad_json_lightllms_routes_and_the_page(client):
    refused = client.post(CHAT, content="{")
    assert refused.status_code == 400 and "JSON decode" in refused.json()["error"]["message"]
    body = {"inputs": "a", "parameters": {"regular_constraint": "abc"}}
    assert client.post("/generate", json=body).json()["generated_text"] == ["abc"]
    assert client.request("GET", "/tokens", json={"text": "abc"}).json() == {"ntokens": 3}
    page = client.get("/")
    assert "<title>jaxmm</title>" in page.text and "content-security-policy" in page.headers


def test_a_request_has_one_id_and_one_line_in_the_log(pair, client):
    body = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}
    reply = client.post("/v1/completions", json=body, headers={b"X-Odd": b"\xff\x01"})
    assert len(reply.headers.multi_items()) == len(reply.headers)  # none is there twice
    mark = f"id={reply.headers['x-request-id']}"
    wait_until(lambda: mark in pair.log.read_text())
    [line] = [line for line in pair.log.read_text().splitlines() if mark in line]
    assert re.search(r"127\.0\.0\.1 POST /v1/completions 200 .*output=2", line)


def test_the_front_refuses_a_rebound_page_and_a_vast_body(client):
    headers = {"Host": "site.invalid", "Origin": "http://site.invalid"}
    assert client.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code == 403
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as connection:
        connection.sendall(
            b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_metrics_are_those_of_all_replicas(client):
    before = by_replica(client, "vllm:generation_tokens_total")
    for tokens in (3, 5):
        body = {"messages": user(f"Count to {tokens}."), "max_tokens": tokens, "ignore_eos": True}
        client.post(CHAT, json=body)
    after = by_replica(client, "vllm:generation_tokens_total")
    assert sorted(after[number] - before[number] for number in (0, 1)) == [3, 5]
    assert by_replica(client, "jaxmm_compilations_after_ready_total") == {0: 0, 1: 0}
    names = [each.name for each in text_string_to_metric_families(client.get("/metrics").text)]
    assert len(names) == len(set(names))  # Prometheus refuses a metric that has two headings


def test_each_turn_of_a_conversation_finds_its_prefix(client):
    conversations = [user(f"{topic} " * 50) for topic in ("Rain", "Snow", "Wind")]
    prompts = [0, 0, 0]
    for _ in range(3):
        for number, messages in enumerate(conversations):
            usage = client.post(CHAT, json={"messages": messages, "max_tokens": 1}).json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] > prompts[number] - 64
            prompts[number] = usage["prompt_tokens"]
            messages += [{"role": "assistant", "content": "Yes. " * 30}, *user("And?")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_has_its_request_aborted(client, stream):
    def total(name):
        return sum(by_replica(client, f"vllm:{name}").values())

    before = total("generation_tokens_total")
    body = json.dumps(slowly("Go", "a" * 1500, stream=stream))
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: total("num_requests_running") == 1)
    wait_until(lambda: total("num_requests_running") == 0)
    assert total("generation_tokens_total") - before < 1500


def test_killing_a_replica_loses_only_its_own_streams(pair, client):
    text = "a" * 100
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        streams = {}
        for question in ("One", "Two"):
            request = client.stream("POST", CHAT, json=slowly(question, text, stream=True))
            response = stack.enter_context(request)
            running = by_replica(client, "vllm:num_requests_running")
            [number] = {number for number in running if running[number]} - streams.keys()
            streams[number] = response
        whole = [pool.submit(client.post, CHAT, json=slowly(each, text)) for each in "AB"]
        wait_until(lambda: by_replica(client, "vllm:num_requests_running") == {0: 2, 1: 2})

        process_of(pair, 0).kill()
        with pytest.raises(httpx.RemoteProtocolError):
            streams[0].read()
        wait_until(lambda: by_replica(client, "jaxmm_replica_up") == {0: 0, 1: 1})
        assert client.get("/health").status_code == client.get("/v1/models").status_code == 200
        assert streamed_text(streams[1]) == text
        answers = [each.result().json()["choices"][0]["message"]["content"] for each in whole]
        assert answers == [text, text]

    wait_until(lambda: by_replica(client, "jaxmm_replica_up") == {0: 1, 1: 1}, 300)
    for question in "CD":
        client.post(CHAT, json=slowly(question, "a"))
    assert by_replica(client, "vllm:generation_tokens_total")[0] == 1


def test_killing_the_first_process_leaves_nothing_behind(pair, client):
    client.post(CHAT, json={"messages": user(PICTURE), "guided_choice": ["a"]}).raise_for_status()
    started = psutil.Process(pair.pid).children(recursive=True)
    assert len(started) > 2  # the replicas have children of their own
    pair.kill()
    wait_until(lambda: all(map(has_ended, started)))
    assert not list(pair.sockets.iterdir())


@pytest.mark.matrix
def test_any_of_the_keys_is_needed_and_ctrl_c_finishes_requests(thinker, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXMM_API_KEY", "overridden")
    flags = "--api-key", KEY, "other", "--allowed-origins=https://ours.invalid", "--seed=1"
    with (
        two_replicas(tmp_path, thinker, *flags) as server,
        httpx.Client(base_url=server.url, headers={"x-api-key": "other"}, timeout=120) as client,
    ):
        keys = (KEY, "other", "overridden", "")
        codes = [client.get("/v1/plan", headers={"x-api-key": key}).status_code for key in keys]
        assert codes == [200, 200, 401, 401]
        for origin, allowed in (("ours", "https://ours.invalid"), ("theirs", None)):
            reply = client.get("/v1/plan", headers={"Origin": f"https://{origin}.invalid"})
            assert reply.headers.get("access-control-allow-origin") == allowed
        named_page = {"Host": "chat.invalid", "Origin": "http://chat.invalid"}
        assert client.post("/tokenize", json={"prompt": "a"}, headers=named_page).is_success

        unseeded = [{"prompt": "a" * 64, "cache_salt": salt, "ignore_eos": True} for salt in "ab"]
        first, second = (client.post("/v1/completions", json=body).json() for body in unseeded)
        assert first["choices"] != second["choices"]  # each was its replica's first draw

        started = psutil.Process(server.pid).children(recursive=True)
        with client.stream("POST", CHAT, json=slowly("Hi", "a" * 50, stream=True)) as response:
            server.send_signal(signal.SIGINT)
            assert streamed_text(response) == "a" * 50
        assert server.wait(60) == 130
        wait_until(lambda: all(map(has_ended, started)))
        assert not list(server.sockets.iterdir())


@pytest.mark.matrix
def test_a_replica_that_cannot_restart_stops_the_server_only_if_it_is_the_last(thinker, tmp_path):
    model = tmp_path / "model"
    model.symlink_to(thinker)
    with two_replicas(tmp_path, model) as server:
        model.unlink()
        process_of(server, 0).kill()
        wait_until(lambda: "Replica 0 ended with status 2" in server.log.read_text(), 300)
        assert httpx.get(f"{server.url}/v1/models").status_code == 200
        process_of(server, 1).kill()
        wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 503)
        refused = httpx.post(server.url + CHAT, json={"messages": user("Hi")})
        assert refused.status_code == 503 and refused.headers["retry-after"]
        assert server.wait(300) == 1
    assert "No replica could be started again" in server.log.read_text()


@pytest.mark.matrix
@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_a_signal_during_the_start_leaves_nothing_behind(sent):
    command = [sys.executable, "-m", "jaxmm", "serve", TINY, *flags_of(SMALL), "-dp=2", "--port=0"]
    with tempfile.TemporaryDirectory() as sockets:
        with psutil.Popen(command, env={**os.environ, "TMPDIR": sockets}) as server:
            wait_until(lambda: list(Path(sockets).glob("jaxmm-*/1")), 300)
            started = server.children(recursive=True)
            server.send_signal(sent)
        wait_until(lambda: all(map(has_ended, started)))
        assert len(started) >= 2 and not list(Path(sockets).iterdir())


@pytest.mark.matrix
def test_a_replica_that_cannot_start_stops_the_command(tmp_path):
    done = jaxmm("serve", tmp_path, "--data-parallel-size=2", "--port=0")
    assert done.returncode == 2 and "Replica 0 did not start" in done.stderr
