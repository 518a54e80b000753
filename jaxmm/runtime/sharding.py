"""Tensor parallelism. Programs are written for one device's part, and run under `shard_map`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct as Shape
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmm.models.families import Blueprint
from jaxmm.models.splits import Split, padded_to, part_shape
from jaxmm.ops.calls import AXIS
from jaxmm.runtime.program import Program

_WHOLE = PartitionSpec()


def partitions(blueprint: Blueprint) -> dict[str, Any]:
    """How the resident arrays that are divided lie over the mesh. Every device holds the others."""
    return {
        "weights": [_partition(weight.split) for weight in blueprint.weights],
        "caches": [_partition(cache.split, skip=1) for cache in blueprint.caches],
        "adapters": PartitionSpec(AXIS),  # each device has its own part of every entry
    }


def over_mesh(
    program: Program, resident: Mapping[str, Any], divided: Mapping[str, Any], mesh: Mesh
) -> tuple[Callable[..., Any], Any, Any]:
    """A program's function, its arguments and its results' shardings, for all the devices."""
    divided = divided if mesh.size > 1 else {}
    inputs = [divided.get(name, _WHOLE) for name in program.reads + program.updates]
    outputs = inputs[len(program.reads) :]
    pools = {name: divided.get(name, _WHOLE) for name in resident if name != "weights"}
    in_specs = (*inputs, *[_WHOLE] * len(program.inputs))
    out_specs = (*outputs, pools if program.stage == "allocate" else _WHOLE)

    def whole(spec: PartitionSpec, parts: Any) -> Any:
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: Shape(_joined(x.shape, sharding), x.dtype, sharding=sharding), parts
        )

    function = program.function
    if mesh.size > 1:  # kernels are opaque to the check of which results are the same everywhere
        function = jax.shard_map(
            function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
    arguments = jax.tree.map(whole, in_specs, program.arguments(resident))
    return function, arguments, jax.tree.map(lambda spec: NamedSharding(mesh, spec), out_specs)


def place(whole: np.ndarray, split: Split | None, mesh: Mesh) -> jax.Array:
    """Sends each device its own part, and no more."""
    if mesh.size == 1:
        whole = padded_to(whole, part_shape(split, whole.shape, devices=1))
        split = None
    parts = [
        jax.device_put(split.part(whole, index, mesh.size) if split else whole, device)
        for index, device in enumerate(mesh.devices.flat)
    ]
    sharding = NamedSharding(mesh, _partition(split))
    return jax.make_array_from_single_device_arrays(
        _joined(parts[0].shape, sharding), sharding, parts
    )


def _partition(split: Split | None, skip: int = 0) -> PartitionSpec:
    return PartitionSpec(*[None] * (skip + split.axis), AXIS) if split else _WHOLE


def _joined(part: tuple[int, ...], sharding: NamedSharding) -> tuple[int, ...]:
    axis = len(sharding.spec) - 1
    return tuple(size * sharding.mesh.size if i == axis else size for i, size in enumerate(part))
