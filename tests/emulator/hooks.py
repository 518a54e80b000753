"""Makes a JAX program on the CPU run its GPU kernels in the emulator.

The kernels are traced as for a card. Only their custom calls are lowered differently: each becomes
a callback that executes the call's PTX on the call's real buffers.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from jax._src import ffi
from jax._src.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo

from jaxmm import compat
from jaxmm.ops import backends
from tests.emulator import block, mosaic_launch, triton_launch
from tests.emulator.faults import Fault
from tests.emulator.global_memory import Buffer

# JAX keeps compiled programs, so their callbacks look here for the emulation that is under way.
_current = []


class Ran(NamedTuple):
    compiler: str  # triton or mosaic
    kernel: str
    target: str  # as in sm_90a


class Emulation:
    def __init__(self, edit):
        self.edit = edit
        self.launches = Counter()  # by `Ran`, of those that finished
        self.fault = None

    def kernels(self, compiler):
        return {ran.kernel for ran in self.launches if ran.compiler == compiler}

    def run(self, compiler, launch, buffers):
        try:
            kernel = block.run(launch._replace(ptx=self.edit(launch.ptx)), buffers)
        except Fault as fault:
            self.fault = self.fault or fault
            raise
        name = kernel.name.removesuffix("_mosaic_gpu_kernel")
        self.launches[Ran(compiler, name, kernel.target)] += 1


@contextmanager
def emulate(edit=lambda ptx: ptx):
    """Runs kernels from their PTX, where they would be interpreted. Raises the first `Fault`.

    Results must be waited for inside the block. `edit` may change each kernel's PTX.
    """
    library = compat.jax_triton().triton_lib
    rules = {library.triton_kernel_call_p: _lower_triton, ffi.ffi_call_p: _lower_ffi}
    emulation = Emulation(edit)
    with ExitStack() as undo:
        undo.enter_context(patch.dict(mlir._platform_specific_lowerings["cpu"]))
        for primitive, rule in rules.items():
            mlir.register_lowering(primitive, rule, platform="cpu")
        undo.enter_context(patch.object(backends, "bind", partial(_bind_compiled, backends.bind)))
        _current.append(emulation)
        undo.callback(_current.pop)
        try:
            yield emulation
        finally:
            if emulation.fault:  # JAX reports it only as a failed callback, and an engine recovers
                raise emulation.fault from None


def _bind_compiled(bind, op, choice, chip, interpret=False):
    return bind(op, choice, chip, interpret and choice.backend == "xla")


def _lower_triton(context, *operands, **parameters):
    library = compat.jax_triton().triton_lib
    results = library.triton_kernel_call_lowering(
        library.make_cuda_target, context, *operands, **parameters
    )
    custom_call = results[0].owner
    opaque = custom_call.attributes["mhlo.backend_config"]["opaque"].value_bytes
    aliases = {
        alias.operand_index: (alias.output_tuple_indices or [0])[0]
        for alias in map(stablehlo.OutputOperandAlias, custom_call.output_operand_aliases or ())
    }
    custom_call.erase()
    return _callback(context, operands, "triton", triton_launch.read_launch(opaque), aliases)


def _lower_ffi(context, *operands, **parameters):
    if parameters["target_name"] != mosaic_launch.TARGET:
        return ffi.ffi_call_lowering(context, *operands, **parameters)
    launch = mosaic_launch.read_launch(ffi._unwrap_kwargs_hashable(parameters["attributes"]))
    return _callback(context, operands, "mosaic", launch, dict(parameters["input_output_aliases"]))


def _callback(context, operands, compiler, launch, aliases):
    """`aliases` gives the result that an operand's memory becomes."""
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in context.avals_out]

    def on_host(*arrays):
        inputs = [
            Buffer(f"operand {i}", np.array(array, order="C"), writable=i in aliases)
            for i, array in enumerate(arrays)
        ]
        in_place = {result: inputs[operand] for operand, result in aliases.items()}
        results = [
            in_place.get(i) or Buffer.blank(f"result {i}", type.shape, type.dtype)
            for i, type in enumerate(types)
        ]
        _current[-1].run(compiler, launch, inputs + results)
        return [result.array for result in results]

    return mlir.lower_fun(partial(jax.pure_callback, on_host, types))(context, *operands)
