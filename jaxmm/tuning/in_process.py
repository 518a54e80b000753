"""Runs trials in this process, in a child's place."""

import math
from collections.abc import Callable
from typing import Self

import jax
import numpy as np

from jaxmm.errors import DeviceFaultError, first_line
from jaxmm.isolation.children import ChildError
from jaxmm.tuning.reference import reference_for


class InProcess:
    """It has no time limit, and cannot outlive a fault of the GPU."""

    seconds = math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        reference_for.cache_clear()  # which frees their device memory

    def set_up[T](self, function: Callable[[], T]) -> T:
        return self.call(function)

    def call[T](self, function: Callable[[], T]) -> T:
        try:
            return function()
        except Exception as error:
            require_working_devices(f"A kernel's trial failed: {first_line(error):.300}")
            raise ChildError(f"{first_line(error):.300}") from None


def require_working_devices(failure: str) -> None:
    """After a failure: a fault in a kernel ruins the GPU's context for the rest of the process."""
    try:
        for device in jax.local_devices():
            jax.device_put(np.zeros(1, np.int32), device).block_until_ready()
    except Exception as error:
        raise DeviceFaultError(
            f"{failure} This process can no longer use the GPU. The next start tries the kernels "
            "that were running, and does without any that fails."
        ) from error
