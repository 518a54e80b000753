"""Every private import and version workaround, each with its reason."""

import ctypes
import os
from typing import Any

import jax


def has_nvidia_driver() -> bool:
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def jax_has_started() -> bool:
    """Whether JAX has made its clients, and so its memory pool. It has no public way to ask."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def start_jax() -> None:
    """Start JAX. With no driver, name the CPU first, or the CUDA plugin logs a traceback."""
    if not (jax_has_started() or jax.config.jax_platforms or has_nvidia_driver()):
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    jax.devices()


def mosaic_interpreter(**options: Any) -> Any:
    """The `interpret` argument that runs a Mosaic GPU kernel on the CPU. It is not exported."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(**options)
