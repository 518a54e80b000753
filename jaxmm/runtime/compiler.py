"""Compiles programs ahead of time, and reads their memory from XLA."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.stages import Compiled, Lowered

from jaxmm.errors import PlanError
from jaxmm.memory.cards import compiler_options
from jaxmm.memory.plan import ProgramMemory
from jaxmm.memory.target import Target
from jaxmm.progress import progress
from jaxmm.runtime.programs import Program, byte_size

_THREADS = min(8, os.cpu_count() or 1)


class Executable(NamedTuple):
    program: Program
    compiled: Compiled
    memory: ProgramMemory


class Compiler:
    """Compiles each program once for each set of shapes, however often the solver asks."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._done: dict[tuple[Any, ...], Executable] = {}

    def compile(
        self, programs: Sequence[Program], resident: Mapping[str, Any], title: str
    ) -> list[Executable]:
        keys = [(p.name, *jax.tree.leaves(p.arguments(resident))) for p in programs]
        missing = {key: p for key, p in zip(keys, programs, strict=True) if key not in self._done}
        if missing:
            title = f"{title} {len(missing)} programs"
            pool = ThreadPoolExecutor(_THREADS)
            try:
                with progress(title, 2 * len(missing)) as advance:
                    # Lowering holds the GIL and compiling does not, so the two overlap.
                    jobs: dict[tuple[Any, ...], Future[Executable]] = {}
                    for key, program in missing.items():
                        lowered = self.lower(program, resident)
                        jobs[key] = pool.submit(self._finish, program, lowered, resident)
                        advance(1)
                    for key, job in jobs.items():
                        self._done[key] = job.result()
                        advance(1)
            finally:
                pool.shutdown(cancel_futures=True)
        return [self._done[key] for key in keys]

    def lower(self, program: Program, resident: Mapping[str, Any]) -> Lowered:
        sharding = self._target.replicated
        arguments = jax.tree.map(lambda x: x.update(sharding=sharding), program.arguments(resident))
        donated = range(len(program.reads), len(program.reads) + len(program.updates))
        jitted = jax.jit(program.function, donate_argnums=donated, out_shardings=sharding)
        with jax.set_mesh(self._target.mesh):  # kernels read the GPU's generation from it
            return jitted.lower(*arguments)

    def _finish(
        self, program: Program, lowered: Lowered, resident: Mapping[str, Any]
    ) -> Executable:
        options = compiler_options(graph_loops=program.stage == "sample")
        compiled = lowered.compile(options if self._target.chip else None)
        return Executable(program, compiled, _memory(program, compiled, resident))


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
    io_bytes = byte_size(program.inputs) + outputs
    return ProgramMemory(program.name, analysis.temp_size_in_bytes, io_bytes)


class _CompilationCount:
    """Every XLA compilation in this process, from JAX's own events."""

    def __init__(self) -> None:
        self.value = 0
        jax.monitoring.register_event_duration_secs_listener(self._listen)

    def _listen(self, event: str, duration_secs: float, **_: Any) -> None:
        self.value += event == "/jax/core/compile/backend_compile_duration"


compilations = _CompilationCount()
