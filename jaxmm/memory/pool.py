"""Starts JAX on the attached GPUs, and takes the memory pool that the plan will divide."""

import os
from typing import Any

import jax
import numpy as np

from jaxmm import compat
from jaxmm.common.compilers import find_ptxas
from jaxmm.common.units import MIB, format_bytes
from jaxmm.compat import POOL_VARIABLES
from jaxmm.errors import PlanError, PoolTooLargeError, SettingsError, first_line
from jaxmm.memory.driver import Driver

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"
_ASYNC_DISPATCH = "PJRT_GPU_ENABLE_ASYNC_DISPATCH"
# Each of these takes some of a program's memory from outside the pool.
_REFUSED_XLA_FLAGS = "xla_gpu_command_buffer_update_mode", "xla_gpu_temp_buffer_use_separate_color"
_HARMLESS_VALUES = "false", "0", "always_update"
_USABLE_SHARE_OF_A_GROWING_POOL = 0.8
_PAGE_BYTES = 2 * MIB  # to which the driver rounds a pool
_OLDEST_PTXAS = 12, 9, 86  # of CUDA 12.9.1


def check_allocator() -> None:
    """Refuses the settings under which memory does not come from one pool of a known size."""
    refused = []
    if os.environ.get(_ALLOCATOR, "default").lower() not in ("default", "bfc"):
        refused.append(f"{_ALLOCATOR}={os.environ[_ALLOCATOR]}")
    if os.environ.get("TF_FORCE_UNIFIED_MEMORY", "0").lower() not in _HARMLESS_VALUES:
        refused.append("TF_FORCE_UNIFIED_MEMORY")
    for flag in os.environ.get("XLA_FLAGS", "").split():
        name, _, value = flag.lstrip("-").partition("=")
        if name in _REFUSED_XLA_FLAGS and value.lower() not in _HARMLESS_VALUES:
            refused.append(f"{flag} in XLA_FLAGS")
    if refused:
        raise SettingsError(
            f"The memory plan needs XLA's own pool. Remove {' and '.join(refused)} from the "
            "environment."
        )
    if all(os.environ.get(name) for name in POOL_VARIABLES):
        raise SettingsError(f"JAX takes only one of {' and '.join(POOL_VARIABLES)}.")


def check_ptxas() -> None:
    """Before 12.9 it cannot read our Triton kernels. JAX has seen 12.8 and 12.9.0 miscompile."""
    ptxas = find_ptxas()
    if ptxas and ptxas.version < _OLDEST_PTXAS:
        version, oldest = (".".join(map(str, each)) for each in (ptxas.version, _OLDEST_PTXAS))
        raise SettingsError(
            f"{ptxas.path} of version {version or 'unknown'} cannot be trusted with jaxmm's "
            f"kernels. Install the cuda12 or cuda13 extra, which brings {oldest} or later, or pass "
            "--kernels xla."
        )


def pool_is_fixed() -> bool:
    """Whether the host program or the environment has decided the pool's size."""
    return compat.jax_has_started() or any(os.environ.get(name) for name in POOL_VARIABLES)


def take_pool(count: int, pool_bytes: int, device_bytes: int) -> list[Any]:
    """Starts JAX on `count` GPUs, each with a pool of at least this size."""
    share = (pool_bytes + _PAGE_BYTES) / device_bytes
    devices = _start(count, {POOL_VARIABLES[0]: repr(share)})
    for device in devices:
        # XLA settles for less, without an error, if the card no longer has that much free.
        taken = _first_allocation(device)
        if taken < pool_bytes:
            raise PoolTooLargeError(
                f"XLA got a pool of {format_bytes(taken)} where {format_bytes(pool_bytes)} was "
                "free a moment before, so another program is starting on this GPU. A new process "
                "will plan with what is left.",
                settings={},
                variables={},
            )
    return devices


def share_fixed_pool(count: int, outside_bytes: int) -> tuple[list[Any], int]:
    """The devices, and the budget that a fixed pool allows with `outside_bytes` beside it."""
    growing = compat.jax_has_started() and os.environ.get(_PREALLOCATE) in ("false", "False", "0")
    devices = _start(count, {})
    budgets = []
    for index, device in enumerate(devices):
        taken = _first_allocation(device)
        stats = device.memory_stats()
        left = stats["bytes_limit"] - stats["bytes_in_use"]
        if growing:
            left = int(left * _USABLE_SHARE_OF_A_GROWING_POOL)
        # What the pool has not yet taken from the driver must still be there.
        free, _ = Driver(index).memory()
        within_reach = taken - stats["bytes_in_use"] + max(free, outside_bytes)
        budgets.append(min(left + outside_bytes, within_reach))
    return devices, min(budgets)


def bytes_outside_pool() -> int:
    """The bytes in use on the first GPU outside our pool, by any program."""
    free, total = Driver().memory()
    return total - free - (jax.devices()[0].memory_stats() or {}).get("pool_bytes", 0)


def _start(count: int, variables: dict[str, str]) -> list[Any]:
    """The variables hold only while JAX reads them, since a child must make its own plan."""
    # A pool that grows does so in separate regions, and strands a layer's worth in each.
    variables = {**variables, _PREALLOCATE: "true"}
    # XLA's walk over a graph's kernels is half of a launch. This moves it to a thread of its own.
    variables[_ASYNC_DISPATCH] = os.environ.get(_ASYNC_DISPATCH, "1")
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        compat.use_the_wheels_tools()
        compat.keep_to_gpus(count)
        devices = jax.devices("cuda")
    except RuntimeError as error:
        raise PlanError(
            f"A GPU is attached, but JAX could not start on it: {first_line(error):.300} "
            f"{compat.HOW_TO_USE_THE_CPU}"
        ) from error
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
    return devices[:count]


def _first_allocation(device: Any) -> int:
    """Makes XLA take its pool, which it leaves until it is needed. Returns the pool's size."""
    try:
        jax.device_put(np.zeros(1, np.uint8), device).block_until_ready()
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
    return device.memory_stats().get("pool_bytes", 0)
