"""Paths and small builders that many tests share."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

from jaxmm import LLM
from jaxmm.chat.messages import parse_prompt
from jaxmm.cli import main
from jaxmm.engine.setup import open_model
from jaxmm.intake.opening import open_part
from jaxmm.media.decoders import Decoders
from jaxmm.memory.cards import has_cuda_plugin
from jaxmm.options.settings import Settings
from jaxmm.params import PromptOptions
from jaxmm.runtime.resident import PoolSizes, byte_size, resident_shapes

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"
TINY = DATA / "tiny-idefics3"
QUANTISED = DATA / "quantised"
HOUSE = ROOT / "docs/house.png"
SHARED = ROOT.parent / "shared"
# Settings that give the tiny model few programs, so that it starts in seconds.
SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32}
# An engine whose pool is given compiles each program once, and not also over a probe's pool.
GIVEN_POOL = {"kv_cache_memory_bytes": "16MiB"}
DECODERS = Decoders()  # for the tests that have no engine

needs_gpu_compiler = pytest.mark.skipif(
    not (find_spec("jax_triton") and has_cuda_plugin()), reason="needs the plan extra"
)


needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared files are absent")


def user(*parts):
    """A conversation of one message. A string is text, and anything else is an image."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def expected_cases(path):
    """What scripts/references/make_reference.py wrote, with its image paths made absolute."""
    cases = json.loads(path.read_text())
    for case in cases.values():
        for part in case["messages"][0]["content"]:
            if part["type"] == "image":
                part["image"] = ROOT / part["image"]
    return cases


def tiny_copy(folder, edit_config=None, source=TINY):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    if edit_config:
        config = json.loads((folder / "config.json").read_text())
        edit_config(config)
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def with_opened_media(builder, prompt):
    """The conversation as the intake gives it to a builder."""
    conversation = parse_prompt(prompt)
    builder.check_count(conversation.media)
    return conversation.with_media([open_part(part, DECODERS) for part in conversation.media])


def measure(builder, prompt, max_tokens=None, **options):
    return builder.measure(with_opened_media(builder, prompt), PromptOptions(**options), max_tokens)


def build(builder, messages, max_tokens=1, **options):
    return builder.decode(measure(builder, messages, max_tokens, **options))


def tight(folder, devices=1):
    """Chunks of 32 tokens end inside images, and five pages force preemption."""
    blueprint = open_model(folder, Settings(dtype="float32", tensor_parallel_size=devices))
    pool = byte_size(resident_shapes(blueprint, PoolSizes(5, 0, 0, 0))["caches"])
    limits = {"kv_cache_memory_bytes": pool, "max_model_len": 320}
    return {**SMALL, **limits, "tensor_parallel_size": devices}


def start_tight(folder, **settings):
    return LLM(folder, **tight(folder, settings.get("tensor_parallel_size", 1)) | settings)


def logprobs(reply):
    return [entry.logprob for entry in reply.logprobs]


def assert_same(reply, other):
    assert reply.token_ids == other.token_ids
    assert len(reply.logprobs) == len(reply.token_ids) > 0
    np.testing.assert_allclose(logprobs(reply), logprobs(other), atol=1e-4)


def is_idle(llm):
    stats = llm.stats
    return not (stats.running or stats.waiting or stats.kv_usage or stats.queued_bytes)


def jaxmm(*arguments):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_PLATFORMS"}  # as a user has it
    command = [sys.executable, "-m", "jaxmm", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def jaxmm_in_process(*arguments):
    """Spares a command seconds of imports, where its process is not what is tested."""
    command = ["jaxmm", *map(str, arguments)]
    with (
        patch.object(sys, "argv", command),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as ended,
    ):
        main()
    status = ended.value.code or 0
    return subprocess.CompletedProcess(command, status, stdout.getvalue(), stderr.getvalue())


@contextmanager
def serving(log, model, *flags, program=("-m", "jaxmm"), env=None):
    """A real `jaxmm serve` on loopback. Its process gets the attributes `url` and `log`."""
    command = [sys.executable, *program, "serve", model, "--port", "0", *map(str, flags)]
    with log.open("w") as out:
        server = subprocess.Popen(command, stdout=out, stderr=out, cwd=ROOT, env=env)
    try:
        wait_until(lambda: "Serving at" in log.read_text() or server.poll() is not None, 300)
        found = re.search(r"Serving at (http://127\.0\.0\.1:\d+)", log.read_text())
        assert found, log.read_text()
        server.url, server.log = found[1], log
        yield server
    finally:
        server.terminate()
        server.wait(60)


def flags_of(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"$ref": "#/$defs/days"},
        "hourly": {"type": "boolean"},
        "unit": {"anyOf": [{"type": "string", "maxLength": 1}, {"type": "null"}]},
        "sky": {"enum": ["clear", "grey"]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 14}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now", "description": "The time."}},
]
