"""A server's adapters, and the routes that load them. The matrix also runs this with replicas."""

import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.lora_adapters import write_adapters
from tests.serving.conftest import KEY
from tests.serving.test_replicas import by_replica, process_of
from tests.support import (
    DATA,
    GIVEN_POOL,
    expected_cases,
    flags_of,
    jaxmm_in_process,
    serving,
    wait_until,
)

MODEL = DATA / "tiny-qwen3-vl"
TEXT = expected_cases(MODEL / "expected.json")["text"]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
SETTINGS = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 32, **GIVEN_POOL}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    _, answers = write_adapters(folder / "allowed", "qwen3-vl")
    write_adapters(folder / "outside", "qwen3-vl", ["usual"])
    return folder, answers


@pytest.fixture(scope="module")
def lora_server(adapters, replicas):
    folder, _ = adapters
    flags = [*flags_of(SETTINGS), "--language-model-only", f"--api-key={KEY}", f"-dp={replicas}"]
    flags += ["--served-model-name=base", f"--allowed-lora-path={folder}/allowed", "--lora-modules"]
    flags += [f"{name}={folder}/allowed/{name}" for name in ("usual", "decoder")]
    with tempfile.TemporaryDirectory() as sockets:
        variables = {**os.environ, "TMPDIR": sockets}
        with serving(folder / f"log{replicas}", MODEL, *flags, env=variables) as server:
            yield server
    assert "Traceback" not in server.log.read_text()


@pytest.fixture
def client(lora_server):
    headers = {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=lora_server.url, headers=headers, timeout=120) as client:
        yield client


def ask(client, model, salt="a"):
    body = {"model": model, "messages": TEXT["messages"], "max_tokens": 4, "temperature": 0}
    return client.post("/v1/chat/completions", json={**body, "logprobs": True, "cache_salt": salt})


def check_answers(client, model, expected):
    """Several at once, so that each replica gets some."""
    with ThreadPoolExecutor(6) as pool:
        for response in pool.map(lambda n: ask(client, model, str(n)), range(6)):
            assert response.json()["model"] == model
            tokens = response.json()["choices"][0]["logprobs"]["content"]
            found = [token["logprob"] for token in tokens]
            assert found == pytest.approx(expected["logprobs"][:4], abs=1e-3)


def listed(client):
    return {each["id"]: each.get("parent") for each in client.get("/v1/models").json()["data"]}


@pytest.mark.slow
def test_a_request_picks_an_adapter_as_its_model(client, adapters):
    assert listed(client) == {"base": None, "usual": "base", "decoder": "base"}
    check_answers(client, "base", TEXT)
    check_answers(client, "usual", adapters[1]["usual"]["text"])
    assert ask(client, "other").status_code == 404


@pytest.mark.slow
def test_adapters_are_loaded_replaced_and_unloaded(client, adapters):
    _, answers = adapters
    assert client.post(LOAD, json={"lora_name": "new", "lora_path": "outputs"}).status_code == 200
    check_answers(client, "new", answers["outputs"]["text"])
    other = {"lora_name": "new", "lora_path": "stabilised"}
    assert "load_inplace" in client.post(LOAD, json=other).text
    too_broken = {**other, "lora_path": "encoders", "load_inplace": True}
    assert client.post(LOAD, json=too_broken).status_code == 400
    check_answers(client, "new", answers["outputs"]["text"])
    assert client.post(LOAD, json={**other, "load_inplace": True}).status_code == 200
    check_answers(client, "new", answers["stabilised"]["text"])
    assert [client.post(UNLOAD, json={"lora_name": "new"}).status_code for _ in "12"] == [200, 404]
    assert "new" not in listed(client) and ask(client, "new").status_code == 404


@pytest.mark.slow
def test_the_log_names_the_adapter_and_has_a_loading_under_one_id(client, lora_server, replicas):
    def lines(response):
        mark = f"id={response.headers['x-request-id']}"
        return [line for line in lora_server.log.read_text().splitlines() if mark in line]

    earlier = lora_server.log.read_text().count(LOAD)
    loaded = client.post(LOAD, json={"lora_name": "a b", "lora_path": "outputs"})
    asked = ask(client, "a b")
    client.post(UNLOAD, json={"lora_name": "a b"})
    wait_until(lambda: lines(asked))
    assert " adapter=a%20b " in lines(asked)[0]
    assert len(lines(loaded)) == lora_server.log.read_text().count(LOAD) - earlier == replicas


@pytest.mark.slow
def test_loading_needs_the_key_and_stays_in_the_folder(client, lora_server, adapters):
    folder, _ = adapters
    body = {"lora_name": "new", "lora_path": "usual"}
    assert httpx.post(lora_server.url + LOAD, json=body).status_code == 401
    assert client.post(LOAD, json={**body, "lora_name": "base"}).status_code == 400
    (folder / "allowed/link").unlink(missing_ok=True)
    (folder / "allowed/link").symlink_to(folder / "outside/usual")
    for path in ("../outside/usual", f"{folder}/outside/usual", "link", "org/name", "a\0b"):
        response = client.post(LOAD, json={**body, "lora_path": path})
        assert response.status_code == 400 and "--allowed-lora-path" in response.text, path


@pytest.mark.matrix
@pytest.mark.parametrize("replicas", [2], indirect=True)
def test_a_replica_that_starts_again_has_the_same_adapters(client, lora_server, adapters):
    assert client.post(LOAD, json={"lora_name": "late", "lora_path": "outputs"}).status_code == 200
    assert client.post(UNLOAD, json={"lora_name": "decoder"}).status_code == 200
    process_of(lora_server, 0).send_signal(signal.SIGKILL)
    wait_until(lambda: lora_server.log.read_text().count("Replica 0 is ready") == 2, 200)
    check_answers(client, "late", adapters[1]["outputs"]["text"])
    assert by_replica(client, "vllm:generation_tokens_total")[0] > 0
    assert {ask(client, "decoder", str(n)).status_code for n in range(6)} == {404}


@pytest.mark.slow
def test_the_routes_are_off_unless_a_folder_is_named(http):
    response = http.post(LOAD, json={"lora_name": "a", "lora_path": "b"})
    assert response.status_code == 404 and "--allowed-lora-path" in response.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--enable-lora"], "needs --api-key"), (["--api-key=k"], "needs --enable-lora")],
)
def test_the_folder_needs_a_key_and_slots(tmp_path, flags, message):
    done = jaxmm_in_process("serve", MODEL, f"--allowed-lora-path={tmp_path}", *flags)
    assert done.returncode and message in done.stderr
