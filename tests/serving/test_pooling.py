"""The routes and the batch of an embedder and of a reranker, against sentence-transformers."""

import json
import shutil
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.pooling_checkpoints import HOUSE, INPUTS, QUERY, checkpoint
from tests.serving.test_other_routes import check_with_schemathesis
from tests.support import ROOT, data_url, flags_of, jaxmm_in_process, serving, user
from tests.test_pooling import EXPECTED, LIMITS, assert_close

pytestmark = pytest.mark.slow

FLAGS = flags_of(LIMITS)
LAST = EXPECTED["last"]
TEXT = INPUTS["text"]
PICTURE = {"type": "image_url", "image_url": {"url": data_url(Path(HOUSE).read_bytes())}}


def served(name, tmp_path_factory, replicas):
    folder = tmp_path_factory.mktemp(name)
    flags = *FLAGS, "--runner", "pooling", "--served-model-name=tiny", f"-dp={replicas}"
    with (
        serving(folder / "log", checkpoint(folder / "model", name), *flags) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        yield client
    assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory, replicas):
    yield from served("last", tmp_path_factory, replicas)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory, replicas):
    yield from served("reranker", tmp_path_factory, replicas)


def embed(client, **body):
    response = client.post("/v1/embeddings", json=body)
    assert response.status_code == 200, response.text
    return [each["embedding"] for each in response.json()["data"]]


def test_openais_client_in_base64_and_in_floats(embedder):
    with openai.OpenAI(base_url=f"{embedder.base_url}/v1", api_key="none") as api:
        found = api.embeddings.create(model="tiny", input=["Another.", TEXT])
        assert_close(found.data[1].embedding, LAST["text"])
        assert found.usage.prompt_tokens == found.usage.total_tokens > len(TEXT)
        short = api.embeddings.create(
            model="tiny", input=TEXT, dimensions=16, encoding_format="float"
        )
        assert_close(short.data[0].embedding, LAST["short"])


@pytest.mark.matrix
def test_langchain(embedder):
    langchain = pytest.importorskip("langchain_openai")
    client = langchain.OpenAIEmbeddings(
        model="tiny",
        base_url=f"{embedder.base_url}/v1",
        api_key="none",
        check_embedding_ctx_length=False,
    )
    assert_close(client.embed_documents(["Another.", TEXT])[1], LAST["text"])
    assert_close(client.embed_query(TEXT), LAST["text"])


def test_messages_as_vllms_recipe_sends_them_and_as_they_are(embedder):
    turn = {"role": "user", "content": [PICTURE]}
    assert_close(embed(embedder, messages=[turn]), [LAST["image"]])
    system = {"role": "system", "content": "Represent the user's input."}
    opened = [system, turn, {"role": "assistant", "content": [{"type": "text", "text": ""}]}]
    recipe = {"continue_final_message": True, "add_special_tokens": True}
    assert len(embed(embedder, messages=opened, **recipe)[0]) == 64
    both = embed(embedder, input=[{"content": [PICTURE]}, TEXT])
    assert_close(both, [LAST["image"], LAST["text"]])


INSTRUCTED = [{"role": "system", "content": "Find."}, *user("a")]


def test_an_instruction_may_be_a_variable_of_the_template(embedder):
    body = {"input": INPUTS["text"], "chat_template_kwargs": {"instruction": "Find a page."}}
    [found] = embedder.post("/v1/embeddings", json=body).json()["data"]
    assert_close(found["embedding"], LAST["query"])


def test_a_long_input_is_cut_only_on_request(embedder):
    body = {"input": "word " * 400}
    refused = embedder.post("/v1/embeddings", json=body).json()["error"]
    assert refused["code"] == "context_length_exceeded" and "truncate_prompt" in refused["message"]
    cut = embedder.post("/v1/embeddings", json={**body, "truncate_prompt_tokens": -1})
    assert cut.json()["usage"]["prompt_tokens"] == 1024


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/chat/completions", {"messages": user("Hi")}, "is an embedder"),
        ("/v1/embeddings", {}, "either input or messages"),
        ("/v1/embeddings", {"input": []}, "takes 1 to 2,048"),
        ("/v1/embeddings", {"input": ["a", None]}, "An input is text"),
        ("/v1/embeddings", {"input": [[9, 8, 7]]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": [115, 999]}, "token id above"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "at most 64"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "b"}, "has: default, document, query"),
        ("/v1/embeddings", {"input": "hello", "truncate_prompt_tokens": 30}, "must stay"),
        ("/v1/embeddings", {"input": {"prompt": "a"}, "instruction": "b"}, "no instruction"),
        ("/v1/embeddings", {"messages": INSTRUCTED, "prompt_name": "query"}, "only one of"),
        ("/v1/embeddings", {"input": "a", "max_tokens": 5}, "max_tokens"),
        ("/v1/embeddings", {"input": "a", "truncation_side": "left"}, "truncation_side"),
        (
            "/v1/embeddings",
            {"input": {"content": [PICTURE]}, "truncate_prompt_tokens": 60},
            "longest texts are cut",
        ),
        ("/v1/embeddings", {"input": {"image": HOUSE}}, "must be an http"),
        (
            "/v1/embeddings",
            {"input": {"prompt": "a", "multi_modal_data": {"video": HOUSE}}},
            "must be an http",
        ),
        ("/rerank", {"query": "a", "documents": [{"file": HOUSE}]}, "must be an http"),
    ],
)
def test_a_bad_request_is_told_why(embedder, path, body, message):
    response = embedder.post(path, json=body)
    assert response.status_code == 400 and message in response.text, response.text


