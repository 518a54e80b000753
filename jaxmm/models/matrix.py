"""A decoder's matrix: one plain parameter, or the several of a quantised one.

The checkpoint's config and the settings decide which, so a plan needs no weights.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxmm.common.units import cdiv
from jaxmm.errors import ModelError
from jaxmm.models.splits import ALIGNED, Split, padded_to
from jaxmm.models.weights import MatrixType, Scope, Source, Tensor, Weight
from jaxmm.ops.calls import Ops
from jaxmm.ops.experts import experts_of_pairs
from jaxmm.ops.handover import Fp8Use, Input, Output, plain
from jaxmm.ops.kernel import WeightFormat
from jaxmm.ops.layout import Routes
from jaxmm.ops.scaled import RUN, ScaledWeight, may_take_fp8, part_types


class QuantisedMatrix(nnx.Module):
    """The arrays of a `ScaledWeight`, and the order of its inputs if it has one."""

    def __init__(self, scope: Scope, source: Source) -> None:
        assert source.matrix
        self.type = source.matrix
        self.shape = self.type.shape
        self.split = scope.divided
        types = part_types(self.type.format, self.shape)
        if self.type.ordered:
            experts = self.shape[:1] if self.type.stacked else ()
            types["order"] = ShapeDtypeStruct((*experts, self.shape[-1]), jnp.int32)
        self.parts: nnx.Dict[Weight] = nnx.Dict()
        for part, array in types.items():
            zeros = jnp.zeros(array.shape, array.dtype)
            split = self._split_of(part, array.ndim)
            self.parts[part] = Weight(zeros, source=source, split=split, part=part)

    @property
    def divides_inputs(self) -> bool:
        return self.split is not None and self.split.axis == len(self.shape) - 1

    def divides_among(self, devices: int) -> bool:
        """Whether each device's inputs would be whole groups, and whole runs of codes."""
        if devices == 1 or self.split is None or not self.divides_inputs:
            return True
        return self.split.shape(self.shape, devices)[-1] % max(self.type.format.group, RUN) == 0

    def weight(self) -> ScaledWeight:
        arrays = {part: weight[...] for part, weight in self.parts.items() if part != "order"}
        return ScaledWeight(self.type.format, **arrays)

    def _split_of(self, part: str, axes: int) -> Split | None:
        """What the split of the whole matrix means for one of its arrays."""
        split = self.split
        format = self.type.format
        if split is None:
            return None

        def on(axis: int, per_item: int = 1) -> Split:
            return replace(split, axis=axis, unit=cdiv(split.unit, per_item))

        if self.divides_inputs:
            if part == "codes":
                return on(split.axis, format.codes_per_item)
            if part == "order":
                return on(axes - 1)
            return on(0, format.group) if format.group and part != "gains" else None
        if part in ("codes", "gains"):
            return split
        if part == "order":
            return None
        is_shared = part == "scales" and split.axis == len(self.shape) - 2
        return on(split.axis + 1, format.shared_by if is_shared else 1)


type Matrix = Weight | QuantisedMatrix


def matrix(
    scope: Scope,
    shape: tuple[int, ...],
    arrange: Callable[..., np.ndarray],
    *tensors: Tensor,
    together: int = 1,
) -> Matrix:
    """A matrix `[*out, in]`. Zeros fill the columns that the tensors lack.

    `arrange` may only move whole rows and add rows of zeros, because it also arranges their scales.
    It, and tensor parallelism, move them in runs of `together`, which can go on sharing a scale.
    """

    def whole(*stored: np.ndarray) -> np.ndarray:
        return padded_to(arrange(*stored).reshape(*shape[:-1], -1), shape)

    format = _format_of(scope, tensors)
    if format is None:
        source = Source(tensors, whole, arrange_rows=arrange)
        return Weight(jnp.zeros(shape, scope.dtype), source=source, split=scope.divided, part="")
    if shape[-1] % RUN:
        raise ModelError(
            f"{tensors[0].name} has {shape[-1]} inputs, and those of a quantised matrix must be a "
            f"multiple of {RUN}."
        )
    format = format._replace(shared_by=math.gcd(format.shared_by, together, shape[-2]))
    ordered = scope.precision.is_ordered(tensors[0].name)
    matrix_type = MatrixType(shape, format, ordered, stacked=len(tensors[0].shape) == 3)
    return QuantisedMatrix(scope, Source(tensors, arrange, matrix_type, arrange))


