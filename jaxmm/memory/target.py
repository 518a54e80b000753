"""The device that a plan is for, and how much of its memory there is to divide."""

import os
from dataclasses import dataclass, replace

import jax
from jax.sharding import Mesh

from jaxmm import compat
from jaxmm.common.units import MIB, cdiv, format_bytes
from jaxmm.compat import POOL_VARIABLES
from jaxmm.errors import SettingsError
from jaxmm.memory import pool
from jaxmm.memory.cards import (
    CARDS,
    Card,
    card_titled,
    compile_only_mesh,
    find_card,
    has_cuda_plugin,
    largest_of_generation,
)
from jaxmm.memory.driver import Driver
from jaxmm.memory.host import host_bytes
from jaxmm.ops.calls import AXIS
from jaxmm.ops.kernel import Chip
from jaxmm.options.settings import Settings
from jaxmm.runtime.devices import Devices

# Estimates of what a GPU needs outside XLA's pool.
_CONTEXT_BYTES = 512 * MIB
_CODE_BYTES = 768 * MIB  # loaded kernels, cuBLAS's handles and CUDA graphs
_NCCL_BYTES = 768 * MIB
# Inside the pool, the allocator rounds sizes up, and does not split off a remainder under 128 MiB.
ALLOCATOR_BYTES = 128 * MIB
_GRAIN = 256 * MIB  # a restart then gets the same shapes, though free memory wavers
_RETREAT = 3 * _GRAIN  # what a pool that proved too large gives up


@dataclass(frozen=True)
class Target:
    name: str
    mesh: Mesh
    chip: Chip | None  # None for the CPU
    budget_bytes: int | None  # None on the CPU by default, where it follows from the model
    ceiling_bytes: int  # the most that --memory could ask for
    device_bytes: int
    reserve_bytes: int = 0
    outside_at_start: int | None = None  # set for an attached GPU: bytes in use outside the pool
    attached: bool = True  # whether programs can run on it
    pool_is_ours: bool = True  # whether its size followed from the budget
    notes: tuple[str, ...] = ()
    card: Card | None = None  # unless it is the CPU, or a GPU that jaxmm does not know

    @property
    def devices(self) -> Devices:
        name = self.name if self.attached else "a forecast"
        return Devices(name, self.mesh, self.chip, self.attached)

    def with_count(self, count: int) -> "Target | None":
        """A forecast's target of so many such GPUs. None for the CPU, or if there are fewer."""
        if self.chip is None or (self.attached and count > Driver().count()):
            return None
        card = self.card or CARDS["h100"]._replace(chip=self.chip)  # its rates do not matter here
        reserve = self.reserve_bytes + _library_bytes(count) - _library_bytes(self.mesh.size)
        mesh = compile_only_mesh(largest_of_generation(card), count)
        return replace(self, mesh=mesh, reserve_bytes=reserve, attached=False)

    def allocator_stats(self) -> dict[str, int]:
        """The allocator's figures for the fullest device. The CPU keeps none."""
        each = [device.memory_stats() or {} for device in self.mesh.devices.flat]
        return max(each, key=lambda stats: stats.get("peak_bytes_in_use", 0))

    def smaller_pool(self) -> tuple[dict[str, str], dict[str, str]]:
        """The settings, or else the variables, with which a new process leaves more outside."""
        if self.pool_is_ours:
            share = ((self.budget_bytes or self.ceiling_bytes) - _RETREAT) / self.device_bytes
            return {"gpu_memory_utilization": f"{max(share, 0.001):.4f}"}, {}
        share = (self.allocator_stats().get("bytes_limit", 0) - _RETREAT) / self.device_bytes
        name = next((name for name in POOL_VARIABLES if name in os.environ), POOL_VARIABLES[0])
        return {}, {name: f"{max(share, 0.001):.4f}"}

    def used_outside_pool(self) -> int | None:
        """How much more of an attached GPU is in use outside XLA's pool than at the start."""
        if self.outside_at_start is None:
            return None
        return pool.bytes_outside_pool() - self.outside_at_start


def attached_gpu() -> Driver | None:
    """The GPU that JAX will run on. Asking starts neither JAX nor a CUDA context."""
    return Driver() if _has_wanted_gpu() and has_cuda_plugin() else None


