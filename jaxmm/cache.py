"""Files that save work at the next start. Losing or damaging one only costs that work."""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar, NamedTuple
from uuid import uuid4

from jaxmm.units import GIB

logger = logging.getLogger("jaxmm")

_HEADER = b"jaxmm cache 1\n"  # then the SHA-256 of the key and the content, then the content
_FOLDER_BYTES = 4 * GIB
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
    files = sorted(file for pattern in sources for file in Path(__file__).parent.glob(pattern))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    ptxas = find_ptxas()
    tools = ptxas and ptxas.version, os.environ.get("TRITON_LIBDEVICE_PATH")
    return f"{versions()} {tools} {digest.hexdigest()}"


class DiskCache:
    _unwritable: ClassVar[set[Path]] = set()  # the roots that have been warned of

    def __init__(self, kind: str) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxmm"
        self.folder = Path(os.environ.get("JAXMM_CACHE_DIR") or default) / kind

    def read(self, key: str) -> bytes | None:
        """None if there is no entry, or a damaged one."""
        path = self._path(key)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):  # a read-only cache is still of use
            path.touch()
        content = entry[len(_seal(key, b"")) :]
        return content if entry.startswith(_seal(key, content)) else None

    def write(self, key: str, content: bytes) -> None:
        draft = self.folder / f"draft-{uuid4().hex}"
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # entries hold code
            with draft.open("wb") as file:
                file.writelines([_seal(key, content), content])
            draft.replace(self._path(key))
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            if self.folder.parent not in self._unwritable:
                self._unwritable.add(self.folder.parent)
                logger.warning(
                    f"Cannot write to {self.folder.parent} ({error.strerror}), so the next start "
                    "will repeat this one's work. JAXMM_CACHE_DIR names another folder."
                )

    def trim(self) -> None:
        """Deletes the entries that were used longest ago, down to the size limit."""
        with contextlib.suppress(OSError):  # another process may be trimming too
            entries = [(path.stat(), path) for path in self.folder.iterdir()]
            total = 0
            for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                total += stat.st_size
                if total > _FOLDER_BYTES:
                    path.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode()).hexdigest()[:32]


def _seal(key: str, content: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(content)
    return _HEADER + digest.digest()
