"""Silent, slow and many clients, against real servers with low limits of open files."""

import json
import re
import resource
import socket
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse

import httpx
import pytest

from jaxmm.cli.serve import _usable_key
from jaxmm.errors import SettingsError
from jaxmm_serving.open_files import capacity, raise_soft_limit
from tests.support import SMALL, data_url, encoded, flags_of, noise, serving, user, wait_until

pytestmark = pytest.mark.slow

PROGRAM = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))
from jaxmm_serving import admission, connections
admission._SILENT_SECONDS = 5
connections._HEADER_SECONDS = 8
connections._DRAIN_BODY_SECONDS = 0.5
import tests.serving.scripted
"""
AUTHORIZED = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def server(thinker, replicas, tmp_path_factory):
    """The last test stops it."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    raise_soft_limit()
    log = tmp_path_factory.mktemp("connections") / "log"
    flags = [*flags_of(SMALL), "--api-key=sesame\n", f"-dp={replicas}"]
    with serving(log, thinker, *flags, program=("-c", PROGRAM)) as server:
        yield server
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "Traceback" not in log.read_text()


def head(length):
    lines = ["POST /v1/chat/completions HTTP/1.1", "Host: x", "Authorization: Bearer sesame"]
    return "\r\n".join([*lines, f"Content-Length: {length}", "", ""]).encode()


def request(**body):
    content = json.dumps(body).encode()
    return head(len(content)) + content


@contextmanager
def connected(server, *first_bytes):
    """One connection for each argument, which it sends."""
    address = ("127.0.0.1", httpx.URL(server.url).port)
    with ExitStack() as stack:
        clients = []
        for data in first_bytes:
            client = stack.enter_context(socket.create_connection(address, timeout=120))
            client.sendall(data)
            clients.append(client)
        yield clients


def reply(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read().decode()


def test_a_key_is_trimmed_or_refused(server):
    assert httpx.get(f"{server.url}/v1/models", headers=AUTHORIZED).status_code == 200
    assert httpx.get(f"{server.url}/v1/models").status_code == 401
    for key, cause in (("\n", "empty"), ("a\udcff", "UTF-8"), ("a\nb", "line break")):
        with pytest.raises(SettingsError, match=cause):
            _usable_key(key)


def test_the_soft_limit_is_raised_and_a_low_hard_one_is_reported(server):
    assert re.search(r"limit of 1,024 open files.* to 336\.", server.log.read_text())
    assert capacity(2**20, 4096) == (12_288, 4096)


def test_a_queue_that_is_lowered_for_replicas_says_that_they_share_it(caplog):
    assert capacity(20_000, 4096, replicas=2).requests == 7452
    assert "to 7,452 for the 2 replicas together, from 8,192." in caplog.text


def test_silent_connections_past_the_hard_limit_lock_nobody_out(server):
    with connected(server, *[b"", b"POST /tokenize HT"] * 525) as clients:
        assert httpx.get(f"{server.url}/health", timeout=120).status_code == 200
        assert "All 448 connections are in use" in server.log.read_text()
        assert reply(clients[0])[0] in (408, 429)


def test_headers_and_bodies_have_deadlines(server):
    health = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
    starts = [b"", b"GET /hea", health, head(9), head(10**12), head(1000), health]
    with connected(server, *starts) as (silent, half, reused, paused, refused, slow, idle):
        assert reply(reused)[0] == reply(idle)[0] == 200
        reused.sendall(b"GET /hea")
        assert reply(refused)[0] == 413
        refused.sendall(b"more")
        for _ in range(4):
            slow.sendall(b" ")
            time.sleep(0.5)
        status, text = reply(slow)
        assert status == 408 and "under 4,096 bytes a second" in text
        status, text = reply(paused)
        assert status == 408 and "stopped for 5 s" in text
        for client in (silent, half, reused):
            status, text = reply(client)
            assert status == 408 and "headers took over 8 s" in text
        assert refused.recv(1) == b""
        idle.sendall(health)  # between requests, the longer keep-alive time applies
        assert reply(idle)[0] == 200


@pytest.mark.parametrize("version", ["1.0", "1.1"])  # nginx speaks 1.0 unless told otherwise
def test_a_stream_is_framed_as_the_clients_version_of_http_needs(server, version):
    script = {"script": "Framed é."}
    sent = request(messages=user("Go"), stream=True, max_tokens=10, chat_template_kwargs=script)
    with connected(server, sent.replace(b"HTTP/1.1", f"HTTP/{version}".encode())) as [client]:
        response = HTTPResponse(client)
        response.begin()
        *events, done = response.read().decode().removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    events = [event for event in events if event != ": ping"]
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    assert "".join(delta.get("content") or "" for delta in deltas) == "Framed é."


def test_more_requests_than_files_each_get_an_answer_or_a_429(server):
    image = {"url": data_url(encoded(noise(8, 8))), "detail": "low"}
    with_image = request(messages=user(image), max_tokens=1)
    plain = request(messages=user("a"), max_tokens=1)
    with connected(server, *[with_image, *[plain] * 9] * 150) as clients:
        statuses = Counter(reply(client)[0] for client in clients)
    assert statuses.keys() <= {200, 429}
    assert statuses[200] >= 336


def test_a_stop_finishes_requests_and_does_not_wait_for_slow_bodies(server):
    options = {"max_tokens": 40, "ignore_eos": True, "chat_template_kwargs": {"pause": 0.05}}
    starts = [head(10**6) + b" " * 500_000, b"GET /hea", request(messages=user("Go"), **options)]
    with connected(server, *starts) as (slow, _, real):
        running = re.compile(r"^vllm:num_requests_running\S* 1", re.M)
        wait_until(lambda: running.search(httpx.get(f"{server.url}/metrics").text))
        server.terminate()
        status, text = reply(slow)
        assert status == 408 and "is stopping" in text
        status, text = reply(real)
        assert status == 200 and json.loads(text)["usage"]["completion_tokens"] == 40
        assert server.wait(60) == 0
