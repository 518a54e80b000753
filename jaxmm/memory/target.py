"""The device that a plan is for, and how much of its memory there is to divide."""

import os
from dataclasses import dataclass

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmm import compat
from jaxmm.config import Settings
from jaxmm.errors import SettingsError
from jaxmm.memory.cards import compile_only_mesh, find_card, has_cuda_plugin
from jaxmm.memory.driver import Driver
from jaxmm.pallas.kernel import Chip
from jaxmm.units import MIB, format_bytes

# Estimates of what a GPU needs outside XLA's pool.
_CONTEXT_BYTES = 512 * MIB
_CODE_BYTES = 768 * MIB  # loaded kernels, cuBLAS's handles and CUDA graphs
# Inside the pool, the allocator rounds sizes up, and does not split off a remainder under 128 MiB.
_ALLOCATOR_BYTES = 128 * MIB
_GRAIN = 256 * MIB  # a restart then gets the same shapes, though free memory wavers
_POOL_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@dataclass(frozen=True)
class Target:
    name: str
    mesh: Mesh
    chip: Chip | None  # None for the CPU
    budget_bytes: int | None  # None on the CPU by default, where it follows from the model
    ceiling_bytes: int  # the most that --memory could ask for
    reserve_bytes: int = 0
    outside_at_start: int | None = None  # set for an attached GPU: bytes in use outside the pool
    notes: tuple[str, ...] = ()

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def used_outside_pool(self) -> int | None:
        """How much more of an attached GPU is in use outside XLA's pool than at the start."""
        return None if self.outside_at_start is None else _outside_pool() - self.outside_at_start


def find_target(settings: Settings, gpu: str | None = None) -> Target:
    """The named card, or else the attached GPU, or else the CPU."""
    if gpu is not None:
        return _absent_card(settings, gpu)
    platforms = jax.config.jax_platforms or "cuda"
    if compat.has_nvidia_driver() and platforms.startswith(("cuda", "gpu")):
        if not has_cuda_plugin():
            return _cpu(
                settings, "A GPU is attached, but using it needs jaxmm's cuda12 or cuda13 extra."
            )
        return _attached_card(settings)
    return _cpu(settings)


def round_down(budget: int) -> int:
    return budget // _GRAIN * _GRAIN or budget


def round_up(budget: int) -> int:
    return -(-budget // _GRAIN) * _GRAIN


def _budget(settings: Settings, total: int, available: int) -> int:
    asked = [available]
    if settings.memory:
        if settings.memory > available:
            raise SettingsError(
                f"--memory {format_bytes(settings.memory)} is more than the "
                f"{format_bytes(available)} that the device can give."
            )
        asked.append(settings.memory)
    if settings.gpu_memory_utilization:
        asked.append(int(total * settings.gpu_memory_utilization))
    return round_down(min(asked))


def _cpu(settings: Settings, *notes: str) -> Target:
    compat.start_jax()
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    asked = settings.memory or settings.gpu_memory_utilization
    budget = _budget(settings, total, total) if asked else None
    return Target("cpu", Mesh(jax.devices("cpu")[:1], ("tp",)), None, budget, total, notes=notes)


def _absent_card(settings: Settings, name: str) -> Target:
    card = find_card(name)
    budget = _budget(settings, card.memory_bytes, card.memory_bytes)
    if compat.has_nvidia_driver() and not compat.jax_has_started():
        # A forecast must not take three quarters of a card that happens to be attached.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    reserve = _CONTEXT_BYTES + _CODE_BYTES + _ALLOCATOR_BYTES
    note = "This is a forecast: the programs were compiled for the card, but have not run on it."
    mesh = compile_only_mesh(card)
    return Target(name.lower(), mesh, card.chip, budget, card.memory_bytes, reserve, notes=(note,))


def _attached_card(settings: Settings) -> Target:
    driver = Driver()
    free, total = driver.memory()
    notes: tuple[str, ...] = ()
    if not compat.jax_has_started() and not any(name in os.environ for name in _POOL_VARIABLES):
        available = free
        pool = max(_budget(settings, total, free) - _CODE_BYTES, _GRAIN)
        os.environ[_POOL_VARIABLES[0]] = repr((pool + MIB) / total)
        try:
            device = jax.devices()[0]
        finally:  # a child process must make its own plan
            del os.environ[_POOL_VARIABLES[0]]
    else:
        device = jax.devices()[0]
        stats = device.memory_stats() or {}
        # The pool is fixed by now. What it has not yet taken from the driver must still be there.
        left = stats.get("bytes_limit", total) - stats.get("bytes_in_use", 0)
        taken = stats.get("pool_bytes", 0) - stats.get("bytes_in_use", 0)
        available = min(left + _CODE_BYTES, taken + max(driver.memory()[0], _CODE_BYTES))
        notes = ("JAX's memory pool was sized before jaxmm could, so the plan stays within it.",)
    if device.platform != "gpu":
        return _cpu(settings, "A GPU is attached, but JAX could not start on it.")
    return Target(
        driver.name(),
        Mesh([device], ("tp",)),
        driver.chip(),
        _budget(settings, total, available),
        available,
        _CODE_BYTES + _ALLOCATOR_BYTES,
        _outside_pool(),
        notes,
    )


def _outside_pool() -> int:
    free, total = Driver().memory()
    return total - free - (jax.devices()[0].memory_stats() or {}).get("pool_bytes", 0)
