"""Asks the NVIDIA driver about a visible GPU.

JAX cannot answer this in time: it sizes its memory pool as it starts, and the right size depends
on what is free.
"""

import ctypes
from typing import Any

from jaxmm import compat
from jaxmm.errors import PlanError
from jaxmm.ops.kernel import Chip

# From the driver API's CUdevice_attribute.
_SM_COUNT = 16
_MAJOR = 75
_MINOR = 76
_SHARED_MEMORY_OPT_IN = 97
_CUDA_ERROR_OUT_OF_MEMORY = 2


class Driver:
    def __init__(self, index: int = 0) -> None:
        """`index` counts among the GPUs that JAX may use."""
        listed = compat.jax_gpu_indices()
        self._library = ctypes.CDLL("libcuda.so.1")
        self._device = ctypes.c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(self._device), listed[index] if listed else index)

    def count(self) -> int:
        count = ctypes.c_int()
        self._call("cuDeviceGetCount", ctypes.byref(count))
        return count.value

    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", text, len(text), self._device)
        return text.value.decode()

    def cuda_version(self) -> str:
        version = ctypes.c_int()
        self._call("cuDriverGetVersion", ctypes.byref(version))
        return f"{version.value // 1000}.{version.value % 1000 // 10}"

    def chip(self) -> Chip:
        capability = 10 * self._attribute(_MAJOR) + self._attribute(_MINOR)
        return Chip(capability, self._attribute(_SM_COUNT), self._attribute(_SHARED_MEMORY_OPT_IN))

    def total_bytes(self) -> int:
        """Unlike `memory`, this makes no context, which could shut a child process out."""
        total = ctypes.c_size_t()
        self._call("cuDeviceTotalMem_v2", ctypes.byref(total), self._device)
        return total.value

    def memory(self) -> tuple[int, int]:
        """Free and total bytes, after making the context that JAX will share."""
        context = ctypes.c_void_p()
        free = ctypes.c_size_t()
        total = ctypes.c_size_t()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device)
        self._call("cuCtxPushCurrent_v2", context)
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        self._call("cuCtxPopCurrent_v2", ctypes.byref(context))
        return free.value, total.value

    def _attribute(self, which: int) -> int:
        value = ctypes.c_int()
        self._call("cuDeviceGetAttribute", ctypes.byref(value), which, self._device)
        return value.value

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            is_full = status == _CUDA_ERROR_OUT_OF_MEMORY
            cause = "the GPU's memory is full" if is_full else f"error {status}"
            raise PlanError(f"The NVIDIA driver's {function} failed: {cause}.")
