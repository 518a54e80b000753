"""Compiles the kernel in a Mosaic custom call, and reads the launch that a card would get."""

import hashlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxmm.memory.cards import CARDS, compile_only_mesh
from tests.emulator.mosaic_host import run_host_code

TARGET = "mosaic_gpu_v2"
# MOSAIC_GPU_DUMP_TO would write files, but takes twice as long, as it dumps every pass.
_PRINT_CODE = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_HOST_LLVM": "1"}
# One thread compiles, so that kernels do not print at once, and the caller's mesh does not apply.
_COMPILER = ThreadPoolExecutor(1)


def read_launch(attributes):
    return _COMPILER.submit(_read_launch, **attributes).result()


@cache
def _read_launch(*, kernel_hash, **attributes):
    # Mosaic prints nothing for a hash that this process has compiled, so it gets another.
    fresh_hash = hashlib.sha256(b"emulated" + kernel_hash).digest()
    ptx, host_code = _compile(kernel_hash=fresh_hash, **attributes).split("; ModuleID")
    return run_host_code(host_code, ptx)


def _compile(**attributes):
    """Returns what Mosaic prints. The kernel is all in the attributes, so any operand will do."""
    mesh = compile_only_mesh(CARDS["h100"])
    array = jax.ShapeDtypeStruct((1,), np.int32, sharding=NamedSharding(mesh, PartitionSpec()))
    call = jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct(array.shape, array.dtype))
    lowered = jax.jit(lambda x: call(x, **attributes)).lower(array)
    with tempfile.TemporaryFile("w+") as file:
        with patch.dict(os.environ, _PRINT_CODE), _standard_output_to(file):
            lowered.compile()
        file.seek(0)
        return file.read()


@contextmanager
def _standard_output_to(file):
    saved = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
