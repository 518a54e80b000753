"""Streams weights from safetensors to the device, one parameter at a time."""

import zlib
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding
from safetensors import SafetensorError, safe_open

from jaxmm.errors import ModelError
from jaxmm.models.families import Blueprint
from jaxmm.models.weights import Tensor
from jaxmm.progress import progress
from jaxmm.runtime.programs import byte_size

type Reader = Callable[[Tensor], np.ndarray]

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class Stored(NamedTuple):
    file: Path
    name: str  # as the file spells it
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        # Closed each time, so that the mapped pages of earlier tensors leave this process.
        with _open(self.file) as tensors:
            return tensors.get_tensor(self.name)


def open_checkpoint(blueprint: Blueprint) -> Reader:
    """Checks every name, shape and type from the headers, before any weight is loaded."""
    found: dict[str, Stored] = {}
    for file in blueprint.folder.fetch_weights():
        with _open(file) as tensors:
            for name in tensors.keys():  # noqa: SIM118
                header = tensors.get_slice(name)
                stored = Stored(file, name, tuple(header.get_shape()), header.get_dtype())
                found[blueprint.model.own_name(name)] = stored

    where = f"The checkpoint of {blueprint.folder.name}"
    missing, extra = unmatched(blueprint, found)
    if missing:
        raise ModelError(f"{where} is missing {_some(missing)}.")
    if extra:
        names = _some([found[name].name for name in extra])
        raise ModelError(f"{where} holds {names}, which its config has no place for.")
    for name, expected in blueprint.tensors.items():
        _, name, shape, dtype = found[name]
        if shape != expected:
            raise ModelError(f"{where} has {name} of shape {shape}; its config needs {expected}.")
        if dtype not in _FLOAT_TYPES:
            raise ModelError(f"{where} has {name} as {dtype}; jaxmm runs unquantised weights.")
    for copy, original in blueprint.model.decoder.tied_tensors:
        if copy in found and not np.array_equal(found[copy].read(), found[original].read()):
            raise ModelError(f"{where} has its own {copy}, so tie_word_embeddings must be false.")
    return lambda tensor: found[tensor.name].read()


def unmatched(blueprint: Blueprint, names: Collection[str]) -> tuple[set[str], set[str]]:
    """The tensors that the model needs and does not find, and those that it has no use for."""
    model = blueprint.model
    unused = *model.unused_tensors, *(copy for copy, _ in model.decoder.tied_tensors)
    extra = {
        n for n in names if n not in blueprint.tensors and not any(fnmatch(n, p) for p in unused)
    }
    return blueprint.tensors.keys() - names, extra


def dummy_reader(dtype: Any) -> Reader:
    """Seeded weights, scaled so that activations stay finite."""

    def read(tensor: Tensor) -> np.ndarray:
        size = int(np.prod(tensor.shape))
        if len(tensor.shape) == 1:
            return np.full(size, not tensor.name.endswith("bias"), dtype)
        rng = np.random.default_rng(zlib.crc32(tensor.name.encode()))
        # A pool of a prime size, repeated, is far quicker than gigabytes of fresh numbers.
        pool = rng.standard_normal(min(size, 100_003)) * (tensor.shape[0] / size) ** 0.5
        return np.resize(pool.astype(dtype), tensor.shape)

    return read


def load_weights(blueprint: Blueprint, read: Reader, sharding: Sharding) -> list[jax.Array]:
    arrays = []
    with progress("Loading weights", byte_size(blueprint.weights)) as advance:
        for weight in blueprint.weights:
            tensors, arrange = weight.source
            host = arrange(*map(read, tensors)).reshape(weight.shape)
            array = jax.device_put(host.astype(weight.dtype, copy=False), sharding)
            arrays.append(array.block_until_ready())  # or host copies would pile up
            advance(array.nbytes)
    return arrays


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{file} is damaged or cut short: {error}") from error


def _some(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more tensors"
