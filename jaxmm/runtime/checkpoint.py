"""Streams weights to the devices, one parameter at a time."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatch
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmm.errors import ModelError
from jaxmm.folder import MANIFEST
from jaxmm.models.families import Blueprint
from jaxmm.models.weights import Tensor
from jaxmm.progress import progress
from jaxmm.runtime.converted import read_converted
from jaxmm.runtime.sharding import place
from jaxmm.runtime.stored import stored_tensors, unify_experts

type Reader = Callable[[Tensor], np.ndarray]

_FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


def open_weights(blueprint: Blueprint, *, dummy: bool = False) -> Iterator[np.ndarray]:
    """Checks the checkpoint now. The iterator then reads each of the model's parameters in turn."""
    if not dummy and (blueprint.folder.path / MANIFEST).exists():
        return read_converted(blueprint)
    read = dummy_reader(blueprint.dtype) if dummy else open_checkpoint(blueprint)
    return (
        weight.source.arrange(*map(read, weight.source.tensors)).reshape(weight.shape)
        for weight in blueprint.weights
    )


def open_checkpoint(blueprint: Blueprint) -> Reader:
    """Checks every name, shape and type from the headers, before any weight is loaded."""
    tensors = stored_tensors(blueprint.folder.fetch_weights())
    found = {blueprint.model.own_name(stored.name): stored for stored in tensors}
    unify_experts(found, blueprint.tensors)

    where = f"The checkpoint of {blueprint.folder.name}"
    missing, extra = unmatched(blueprint, found)
    if missing:
        raise ModelError(f"{where} is missing {_some(missing)}.")
    if extra:
        names = _some([found[name].name for name in extra])
        raise ModelError(f"{where} holds {names}, which its config has no place for.")
    for name, expected in blueprint.tensors.items():
        name, shape, dtype, _ = found[name]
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


def load_weights(blueprint: Blueprint, arrays: Iterable[np.ndarray], mesh: Mesh) -> list[jax.Array]:
    placed = []
    with progress("Loading weights", sum(weight.size for weight in blueprint.weights)) as advance:
        for weight, host in zip(blueprint.weights, arrays, strict=True):
            array = place(host.astype(weight.dtype, copy=False), weight.split, mesh)
            placed.append(array.block_until_ready())  # or host copies would pile up
            advance(weight.size)
    return placed


def _some(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more tensors"
