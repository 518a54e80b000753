import hashlib
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from jaxmm import LLM, ModelError, SamplingParams
from jaxmm.engine.setup import open_model
from jaxmm.loading import converted
from jaxmm.loading.checkpoint import open_weights
from jaxmm.options.settings import Settings
from tests.support import DATA, expected_cases, jaxmm_in_process, logprobs, start_tight, tiny_copy

SOURCE = DATA / "tiny-qwen3.5-moe"
MODELS = sorted(json.loads((DATA / "converted-v1-layouts.json").read_text()))


def weights_of(folder):
    return list(open_weights(open_model(folder, Settings())))


def assert_same_weights(folder, source):
    for new, old in zip(weights_of(folder), weights_of(source), strict=True):
        assert new.dtype == old.dtype and np.array_equal(new, old)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("converted") / "new/model"
    assert jaxmm_in_process("convert", SOURCE, out).returncode == 0
    return out


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.matrix)])
@pytest.mark.slow
def test_it_answers_as_its_source_does_on_any_count_of_devices(folder, devices):
    assert not list(folder.glob("*.safetensors"))
    case = expected_cases(SOURCE / "expected.json")["two_images"]
    with start_tight(folder, tensor_parallel_size=devices) as llm:
        reply = llm.chat(
            case["messages"],
            SamplingParams(max_tokens=32, temperature=0, logprobs=0, ignore_eos=True),
        )
    assert reply.token_ids == case["token_ids"]
    np.testing.assert_allclose(logprobs(reply), case["logprobs"], atol=1e-3, rtol=0)


def test_a_checkpoint_of_many_parts_keeps_every_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(converted, "_PART_BYTES", 100_000)
    source = DATA / "tiny-internvl-odd"
    blueprint = open_model(source, Settings())
    converted.write_converted(blueprint, open_weights(blueprint), tmp_path / "out")
    assert len(list(tmp_path.glob("out/weights/*"))) > 3
    assert_same_weights(tmp_path / "out", source)


def test_version_1_still_opens():
    """The folder was written by the first release. Never write it again."""
    assert_same_weights(DATA / "converted-v1", DATA / "tiny-internvl-odd")


@pytest.mark.parametrize("model", MODELS)
def test_every_familys_layout_is_still_that_of_version_1(model):
    """If this fails, users' folders would be misread: add a format version and a migration."""
    assert (
        layout_digest(model) == json.loads((DATA / "converted-v1-layouts.json").read_text())[model]
    )


def layout_digest(model):
    # Version 2 only adds the parameters that these leave out.
    blueprint = open_model(DATA / model, Settings(limit_mm_per_prompt={"video": 0, "audio": 0}))
    digest = hashlib.sha256()
    for name, array in zip(blueprint.names, open_weights(blueprint), strict=True):
        digest.update(f"{name} {array.shape}".encode() + array.astype(np.float16).tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_an_interrupted_conversion_leaves_nothing_that_loads(tmp_path, how):
    script = f"""
import os
from jaxmm.cli import main
from jaxmm.loading import converted
write = converted._write_part
converted._write_part = lambda *part: (write(*part), os.kill(os.getpid(), {int(how)}))
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "convert", SOURCE, tmp_path / "out"])
    assert done.returncode == (-how if how == signal.SIGKILL else 130)
    left = list(tmp_path.iterdir())
    assert len(left) == (1 if how == signal.SIGKILL else 0)
    assert not (tmp_path / "out").exists()
    for path in left:
        with pytest.raises(ModelError, match=r"no config\.json"):
            LLM(path)


def test_an_existing_folder_is_left_alone(folder):
    done = jaxmm_in_process("convert", SOURCE, folder)
    assert done.returncode == 2 and "exists already" in done.stderr


def cut_largest(folder):
    largest = max(
        (file for file in folder.glob("weights/**/*") if file.is_file()),
        key=lambda f: f.stat().st_size,
    )
    largest.write_bytes(largest.read_bytes()[:1000])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_largest, "000 is damaged"),
        (lambda f: (f / "weights").rename(f / "gone"), "000 is damaged"),
        (lambda f: (f / "jaxmm.json").write_text('{"format_version": 3}'), "format version 3"),
        (lambda f: (f / "jaxmm.json").write_text('{"format_version": 1}'), "is damaged"),
        (
            lambda f: tiny_copy(f, lambda c: c["text_config"].update(num_experts=5), f / "weights"),
            "do not match",
        ),
    ],
)
def test_damage_is_named(folder, tmp_path, damage, message):
    damage(tiny_copy(tmp_path, source=folder))
    with pytest.raises(ModelError, match=message):
        weights_of(tmp_path)
