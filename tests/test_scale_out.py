"""Local workers under Ray, and the GPUs of a server's replicas."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from jaxmm import SettingsError
from jaxmm.cli.serve import _devices_of_replicas
from jaxmm.memory import target
from jaxmm.options.settings import Settings
from tests.batch.test_batch import FLAGS, assert_whole, line
from tests.batch.test_documents import fill
from tests.batch.test_markdown import FLAGS as PAGE_FLAGS
from tests.batch.test_markdown import PICTURE, files_in
from tests.documents import pdf_of
from tests.support import TINY, jaxmm, jaxmm_in_process, wait_until


@pytest.fixture
def local_ray(tmp_path_factory, monkeypatch):
    """Keeps Ray to loopback. With no cluster's file it would ask the clouds' metadata services."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


@pytest.mark.matrix
@pytest.mark.usefixtures("local_ray")
def test_a_batch_on_ray_outlives_a_worker(tmp_path, tiny_llm):
    source, out = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(line(number, 100) for number in range(160)))
    command = [sys.executable, "-m", "jaxmm", "batch", TINY, source, out, *FLAGS]
    with subprocess.Popen([*command, "--ray=local", "--ray-workers=2"]) as driver:

        def workers():
            children = psutil.Process(driver.pid).children(recursive=True)
            return [child for child in children if "MapWorker" in "".join(child.cmdline()[:1])]

        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") >= 30, 300)
        lost, _ = workers()
        lost.kill()
        assert out.read_bytes().count(b"\n") < 160 and driver.wait(300) == 0
    assert_whole(out, tiny_llm, 160, 100)


def test_each_replica_gets_its_own_gpus_from_those_that_are_visible(monkeypatch):
    monkeypatch.setattr(target, "attached_gpu", lambda: SimpleNamespace(count=lambda: 5))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,GPU-5a,2,3,0")
    pairs = Settings(tensor_parallel_size=2)
    assert _devices_of_replicas(2, pairs) == ["7,GPU-5a", "2,3"]
    with pytest.raises(SettingsError, match="needs 6 GPUs, and 5 are visible"):
        _devices_of_replicas(3, pairs)


@pytest.mark.matrix
@pytest.mark.usefixtures("local_ray")
def test_documents_on_ray(tmp_path):
    folder = fill(tmp_path / "in", {"a.pdf": pdf_of("123"), "bad.pdf": b"x"})
    flags = "--prompt=?", "--max-tokens=4", "--strict", "--retry-failed", *FLAGS
    for name, more in (("here", ()), ("ray", ("--ray=local", "--ray-workers=1"))):
        table = "--csv", tmp_path / f"{name}.csv"
        done = jaxmm("batch", TINY, folder, tmp_path / name, *table, *flags, *more)
        assert done.returncode == 1 and "3 answered, 1 failed" in done.stderr, done.stderr
    assert (tmp_path / "ray.csv").read_bytes() == (tmp_path / "here.csv").read_bytes()


@pytest.mark.slow
@pytest.mark.usefixtures("local_ray")
def test_markdown_on_ray_is_that_of_one_process(tmp_path):
    folder = fill(tmp_path / "in", {"a.pdf": pdf_of("12"), "b.png": PICTURE, "bad.pdf": b"x"})

    def convert(run, name, *flags):
        paths = folder, tmp_path / f"{name}.jsonl", "--markdown", tmp_path / name
        done = run("batch", TINY, *paths, "--prompt=?", "--max-tokens=4", *PAGE_FLAGS, *flags)
        assert "4 results" in done.stderr and "1 failed" in done.stderr, done.stderr
        files = {name: path.read_text() for name, path in files_in(tmp_path / name).items()}
        return done.returncode, files

    here = convert(jaxmm_in_process, "here")
    assert {"a.md", "b.md"} <= here[1].keys()
    assert convert(jaxmm, "ray", "--ray=local", "--ray-workers=1") == here
