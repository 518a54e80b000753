"""The files in deploy/, against the real programs that read them."""

import json
import math
import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import typer
import yaml

from jaxmm.cli import app
from tests.support import (
    ROOT,
    SMALL,
    TINY,
    data_url,
    encoded,
    flags_of,
    jaxmm,
    jaxmm_in_process,
    noise,
    serving,
    user,
    wait_until,
)

MANIFESTS = ROOT / "deploy/kubernetes"
ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
[RULES] = [group["rules"] for group in yaml.safe_load(ALERTS.read_text())["groups"]]
CHAT = "/v1/chat/completions"


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


def container_of(name):
    workload = next(yaml.safe_load_all((MANIFESTS / f"{name}.yaml").read_text()))
    [container] = workload["spec"]["template"]["spec"]["containers"]
    return container


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(log, *command):
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            yield
        finally:
            process.kill()


def test_the_jobs_have_the_servers_image_and_engine():
    """Otherwise they would fill, or look in, another part of the cache."""
    entry_point = json.loads((ROOT / "deploy/Dockerfile").read_text().partition("\nENTRYPOINT ")[2])

    def engine_of(container):
        line = [*container.get("command", entry_point), *container["args"]]
        assert line[:3] == ["tini", "--", "jaxmm"]
        name, *arguments = line[3:]
        command = typer.main.get_command(app).commands[name]
        given = command.make_context(name, arguments).params
        assert re.fullmatch("[0-9a-f]{40}", given["revision"])
        own = ("--log-format", "--exit-when-ready", "--markdown", "/data")
        return container["image"], [word for word in container["args"] if not word.startswith(own)]

    server, *jobs = (engine_of(container_of(name)) for name in ("server", "fill-cache", "batch"))
    assert jobs == [server, server]


@pytest.mark.matrix
@pytest.mark.usefixtures("own_cache")
def test_a_start_after_the_cache_is_filled_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    filled = jaxmm("serve", TINY, *flags_of(SMALL), "--require-api-key", "--exit-when-ready")
    assert filled.returncode == 0 and "Finished XLA compilation" in filled.stderr, filled.stderr
    with serving(tmp_path / "log", TINY, *flags_of(SMALL)) as server:
        body = {"messages": user("Hi"), "max_tokens": 2}
        assert httpx.post(server.url + CHAT, json=body, timeout=60).is_success
    assert "Finished XLA compilation" not in server.log.read_text()


@pytest.mark.slow
def test_filling_a_cache_that_cannot_be_used_fails(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path))
    flags = *flags_of(SMALL), "--language-model-only", "--exit-when-ready"
    done = jaxmm_in_process("serve", TINY, *flags)
    assert done.returncode == 2 and "The cache was not filled" in done.stderr
    assert "can be written by everyone" in done.stderr


