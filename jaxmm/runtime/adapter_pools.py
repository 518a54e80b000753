"""The programs that put a LoRA adapter into a slot, a layer at a time."""

from functools import partial

import jax
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Shape

from jaxmm.models.adapter_layout import AdapterLayout
from jaxmm.models.families import Blueprint
from jaxmm.ops.calls import AXIS
from jaxmm.runtime.device_state import DeviceState
from jaxmm.runtime.program import Program
from jaxmm.runtime.resident import ints
from jaxmm.scheduler.request import Adapter

type Pools = list[tuple[Array, Array]]


def programs(blueprint: Blueprint) -> list[Program]:
    pools = blueprint.adapters.pools if blueprint.adapters else []
    return [
        Program(
            name=f"load_adapter_{index}",
            stage="adapter",
            function=partial(_load, index, blueprint.devices),
            reads=(),
            updates=("adapters",),
            inputs=(Shape((blueprint.devices * shape.size,), blueprint.dtype), ints(1)),
        )
        for index, shape in enumerate(pools)
    ]


def send(state: DeviceState, layout: AdapterLayout, adapter: Adapter, slot: int) -> None:
    """A layer that it does not change gets zeros, in place of the last adapter's factors."""
    for index, layer in enumerate(layout.layers):
        name = f"load_adapter_{layer.pool}"
        factors = adapter.factors.get(index)
        if factors is None:
            upload = state.programs[name].inputs[0]
            factors = np.zeros(upload.shape, upload.dtype)
        state.call(name, factors, np.array([layer.first_entry + slot], np.int32))
        jax.block_until_ready(state.resident["adapters"])  # the plan counts one upload at a time


def _load(
    index: int, devices: int, pools: Pools, upload: Array, entry: Array
) -> tuple[Pools, None]:
    """The upload has each device's two factors in turn."""
    own = upload.reshape(devices, -1)[lax.axis_index(AXIS) if devices > 1 else 0]
    down, up = pools[index]
    size = down[0].size
    updated = (
        lax.dynamic_update_index_in_dim(down, own[:size].reshape(down.shape[1:]), entry[0], 0),
        lax.dynamic_update_index_in_dim(up, own[size:].reshape(up.shape[1:]), entry[0], 0),
    )
    return [*pools[:index], updated, *pools[index + 1 :]], None
