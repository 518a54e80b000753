"""Finds the compilers that are installed, and names their versions for the cache's keys."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

_COMPILERS = (
    "jaxmm",
    "jax",
    "jaxlib",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "nvidia-cuda-nvcc",
    "nvidia-cuda-nvcc-cu12",
    "nvidia-nvjitlink",  # it has its own copy of ptxas, which XLA and Mosaic prefer
    "nvidia-nvjitlink-cu12",
    "nvidia-nvvm",  # CUDA 13's libdevice
    "triton",
    "jax-triton",
)
# For each of JAX's CUDA plugins, in its order of preference, where NVIDIA's wheel puts the tools.
_WHEEL_ROOTS = {"jax_cuda13_plugin": "nvidia/cu13", "jax_cuda12_plugin": "nvidia/cuda_nvcc"}


class Ptxas(NamedTuple):
    path: Path
    version: tuple[int, ...]  # empty if it does not run
    from_wheel: bool


@cache
def find_ptxas() -> Ptxas | None:
    """The assembler of every GPU program: the wheel's, or with no wheel the one that JAX finds."""
    root = next((root for plugin, root in _WHEEL_ROOTS.items() if find_spec(plugin)), None)
    if root is None:
        return None
    wheels = [Path(folder, root, "bin") for folder in sys.path]
    toolkits = [*map(os.environ.get, ("CUDA_ROOT", "CUDA_HOME")), "/usr/local/cuda", "/opt/cuda"]
    others = [*map(Path, os.get_exec_path()), *(Path(each, "bin") for each in toolkits if each)]
    for folder in (*wheels, *others):
        if found := shutil.which("ptxas", path=folder):
            return Ptxas(Path(found).absolute(), _version_of(found), folder in wheels)
    return None


def _version_of(tool: str) -> tuple[int, ...]:
    try:
        text = subprocess.run([tool, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return ()
    found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def versions(packages: tuple[str, ...] = _COMPILERS) -> dict[str, str]:
    """The versions of those packages that are installed."""
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in packages}
    return {name: package.version for name, package in found.items() if package}


@cache
def software(*sources: str) -> str:
    """Names the compilers that run, and the state of jaxmm's files that match these patterns."""
    files = sorted(file for pattern in sources for file in Path(__file__).parents[1].glob(pattern))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    ptxas = find_ptxas()
    tools = ptxas and ptxas.version, os.environ.get("TRITON_LIBDEVICE_PATH")
    return f"{versions()} {tools} {digest.hexdigest()}"
