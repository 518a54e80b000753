"""The real Codex CLI and Claude Code, set up as their guide says, against a scripted model.

They run only where there is no network but loopback. The contributing page has the command.
"""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from tests.outputs.test_parser import xml
from tests.serving.conftest import SCRIPTED
from tests.support import DATA, ROOT, SHARED, needs_shared, serving, tiny_copy

PACKAGES = Path(os.environ.get("JAXMM_AGENTS", "")) / "node_modules"
KEY = "made-up"
CONTEXT = 131072
NOTE = "The kettle is blue."
MANUAL = (ROOT / "docs/guides/agents.md").read_text()

pytestmark = [
    pytest.mark.matrix,
    needs_shared,
    pytest.mark.skipif("JAXMM_AGENTS" not in os.environ, reason="JAXMM_AGENTS is not set"),
    pytest.mark.skipif(
        [name for _, name in socket.if_nameindex()] != ["lo"], reason="there is a network"
    ),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Qwen3.5's layers and chat template. Each byte is a token, so attention must be narrow."""

    def lengthen(config):
        text = config["text_config"]
        text.update(max_position_embeddings=CONTEXT, num_attention_heads=1, head_dim=64)
        text["rope_parameters"]["partial_rotary_factor"] = 1.0

    folder = tiny_copy(tmp_path_factory.mktemp("model"), lengthen, DATA / "tiny-qwen3.5")
    template = SHARED / "model-configs/Qwen3.5-0.8B/chat_template.jinja"
    flags = ["--load-format=dummy", "--dtype=float32", "--language-model-only"]
    flags += [f"--max-model-len={CONTEXT}", "--max-num-seqs=1", "--max-num-batched-tokens=512"]
    flags += [f"--chat-template={template}", "--served-model-name=qwen", f"--api-key={KEY}"]
    with serving(folder / "log", folder, *flags, program=SCRIPTED) as started:
        yield started


def example(language, holding, server):
    blocks = re.findall(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)
    [block] = [block for block in blocks if holding in block]
    return block.replace("http://127.0.0.1:8000", server.url).replace("$JAXMM_API_KEY", KEY)


def run(server, home, command, variables, scripts):
    """The client's events. Each turn must take one request, and from the third be cached."""
    (home / "note.txt").write_text(NOTE)
    question = f"<scripts>{json.dumps([f'{script}<end>' for script in scripts])}</scripts>"
    logged = len(server.log.read_text())
    done = subprocess.run(
        [*command, question],
        env={"HOME": str(home), **variables},
        cwd=home,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    log = server.log.read_text()[logged:]
    print(log, done.stdout, done.stderr)
    assert done.returncode == 0
    assert re.findall(r"POST \S+ (\d+)", log) == ["200"] * len(scripts)
    counts = re.findall(r"prompt=(\d+) image=0 cached=(\d+)", log)
    assert min(int(cached) / int(prompt) for prompt, cached in counts[2:]) > 0.9
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_codex(server, tmp_path):
    [program] = PACKAGES.glob("@openai/codex-*/vendor/*/bin/codex")
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(example("toml", "base_url", server))
    command = [program, "exec", "--json", "--skip-git-repo-check"]
    read = xml("exec_command", cmd="/bin/cat note.txt")
    scripts = [read, xml("goals__get_goal"), read, "Done."]
    events = run(server, tmp_path, command, {"JAXMM_API_KEY": KEY}, scripts)
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    outputs = [item["aggregated_output"] for item in items if item["type"] == "command_execution"]
    assert [NOTE in output for output in outputs] == [True, True]
    [history] = (tmp_path / ".codex/sessions").rglob("*.jsonl")
    assert "remainingTokens" in history.read_text()  # in the result of the namespace's tool
    assert (items[-1]["text"], events[-1]["type"]) == ("Done.", "turn.completed")


def test_claude_code(server, tmp_path):
    [program] = PACKAGES.glob("@anthropic-ai/claude-code-*/claude")
    variables = dict(re.findall(r"(\w+)=(\S+)", example("sh", "ANTHROPIC_BASE_URL", server)))
    command = [program, "--print", "--verbose", "--output-format=stream-json"]
    read = xml("Read", file_path=str(tmp_path / "note.txt"))
    answers = [read, xml("ToolSearch", query="select:CronList"), xml("CronList"), "Done."]
    events = run(server, tmp_path, command, variables, [f"Hm.</think>{a}" for a in answers])
    results = [event["message"]["content"][0] for event in events if event["type"] == "user"]
    assert len(results) == 3 and not any(result.get("is_error") for result in results)
    assert NOTE in results[0]["content"]
    assert events[-1]["result"] == "Done."
