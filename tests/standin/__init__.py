"""A stand-in for NVIDIA's driver, on which JAX's real CUDA client and the whole engine run.

Kernels do nothing and reads give zeros. docs/internals/gpu.md says what it can and cannot show.
"""

import mmap
import os
from pathlib import Path

from tests.standin.build import HERE, library_folder
from tests.standin.state import FILE_BYTES, Counts, Settings, State


class Standin:
    """Some cards, which every process that is given their `environment` shares.

    `folder` holds their state, and all that those processes cache unless `cache` names another.
    """

    def __init__(self, folder, cache=None, **settings):
        self._file = Path(folder) / "standin-state"
        self._cache = Path(cache or Path(folder) / "standin-cache")
        self._file.write_bytes(bytes(FILE_BYTES))
        self._state = map_state(self._file)
        self.change(**Settings(**settings)._asdict())

    def change(self, **settings):
        """Takes effect at once, in running processes too."""
        Settings(**settings)  # which refuses an unknown name
        for name, value in settings.items():
            setattr(self._state, name, value)

    def counts(self):
        return read_counts(self._state)

    def environment(self):
        variables = {"JAXMM_TRIALS": "off", **os.environ}  # no kernel could pass a trial
        for name in ("JAX_PLATFORMS", "JAX_COMPILATION_CACHE_DIR"):
            variables.pop(name, None)
        return variables | {
            "STANDIN_STATE": str(self._file.resolve()),
            "LD_LIBRARY_PATH": _put_first(library_folder(), "LD_LIBRARY_PATH"),
            "PYTHONPATH": _put_first(HERE / "site", "PYTHONPATH"),
            "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
            "JAXMM_CACHE_DIR": str(self._cache.resolve()),
            "TRITON_CACHE_DIR": str(self._cache.resolve() / "triton"),
        }


def map_state(file=None):
    """The live state in `file` or, by default, that of the cards on which this process runs."""
    with Path(file or os.environ["STANDIN_STATE"]).open("r+b") as opened:
        return State.from_buffer(mmap.mmap(opened.fileno(), FILE_BYTES))


def read_counts(state):
    return Counts(*(getattr(state, name) for name in Counts._fields))


def _put_first(folder, variable):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
