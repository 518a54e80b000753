"""What goes wrong around a command ends it with one clear line."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import ROOT, SMALL, TINY, flags_of, jaxmm

pytestmark = pytest.mark.slow

COMMIT = "a" * 40


class CuttingHub(BaseHTTPRequestHandler):
    """Serves the tiny model under any name, but hangs up after one file's headers."""

    def do_HEAD(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        files = {path.name: path.read_bytes() for path in TINY.iterdir()}
        if "/resolve/" in self.path:
            data = files[name]
        elif "/tree/" in self.path:
            listed = [
                {"type": "file", "path": n, "size": len(d), "oid": _tag(d)}
                for n, d in files.items()
            ]
            data = json.dumps(listed).encode()
        else:
            listed = [{"rfilename": name} for name in files]
            data = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": listed}).encode()
        self.send_response(200)
        for header in (
            ("Content-Length", len(data)),
            ("ETag", _tag(data)),
            ("X-Repo-Commit", COMMIT),
        ):
            self.send_header(*header)
        self.end_headers()
        return b"" if name == self.server.cut else data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def _tag(data):
    return hashlib.sha1(data).hexdigest()


def test_a_cut_off_download_is_named_and_the_next_try_completes_it(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), CuttingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        hub.cut = "model.safetensors"
        cut = jaxmm("convert", "a/b", tmp_path / "out")
        hub.cut = None
        again = jaxmm("convert", "a/b", tmp_path / "out")
        hub.shutdown()
    assert cut.returncode == 2
    assert f"hub at revision {'a' * 40} failed: peer closed" in cut.stderr.splitlines()[-1]
    assert again.returncode == 0, again.stderr


def test_a_full_disk_under_standard_output():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [sys.executable, "-m", "jaxmm", "generate", TINY, "a", *flags_of(SMALL)]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == "jaxmm: No space left on device."


@pytest.mark.parametrize("stage", ["importing", "Probing", "Warming up", "It fits"])
def test_ctrl_c_stops_it_at_any_stage(stage, tmp_path):
    own = {"Probing": {"JAXMM_CACHE_DIR": str(tmp_path)}, "importing": {"PYTHONVERBOSE": "1"}}
    command = [sys.executable, "-m", "jaxmm", "generate", TINY, "a", *flags_of(SMALL)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs inherit a SIGINT that is ignored.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | own.get(stage, {}), **pipes) as run:
        mark = "import 'jaxlib'" if stage == "importing" else stage
        assert any(mark in line for line in run.stderr)
        run.send_signal(signal.SIGINT)
        assert "Traceback (most" not in run.stderr.read()
    assert run.returncode == 130


INTERRUPTED_IN_A_COLLECTION = """
import gc, signal, time
from jaxmm import cli

def interrupt_once(phase, info):
    gc.callbacks.remove(interrupt_once)
    signal.raise_signal(signal.SIGINT)

@cli.app.command()
def work():
    gc.callbacks.append(interrupt_once)
    gc.collect()
    time.sleep(20)

signal.signal(signal.SIGINT, signal.default_int_handler)
cli.main()
"""


def test_ctrl_c_stops_it_while_garbage_is_collected():
    command = [sys.executable, "-c", INTERRUPTED_IN_A_COLLECTION, "work"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 130
    assert "Traceback" not in done.stderr
