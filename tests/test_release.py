"""What the releases documented and stored keeps working, and a user's installation works.

Commit 150334e wrote tests/data/release-0.1.0, and d4adc7f wrote release-d4adc7f. Never write those
folders again.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from unittest.mock import patch

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from jaxmm import LLM, SamplingParams, __version__
from jaxmm.batch.lines import Lines
from tests.batch.test_batch import FLAGS, records, text_of
from tests.batch.test_resuming import retrain
from tests.public_surface import surface
from tests.support import (
    DATA,
    HOUSE,
    ROOT,
    SMALL,
    TINY,
    data_url,
    expected_cases,
    flags_of,
    jaxmm,
    jaxmm_in_process,
    serving,
    tiny_copy,
    user,
)

RELEASE = DATA / "release-0.1.0"
LAST_RELEASE = DATA / "release-d4adc7f"
# The release's batches were run with these. They are part of each result's id.
BATCH_DEFAULTS = {"max_tokens": 4, "temperature": 0.0}


@pytest.fixture(scope="module")
def todays_surface():
    return surface()


@pytest.mark.parametrize("commit", ["150334e", "d4adc7f"])
def test_all_that_a_release_documented_remains(todays_surface, commit):
    lost = []
    for section, entries in json.loads((DATA / f"documented/{commit}.json").read_text()).items():
        today = todays_surface[section]
        for entry, words in entries.items():
            if entry in today:
                lost += [f"{entry}: {word}" for word in words if word not in today[entry]]
            else:
                lost.append(entry)
    assert not lost


@pytest.mark.slow
def test_a_checkpoint_of_the_released_format_answers_as_transformers_does():
    case = expected_cases(DATA / "tiny-internvl-odd/expected.json")["two_images"]
    params = SamplingParams(max_tokens=len(case["token_ids"]), temperature=0, ignore_eos=True)
    with LLM(DATA / "converted-v1", **SMALL) as llm:
        assert llm.chat(case["messages"], params).token_ids == case["token_ids"]


def outcomes(results):
    """What each source was answered, without the times and the random ids."""
    found = {}
    for line in results.splitlines():
        record = json.loads(line)
        response = record["response"] or {}
        body = response.get("body", {})
        assert record["source"] not in found
        found[record["source"]] = {
            **{key: record[key] for key in ("id", "custom_id", "error", "format_version")},
            "response": (response.get("status_code"), body.get("choices")),
        }
    return found


@pytest.mark.parametrize(
    ("source", "results", "flags"),
    [
        ("requests.jsonl", "requests-results.jsonl", []),
        ("images", "images-results.jsonl", ["--prompt=What is it?"]),
    ],
)
def test_a_batch_that_the_release_left_half_finished_resumes(tmp_path, source, results, flags):
    """The file only grows, so a kill leaves its first lines and part of the next."""
    finished = (RELEASE / results).read_bytes()
    lines = finished.splitlines(keepends=True)
    half = len(lines) // 2
    whole_lines = b"".join(lines[:half])
    out = tmp_path / "out"
    out.write_bytes(whole_lines + lines[half][:50])

    done = jaxmm("batch", TINY, RELEASE / source, out, *flags_of(SMALL | BATCH_DEFAULTS), *flags)
    assert done.returncode == 0 and f"{half} from before" in done.stderr
    assert out.read_bytes().startswith(whole_lines)
    assert outcomes(out.read_bytes()) == outcomes(finished)


@pytest.mark.slow
def test_a_half_finished_batch_of_the_last_release_resumes_until_the_weights_change(tmp_path):
    model = tiny_copy(tmp_path / "model")
    out = tmp_path / "out.jsonl"
    stored = (LAST_RELEASE / "half-finished.jsonl").read_text().replace("MODEL_FOLDER", str(model))
    out.write_text(stored)
    command = "batch", model, LAST_RELEASE / "documents", out, "--prompt=Read.", "--max-tokens=4"
    command += (*FLAGS, "--max-image-tokens=16", "--xlsx", tmp_path / "t.xlsx")
    done = jaxmm_in_process(*command)
    assert "6 results, 4 from before: 6 answered" in done.stderr
    assert out.read_text().startswith(stored) and (tmp_path / "t.xlsx").exists()
    added = {record["source"]: text_of(record) for record in records(out)[4:]}
    assert added == {"a.pdf#page=3": "ih\x1e]", "c.tif#page=2": "&"}  # as that release went on

    retrain(model / "model.safetensors")
    done = jaxmm_in_process(*command)
    assert done.returncode == 2 and "from other weights" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_requests_id_is_as_released_whatever_marks_its_file(tmp_path, encoding):
    text = (RELEASE / "requests.jsonl").read_text("utf-8")
    (tmp_path / "in").write_text("\ufeff" + text, encoding, newline="\r\n")
    released = outcomes((RELEASE / "requests-results.jsonl").read_bytes())
    ids = {item.source: item.id for item in Lines(tmp_path / "in", BATCH_DEFAULTS).items()}
    assert ids == {source: record["id"] for source, record in released.items()}


def test_the_version_is_printed():
    done = jaxmm("--version")
    assert (done.returncode, done.stdout) == (0, f"jaxmm {__version__}\n")


@pytest.mark.parametrize("extra", ["cuda12", "cuda13", "plan"])
def test_what_we_use_privately_stops_at_the_tested_versions(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = list(
        map(Requirement, project["dependencies"] + project["optional-dependencies"][extra])
    )
    pinned = dict(re.findall(r"^(\S+)==(\S+)$", (ROOT / "constraints.txt").read_text(), re.M))

    def admits(name, version):
        return all(version in each.specifier for each in wanted if each.name == name)

    for name in ("jax", "flax", "triton", "jax-triton", "uvicorn"):
        major, minor, _ = Version(pinned[name]).release
        assert admits(name, pinned[name]) and not admits(name, f"{major}.{minor + 1}.0")
    assert not admits("jax", "0.12.2")  # beside which Flax fails to import
    assert admits("jax", "0.11.2") and admits("triton", "3.6.0") and admits("transformers", "5.17")


def pip(*arguments, python=sys.executable):
    command = [sys.executable, "-m", "pip", "--quiet", "--python", python, *arguments]
    subprocess.run(command, check=True)


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """The `bin` folder of an empty environment, which sees nothing of this one or the checkout."""
    for variable in ("PYTHONPATH", "PIP_CONSTRAINT", "JAX_PLATFORMS", "XLA_FLAGS"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.chdir(tmp_path)
    venv.create(tmp_path / "fresh", symlinks=True)
    yield tmp_path / "fresh/bin"
    shutil.rmtree(tmp_path / "fresh")  # over a gigabyte


def assert_it_answers_the_readmes_question(program):
    command = re.search(r"^scripts/run jaxmm (generate .*)", (ROOT / "README.md").read_text(), re.M)
    arguments = shlex.split(command[1].replace("docs/house.png", shlex.quote(str(HOUSE))))
    done = subprocess.run([program, *arguments, "--temperature=0"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "The house is red."), done.stderr
    assert "KV cache" in done.stderr  # in the plan, which it shows first


@pytest.mark.slow
@pytest.mark.usefixtures("smolvlm")
def test_the_wheel_answers_in_a_fresh_environment_with_no_constraints(tmp_path, fresh):
    source = tmp_path / "source"  # a copy, since a build leaves files behind
    for name in ("jaxmm", "serving"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    [wheel] = tmp_path.glob(f"jaxmm-{__version__}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = set(archive.namelist())
    folders = {file.partition("/")[0] for file in files}
    assert folders == {"jaxmm", "jaxmm_serving", f"jaxmm-{__version__}.dist-info"}
    pages = {str(page.relative_to(source)) for page in source.glob("jaxmm/**/*.html")}
    pages |= {
        str(page.relative_to(source / "serving")) for page in source.glob("serving/**/*.html")
    }
    assert len(pages) >= 2 and files >= pages | {"jaxmm/py.typed", "jaxmm_serving/py.typed"}

    pip("install", "--no-compile", wheel, python=fresh / "python")
    assert_it_answers_the_readmes_question(fresh / "jaxmm")
    subprocess.run([fresh / "python", "-c", "import jaxmm_serving.app"], check=True)


@pytest.mark.matrix
@pytest.mark.usefixtures("smolvlm")
def test_a_git_url_answers_and_serves_in_a_fresh_environment_with_no_constraints(tmp_path, fresh):
    """It installs the last commit."""
    pip("install", "--no-compile", f"git+{ROOT.as_uri()}", python=fresh / "python")
    assert_it_answers_the_readmes_question(fresh / "jaxmm")
    with (
        patch.object(sys, "executable", str(fresh / "python")),
        serving(tmp_path / "log", TINY, *flags_of(SMALL), program=[fresh / "jaxmm"]) as server,
    ):
        body = {"messages": user({"url": data_url(HOUSE.read_bytes())}), "max_tokens": 1}
        assert httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60).is_success
        assert "<title>jaxmm</title>" in httpx.get(server.url).text
