"""Token counts, LightLLM's routes, image URLs and operations."""

import base64
import json
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from tests.media_server import media_server
from tests.serving.conftest import KEY, SCRIPTED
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

PICTURE = {"url": data_url(HOUSE.read_bytes())}
CASE = expected_cases(TINY / "expected.json")["one_image"]
# LightLLM keeps special tokens, and jaxmm drops a cut-off character.
TEXT = (
    Tokenizer.from_file(str(TINY / "tokenizer.json"))
    .decode(CASE["token_ids"], skip_special_tokens=False)
    .removesuffix("\N{REPLACEMENT CHARACTER}")
)
INPUTS = "user: <image>Describe this image in detail.<end>assistant:"
CHAT = "/v1/chat/completions"


def samples(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    found = [sample for family in families for sample in family.samples]
    assert all(s.labels["model_name"] == "tiny" for s in found if s.name.startswith("vllm:"))
    totals = Counter()  # over the replicas
    for sample in found:
        totals[sample.name + sample.labels.get("finished_reason", "")] += sample.value
    return dict(totals)


def test_tokenize_counts_what_a_chat_would_use_without_the_device(http):
    body = {"messages": user(PICTURE, "Hi"), "tools": TOOLS, "max_image_tokens": 80}
    before = samples(http)
    counted = http.post("/tokenize", json={**body, "return_token_strs": True}).json()
    too_long = http.post("/tokenize", json={"prompt": "é" * 2000}).json()
    assert samples(http)["jaxmm_encoded_images_total"] == before["jaxmm_encoded_images_total"]
    used = http.post(CHAT, json={**body, "max_tokens": 1}).json()["usage"]["prompt_tokens"]
    assert (counted["count"], len(counted["tokens"]), counted["max_model_len"]) == (
        used,
        used,
        2048,
    )
    assert counted["token_strs"].count("<image>") == 80 and too_long["count"] == 4000
    assert http.post("/detokenize", json={"tokens": too_long["tokens"]}).json() == {
        "prompt": "é" * 2000
    }
    assert http.post("/detokenize", json={"tokens": [-1]}).status_code == 400


def test_the_plan(http):
    plan = http.get("/v1/plan").json()
    assert (plan["format_version"], plan["fits"], plan["max_num_seqs"]) == (1, True, 4)


def test_lightllms_routes_match_transformers(http):
    parameters = {"max_new_tokens": 32, "image_max_patch_num": 1, "ignore_eos": True}

    def post(path, kind, data, key="inputs"):
        media = {"images": [{"type": kind, "data": data}]}
        body = {key: INPUTS, "parameters": parameters, "multimodal_params": media}
        return http.post(path, content=json.dumps(body))  # with no content type, as its examples do

    encoded = base64.b64encode(HOUSE.read_bytes()).decode()
    with media_server() as site:
        reply = post("/generate", "url", f"{site.url}/picture").json()
    assert reply["generated_text"] == [TEXT]
    assert (reply["count_output_tokens"], reply["finish_reason"]) == (32, "length")
    assert reply["prompt_tokens"] == len(CASE["prompt_ids"])

    lines = post("/generate_stream", "base64", encoded).text.split("\n\n")[:-1]
    events = [json.loads(line.removeprefix("data:")) for line in lines if line != ": ping"]
    assert [event["token"]["id"] for event in events] == CASE["token_ids"]
    assert "".join(event["token"]["text"] for event in events) == TEXT
    assert [event["finished"] for event in events] == [False] * 31 + [True]

    for kind, data in (("base64", encoded), ("image_size", [640, 480])):
        assert post("/tokens", kind, data, "text").json() == {"ntokens": len(CASE["prompt_ids"])}
    for kind, data in (("image_size", [640, 480]), ("url", str(HOUSE)), ("base64", "a")):
        assert post("/generate", kind, data).status_code == 400


def test_image_urls_in_a_chat(http, thinker):
    (thinker / "house.png").write_bytes(HOUSE.read_bytes())

    def ask(url):
        body = {"messages": user({"url": url, "detail": "low"}), "temperature": 0}
        return http.post(CHAT, json=body).json()

    expected = ask(PICTURE["url"])["choices"]
    assert ask((thinker / "house.png").as_uri())["choices"] == expected
    assert "no such file" in ask(HOUSE.as_uri())["error"]["message"]
    with media_server() as site:
        assert ask(f"{site.url}/picture")["choices"] == expected
        # While more slow URLs than workers are pending, all else is still answered.
        body = {"messages": user({"url": f"{site.url}/drip"})}
        slow = [http.build_request("POST", CHAT, json=body, timeout=3) for _ in range(12)]
        outcomes = []

        def send(request):
            with pytest.raises(httpx.ReadTimeout):
                http.send(request)
            outcomes.append("left")

        for request in slow:
            threading.Thread(target=send, args=[request]).start()
        wait_until(lambda: len(site.seen) == 13)
        assert http.get("/health").is_success and ask(PICTURE["url"])["choices"] == expected
        wait_until(lambda: len(outcomes) == 12)


def test_the_key_guards_all_but_health_metrics_and_the_page(server, http):
    paths = {*http.get("/openapi.json").json()["paths"], "/openapi.json", "/", "//v1/models", "/x"}
    for headers in ({}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": KEY}):
        codes = {path: httpx.get(server.url + path, headers=headers).status_code for path in paths}
        assert {path for path in paths if codes[path] != 401} == {"/", "/health", "/metrics"}


def test_another_sites_form_cannot_post(http):
    headers = {"Origin": "http://127.0.0.1:1", "Content-Type": "text/plain"}
    assert http.post("/tokenize", content='{"prompt": "a"}', headers=headers).status_code == 400


def test_metrics_and_the_log_follow_a_request(server, http):
    body = {"messages": user(PICTURE, "private words"), "max_tokens": 5, "ignore_eos": True}
    http.post(CHAT, json=body)
    wait_until(lambda: "output=5" in server.log.read_text().splitlines()[-1])
    before, lines = samples(http), len(server.log.read_text().splitlines())
    prompt = http.post(CHAT + "?private", json=body).json()["usage"]
    grown = {
        name.removeprefix("vllm:"): value - before[name] for name, value in samples(http).items()
    }
    assert (
        grown.items()
        >= {
            "prompt_tokens_total": prompt["prompt_tokens"],
            "prefix_cache_queries_total": prompt["prompt_tokens"],
            "prefix_cache_hits_total": prompt["prompt_tokens_details"]["cached_tokens"],
            "generation_tokens_total": 5,
            "request_success_totallength": 1,
            "request_generation_tokens_sum": 5,
            "time_to_first_token_seconds_count": 1,
            "inter_token_latency_seconds_count": 4,
            "jaxmm_encoded_images_total": 0,
        }.items()
    )
    parts = (grown[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode"))
    assert 0 < sum(parts) < grown["e2e_request_latency_seconds_sum"]
    wait_until(lambda: len(server.log.read_text().splitlines()) > lines)
    [line] = server.log.read_text().splitlines()[lines:]
    assert re.search(r"POST /v1/chat/completions 200 .*output=5", line)
    assert "private" not in server.log.read_text()


def slow_stream(server, pause):
    variables = {"script": "a" * 20, "pause": pause}
    body = {
        "messages": user("Hi"),
        "stream": True,
        "max_tokens": 20,
        "chat_template_kwargs": variables,
    }
    return httpx.stream("POST", server.url + CHAT, json=body, timeout=120)


@pytest.mark.slow
def test_sigterm_lets_requests_finish(thinker, replicas, tmp_path):
    flags = *flags_of(SMALL), f"-dp={replicas}"
    with serving(tmp_path / "log", thinker, *flags, program=SCRIPTED) as server:
        with slow_stream(server, pause=0.1) as response:
            server.send_signal(signal.SIGTERM)
            text = response.read().decode()
        # Tokens that are ready together share a chunk.
        assert "".join(re.findall(r'"content": "(.*?)"', text)) == "a" * 20
        assert text.endswith("[DONE]\n\n")
        assert server.wait(60) == 0


@pytest.mark.slow
def test_a_stalled_step_fails_its_requests_turns_health_red_and_exits(
    thinker, tmp_path, monkeypatch
):
    monkeypatch.setenv("JAXMM_STEP_SECONDS", "2")
    with serving(tmp_path / "log", thinker, *flags_of(SMALL), program=SCRIPTED) as server:
        with slow_stream(server, pause=1000) as response:
            assert response.status_code == 500 and b"stalled" in response.read()
        assert httpx.get(f"{server.url}/health").status_code == 503
        assert server.wait(60) == 1


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(thinker, replicas, tmp_path):
    check_with_schemathesis(thinker, replicas, tmp_path)


def check_with_schemathesis(model, replicas, tmp_path, *options):
    # With only this name allowed, no URL that it invents is ever looked up.
    flags = *flags_of(SMALL), "--allowed-media-domains=media.invalid", f"-dp={replicas}"
    with serving(tmp_path / "log", model, *flags) as server:
        command = [Path(sys.executable).with_name("st"), "run", f"{server.url}/openapi.json"]
        command += ["--checks=not_a_server_error", "--max-examples=40", "--seed=0"]
        command += ["--phases=examples,fuzzing", "--request-timeout=120", *options]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    log = server.log.read_text()
    assert "Traceback" not in log and log.count(" 200 ") > 20


def test_bench_serve_counts_what_it_asked_for(server):
    flags = "--workload=screenshots", "--sessions=2", "--output-tokens=3", "--json"
    flags += ("--temperature=0",)
    done = jaxmm("bench", "serve", server.url, f"--api-key={KEY}", *flags)
    result = json.loads(done.stdout)["workloads"]["screenshots"]
    assert (result["requests"], result["output_tokens"]) == (8, 24)
    assert result["images_per_second"] == pytest.approx(8 / result["seconds"])
    assert 0 < result["first_token_seconds"]["median"] <= result["first_token_seconds"]["p99"]
    assert result["per_token_seconds"]["median"] > 0
    refused = jaxmm("bench", "serve", server.url, *flags)
    assert refused.returncode == 1 and "401" in refused.stderr
