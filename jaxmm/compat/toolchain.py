"""Makes XLA, Triton and Mosaic assemble with the ptxas of NVIDIA's wheel.

Left alone, XLA prefers CUDA_ROOT, and Triton and Mosaic take the first ptxas on PATH. They have no
option for it, and may assemble as late as a kernel's first launch, so PATH changes for good.

CUDA_HOME stays as it is, for the host program. Mosaic reads libdevice from there, but our kernels
call none of its functions.
"""

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from jaxmm.common.cache import DiskCache, exposure, make_folder
from jaxmm.common.compilers import find_ptxas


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
    link = Path(os.path.realpath(DiskCache("tools").folder), name, tool.name)
    with contextlib.suppress(OSError):  # it is there already, or the cache is read-only
        make_folder(link.parent.parent)
        link.parent.mkdir(0o755, exist_ok=True)
        link.symlink_to(tool)
    usable = os.path.realpath(link) == os.path.realpath(tool) and os.pathsep not in str(link)
    return link.parent if usable and _is_private(link.parent) else tool.parent


def _is_private(folder: Path) -> bool:
    """Whether no other user can ever put a program in it, even by replacing a folder above."""
    above = [each.stat() for each in folder.parents]
    # In a sticky folder of root's, such as /tmp, nobody can replace what another user owns.
    replaceable = [each for each in above if each.st_uid or not each.st_mode & stat.S_ISVTX]
    return not any(map(exposure, [folder.stat(), *replaceable]))
