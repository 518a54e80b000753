"""Starts JAX on the right devices, and says whether it has started."""

import ctypes
import os

import jax

from jaxmm.compat.toolchain import use_the_wheels_tools
from jaxmm.errors import PlanError

HOW_TO_USE_THE_CPU = "To run on the CPU on purpose, set JAX_PLATFORMS=cpu."
_CUDA_ERROR_NO_DEVICE = 100

# The share of a GPU that JAX's pool takes has a newer and an older name.
POOL_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def has_nvidia_driver() -> bool:
    """False if there is no driver, or it shows no GPU. A driver that does not work is an error."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    status = library.cuInit(0)
    if status not in (0, _CUDA_ERROR_NO_DEVICE):
        name = ctypes.c_char_p()
        library.cuGetErrorName(status, ctypes.byref(name))
        cause = f"{(name.value or b'an unknown error').decode()} ({status})"
        raise PlanError(
            f"The NVIDIA driver is installed, but cuInit failed with {cause}. "
            f"Check it with nvidia-smi. {HOW_TO_USE_THE_CPU}"
        )
    return status == 0


def jax_has_started() -> bool:
    """Whether JAX has made its clients, and so its memory pool. It has no public way to ask."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def keep_to_the_cpu() -> None:
    """Keep JAX off the GPU, in this process and in its children."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")


def jax_gpu_indices() -> list[int] | None:
    """The driver's indices of the GPUs that JAX is told to use. None if it takes them all."""
    listed = jax.config.values["jax_cuda_visible_devices"]
    return None if listed == "all" else sorted(int(index) for index in listed.split(","))


def keep_to_gpus(count: int) -> None:
    """Show JAX only the first GPUs, since it makes a context of about 500 MiB on each."""
    if not jax_has_started() and jax_gpu_indices() is None:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(count))))


def start_jax(devices: int = 1) -> None:
    """Start JAX. With no driver, name the CPU first, or the CUDA plugin logs a traceback."""
    use_the_wheels_tools()
    if not jax_has_started():
        keep_to_gpus(devices)
        if not (jax.config.jax_platforms or has_nvidia_driver()):
            keep_to_the_cpu()
        count_is_set = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
        if devices > max(1, jax.config.values["jax_num_cpu_devices"]) and not count_is_set:
            jax.config.update("jax_num_cpu_devices", devices)
    jax.devices()
