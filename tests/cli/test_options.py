"""An option is declared once, and reaches the commands, a batch's record and the manual."""

import json

import pytest
import typer
from typer.testing import CliRunner

from jaxmm import SettingsError
from jaxmm.cli import app
from jaxmm.options.declaration import declared
from jaxmm.options.settings import Settings, flag
from tests.support import DATA, jaxmm_in_process

RELEASE = DATA / "release-0.1.0"
# Each flag that shapes answers: a value as it is typed, and as stored results have it.
SHAPING = {
    "--adapter": ("org/lora", "org/lora"),
    "--chat-template": ("t.jinja", "t.jinja"),
    "--dtype": ("half", "half"),
    "--hf-overrides": ('{"a": 1}', {"a": 1}),
    "--jpeg-draft": (None, True),
    "--kv-cache-dtype": ("fp8_e4m3", "fp8_e4m3"),
    "--load-format": ("dummy", "dummy"),
    "--max-image-tokens": ("1k", 1000),
    "--max-video-tokens": ("2K", 2048),
    "--mm-processor-kwargs": ("{}", {}),
    "--quantization": ("fp8", "fp8"),
    "--revision": ("v2", "v2"),
}


def resume(tmp_path, stored_flags, words):
    """Runs a batch again, whose results are all there and were made with these flags."""
    engine = {"MODEL": "org/model", **{name: SHAPING[name][1] for name in stored_flags}}
    lines = (RELEASE / "requests-results.jsonl").read_bytes().splitlines()
    stored = "".join(json.dumps(json.loads(line) | {"engine": engine}) + "\n" for line in lines)
    out = tmp_path / "out"
    out.write_text(stored)
    command = ["batch", "org/model", str(RELEASE / "requests.jsonl"), str(out), *words]
    done = CliRunner().invoke(
        app, [*command, "--max-tokens=4", "--temperature=0"], catch_exceptions=False
    )
    assert done.exit_code == 0 and out.read_text() == stored


def typed(name):
    text, _ = SHAPING[name]
    return name if text is None else f"{name}={text}"


def test_stored_results_resume_with_the_flags_that_made_them(tmp_path):
    resume(tmp_path, SHAPING, map(typed, SHAPING))


def test_defaults_and_settings_that_shape_no_answer_may_come_and_go(tmp_path):
    defaults = "--dtype=auto --load-format=safetensors --no-jpeg-draft"
    others = "--max-num-seqs=2 --max-model-len=4k --memory=1GiB --seed=1 --language-model-only"
    resume(tmp_path, [], f"{defaults} {others}".split())


@pytest.mark.parametrize("name", SHAPING)
def test_a_setting_that_shapes_answers_may_not_change(tmp_path, name):
    with pytest.raises(SettingsError, match=f"whose {name} was unset"):
        resume(tmp_path, [], [typed(name)])


@pytest.mark.parametrize(
    "path", ["generate", "serve", "batch", "profile", "bench throughput", "bench step"]
)
def test_a_command_has_every_setting_under_every_spelling(path):
    command = typer.main.get_command(app)
    for word in path.split():
        command = command.commands[word]
    spellings = [spelling for parameter in command.params for spelling in parameter.opts]
    assert set(spellings) >= {*map(flag, declared(Settings)), "-tp", "-q", "-sc"}
    assert len(set(spellings)) == len(spellings)


def test_a_flags_text_and_a_keywords_value_give_the_same_setting():
    texts = {"memory": "2GiB", "max_model_len": "auto", "hf_overrides": '{"a": 1}', "dtype": "half"}
    settings = Settings(**texts, limit_mm_per_prompt='{"image": {"count": 2}, "video": {}}')
    assert (settings.memory, settings.max_model_len, settings.dtype) == (2**31, None, "float16")
    assert (settings.hf_overrides, settings.max_parts) == ({"a": 1}, {"image": 2})


@pytest.mark.parametrize("command", ["generate", "serve", "batch", "profile", "bench throughput"])
def test_help_shows_whole_flags_at_80_columns(monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    lines = jaxmm_in_process(*command.split(), "--help").stdout.splitlines()
    words = {word.rstrip(",") for line in lines for word in line.split()}
    assert {flag(name) for name in declared(Settings)} <= words
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize("command", [("generate", "org/model", "Hello"), ("bench", "throughput")])
def test_a_command_that_would_use_no_adapter_refuses_them(command):
    done = jaxmm_in_process(*command, "--lora-modules", "a=x")
    assert done.returncode == 2 and "Use --adapter" in done.stderr