@pytest.fixture
def kubectl(tmp_path):
    """Calls a real API server on loopback. With no nodes or controllers, it runs nothing."""
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, key = free_port(), tmp_path / "key"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    (tmp_path / "tokens").write_text("token,admin,1,system:masters")
    etcd = {
        "data_dir": tmp_path / "etcd",
        "listen_client_urls": store,
        "advertise_client_urls": store,
        "listen_peer_urls": peer,
    }
    api = {
        "etcd_servers": store,
        "bind_address": "127.0.0.1",
        "advertise_address": "127.0.0.1",
        "endpoint_reconciler_type": "none",
        "secure_port": port,
        "cert_dir": tmp_path,
        "token_auth_file": tmp_path / "tokens",
        "service_account_issuer": "test",
        "service_account_key_file": key,
        "service_account_signing_key_file": key,
        "service_cluster_ip_range": "10.0.0.0/24",
    }
    client = {
        "kubeconfig": os.devnull,
        "cache_dir": tmp_path / "cache",
        "server": f"https://127.0.0.1:{port}",
        "certificate_authority": tmp_path / "apiserver.crt",
        "token": "token",
    }

    def call(*arguments):
        command = ["kubectl", *flags_of(client), *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    with (
        running(tmp_path / "etcd.log", "etcd", *flags_of(etcd)),
        running(tmp_path / "api.log", "kube-apiserver", *flags_of(api)),
    ):
        wait_until(lambda: call("get", "--raw=/readyz").returncode == 0, 180)
        yield call


@pytest.mark.matrix
@needs("kube-apiserver", "kubectl", "etcd", "openssl")
def test_kubernetes_accepts_the_manifests_under_its_strictest_policy(kubectl, tmp_path):
    kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
    apply = "apply", "--validate=strict", "--warnings-as-errors", "--filename"
    for old, new, complaint in (
        ("startupProbe", "startProbe", "unknown field"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
    ):
        (tmp_path / "bad.yaml").write_text(
            (MANIFESTS / "server.yaml").read_text().replace(old, new)
        )
        refused = kubectl(*apply, tmp_path / "bad.yaml", "--dry-run=server")
        assert refused.returncode == 1 and complaint in refused.stderr, refused.stderr
    done = kubectl(*apply, MANIFESTS)
    assert done.returncode == 0 and done.stdout.count(" created") == 6, done.stderr


@contextmanager
def prometheus_of(server, folder):
    """Yields a function that gets from its API."""
    address = f"127.0.0.1:{free_port()}"
    targets = [{"targets": [server.url.removeprefix("http://")]}]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "any", "static_configs": targets}],
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    flags = f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}/data"
    log = folder / "prometheus.log"

    def get(path, **params):
        response = httpx.get(f"http://{address}/api/v1/{path}", params=params, timeout=60)
        return response.raise_for_status().json()["data"]

    with running(log, "prometheus", *flags, f"--web.listen-address={address}"):
        wait_until(lambda: "Server is ready" in log.read_text())
        yield get


@pytest.mark.matrix
@needs("prometheus")
@pytest.mark.parametrize("replicas", [1, 2])
def test_prometheus_evaluates_every_panel_and_alert(tmp_path, replicas):
    dashboard = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    flags = *flags_of(SMALL), f"-dp={replicas}"
    with serving(tmp_path / "log", TINY, *flags) as server, prometheus_of(server, tmp_path) as get:

        def values(query):
            query = query.replace("$instance", instance).replace("$__rate_interval", "5m")
            return [float(each["value"][1]) for each in get("query", query=query)["result"]]

        def active():
            return {alert["labels"]["alertname"] for alert in get("alerts")["alerts"]}

        wait_until(lambda: get("label/instance/values", **{"match[]": "jaxmm_build_info"}))
        [instance] = get("label/instance/values")
        with httpx.Client(base_url=server.url, timeout=120) as http:
            for seed in (0, 0, 1):
                messages = user({"url": data_url(encoded(noise(60, 60, seed)))}, "Hi")
                http.post(CHAT, json={"messages": messages, "max_tokens": 4, "ignore_eos": True})
            for _ in range(10):
                http.post(CHAT, json={"messages": 5})
            wait_until(lambda: values("sum(http_requests_total)") == [13])
            assert values('sum(increase(http_requests_total{status="400"}[5m]))')[0] >= 10
            wait_until(lambda: values("sum(vllm:request_generation_tokens_sum)") == [12])
            for query in queries:
                assert values(query) and not any(map(math.isnan, values(query))), query
            assert active() <= {"JaxmmFirstTokenIsSlow"}  # as it may be, on a busy machine

        names = {
            name for rule in RULES for name in re.findall(r"[\w:]+_\w+(?![\w(])", rule["expr"])
        }
        absent = names - set(get("label/__name__/values"))
        assert len(names) >= 5 and absent == ({"jaxmm_replica_up"} if replicas == 1 else set())
        server.terminate()
        wait_until(lambda: "JaxmmDown" in active())
        [group] = get("rules")["groups"]
        assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)


