"""What a real server counts, logs and traces."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace
from uuid import uuid4

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jaxmm import EngineError, SettingsError
from jaxmm.intake.backlog import Backlog
from jaxmm_serving.app import all_routes
from jaxmm_serving.delivery import send_stream
from jaxmm_serving.gate import Gate
from jaxmm_serving.replicas.joined_metrics import join_metrics
from jaxmm_serving.reply_memory import ReplyMemory
from jaxmm_serving.reporting.reporter import Reporter
from jaxmm_serving.reporting.traces import exporting
from tests.absent import hide_packages
from tests.media_server import media_server
from tests.serving import otlp
from tests.serving.conftest import KEY, SCRIPTED
from tests.support import ROOT, SMALL, TINY, flags_of, jaxmm, serving, user, wait_until

CHAT = "/v1/chat/completions"
SHORT = {"messages": user("Hi"), "max_tokens": 3, "ignore_eos": True}
SLOW = {**SHORT, "max_tokens": 200, "chat_template_kwargs": {"script": "a" * 200, "pause": 0.05}}
CALLERS_SPAN = "00f067aa0ba902b7"
STAGES = ["fetch", "decode", "queue", "prefill", "generate"]


def counts(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    found = Counter()
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == "http_requests_total":
            labels = sample.labels
            found[labels["method"], labels["handler"], int(labels["status"])] += sample.value
    return found


def line_of(server, request_id):
    def lines():
        return [line for line in server.log.read_text().splitlines() if request_id in line]

    wait_until(lines)
    [line] = lines()
    return line


def test_requests_are_counted_by_route_method_and_status(server, http):
    before = counts(http)
    assert ("POST", CHAT, 500) in before  # so that Prometheus sees the first failure as a rise
    http.post(CHAT, json=SHORT)
    for _ in range(10):
        http.post(CHAT, json={"messages": 5})
    httpx.post(server.url + CHAT, json=SHORT)
    for name in "ab":
        http.get(f"/v1/models/{name}")
        http.get(f"/{name}")
        http.request(f"ODD{name}", "/tokenize")
    http.get("/health")
    expected = {
        ("POST", CHAT, 200): 1,
        ("POST", CHAT, 400): 10,
        ("POST", CHAT, 401): 1,
        ("GET", "/v1/models/{name}", 404): 2,
        ("GET", "none", 404): 2,
        ("_OTHER", "/tokenize", 405): 2,
    }
    assert counts(http) - before == expected


def test_every_route_is_a_handler(http):
    paths = http.get("/openapi.json").json()["paths"]
    assert list(map(all_routes().handler, paths)) == list(paths)


def test_a_line_has_the_finish_reason(server, http):
    def finish(body):
        request_id = http.post(CHAT, json=body).headers["x-request-id"]
        return re.search(r" finish=(\S+) ", line_of(server, request_id))[1]

    assert finish(SHORT) == finish({**SHORT, "stream": True, "n": 2}) == "length"
    assert finish({**SHORT, "stop": "b", "chat_template_kwargs": {"script": "ab"}}) == "stop"
    assert finish({"messages": 5}) == "error"
    with http.stream("POST", CHAT, json={**SLOW, "stream": True}) as left:
        pass
    assert re.search(" 200 .* finish=abort ", line_of(server, left.headers["x-request-id"]))


def test_a_client_that_leaves_is_not_the_servers_failure(server, http):
    before, request_id = counts(http), uuid4().hex
    with pytest.raises(httpx.ReadTimeout):
        http.post(CHAT, json=SLOW, headers={"x-request-id": request_id}, timeout=0.5)
    assert re.search(" 499 .* finish=abort ", line_of(server, request_id))
    assert counts(http) - before == {("POST", CHAT, 499): 1}


def test_a_client_cannot_write_its_own_fields_in_a_line(server):
    headers = {"x-forwarded-for": b"a\x1b[2J b"}
    response = httpx.request("X" * 999, f"{server.url}/a%20200%20finish=stop", headers=headers)
    line = line_of(server, response.headers["x-request-id"])
    assert " - _OTHER /a%20200%20finish%3Dstop 401 " in line


def test_a_stream_that_fails_after_its_200_is_a_warning_and_is_counted(caplog):
    reporter = Reporter(all_routes())

    async def bursts():
        yield []
        raise EngineError("hush-hush")

    async def route(scope, receive, send):
        service = SimpleNamespace(receive=receive, reply_memory=ReplyMemory(Backlog(None)))
        await (await send_stream(service, bursts(), list))(scope, receive, send)

    async def post():
        transport = httpx.ASGITransport(Gate(route, (), (), reporter))
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.post(f"http://localhost{CHAT}")

    assert "hush-hush" in asyncio.run(post()).text
    [record] = caplog.records
    assert record.levelname == "WARNING" and " 200 " in record.message
    assert " finish=error " in record.message and "hush" not in record.message
    joined = join_metrics([reporter.metrics_text()], Reporter(all_routes()).metrics_text())
    [family] = [
        each
        for each in text_string_to_metric_families(joined)
        if each.name == "jaxmm_failed_streams"
    ]
    assert [(each.labels, each.value) for each in family.samples] == [({"engine": "0"}, 1), ({}, 0)]


@pytest.fixture(scope="module")
def traced(thinker, replicas, tmp_path_factory):
    """A lone server sends over gRPC, and replicas over HTTP."""
    variables = {**os.environ, "OTEL_BSP_SCHEDULE_DELAY": "20"}
    if replicas > 1:
        variables["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = "http/protobuf"
    flags = [*flags_of(SMALL), f"-dp={replicas}", f"--api-key={KEY}", "--max-queued-requests=2"]
    flags += ["--allowed-media-domains=127.0.0.1", "--log-format=json", "--log-level=DEBUG"]
    log = tmp_path_factory.mktemp("traced") / "log"
    with otlp.over_http() if replicas > 1 else otlp.over_grpc() as receiver:
        flags += ["--otlp-traces-endpoint", receiver.endpoint]
        with (
            serving(log, thinker, *flags, program=SCRIPTED, env=variables) as server,
            httpx.Client(base_url=server.url, headers={"x-api-key": KEY}, timeout=120) as http,
        ):
            server.receiver, server.http, server.depth = receiver, http, min(replicas, 2)
            yield server
    assert server.returncode == 0


def trace_of(server, body, span_count, path=CHAT, **headers):
    trace_id = uuid4().hex
    headers["traceparent"] = f"00-{trace_id}-{CALLERS_SPAN}-01"
    response = server.http.post(path, json=body, headers=headers)
    wait_until(lambda: len(server.receiver.spans(trace_id)) >= span_count)
    return response, server.receiver.spans(trace_id)


@pytest.mark.slow
def test_a_request_continues_its_callers_trace_with_its_stages(traced):
    slow = {**SLOW, "max_tokens": 8}
    began = time.time_ns()
    with media_server() as media:
        body = {**slow, "messages": user({"url": f"{media.url}/picture"}, "Hi")}
        response, spans = trace_of(traced, body, traced.depth + len(STAGES))
    requests, stages = spans[: traced.depth], spans[traced.depth :]
    assert [span.name for span in spans] == [f"POST {CHAT}"] * traced.depth + STAGES
    parents = [CALLERS_SPAN, *(span.span_id.hex() for span in requests)]
    assert [span.parent_span_id.hex() for span in requests] == parents[:-1]
    assert {span.parent_span_id.hex() for span in stages} == {parents[-1]}

    request = requests[-1]
    edges = [
        edge for span in stages for edge in (span.start_time_unix_nano, span.end_time_unix_nano)
    ]
    times = [
        began,
        request.start_time_unix_nano,
        *edges,
        request.end_time_unix_nano,
        time.time_ns(),
    ]
    assert times == sorted(times)
    assert edges[-1] - edges[-2] > 5 * 0.05e9  # the script's pauses
    assert (
        otlp.attributes(request).items()
        >= {
            "http.route": CHAT,
            "http.response.status_code": 200,
            "gen_ai.request.id": response.headers["x-request-id"],
            "gen_ai.response.finish_reasons": ["length"],
            "gen_ai.usage.prompt_tokens": response.json()["usage"]["prompt_tokens"],
            "gen_ai.usage.completion_tokens": 8,
        }.items()
    )
    resource = traced.receiver.exports[0].resource_spans[0].resource
    assert otlp.attributes(resource)["service.name"] == "jaxmm"
    line = json.loads(line_of(traced, response.headers["x-request-id"]))
    assert (line["trace"], line["finish"], line["output"]) == (request.trace_id.hex(), "length", 8)


@pytest.mark.slow
def test_a_trace_begins_here_if_the_caller_has_none_and_is_left_out_if_it_says_so(traced):
    unsampled = uuid4().hex
    traced.http.post(CHAT, json=SHORT, headers={"traceparent": f"00-{unsampled}-{CALLERS_SPAN}-00"})
    response = traced.http.post(CHAT, json=SHORT, headers={"traceparent": "nonsense"})
    trace_id = json.loads(line_of(traced, response.headers["x-request-id"]))["trace"]
    wait_until(lambda: len(traced.receiver.spans(trace_id)) == traced.depth + 4)
    spans = traced.receiver.spans(trace_id)
    assert not spans[0].parent_span_id and spans[traced.depth].name == "tokenize"
    assert not traced.receiver.spans(unsampled)


@pytest.mark.slow
def test_a_request_that_was_left_shows_how_far_it_came(traced):
    trace_id = uuid4().hex
    headers = {"traceparent": f"00-{trace_id}-{CALLERS_SPAN}-01"}
    with traced.http.stream("POST", CHAT, json={**SLOW, "stream": True}, headers=headers):
        pass
    wait_until(lambda: len(traced.receiver.spans(trace_id)) == traced.depth + 3)
    stages = traced.receiver.spans(trace_id)[traced.depth :]
    assert [span.name for span in stages] == ["tokenize", "wait", "generate"]


@pytest.mark.slow
def test_many_prompts_leave_room_for_every_stage(traced):
    body = {"prompt": ["Hi"] * 100, "max_tokens": 2, "ignore_eos": True}
    _, spans = trace_of(traced, body, traced.depth + 4 * 64, "/v1/completions")
    names = Counter(span.name for span in spans[traced.depth :])
    assert names == dict.fromkeys(["tokenize", "queue", "prefill", "generate"], 64)


@pytest.mark.slow
def test_no_prompt_url_or_key_is_in_the_metrics_the_log_or_the_traces(traced):
    with media_server() as media:
        for path, status, stages in (("picture", 200, 5), ("missing", 400, 1)):
            url = f"{media.url}/{path}?signature=hush-hush"
            body = {**SHORT, "messages": user({"url": url}, "hush-hush"), "user": "hush-hush"}
            body |= {"cache_salt": "hush-hush", "chat_template_kwargs": {"script": "hush-hush"}}
            body["max_tokens"] = 9
            target = f"{CHAT}?key=hush-hush"
            response, spans = trace_of(traced, body, traced.depth + stages, target)
            assert response.status_code == status
    assert (spans[-1].name, otlp.attributes(spans[-1])) == ("fetch", {"error.type": "RequestError"})
    headers = {"x-api-key": "hush-hush", "tracestate": "BAD hush-hush"}
    response, [span] = trace_of(traced, SHORT, 1, **headers)
    assert otlp.attributes(span)["http.response.status_code"] == 401
    line_of(traced, response.headers["x-request-id"])
    for text in (
        traced.http.get("/metrics").text,
        traced.log.read_text(),
        str(traced.receiver.exports),
    ):
        assert CHAT in text and "hush" not in text and KEY not in text


@pytest.mark.slow
def test_refusals_by_the_queue_are_counted(traced):
    before = counts(traced.http)
    head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\nx-api-key: {KEY}\r\nexpect: 100-continue\r\n"

    def begin_request(size, status):
        connection = socket.create_connection(("127.0.0.1", traced.http.base_url.port), 60)
        connection.sendall(f"{head}content-length: {size}\r\n\r\n".encode())
        assert int(connection.recv(100).split()[1]) == status
        return connection

    begin_request(2**40, 413).close()
    waiting = [begin_request(9, 100) for _ in range(2 * traced.depth)]
    assert traced.http.post("/tokenize", json={"prompt": "a"}).status_code == 429
    for connection in waiting:
        connection.close()
    wait_until(lambda: (counts(traced.http) - before)["POST", CHAT, 499] == len(waiting))
    grown = counts(traced.http) - before
    assert (grown["POST", CHAT, 413], grown["POST", "/tokenize", 429]) == (1, 1)


@pytest.mark.slow
def test_the_whole_log_is_json_lines(traced):
    lines = [json.loads(line) for line in traced.log.read_text().splitlines()]
    assert all(line.keys() >= {"time", "level", "logger", "message"} for line in lines)
    assert sum("KV cache" in line["message"] for line in lines) >= traced.depth


@pytest.mark.matrix
def test_with_the_level_warning_good_requests_are_not_logged(thinker, tmp_path):
    """Nor does a collector that is away hold up a request, or the server's end."""
    with otlp.over_grpc() as gone:
        flags = *flags_of(SMALL), "--uvicorn-log-level=warning"
    with serving(
        tmp_path / "log", thinker, *flags, "--otlp-traces-endpoint", gone.endpoint
    ) as server:
        assert httpx.post(server.url + CHAT, json={**SHORT, "odd": 1}, timeout=60).is_success
    log = server.log.read_text()
    assert server.returncode == 0 and " WARNING A request to" in log and "POST" not in log


@pytest.mark.parametrize(
    ("protocol", "endpoint", "complaint"),
    [
        ("http/json", "http://127.0.0.1:1", "is grpc or http/protobuf"),
        ("http/protobuf", "127.0.0.1:1", "is like http://"),
        ("grpc", "", "is empty"),
    ],
)
def test_a_wrong_protocol_or_endpoint_is_refused(monkeypatch, protocol, endpoint, complaint):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    with pytest.raises(SettingsError, match=complaint), exporting(endpoint, "tiny"):
        pass


@pytest.mark.slow
def test_only_traces_need_the_extra(monkeypatch, tmp_path):
    """FastAPI itself imports OpenTelemetry's API."""
    program = """
import sys
from jaxmm.cli.serve import _reporting
with _reporting(None, "tiny", False):
    print([name for name in sys.modules if name.startswith(("opentelemetry.sdk", "grpc"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT) == b"[]\n"
    hide_packages(monkeypatch, tmp_path / "site", (), "sys.modules['opentelemetry.sdk'] = None")
    done = jaxmm("serve", TINY, "--port=0", "--otlp-traces-endpoint=127.0.0.1:1")
    assert done.returncode == 2 and "needs the otel extra" in done.stderr
