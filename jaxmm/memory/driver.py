"""Asks the NVIDIA driver about a visible GPU.

JAX cannot answer this in time: it sizes its memory pool as it starts, and the right size depends
on what is free.

It uses ctypes, because NVIDIA's cuda-bindings is a compiled wheel for one major version of CUDA,
which every GPU machine would need for the sake of these few calls.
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
        self._call("cuInit", 0)
        self._device = self._ask("cuDeviceGet", listed[index] if listed else index)

    def count(self) -> int:
        return self._ask("cuDeviceGetCount")

    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", text, len(text), self._device)
        return text.value.decode()

    def cuda_version(self) -> str:
        version = self._ask("cuDriverGetVersion")
        return f"{version // 1000}.{version % 1000 // 10}"

    def chip(self) -> Chip:
        capability = 10 * self._attribute(_MAJOR) + self._attribute(_MINOR)
        return Chip(capability, self._attribute(_SM_COUNT), self._attribute(_SHARED_MEMORY_OPT_IN))

    def total_bytes(self) -> int:
        """Unlike `memory`, this makes no context, which could shut a child process out."""
        return self._ask("cuDeviceTotalMem_v2", self._device, result_type=ctypes.c_size_t)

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
        return self._ask("cuDeviceGetAttribute", which, self._device)

    def _ask(self, function: str, *arguments: int, result_type: Any = ctypes.c_int) -> int:
        """The number that a function writes through its first argument."""
        result = result_type()
        self._call(function, ctypes.byref(result), *arguments)
        return result.value

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            is_full = status == _CUDA_ERROR_OUT_OF_MEMORY
            cause = "the GPU's memory is full" if is_full else f"error {status}"
            raise PlanError(f"The NVIDIA driver's {function} failed: {cause}.")
