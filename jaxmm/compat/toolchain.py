"""Makes XLA, Triton and Mosaic assemble with the ptxas of NVIDIA's wheel.

Left alone, XLA prefers CUDA_ROOT, and Triton and Mosaic take the first ptxas on PATH. They have no
option for it, and may assemble as late as a kernel's first launch, so PATH changes for good.

CUDA_HOME stays as it is, for the host program. Mosaic reads libdevice from there, but our kernels
call none of its functions.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from jaxmm.cache import DiskCache, find_ptxas


def use_the_wheels_tools() -> None:
    """Call it before compiling for a GPU. With no wheel it does nothing."""
    from jax._src import lib

    ptxas = find_ptxas()
    if ptxas is None or not ptxas.from_wheel:
        return
    lib.cuda_path = str(ptxas.path.parent.parent)  # for XLA's ptxas, nvlink and libdevice
    first = str(_folder_with_only(ptxas.path))
    folders = os.get_exec_path()
    if folders[0] != first:
        os.environ["PATH"] = os.pathsep.join([first, *(each for each in folders if each != first)])


def _folder_with_only(tool: Path) -> Path:
    """CUDA 13's wheel has an nvcc beside its ptxas, which must not hide the host program's."""
    name = hashlib.sha256(bytes(tool)).hexdigest()[:16]
    link = DiskCache("tools").folder.absolute() / name / tool.name
    with contextlib.suppress(OSError):  # it is there already, or the cache is read-only
        link.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(tool)
    usable = os.path.realpath(link) == os.path.realpath(tool) and os.pathsep not in str(link)
    return link.parent if usable else tool.parent
