"""Each limit from just below and far above, on a real server."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.serving.conftest import SCRIPTED
from tests.support import SMALL, data_url, encoded, flags_of, noise, serving, user, wait_until

pytestmark = pytest.mark.slow

CHAT, MIB = "/v1/chat/completions", 2**20
DOT = {"url": data_url(encoded(noise(1, 1))), "detail": "low"}


@pytest.fixture(scope="module")
def tight(thinker, replicas, tmp_path_factory):
    flags = ["--max-request-bytes=8MiB", f"--max-queued-requests={12 // replicas}"]
    flags += ["--max-queued-bytes=4MiB", f"-dp={replicas}"]
    log = tmp_path_factory.mktemp("tight") / "log"
    with (
        serving(log, thinker, *flags_of(SMALL), *flags, program=SCRIPTED) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        yield client
    assert "Traceback" not in log.read_text()


def refusal(response, status):
    assert response.status_code == status, response.text[:300]
    return response.json()["error"]["message"]


def test_the_body(tight):
    body = json.dumps({"messages": user("Hi"), "max_tokens": 1}).ljust(8 * MIB)
    assert tight.post(CHAT, content=body).is_success
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\n".encode()
    chunks = (b"100000\r\n" + b" " * MIB + b"\r\n") * 9  # with no last chunk, it would go on
    for rest in (
        b"Content-Length: 99999999999\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n" + chunks,
    ):
        with socket.create_connection(("127.0.0.1", tight.base_url.port), timeout=60) as connection:
            connection.sendall(head + rest)
            assert connection.recv(99).startswith(b"HTTP/1.1 413")
    assert "--max-request-bytes" in refusal(tight.post(CHAT, content=body + " "), 413)
    assert "2,000,000 commas" in refusal(tight.post(CHAT, content="[" + "[]," * 2**21), 413)


def test_nesting(tight):
    def nested(depth):
        return tight.post(
            "/tokenize", content=f'{{"prompt": "a", "x": {"[" * depth}{"]" * depth}}}'
        )

    assert nested(127).is_success
    assert all("128 deep" in refusal(nested(depth), 400) for depth in (128, 900, 500_000))


def test_messages_images_and_text(tight):
    def count(messages):
        return tight.post("/tokenize", json={"messages": messages})

    assert count(user("a") * 10_000).is_success and count(user(*[DOT] * 4096)).is_success
    assert "limit is 10,000" in refusal(count(user("a") * 100_000), 400)
    assert "At most 4096" in refusal(count(user(*[DOT] * 30_000)), 400)
    for messages in (user("a" * 7 * MIB), user(*[DOT] * 4096)):
        message = refusal(tight.post(CHAT, json={"messages": messages}), 400)
        assert message.startswith("This model's maximum context length is 2048 tokens.")


@pytest.mark.parametrize(
    ("images", "limit"),
    [([], "--max-queued-requests"), ([{"url": DOT["url"]}] * 3, "--max-queued-bytes")],
)
def test_a_full_queue_answers_429_until_it_empties(tight, images, limit):
    """Three one-pixel images become 0.6 MiB of patches."""
    body = {
        "messages": user("Go", *images),
        "ignore_eos": True,
        "chat_template_kwargs": {"pause": 0.02},
    }
    with ThreadPoolExecutor(24) as pool:
        sent = [pool.submit(tight.post, CHAT, json=body) for _ in range(24 - 4 * len(images))]
        wait_until(lambda: any(each.done() for each in sent))
        assert tight.get("/health").is_success
    refused = [each.result() for each in sent if not each.result().is_success]
    assert 0 < len(refused) < len(sent)
    assert all(limit in refusal(each, 429) and each.headers["retry-after"] for each in refused)
    for _ in range(5):  # more than fit at once, so a claim that stayed would show
        assert tight.post(CHAT, json={**body, "max_tokens": 1}).is_success


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="it needs Linux")
def test_a_reply_that_is_never_read_does_not_hold_up_a_stop(thinker, replicas, tmp_path):
    code = "import jaxmm_serving.server as s, jaxmm.cli as c; s._UNREAD_SECONDS = 1; c.main()"
    flags = *flags_of(SMALL), f"-dp={replicas}"
    body = json.dumps({"prompt": "a" * 500_000, "return_token_strs": True})
    request = f"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with (
        serving(tmp_path / "log", thinker, *flags, program=("-c", code)) as server,
        socket.socket() as client,
    ):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", httpx.URL(server.url).port))
        client.sendall(request.encode() * 3)
        assert client.recv(12) == b"HTTP/1.1 200"
        server.terminate()
        assert server.wait(50) == 0
