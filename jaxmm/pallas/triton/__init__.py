"""Kernels by operation."""

from jaxmm.pallas.kernel import Kernel

KERNELS: dict[str, Kernel] = {}