def source_of(matrix: Matrix) -> Source:
    return matrix.source if isinstance(matrix, Weight) else matrix.parts["codes"].source


def stored_matrix(scope: Scope, name: str, outputs: int, inputs: int, together: int = 0) -> Matrix:
    """The weight of one linear module, as it is stored."""
    tensor = scope.tensor(f"{name}.weight", outputs, inputs)
    return matrix(scope, tensor.shape, np.asarray, tensor, together=together or outputs)


def inner_split(
    scope: Scope, ups: Sequence[Tensor], down: Tensor, plain_multiple: int
) -> tuple[int, int]:
    """An MLP's inner width once it is padded, and the unit in which devices divide it."""
    inner = down.shape[-1]
    up_format = _format_of(scope, ups)
    down_format = _format_of(scope, [down])
    if up_format is None and down_format is None:
        return cdiv(inner, plain_multiple) * plain_multiple, ALIGNED
    shared_by = up_format.shared_by if up_format else 1
    group = down_format.group if down_format else 1
    return cdiv(inner, RUN) * RUN, max(RUN, shared_by, group)


def quantised_matrices(module: nnx.Module) -> Iterator[tuple[tuple[object, ...], QuantisedMatrix]]:
    """Each with its path."""
    for path, found in nnx.iter_modules(module):
        if isinstance(found, QuantisedMatrix):
            yield path, found


def fp8_use(dtype: DTypeLike, *matrices: Matrix) -> Fp8Use:
    """What these matrices want of an input that they share."""
    take_fp8 = [
        isinstance(each, QuantisedMatrix) and may_take_fp8(each.type.format, dtype)
        for each in matrices
    ]
    if all(take_fp8):
        return "only"
    return "also" if any(take_fp8) else ""


def multiply(ops: Ops, x: Input, matrix: Matrix, dtype: DTypeLike | None = None) -> Array:
    if isinstance(matrix, Weight):
        return ops.product(x, matrix[...], dtype)
    return ops.product(_in_its_order(ops, x, matrix), matrix.weight(), dtype)


def multiply_as_terms(ops: Ops, x: Input, matrix: Matrix) -> Output:
    if isinstance(matrix, Weight):
        return ops.product(x, matrix[...])
    return ops.product_as_terms(_in_its_order(ops, x, matrix), matrix.weight())


def multiply_grouped(
    ops: Ops,
    x: Input,
    matrix: Matrix,
    routes: Routes,
    *,
    gated: bool = False,
    gelu_gate: bool = False,
) -> Array:
    if isinstance(matrix, Weight):
        return ops.grouped_product(x, matrix[...], routes, gated=gated, gelu_gate=gelu_gate)
    if matrix.type.ordered:
        by_pair = jnp.repeat(_all_inputs(ops, x, matrix), len(routes.order) // len(x), axis=0)
        order = jnp.take(matrix.parts["order"][...], experts_of_pairs(routes), axis=0, mode="clip")
        x = jnp.take_along_axis(by_pair, order, axis=1, mode="clip")
    return ops.grouped_product(x, matrix.weight(), routes, gated=gated, gelu_gate=gelu_gate)


def _in_its_order(ops: Ops, x: Input, matrix: QuantisedMatrix) -> Input:
    if not matrix.type.ordered:
        return x
    return jnp.take(_all_inputs(ops, x, matrix), matrix.parts["order"][...], axis=1, mode="clip")


def _all_inputs(ops: Ops, x: Input, matrix: QuantisedMatrix) -> Array:
    """A device's sorted columns may multiply any input, not only those that it computed."""
    return ops.all_gather(plain(x)) if matrix.divides_inputs else plain(x)


def _format_of(scope: Scope, tensors: Sequence[Tensor]) -> WeightFormat | None:
    """None if the matrix is plain, as it is when its tensors differ in format."""
    if not scope.may_quantise:
        return None
    return scope.precision.format_of([tensor.name for tensor in tensors])
