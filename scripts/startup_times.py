"""Times `jaxmm profile` and `jaxmm serve` with an empty cache, and then again.

Usage: scripts/run python scripts/startup_times.py [MODEL TO PROFILE]
"""

import os
import subprocess
import sys
import tempfile
import time


def run(arguments, cache):
    """Seconds until it ends or serves, its peak RAM in GB, and how often XLA compiled."""
    environment = {**os.environ, "JAXMM_CACHE_DIR": cache, "JAX_LOG_COMPILES": "1"}
    command, started = [sys.executable, "-m", "jaxmm", *arguments], time.monotonic()
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    process, lines = subprocess.Popen(command, env=environment, text=True, **pipes), []
    for line in process.stderr:
        lines.append(line)
        if line.startswith("Serving at"):
            process.terminate()
            break
    seconds = time.monotonic() - started
    _, status, usage = os.wait4(process.pid, 0)
    if status and not lines[-1].startswith("Serving at"):
        sys.exit("".join(lines[-5:]))
    compilations = sum("Finished XLA compilation" in line for line in lines)
    return seconds, usage.ru_maxrss * 1024 / 1e9, compilations


if __name__ == "__main__":
    model = sys.argv[1] if sys.argv[1:] else "Qwen/Qwen3-VL-8B-Instruct"
    for arguments in (["profile", model, "--gpu", "h100"], ["serve", "--port", "0"]):
        with tempfile.TemporaryDirectory() as cache:
            for when in ("cold", "again"):
                figures = "{:.1f} s, {:.2f} GB, {} compilations".format(*run(arguments, cache))
                print(f"jaxmm {' '.join(arguments)}, {when}: {figures}")
