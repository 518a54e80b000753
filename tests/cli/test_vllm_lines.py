"""Command lines of the kinds that vLLM's recipes publish."""

import json

import pytest
import typer

from jaxmm import SettingsError
from jaxmm.cli import app
from jaxmm.options.settings import DEFAULT_MODEL, Settings


def parsed(line):
    command = typer.main.get_command(app).commands["serve"]
    words = line.split() if isinstance(line, str) else line
    return command.make_context("serve", words).params


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("M --trust-remote-code -tp 2", {"tensor_parallel_size": 2}),
        ("--model M --max_model_len 32k", {"max_model_len": "32k"}),
        ("--enforce-eager M --seed=-3", {"seed": -3}),
        ("M --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser hermes", {}),
        ("M --mm-encoder-tp-mode data --mm-processor-cache-type shm -O3 -cc.mode=3", {}),
        ("M -dp 2 --pipeline-parallel-size 1 --swap-space 16", {"data_parallel_size": 2}),
        ("M --tensor-parallel 4 --enable-expert-parallel", {"tensor_parallel_size": 4}),
        ("M --no-enable_prefix_caching --no-enforce-eager", {"enable_prefix_caching": False}),
        ("M --served-model-name a b", {"served_model_name": "a", "other_model_name": ("b",)}),
        ("--served-model-name a M", {"served_model_name": "a"}),
        ("--served-model-name a b M --port 1", {"other_model_name": ("b",), "port": 1}),
        ("--api-key -k1 k2 --model M", {"api_key": "-k1", "other_api_key": ("k2",)}),
        ("--allowed-media-domains a b -- M", {"allowed_media_domains": ("a", "b")}),
        ("M --limit-mm-per-prompt.video 0", {"limit_mm_per_prompt": '{"video": 0}'}),
        (
            "M --limit-mm-per-prompt image=2 --limit-mm-per-prompt.audio=0",
            {"limit_mm_per_prompt": '{"image": 2, "audio": 0}'},
        ),
        ("M --media-io-kwargs.video.fps 1", {"mm_processor_kwargs": '{"fps": 1}'}),
        ("M --tool-call-parser glm45 --reasoning-parser glm45 --allowed-local-media-path /", {}),
        (
            "M --tokenizer_mode mistral --config_format mistral --load_format mistral "
            "--enable-auto-tool-choice --tool-call-parser mistral --reasoning-parser mistral",
            {},
        ),
        ("M --enable-auto-tool-choice --tool-call-parser gemma4 --reasoning-parser gemma4", {}),
        ("M -qfp8 --load-format fastsafetensors", {"quantization": "fp8"}),
    ],
)
def test_a_line_that_starts(line, expected):
    found = {k: tuple(v) if isinstance(v, list) else v for k, v in parsed(line).items()}
    assert {key: found[key] for key in ("model", *expected)} == {"model": "M", **expected}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('M --speculative-config {"method":"qwen3_next_mtp"}', ("mtp", 2, 3, 6)),
        ('M -sc {"method":"ngram","prompt_lookup_max":2}', ("ngram", 5, 2, 2)),
        ("M -sc.method mtp --speculative_config.num_speculative_tokens=1", ("mtp", 1, 3, 6)),
    ],
)
def test_drafts_are_asked_for_as_in_vllm(line, expected):
    settings = Settings.parse(
        {"speculative_config": json.loads(parsed(line)["speculative_config"])}
    )
    assert settings.speculation == expected


def test_one_notice_lists_what_changes_nothing(caplog):
    parsed("M --enforce-eager --block-size 256 --trust_remote_code")
    [notice] = caplog.messages
    assert notice.endswith("--enforce-eager, --block-size, --trust-remote-code.")


def test_all_refusals_come_at_once_with_what_to_use_and_no_secret():
    line = "M -pp 2 --lora-dtype x --hf-token s3cret -q ascend --portt 1 -dp 8 -ep --enforce-eager"
    with pytest.raises(SettingsError) as refusal:
        parsed(line)
    reasons = str(refusal.value).splitlines()[1:]
    words = "tensor-parallel-size", "--dtype", "HF_TOKEN", "portt", "the experts", "ascend"
    assert all(word in reason for word, reason in zip(words, reasons, strict=True))
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("flags", ["--task embed", "--runner pooling --convert embed"])
def test_vllms_other_ways_to_ask_for_an_embedder(flags):
    assert parsed(f"M {flags}")["runner"] == Settings.parse({"task": "embed"}).runner == "pooling"


def test_a_config_file_gives_way_to_the_line(tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text(
        "model: M\nport: 1\nhost: 0.0.0.0\nenable_prefix_caching: false\ntrust-remote-code: true\n"
        "served-model-name: [a, b]\nlimit-mm-per-prompt: {image: 3}\nenable-lora: false\n",
        "utf-8-sig",
    )
    found = parsed(["--config", str(config), "--port", "2"])
    assert (found["model"], found["port"], found["host"]) == ("M", 2, "0.0.0.0")
    assert (found["enable_prefix_caching"], list(found["other_model_name"])) == (False, ["b"])
    assert json.loads(found["limit_mm_per_prompt"]) == {"image": 3}
    assert parsed(["Other", "--config", str(config)])["model"] == "Other"


def test_model_is_never_taken_for_a_key(tmp_path):
    (tmp_path / "serve.yaml").write_text("port: 1")
    found = parsed(["--config", str(tmp_path / "serve.yaml"), "--api-key", "k", "M"])
    assert (found["model"], found["api_key"]) == ("M", "k") and not found["other_api_key"]
    with pytest.raises(SettingsError, match="among the values of --api-key and --served-model"):
        parsed("--api-key k M --served-model-name a b")


def test_model_is_told_from_adapters(tmp_path):
    assert parsed("--lora-modules a=x b=y")["model"] == DEFAULT_MODEL
    folder = tmp_path / "lr=1e-4"
    folder.mkdir()
    for name in ("serve", "profile"):
        command = typer.main.get_command(app).commands[name]
        found = command.make_context(name, ["--lora-modules", "a=x", "b=y/z", str(folder)]).params
        assert (found["model"], list(found["lora_modules"])) == (str(folder), ["a=x", "b=y/z"])


def test_counts():
    texts = "32k", "32K", "25.6k", "1M", "8192", "-1", "auto"
    counts = [Settings(max_model_len=text).max_model_len for text in texts]
    assert counts == [32_000, 32_768, 25_600, 2**20, 8192, None, None]
    with pytest.raises(SettingsError, match="like 8192 or 32k"):
        Settings(max_model_len="1.5")


def test_the_library_takes_the_same_table():
    given = {"trust_remote_code": True, "enforce_eager": True, "max_model_len": "4k"}
    assert Settings.parse(given) == Settings(max_model_len=4000)
    with pytest.raises(SettingsError, match=r"(?s)--enable-sleep-mode: .*--cpu-offload-gb: "):
        Settings.parse({"enable_sleep_mode": True, "cpu_offload_gb": 4})
