"""Compiles programs ahead of time, and reads their memory from XLA."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled, Lowered

from jaxmm.common.progress import progress
from jaxmm.common.units import format_count
from jaxmm.errors import PlanError
from jaxmm.models.families import Blueprint
from jaxmm.ops.selection import Selection
from jaxmm.runtime.compiler_options import compiler_options
from jaxmm.runtime.devices import Devices
from jaxmm.runtime.program import Program
from jaxmm.runtime.program_memory import ProgramMemory
from jaxmm.runtime.program_store import ProgramStore
from jaxmm.runtime.resident import byte_size
from jaxmm.runtime.sharding import over_mesh, partitions

_THREADS = min(8, os.cpu_count() or 1)
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class Executable(NamedTuple):
    program: Program
    compiled: Compiled
    memory: ProgramMemory


class _Known(NamedTuple):
    memory: ProgramMemory
    compiled: Compiled | None  # None if only its figures have been kept


class Compiler:
    """Compiles each program once for each set of shapes, however often it is asked."""

    def __init__(self, blueprint: Blueprint, selection: Selection, devices: Devices) -> None:
        self._selection = selection
        self._devices = devices
        self._store = ProgramStore(blueprint, selection, devices)
        self._partitions = partitions(blueprint)
        self._known: dict[str, _Known] = {}

    def measure(
        self, programs: Sequence[Program], resident: Mapping[str, Any], title: str
    ) -> list[ProgramMemory]:
        return [known.memory for known in self._obtain(programs, resident, title, code=False)]

    def compile(self, programs: Sequence[Program], resident: Mapping[str, Any]) -> list[Executable]:
        found = self._obtain(programs, resident, "Compiling", code=True)
        return [
            Executable(program, known.compiled, known.memory)
            for program, known in zip(programs, found, strict=True)
            if known.compiled
        ]

    def release(self) -> None:
        """Lets go of every executable, and so of its code and graphs on the device."""
        self._known.clear()
        gc.collect()

    def lower(self, program: Program, resident: Mapping[str, Any]) -> Lowered:
        mesh = self._devices.mesh
        function, arguments, results = over_mesh(
            program.in_pieces(), resident, self._partitions, mesh
        )
        donated = range(len(program.reads), len(program.reads) + len(program.updates))
        jitted = jax.jit(function, donate_argnums=donated, out_shardings=results)
        with jax.set_mesh(mesh), _collecting_seldom():  # kernels read the GPU's generation from it
            return jitted.lower(*arguments)

    def hlo_text(self, program: Program, resident: Mapping[str, Any]) -> str:
        """The program as XLA has optimised it."""
        key = self._store.key(program, resident)
        text = self._store.read_text(key)
        if text is None:
            with progress(f"Compiling {program.name}", 1) as advance:
                text = _text(self.lower(program, resident).compile(self.options(program)))
                advance(1)
            self._store.write_text(key, text)
            self._store.trim()
        return text

    def options(self, program: Program) -> dict[str, Any] | None:
        if not self._devices.chip:
            return None
        return compiler_options(
            graph_loops=program.stage in ("sample", "score") and self._selection.graph_loops,
            graph_collectives=self._devices.mesh.size > 1 and self._selection.graph_collectives,
        )

    def _obtain(
        self, programs: Sequence[Program], resident: Mapping[str, Any], title: str, *, code: bool
    ) -> list[_Known]:
        """From memory, from disk, or else by compiling. `code` asks for the executables too."""
        keys = [self._store.key(program, resident) for program in programs]
        missing = {}
        for key, program in zip(keys, programs, strict=True):
            known = self._known.get(key)
            if known and (known.compiled or not code):
                continue
            if stored := self._store.read(key, code=code):
                self._known[key] = _Known(*stored)
            else:
                missing[key] = program
        if missing:
            self._compile_all(missing, resident, title, code=code)
            self._store.trim()
        return [self._known[key] for key in keys]

    def _compile_all(
        self, by_key: dict[str, Program], resident: Mapping[str, Any], title: str, *, code: bool
    ) -> None:
        """Lowering holds the GIL and compiling does not, so the two overlap."""
        pool = ThreadPoolExecutor(_THREADS)
        try:
            with progress(
                f"{title} {format_count(len(by_key), 'program')}", 2 * len(by_key)
            ) as advance:
                futures = []
                # The decoder's take longest, so nothing should be left to wait for them alone.
                for key, program in sorted(by_key.items(), key=lambda item: _turn(item[1])):
                    lowered = self.lower(program, resident)
                    futures.append(
                        pool.submit(self._compile_one, key, program, lowered, resident, code)
                    )
                    advance(1)
                for future in futures:
                    future.result()
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)

    def _compile_one(
        self, key: str, program: Program, lowered: Lowered, resident: Mapping[str, Any], code: bool
    ) -> None:
        compiled = lowered.compile(self.options(program))
        memory = _memory(program, compiled, resident)
        keep = code or self._devices.attached  # some probes have their final shapes already
        self._known[key] = _Known(memory, compiled if keep else None)
        self._store.write(key, *self._known[key])
        if not self._devices.attached:  # for the forecast of speed
            self._store.write_text(key, _text(compiled))


def _turn(program: Program) -> int:
    kinds = ("mixed", "decode", "vision", "video", "audio")
    return next((i for i, kind in enumerate(kinds) if program.name.startswith(kind)), len(kinds))


def _text(compiled: Compiled) -> str:
    """The optimised HLO, less the kernels' machine code, which is nearly all of its length."""
    lines = (compiled.as_text() or "").splitlines()
    return "\n".join(
        line if "gemm_backend_config" in line else line.partition(", backend_config=")[0]
        for line in lines
    )


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Tracing makes millions of objects, and Python's collector would walk them many times."""
    usual = gc.get_threshold()
    gc.set_threshold(max(usual[0], _OBJECTS_BETWEEN_COLLECTIONS), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _memory(program: Program, compiled: Compiled, resident: Mapping[str, Any]) -> ProgramMemory:
    analysis: Any = compiled.memory_analysis()
    if analysis is None or not analysis.output_size_in_bytes:
        raise PlanError(f"XLA gave no memory analysis for {program.name}, so no plan can be made.")
    donated = byte_size([resident[name] for name in program.updates])
    if analysis.alias_size_in_bytes < donated:
        raise PlanError(
            f"{program.name} would copy {' or '.join(program.updates)} instead of updating in "
            f"place: XLA aliased {analysis.alias_size_in_bytes} of {donated} bytes."
        )
    outputs = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    io_bytes = 0 if program.stage == "allocate" else byte_size(program.inputs) + outputs
    return ProgramMemory(program.name, analysis.temp_size_in_bytes, io_bytes)


class _CompilationCount:
    """Every XLA compilation in this process, from JAX's own events."""

    def __init__(self) -> None:
        self.value = 0
        jax.monitoring.register_event_duration_secs_listener(self._listen)

    def _listen(self, event: str, duration_secs: float, **_: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            self.value += 1


compilations = _CompilationCount()
