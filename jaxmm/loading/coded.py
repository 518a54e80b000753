"""A quantised matrix on the host, between a checkpoint's layout and the device's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmm.common.units import cdiv
from jaxmm.errors import ModelError
from jaxmm.models.splits import padded_to
from jaxmm.models.weights import MatrixType
from jaxmm.ops.kernel import WeightFormat
from jaxmm.ops.scaled import E2M1_VALUES, RUN

_BY_ROW = ("codes", "scales", "zeros", "gains")


class Coded(NamedTuple):
    """As in `ops/scaled.py`, but nothing is packed or shared, so that rows can be moved freely."""

    name: str  # of its tensor, for errors
    format: WeightFormat
    codes: np.ndarray  # uint8[*out, in]
    scales: np.ndarray  # [*out, groups]
    zeros: np.ndarray | None = None  # uint8[*out, groups]
    gains: np.ndarray | None = None  # float32[*out, 1]
    order: np.ndarray | None = None  # int32[in] or [experts, in]: the input of each column


def widened(coded: Coded) -> np.ndarray:
    """One matrix in float32, for a layer that has no quantised form."""
    inputs = coded.codes.shape[-1]

    def by_input(by_group: np.ndarray) -> np.ndarray:
        repeated = np.repeat(by_group, coded.format.group or inputs, axis=-1)
        return repeated[..., :inputs].astype(np.float32)

    if coded.format.kind == "fp8":
        values = coded.codes.view(jnp.float8_e4m3fn).astype(np.float32) * by_input(coded.scales)
    elif coded.format.kind == "int4":
        assert coded.zeros is not None
        values = (coded.codes - by_input(coded.zeros)) * by_input(coded.scales)
    else:
        scales = by_input(coded.scales.view(jnp.float8_e4m3fn))
        values = np.array(E2M1_VALUES, np.float32)[coded.codes] * scales * coded.gains
    return values if coded.order is None else values[:, np.argsort(coded.order)]


def joined(pieces: Sequence[Coded], join: Callable[..., np.ndarray], stacked: int = 0) -> Coded:
    """`join` takes the same array of every piece. `stacked` counts the experts, if any."""
    first = pieces[0]
    arrays = {}
    for part in _BY_ROW:
        if getattr(first, part) is not None:
            arrays[part] = join(*(getattr(piece, part) for piece in pieces))
    if first.order is not None:
        per_matrix = len(pieces) // (stacked or 1)
        orders = [
            _common_order(pieces[i : i + per_matrix]) for i in range(0, len(pieces), per_matrix)
        ]
        arrays["order"] = np.stack(orders) if stacked else orders[0]
    return Coded(first.name, first.format, **arrays)


def _common_order(pieces: Sequence[Coded]) -> np.ndarray:
    order = pieces[0].order
    assert order is not None
    for piece in pieces[1:]:
        if not np.array_equal(piece.order, order):  # type: ignore[arg-type]
            raise ModelError(
                f"{pieces[0].name} and {piece.name} take the same input but group it differently "
                "(g_idx), and jaxmm multiplies them as one matrix."
            )
    return order


def device_parts(coded: Coded, matrix: MatrixType) -> dict[str, np.ndarray]:
    """The parameters of a `QuantisedMatrix`, from rows that are already in its order."""
    *outputs, inputs = matrix.shape
    format = matrix.format
    groups = cdiv(inputs, format.group) if format.group else 1

    def filled(array: np.ndarray, columns: int) -> np.ndarray:
        return padded_to(array.reshape(*outputs, -1), (*outputs, columns))

    codes = filled(coded.codes, inputs)
    scales = coded.scales if coded.zeros is None else with_zero_points(coded.scales, coded.zeros)
    scales = filled(scales, groups)[..., :: format.shared_by, :]
    parts = {
        "codes": codes if format.kind == "fp8" else _packed(codes),
        "scales": np.moveaxis(scales, -1, 0),
    }
    if coded.gains is not None:
        parts["gains"] = coded.gains.reshape(outputs)
    if coded.order is not None:
        parts["order"] = padded_to(coded.order, (*coded.order.shape[:-1], inputs))
    return {part: np.ascontiguousarray(array) for part, array in parts.items()}


def with_zero_points(scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    return (scales.astype(np.float32).view(np.int32) & ~15 | zeros).view(np.float32)


def _packed(codes: np.ndarray) -> np.ndarray:
    # Each quarter of a run is read as one number, so that this moves eight codes at a time.
    quarters = np.ascontiguousarray(codes).view(np.uint64).reshape(-1, RUN // 8)
    low_bytes = (quarters[:, 0] | quarters[:, 1] << 4).view(np.uint8)
    high_bytes = (quarters[:, 2] | quarters[:, 3] << 4).view(np.uint8)
    return (low_bytes | high_bytes.astype(np.uint16) << 8).reshape(*codes.shape[:-1], -1)