DAMAGED = {"type": "image_url", "image_url": "data:image/png;base64,AAAA"}


@pytest.mark.parametrize(
    ("path", "body", "place", "name"),
    [
        (
            "/v1/embeddings",
            {"messages": [{"role": "user", "content": [DAMAGED]}]},
            "messages[0].content[0]",
            "input 0",
        ),
        (
            "/v1/embeddings",
            {"input": ["a", {"image": DAMAGED["image_url"]}]},
            "input.image",
            "input 1",
        ),
        (
            "/rerank",
            {"query": "a", "documents": ["b", {"content": [DAMAGED]}]},
            "document.content[0]",
            "document 1",
        ),
    ],
)
def test_an_error_names_the_input_as_it_was_sent(embedder, path, body, place, name):
    message = embedder.post(path, json=body).json()["error"]["message"]
    assert message.startswith(f"{place}: ") and message.endswith(f"(In {name}.)")


def test_an_embedding_has_no_first_token(embedder):
    embed(embedder, input=TEXT)
    families = text_string_to_metric_families(embedder.get("/metrics").text)
    totals = Counter()
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] += sample.value
    assert totals["vllm:e2e_request_latency_seconds_count"] > 0
    assert totals["vllm:time_to_first_token_seconds_count"] == 0


def test_tokenize_counts_what_would_be_embedded(embedder):
    messages = [{"role": "user", "content": [PICTURE]}]
    usage = embedder.post("/v1/embeddings", json={"messages": messages}).json()["usage"]
    counted = embedder.post("/tokenize", json={"messages": messages}).json()
    assert counted["count"] == usage["prompt_tokens"]
    ids = embedder.post("/tokenize", json={"messages": user(TEXT)}).json()["tokens"]
    assert_close(embed(embedder, input=ids), [LAST["text"]])


def test_a_chat_model_gives_no_embeddings(http):
    response = http.post("/v1/embeddings", json={"input": "a"})
    assert response.status_code == 400 and "--runner pooling" in response.text


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_first(reranker, path):
    scores = EXPECTED["reranker"]
    both = {"content": [PICTURE, {"type": "text", "text": "A house."}]}
    body = {"query": QUERY, "documents": [both, {"content": [PICTURE]}, TEXT], "top_n": 2}
    best, second = reranker.post(path, json=body).json()["results"]
    assert (best["index"], best["document"]["text"], second["index"]) == (2, TEXT, 1)
    assert_close(
        [best["relevance_score"], second["relevance_score"]], [scores["text"], scores["image"]]
    )


@pytest.mark.parametrize("names", [("queries", "documents"), ("text_1", "text_2")])
def test_score_takes_pairs(reranker, names):
    sides = [QUERY, {"content": [PICTURE]}], [TEXT, TEXT]
    found = reranker.post("/score", json=dict(zip(names, sides, strict=True))).json()["data"]
    assert_close(
        [each["score"] for each in found],
        [EXPECTED["reranker"][k] for k in ("text", "image_query")],
    )


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["last", "reranker"])
def test_schemathesis_finds_no_server_error(name, tmp_path):
    only = "--include-path-regex=embeddings|rerank|score"
    check_with_schemathesis(checkpoint(tmp_path / "model", name), 1, tmp_path, only)


def test_a_batch_embeds_a_folder_and_lines_and_resumes(tmp_path):
    def run(source, out):
        done = jaxmm_in_process("batch", model, source, tmp_path / out, *FLAGS)
        assert done.returncode == 0, done.stderr
        records = map(json.loads, (tmp_path / out).read_text().splitlines())
        found = {r["custom_id"]: r["response"]["body"]["data"][0]["embedding"] for r in records}
        return found, done.stderr

    model = checkpoint(tmp_path / "model", "last")
    pages = tmp_path / "pages"
    pages.mkdir()
    shutil.copy(HOUSE, pages)
    shutil.copy(ROOT / "docs/invoices.pdf", pages)
    found, _ = run(pages, "pages.jsonl")
    assert_close(found["house.png"], LAST["image"])
    assert np.linalg.norm(found["invoices.pdf#page=2"]) == pytest.approx(1)
    again, log = run(pages, "pages.jsonl")
    assert again == found and f"{len(found)} from before" in log

    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": TEXT}}
    (tmp_path / "lines.jsonl").write_text(json.dumps(line))
    assert_close(run(tmp_path / "lines.jsonl", "out.jsonl")[0]["a"], LAST["text"])
