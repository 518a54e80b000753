"""The resident arrays, and the calls of compiled programs that read and replace them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmm.compat import direct_call
from jaxmm.runtime.addresses import leaving_holes, split_upload
from jaxmm.runtime.compiler import Executable
from jaxmm.runtime.program_store import reloaded


class DeviceState:
    def __init__(
        self,
        executables: Sequence[Executable],
        weights: list[jax.Array],
        mesh: Mesh,
        holes: int,
        vocab: int,
    ) -> None:
        self.vocab = vocab
        self.has_graphs = mesh.devices.flat[0].platform == "gpu"
        self.programs = {entry.program.name: entry.program for entry in executables}
        self.resident: dict[str, Any] = {"weights": weights}
        self.executables = {entry.program.name: entry for entry in executables}
        self._calls = {entry.program.name: self._bind(entry) for entry in executables}
        self._mesh = mesh
        self._holes = holes

    def call(self, name: str, *inputs: Any) -> Any:
        """Launches a program, and returns its result without waiting for it."""
        program = self.programs[name]
        resident = (
            self.resident[key] for key in program.reads + program.updates if key != "weights"
        )
        uploads = (split_upload(x) if isinstance(x, np.ndarray) else x for x in inputs)
        *updated, result = self._calls[name](*resident, *uploads)
        self.resident.update(zip(program.updates, updated, strict=True))
        return result

    def allocate_pools(self) -> None:
        with leaving_holes(self._holes, self._mesh) as fences:
            self.resident["fences"] = fences
            self.resident |= jax.block_until_ready(self.call("allocate"))

    def release_pools(self) -> None:
        for name in self.resident.keys() - {"weights"}:
            for array in jax.tree.leaves(self.resident.pop(name)):
                succeeded(array)  # its memory is free only once the device has finished with it
                array.delete()

    def reload_programs(self) -> None:
        for name, entry in self.executables.items():
            self.executables[name] = entry._replace(compiled=reloaded(entry.compiled, self._mesh))
            self._calls[name] = self._bind(self.executables[name])

    def close(self) -> None:
        self.release_pools()
        for array in self.resident.pop("weights", ()):
            array.delete()
        self.executables.clear()
        self._calls.clear()

    def _bind(self, executable: Executable) -> Callable[..., Any]:
        """A program that reads the weights takes them first, and they never change."""
        if "weights" in executable.program.reads:
            return direct_call(executable.compiled, self.resident["weights"])
        return direct_call(executable.compiled)


def succeeded(array: jax.Array) -> bool:
    """Waits for an array. False if it was consumed, or if what computes it has failed."""
    try:
        array.block_until_ready()
    except Exception:
        return False
    return True
