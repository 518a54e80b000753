"""Lowers a Mosaic GPU kernel once, and keeps its custom call for use in any program.

This relies on the call's handler, which passes the kernel each buffer's address and never reads
its shape.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import AbstractMesh
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

_TARGET = "mosaic_gpu_v2"


class MosaicCall(NamedTuple):
    """A lowered kernel. Arguments and results are numbered as the leaves of their trees."""

    attributes: dict[str, Any]  # among them the kernel's code, as `module`
    operands: tuple[int, ...]  # the argument that each one is
    aliases: dict[int, int]  # the result that an operand's memory becomes

    def __call__(self, arguments: Any, out_type: Any) -> Any:
        leaves: list[Array] = jax.tree.leaves(arguments)
        types = jax.tree.leaves(out_type)
        call = jax.ffi.ffi_call(_TARGET, types, input_output_aliases=self.aliases)
        results = call(*(leaves[index] for index in self.operands), **self.attributes)
        return jax.tree.unflatten(jax.tree.structure(out_type), results)


def lower_mosaic(function: Callable[..., Any], arguments: tuple[Any, ...]) -> MosaicCall:
    """`function` must return the results of one kernel, which it gives only its own arguments."""
    # The kernel knows nothing of other devices, but reads the GPU's generation from the mesh.
    device = jax.sharding.get_abstract_mesh().abstract_device
    one_device = AbstractMesh((1,), ("device",), abstract_device=device)

    def lower() -> MosaicCall:
        with jax.sharding.use_abstract_mesh(one_device):
            traced = jax.jit(function, keep_unused=True).trace(*arguments)
            return _read_call(traced.lower(lowering_platforms=("cuda",)).compiler_ir())

    # The caller's trace, mesh and `shard_map` belong to its thread, and cannot be left within it.
    with ThreadPoolExecutor(1) as fresh_thread:
        return fresh_thread.submit(lower).result()


def _read_call(module: Any) -> MosaicCall:
    main: Any = ir.SymbolTable(module.operation)["main"]
    call, end = main.entry_block.operations
    if list(end.operands) != list(call.results):
        raise ValueError("The function must return its kernel's results, in their order.")
    attributes = {each.name: _value(each.attr) for each in call.attributes["mhlo.backend_config"]}
    operands = tuple(list(main.arguments).index(operand) for operand in call.operands)
    aliases = {}
    for attribute in call.output_operand_aliases or ():
        alias = stablehlo.OutputOperandAlias(attribute)
        aliases[alias.operand_index] = (alias.output_tuple_indices or [0])[0]
    return MosaicCall(attributes, operands, aliases)


def _value(attribute: Any) -> Any:
    return attribute.value_bytes if isinstance(attribute, ir.StringAttr) else attribute.value
