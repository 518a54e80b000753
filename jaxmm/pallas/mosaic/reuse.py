"""Gives a kernel one binary, whatever the lengths of its arrays.

Mosaic compiles every array's shape in, and takes seconds to do so. So a kernel is compiled once,
for arrays whose first axis is vast, and is then launched on the real ones: it gets only their
addresses. Every bucket runs the binary that the trials checked, and nothing is padded or copied.

TMA then checks no bounds along a first axis. A kernel must keep inside the real arrays itself, and
must not depend on their lengths in any other way, not even for its grid. This is for Hopper: on
Blackwell, a descriptor that is larger than its allocation has been reported to fault.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import jax
from jax import ShapeDtypeStruct as Shape

from jaxmm import compat
from jaxmm.errors import KernelError
from jaxmm.ops.kernel import Launch

# A pool's pages, times two, times its KV heads, must fit TMA's 32-bit coordinates.
VAST_LENGTH = 2**24


def one_binary(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function that launches one kernel on its arrays, and computes nothing else.

    Its keywords are static. They include `launch`, and `out_type`, which describes its result.
    """

    @cache
    def lowered(arguments: Any, result: Any, **static: Any) -> compat.MosaicCall:
        kernel = partial(function, out_type=_unflatten(result), **static)
        return compat.lower_mosaic(kernel, _unflatten(arguments))

    @wraps(function)
    def call(*arguments: Any, out_type: Any, launch: Launch, **static: Any) -> Any:
        if launch.interpret:
            return function(*arguments, out_type=out_type, launch=launch, **static)
        kernel = lowered(_vast(arguments), _vast(out_type), launch=launch, **static)
        return kernel(arguments, out_type)

    return call


def _vast(arrays: Any) -> tuple[Any, tuple[Shape, ...]]:
    """The tree's structure, and its arrays' types with a vast first axis."""
    leaves, structure = jax.tree.flatten(arrays)
    for leaf in leaves:
        if leaf.shape[0] > VAST_LENGTH:
            raise KernelError(
                f"Pallas attention takes arrays of up to {VAST_LENGTH:,} rows, and one has "
                f"{leaf.shape[0]:,}. Lower --max-num-seqs, or pass --kernels triton."
            )
    return structure, tuple(Shape((VAST_LENGTH, *x.shape[1:]), x.dtype) for x in leaves)


def _unflatten(flat: tuple[Any, tuple[Shape, ...]]) -> Any:
    structure, leaves = flat
    return structure.unflatten(leaves)