@pytest.mark.matrix
@needs("promtool")
def test_each_alert_fires_on_its_own_fault_and_for_no_other_program(tmp_path):
    first_token = "vllm:time_to_first_token_seconds_bucket"
    healthy = {
        ("up", ""): "1x30",
        ("jaxmm_replica_up", 'engine="0"'): "1x30",
        ("http_requests_total", 'status="200"'): "0+600x30",
        ("http_requests_total", 'status="429"'): "5x30",
        ("http_requests_total", 'status="503"'): "0+5x30",
        (first_token, 'le="10.0"'): "0+96x30",
        (first_token, 'le="25.0"'): "0+100x30",
        (first_token, 'le="+Inf"'): "0+100x30",
        ("jaxmm_state_rebuilds_total", ""): "1x30",
        ("jaxmm_failed_streams_total", ""): "0x30",
    }
    faults = {
        "JaxmmDown": {("up", ""): "1x19 0x10", ("jaxmm_build_info", ""): "1x19 stale"},
        "JaxmmAbsent": {("up", ""): "1x9 stale", ("jaxmm_build_info", ""): "1x9 stale"},
        "JaxmmReplicaDown": {("jaxmm_replica_up", 'engine="0"'): "0x30"},
        "JaxmmRequestsFail": {("http_requests_total", 'status="503"'): "0+7x30"},
        "JaxmmQueueIsFull": {("http_requests_total", 'status="429"'): "0+1x30"},
        "JaxmmFirstTokenIsSlow": {(first_token, 'le="10.0"'): "0+94x30"},
        "JaxmmRanOutOfMemory": {("jaxmm_state_rebuilds_total", ""): "1x24 2x5"},
    }
    assert list(faults) == [rule["alert"] for rule in RULES]

    def case(series, *firing):
        given = [
            {"series": f'{name}{{job="j",instance="i",{labels}}}', "values": values}
            for (name, labels), values in series.items()
        ]
        query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m"}
        query["exp_samples"] = [
            {"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing
        ]
        return {"interval": "1m", "input_series": given, "promql_expr_test": [query]}

    ours = {**healthy, ("jaxmm_build_info", ""): "1x30"}
    broken = {key: values for fault in faults.values() for key, values in fault.items()}
    others = {key: values for key, values in (healthy | broken).items() if "jaxmm" not in key[0]}
    others["up", ""] = "0x30"
    cases = [
        case(ours),
        case(others, "JaxmmAbsent"),
        case(ours | {("jaxmm_failed_streams_total", ""): "0+2x30"}, "JaxmmRequestsFail"),
        *(case(ours | each, name) for name, each in faults.items()),
    ]
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    command = ["promtool", "test", "rules", tmp_path / "test.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@contextmanager
def machine():
    """Yields the port of a server that answers every request with that port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"%d" % self.server.server_port)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.matrix
@needs("haproxy")
def test_haproxy_keeps_a_session_on_its_machine_until_that_stops(tmp_path):
    address = f"127.0.0.1:{free_port()}"

    def ask(session):
        headers = {} if session is None else {"X-Session-Id": f"session-{session}"}
        reply = httpx.post(f"http://{address}{CHAT}", headers=headers, timeout=60)
        return int(reply.raise_for_status().text)

    with machine() as first, ExitStack() as stopping:
        second = stopping.enter_context(machine())
        config = (ROOT / "deploy/haproxy.cfg").read_text().replace(":8080", address)
        config = config.replace("192.0.2.1:8000", f"127.0.0.1:{first}")
        config = config.replace("192.0.2.2:8000", f"127.0.0.1:{second}")
        assert "192.0.2" not in config
        (tmp_path / "haproxy.cfg").write_text(config)
        log = tmp_path / "log"
        with running(log, "haproxy", "-W", "-f", tmp_path / "haproxy.cfg"):
            wait_until(lambda: "Loading success" in log.read_text())
            assert {ask(None), ask(None)} == {first, second}
            ports = [ask(session) for session in range(20)]
            assert set(ports) == {first, second}
            assert [ask(session) for session in range(20)] == ports
            stopping.close()
            assert [ask(session) for session in range(20)] == [first] * 20