def find_target(settings: Settings, gpu: str | None = None) -> Target:
    """The named card, or else the attached GPU, or else the CPU."""
    if gpu is not None:
        return _absent_card(settings, gpu)
    if driver := attached_gpu():
        return _attached_card(settings, driver)
    if _has_wanted_gpu():
        return _cpu(settings, "A GPU is attached, but using it needs the cuda12 or cuda13 extra.")
    return _cpu(settings)


def check_gpu_setup(settings: Settings) -> None:
    """Refuses an environment in which the plan or the kernels could not be trusted."""
    pool.check_allocator()
    if settings.kernels != "xla":
        pool.check_ptxas()


def round_down(budget: int) -> int:
    return budget // _GRAIN * _GRAIN or budget


def round_up(budget: int) -> int:
    return cdiv(budget, _GRAIN) * _GRAIN


def _has_wanted_gpu() -> bool:
    wanted = (jax.config.jax_platforms or "cuda").startswith(("cuda", "gpu"))
    return wanted and compat.has_nvidia_driver()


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


def _library_bytes(devices: int) -> int:
    return _CODE_BYTES + _NCCL_BYTES if devices > 1 else _CODE_BYTES


def _cpu(settings: Settings, *notes: str) -> Target:
    count = settings.tensor_parallel_size
    compat.start_jax(count)
    devices = jax.devices("cpu")
    if count > len(devices):
        raise SettingsError(
            f"--tensor-parallel-size {count} needs {count} CPU devices, but JAX has started with "
            f"{len(devices)}. Set JAX_NUM_CPU_DEVICES={count} before it starts."
        )
    total = host_bytes() // count
    asked = settings.memory or settings.gpu_memory_utilization
    budget = _budget(settings, total, total) if asked else None
    return Target("cpu", Mesh(devices[:count], (AXIS,)), None, budget, total, total, notes=notes)


def _absent_card(settings: Settings, name: str) -> Target:
    card = find_card(name)
    compiled_for = largest_of_generation(card)
    count = settings.tensor_parallel_size
    budget = _budget(settings, card.memory_bytes, card.memory_bytes)
    reserve = _CONTEXT_BYTES + _library_bytes(count) + ALLOCATOR_BYTES
    note = "This is a forecast: the programs were compiled for the card, but have not run on it."
    return Target(
        name=card.name,
        mesh=compile_only_mesh(compiled_for, count),
        chip=compiled_for.chip,
        budget_bytes=budget,
        ceiling_bytes=card.memory_bytes,
        device_bytes=card.memory_bytes,
        reserve_bytes=reserve,
        attached=False,
        notes=(note,),
        card=card,
    )


def _attached_card(settings: Settings, first: Driver) -> Target:
    """With several, each gets the plan of the one that has the least to give."""
    count = settings.tensor_parallel_size
    _check_gpu_count(count, first)
    memories = [Driver(index).memory() for index in range(count)]
    free = min(free for free, _ in memories)
    total = min(total for _, total in memories)
    outside = _library_bytes(count)
    pool_is_ours = not pool.pool_is_fixed()
    notes: tuple[str, ...] = ()
    if pool_is_ours:
        available = free
        devices = pool.take_pool(
            count, max(_budget(settings, total, free) - outside, _GRAIN), total
        )
    else:
        devices, available = pool.share_fixed_pool(count, outside)
        notes = ("JAX's memory pool was sized before jaxmm could, so the plan stays within it.",)
    return Target(
        name=first.name(),
        mesh=Mesh(devices, (AXIS,)),
        chip=first.chip(),
        budget_bytes=_budget(settings, total, available),
        ceiling_bytes=available,
        device_bytes=total,
        reserve_bytes=outside + ALLOCATOR_BYTES,
        outside_at_start=pool.bytes_outside_pool(),
        pool_is_ours=pool_is_ours,
        notes=notes,
        card=card_titled(first.name()),
    )


def _check_gpu_count(count: int, driver: Driver) -> None:
    needs = f"--tensor-parallel-size {count} needs {count} GPUs"
    if count > driver.count():
        raise SettingsError(f"{needs}, and {driver.count()} are visible.")
    listed = compat.jax_gpu_indices()
    if listed and count > len(listed):
        raise SettingsError(
            f"{needs}, but JAX has been given {len(listed)}. Use a new process, or list them all "
            "in JAX's option jax_cuda_visible_devices before it starts."
        )
