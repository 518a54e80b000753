"""Keeps programs' memory figures and executables on disk, so that a warm start traces nothing.

A plan is arithmetic on these figures, so it needs no entry of its own, and a start with other
flags still reuses the programs whose shapes it shares.
"""

import os
import pickle
import platform
import sys
import zlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh
from jax.stages import Compiled

from jaxmm.common.cache import DiskCache
from jaxmm.common.compilers import software, versions
from jaxmm.model_files.folder import MODELOPT_CONFIG
from jaxmm.models.families import Blueprint
from jaxmm.ops.selection import Selection
from jaxmm.runtime.devices import Devices
from jaxmm.runtime.program import Program
from jaxmm.runtime.program_memory import ProgramMemory

# The code that is traced, and that which gives it constants. Media reach a program as shapes alone.
TRACED_SOURCES = (
    "compat/*.py",
    "models/**/*.py",
    "ops/*.py",
    "pallas/**/*.py",
    "runtime/**/*.py",
    "model_files/folder.py",
    "memory/cards.py",
    "scheduler/buckets.py",
    "scheduler/wire.py",
    "params.py",
    "options/speculation.py",
    "common/units.py",
)
_SOFTWARE = software(*TRACED_SOURCES)  # now, as the files may be upgraded under a running process
_VARIABLES = "XLA_FLAGS", "TRITON_", "MOSAIC_", "CUDA_ROOT"  # prefixes of those that compilers read
# Mosaic sets these for itself when it is imported, which may be before or after a key is made.
_MOSAICS_OWN = "MOSAIC_GPU_CUDA_ROOT", "MOSAIC_GPU_RUNTIME_LIB_PATH", "MOSAIC_GPU_NVSHMEM_"
_JAX_OPTIONS = (
    "jax_default_matmul_precision",
    "jax_disable_most_optimizations",
    "jax_enable_x64",
    "jax_high_dynamic_range_gumbel",
    "jax_memory_fitting_level",
    "jax_optimization_level",
    "jax_threefry_partitionable",
)


class ProgramStore:
    def __init__(self, blueprint: Blueprint, selection: Selection, devices: Devices) -> None:
        self._blueprint = blueprint
        self._selection = selection
        self._devices = devices
        self._cache = DiskCache("programs")
        # Interpreted kernels are callbacks into this process.
        interpreted = not selection.gpu and selection.setting in ("pallas", "triton")
        # On the CPU, a program that JAX's own cache has supplied is serialised without its code.
        is_left_to_jax = not selection.gpu and jax.config.jax_compilation_cache_dir
        self._keeps_code = devices.attached and not interpreted and not is_left_to_jax

    def key(self, program: Program, resident: Mapping[str, Any]) -> str:
        shapes = [(x.shape, x.dtype.name) for x in jax.tree.leaves(program.arguments(resident))]
        pools = resident if program.stage == "allocate" else None
        return f"{self._setting} {program.name} {shapes} {pools}"

    def read(self, key: str, *, code: bool) -> tuple[ProgramMemory, Compiled | None] | None:
        """A program's figures and, if `code` is wanted, its executable. None unless both exist."""
        if (content := self._cache.read(key)) is None:
            return None
        memory, serialized = pickle.loads(content)
        if not code:
            return memory, None
        if serialized is None:
            return None
        try:
            return memory, _load(serialized, self._devices.mesh)
        except Exception:  # it is stale in a way that the key missed, so compile it again
            return None

    def write(self, key: str, memory: ProgramMemory, compiled: Compiled | None) -> None:
        serialized = None
        if compiled is not None and self._keeps_code:
            serialized = serialize_executable.serialize(compiled)
        self._cache.write(key, pickle.dumps((memory, serialized)))

    def read_text(self, key: str) -> str | None:
        content = self._cache.read(f"HLO {key}")
        return None if content is None else zlib.decompress(content).decode()

    def write_text(self, key: str, hlo_text: str) -> None:
        self._cache.write(f"HLO {key}", zlib.compress(hlo_text.encode()))

    def trim(self) -> None:
        self._cache.trim()

    @cached_property
    def _setting(self) -> str:
        """All that shapes a program, but for its own name and arguments."""
        selection = self._selection
        devices = self._devices
        client = devices.mesh.devices.flat[0].client
        parts = (
            describe_model(self._blueprint),
            sorted(item for item in os.environ.items() if _steers_compilers(item[0])),
            [jax.config.values.get(name) for name in _JAX_OPTIONS],
            (selection.setting, sorted(selection.measured.items())),
            (selection.graph_loops, selection.graph_collectives),
            (devices.name, devices.chip or _processor(), devices.mesh.size),
            client.platform_version if devices.attached else None,
        )
        return repr(parts)


def describe_model(blueprint: Blueprint) -> str:
    """All that decides what tracing a model gives, for use in a key."""
    folder = blueprint.folder
    precision = blueprint.precision
    encoders = list(blueprint.encoders)
    pooling = blueprint.pooling
    parts = (
        (_SOFTWARE, versions(("flax", "transformers")), sys.version_info[:2]),
        (folder.read("config.json"), folder.image_settings),
        (folder.read(MODELOPT_CONFIG), precision.on_load, precision.fp8_kv),
        (blueprint.dtype, blueprint.devices, encoders, blueprint.speculation),
        blueprint.adapters and (blueprint.adapters.slots, blueprint.adapters.rank),
        pooling and (pooling.takes_mean, len(pooling.scored_tokens)),
    )
    return repr(parts)


def reloaded(compiled: Compiled, mesh: Mesh) -> Compiled:
    """The same code, with none of the state that running it has left."""
    return _load(serialize_executable.serialize(compiled), mesh)


def _load(serialized: tuple[bytes, Any, Any], mesh: Mesh) -> Compiled:
    devices = list(mesh.devices.flat)
    return serialize_executable.deserialize_and_load(*serialized, devices[0].client, devices)


def _steers_compilers(variable: str) -> bool:
    return variable.startswith(_VARIABLES) and not variable.startswith(_MOSAICS_OWN)


def _processor() -> str:
    """XLA compiles for this CPU's own instructions, and splits work by its count of cores."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return f"{platform.node()} {platform.machine()}"
    about = {line for line in lines if line.startswith(("model name", "flags", "Features"))}
    return f"{sorted(about)} {len(os.sched_getaffinity(0))}"
