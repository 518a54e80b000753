"""Who can use a server, and what one key's holder can learn of another's."""

import asyncio
import json

import httpx
import pytest
from starlette.responses import Response

from jaxmm_serving.gate import KEY_NUMBER_HEADER, Gate
from jaxmm_serving.reporting.counts import RouteNames
from jaxmm_serving.reporting.reporter import Reporter
from tests.serving.conftest import KEY, OTHER_KEY
from tests.support import ROOT, jaxmm
from tests.test_deploy import container_of

SITE = "http://site.invalid:8000"


def status_for_a_page(address, host, keys=(), origins=(), origin=None):
    """The page is at `host`, which led its browser to the server's `address`."""

    async def post():
        transport = httpx.ASGITransport(Gate(Response(), keys, origins, Reporter(RouteNames({}))))
        headers = {"Host": host, "Origin": origin or f"http://{host}", "x-api-key": "key"}
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.post(f"http://{address}:8000/tokenize", headers=headers)

    return asyncio.run(post()).status_code


@pytest.mark.parametrize("loopback", ["127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"])
def test_a_site_that_points_its_name_at_loopback_is_refused(loopback):
    for host in ("site.invalid:8000", "localhost.site.invalid", "127.0.0.1.site.invalid"):
        assert status_for_a_page(loopback, host) == 403
    for host in ("localhost:8000", "chat.localhost", "127.0.0.1:8000", "[::1]:8000"):
        assert status_for_a_page(loopback, host) == 200


def test_a_page_that_withholds_its_origin_is_judged_by_its_host():
    assert status_for_a_page("127.0.0.1", "site.invalid:8000", origin="null") == 403
    assert status_for_a_page("127.0.0.1", "localhost:8000", origin="null") == 200


def test_a_named_page_is_let_in_by_a_key_by_its_origin_or_on_another_address():
    host = SITE.removeprefix("http://")
    assert status_for_a_page("127.0.0.1", host, keys=["key"]) == 200
    assert status_for_a_page("127.0.0.1", host, origins=[SITE]) == 200
    assert status_for_a_page("192.0.2.1", host) == 200


def test_two_keys_share_no_cache(http):
    body = {"messages": [{"role": "user", "content": "A secret. " * 20}], "max_tokens": 1}

    def is_cached(key):
        headers = {"Authorization": f"Bearer {key}", KEY_NUMBER_HEADER: "0"}
        usage = http.post("/v1/chat/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert list(map(is_cached, [KEY, OTHER_KEY, KEY, OTHER_KEY])) == [False, False, True, True]


@pytest.mark.slow
def test_the_containers_command_needs_a_key_unless_told_otherwise(tmp_path, monkeypatch):
    """The model is an empty folder, so a start that passes the check ends before it listens."""
    entry_point = (ROOT / "deploy/Dockerfile").read_text().partition("\nENTRYPOINT ")[2]
    arguments = json.loads(entry_point)[3:]  # after tini -- jaxmm

    def complaints(*flags):
        return jaxmm(*arguments, tmp_path, "--port=0", *flags).stderr

    for name in ("JAXMM_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    assert "needs an API key" in complaints()
    told_otherwise = complaints("--no-require-api-key")
    assert "There is no --api-key" in told_otherwise and "config.json" in told_otherwise

    _, variable = container_of("server")["env"]
    assert "secretKeyRef" in variable["valueFrom"]
    monkeypatch.setenv(variable["name"], "sesame")
    with_a_key = complaints()
    assert "key" not in with_a_key.replace(str(tmp_path), "") and "config.json" in with_a_key
