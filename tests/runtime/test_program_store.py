"""What a second start finds on disk."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jaxmm import LLM, SamplingParams, plan
from jaxmm.common import cache, compilers
from jaxmm.engine.setup import open_model
from jaxmm.options.settings import Settings
from jaxmm.runtime import sites
from jaxmm.runtime.compiler import compilations
from jaxmm.runtime.program_store import TRACED_SOURCES
from tests.support import DATA, ROOT, SMALL, TINY, jaxmm, tiny_copy, user

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cache")]

FEW = {**SMALL, "max_num_seqs": 1, "max_image_tokens": 16}
GREEDY = SamplingParams(max_tokens=4, temperature=0, logprobs=0)


def start(model=TINY, **settings):
    before = compilations.value
    with LLM(model, **{**FEW, **settings}) as llm:
        return llm.chat(user("Hello"), GREEDY), llm.plan, compilations.value - before


def test_a_new_process_compiles_nothing_and_damaged_entries_are_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path))
    reply, first_plan, compiled = start()
    assert compiled == len(first_plan.programs)

    script = f"""
import jax, jaxmm
jax.config.update("jax_log_compiles", True)
with jaxmm.LLM({str(TINY)!r}, **{FEW}) as llm:
    print(llm.chat({user("Hello")}, jaxmm.{GREEDY}), llm.plan, sep="\\n")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == f"{reply}\n{first_plan}\n", done.stderr
    assert "ompil" not in done.stderr

    largest, second, third, *_ = sorted(
        tmp_path.glob("programs/*"), key=lambda f: -f.stat().st_size
    )
    third.write_bytes(second.read_bytes())  # whole, but another program's
    second.write_bytes(second.read_bytes()[:-9] + bytes(9))
    largest.write_bytes(b"")
    assert start() == (reply, first_plan, 3)
    assert start()[2] == 0


def test_whatever_shapes_a_program_is_in_its_key(tmp_path, monkeypatch):
    reply = start()[0]
    same = tiny_copy(tmp_path / "same")
    assert start(same, enable_prefix_caching=False)[::2] == (reply, 0)
    # No shape changes here, only a constant inside the programs.
    other = tiny_copy(tmp_path / "other", lambda c: c["text_config"].update(rms_norm_eps=0.5))
    assert start(other)[0].logprobs != reply.logprobs

    before = compilations.value
    monkeypatch.setenv("TRITON_ANYTHING", "1")
    assert not plan(TINY, **FEW, memory="1MiB").fits
    assert compilations.value > before


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path / "file"))
    assert len(start()[0].token_ids) == 4
    assert [record.message[:15] for record in caplog.records] == ["Cannot write to"]


def test_a_cache_that_everyone_can_write_is_compiled_again(tmp_path, monkeypatch, caplog):
    reply, first_plan, _ = start()
    exposed = shutil.copytree(cache.DiskCache("programs").folder, tmp_path / "programs")
    monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path))
    assert start()[2] == 0
    exposed.chmod(0o777)
    again, _, compiled = start()
    assert again == reply and compiled >= len(first_plan.programs)
    [warning] = caplog.messages
    assert "can be written by everyone" in warning


@pytest.mark.parametrize(("used", "kept"), [("a", "ac"), ("b", "bc")])
def test_the_entries_used_longest_ago_go_first(tmp_path, monkeypatch, used, kept):
    monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_FOLDER_BYTES", 2500)
    store = cache.DiskCache("test")
    for age, key in enumerate("cba"):
        store.write(key, bytes(1000))
        os.utime(store._path(key), (0, 1000 - age))
    store.read(used)
    store.trim()
    assert "".join(key for key in "abc" if store.read(key)) == kept


def test_only_a_change_to_traced_code_makes_a_start_cold(tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "jaxmm", tmp_path / "jaxmm")
    monkeypatch.setattr(compilers, "__file__", str(package / "common/compilers.py"))

    def changes_the_key(file):
        before = compilers.software.__wrapped__(*TRACED_SOURCES)
        (package / file).write_text((package / file).read_text() + "# changed")
        return compilers.software.__wrapped__(*TRACED_SOURCES) != before

    assert not any(map(changes_the_key, ["cli/serve.py", "media/video.py", "engine/step.py"]))
    assert all(map(changes_the_key, ["ops/rowwise.py", "pallas/mosaic/lists/parts.py"]))


@pytest.mark.parametrize(
    "family", [pytest.param("qwen3.5-moe", marks=pytest.mark.matrix), "qwen3-omni-audio"]
)
def test_all_the_code_that_tracing_runs_is_in_the_key(family):
    settings = Settings(speculative_config={"method": "ngram", "num_speculative_tokens": 1})
    blueprint = open_model(DATA / f"tiny-{family}", settings)
    ran = set()
    sys.setprofile(lambda frame, *_: ran.add(frame.f_code))
    try:
        sites._trace(blueprint)
    finally:
        sys.setprofile(None)
    package = ROOT.resolve() / "jaxmm"
    files = {Path(code.co_filename) for code in ran if str(package) in code.co_filename}
    in_key = {file for pattern in TRACED_SOURCES for file in package.glob(pattern)}
    assert package / "models/families.py" in files
    # The processors are asked only for the sizes of crops, which become shapes.
    assert {file.parent.name for file in files - in_key} <= {"media"}


@pytest.mark.slow
def test_jaxs_own_cache_spoils_no_later_start(tmp_path, monkeypatch):
    """The second start takes its programs from JAX's cache, and the third finds what it stored."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "jax"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    answers = []
    for name in ("first", "second", "second"):
        monkeypatch.setenv("JAXMM_CACHE_DIR", str(tmp_path / name))
        flags = ["--language-model-only", "--max-tokens=4", "--temperature=0"]
        done = jaxmm("generate", TINY, "Hello", *flags)
        assert done.returncode == 0, done.stderr
        answers.append(done.stdout)
    assert answers == [answers[0]] * 3
