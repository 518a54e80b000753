"""Cases that users have reported against other servers, on the published configs."""

import json
import shlex

import pytest

from tests.support import SHARED, jaxmm, needs_gpu_compiler, needs_shared

pytestmark = [needs_shared, needs_gpu_compiler, pytest.mark.matrix]
PHI3 = "Phi-3-vision-128k-instruct"


def profile(model, *flags):
    done = jaxmm("profile", SHARED / "model-configs" / model, "--json", *flags)
    plan = json.loads(done.stdout)
    print(
        model, *flags, {key: value for key, value in plan.items() if "max_" in key or "kv_" in key}
    )
    assert done.returncode == (not plan["fits"])
    return plan


def test_phi3_on_an_h100_has_its_whole_context():
    plan = profile(PHI3, "--gpu", "h100")
    assert plan["fits"] and (plan["max_model_len"], plan["max_image_tokens"]) == (131_072, 2653)
    assert plan["kv_cache_tokens"] >= 175_000 and plan["image_cache_bytes"] > 2653 * 3072 * 2


def test_phi3_on_an_l4_starts_with_no_flags():
    plan = profile(PHI3, "--gpu", "l4")
    assert plan["fits"] and plan["max_model_len"] >= 24_000
    assert any("--max-model-len was lowered from 131,072" in note for note in plan["notes"])


def test_phi3_on_an_l4_refuses_its_whole_context_and_each_suggestion_fits():
    flags = "--gpu", "l4", "--max-model-len", 131_072
    plan = profile(PHI3, *flags)
    assert not plan["fits"] and plan["suggestions"]
    for suggestion in plan["suggestions"]:
        assert profile(PHI3, *flags, *suggestion.split())["fits"]


def test_allowing_more_images_costs_no_memory():
    flags = "--gpu", "h100", "--max-model-len", 32_768, "--limit-mm-per-prompt"
    limits = "image=1", '{"image": 10}', "image=50"
    one, ten, fifty = (profile("Qwen2-VL-7B-Instruct", *flags, limit) for limit in limits)
    for plan, limit in zip((one, ten, fifty), limits, strict=True):
        [workload] = plan["workloads"]
        *workload["command"], repeated = shlex.split(workload["command"])
        assert repeated == limit
    assert one["fits"] and one == ten == fifty


@pytest.mark.parametrize(
    ("model", "card", "requests", "kv_tokens"),
    [("8B", "l4", 22, 0), ("32B", "h100", 65, 0), ("8B", "h100", 0, 900_000)],
)
def test_fp8_weights_and_kv_hold_many_pages_of_documents(model, card, requests, kv_tokens):
    flags = "-q", "fp8", "--kv-cache-dtype", "fp8", "--workload", "image=1654x2339,in=300,out=600"
    plan = profile(f"Qwen3-VL-{model}-Instruct", "--gpu", card, *flags)
    (pages,) = plan["workloads"]
    print(pages)
    assert pages["image_tokens"] == 52 * 73  # the page is not scaled down
    assert pages["requests"] >= requests and plan["kv_cache_tokens"] >= kv_tokens


def test_gemma_4_keeps_only_its_windows():
    plan = profile("gemma-4-31B-it", "--gpu", "h100", "--workload", "in=16000,out=500")
    assert plan["max_model_len"] >= 131_072 and plan["workloads"][0]["requests"] >= 6
    assert profile("gemma-4-E4B-it", "--gpu", "l4")["max_model_len"] == 131_072


def test_an_embedder_is_forecast_in_items():
    workload = "--workload", "image=1654x2339,in=30,total=1000"
    plan = profile("Qwen3-VL-2B-Instruct", "--gpu", "l4", "--runner", "pooling", *workload)
    [pages] = plan["workloads"]
    assert plan["task"] == "embed" and pages["token_seconds"] is None
    assert pages["hours"] * 3600 == pytest.approx(1000 / pages["requests_per_second"], rel=0.1)


def test_qwen3_vl_8b_on_an_h100():
    plan = profile("Qwen3-VL-8B-Instruct", "--gpu", "h100")
    assert plan["fits"] and plan["kv_cache_tokens"] >= 400_000
    assert plan["max_image_tokens"] == 16_384
