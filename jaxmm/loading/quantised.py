"""Finds a quantised checkpoint's matrices, each of which is several tensors, from the headers."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from jaxmm.errors import ModelError
from jaxmm.loading.codecs import TensorSpec, decode, tensor_specs
from jaxmm.loading.coded import Coded, joined
from jaxmm.loading.stored import FLOAT_TYPES, QUANTISED, Stored, expert_pieces, transposed_experts
from jaxmm.models.schemes.scheme import Encoding, Scheme

# Calibrated scales of activations. jaxmm finds one for each token, or leaves it in 16 bits.
UNUSED = (
    "*[._]input_scale",
    "*.input_global_scale",
    "*activation_scale",
    "*.q_scale",
    "*.prob_scale",
)


def gather_quantised(
    found: dict[str, Stored], wanted: Mapping[str, tuple[int, ...]], scheme: Scheme
) -> None:
    """Changes `found` so that it holds one entry for each of the `wanted` that is quantised."""
    transposed = transposed_experts(found, wanted)
    for name, shape in wanted.items():
        if name.endswith((".k_scale", ".v_scale")):
            found[name] = _kv_scale(found, name)
            continue
        pieces = expert_pieces(name, shape)
        encoding = scheme.encoding(name) if pieces or len(shape) == 2 else None
        if encoding is None:
            continue
        if pieces and name in found:
            _gather_fused_experts(found, name, shape, encoding, name in transposed)
        else:
            for piece, piece_shape in (pieces or {name: shape}).items():
                _gather(found, piece, piece_shape, encoding, wanted)


def _gather(
    found: dict[str, Stored],
    name: str,
    shape: tuple[int, ...],
    encoding: Encoding,
    wanted: Mapping[str, tuple[int, ...]],
) -> None:
    """A matrix that is plain or absent is left for the caller to judge."""
    prefix = name.removesuffix("weight")
    outputs, inputs = shape
    specs = tensor_specs(encoding, outputs, inputs)
    codes = found.get(prefix + specs["codes"].suffixes[0])
    has_scales = any(prefix + suffix in found for suffix in specs["scales"].suffixes)
    if (codes and codes.dtype in FLOAT_TYPES) or not (codes or has_scales):
        return
    stored = {}
    for role, spec in specs.items():
        if tensor := _take(found, prefix, spec):
            stored[role] = tensor
    found[name] = Stored(
        stored["codes"].name, shape, QUANTISED, partial(decode, encoding, outputs, inputs, stored)
    )

    bias = f"{prefix}bias"  # AutoGPTQ writes one of zeros for a layer that has none
    if bias in found and bias not in wanted and not found[bias].read_array().any():
        del found[bias]


def _take(found: dict[str, Stored], prefix: str, spec: TensorSpec) -> Stored | None:
    names = [prefix + suffix for suffix in spec.suffixes]
    tensor = next((found.pop(name) for name in names if name in found), None)
    if tensor is None:
        if spec.optional:
            return None
        raise ModelError(f"The checkpoint is missing {' or '.join(names)}.")
    if _without_ones(tensor.shape) != _without_ones(spec.shape):
        raise ModelError(
            f"The checkpoint has {tensor.name} of shape {tensor.shape}; its quantization config "
            f"needs {spec.shape}."
        )
    if tensor.dtype not in spec.dtypes:
        raise ModelError(
            f"The checkpoint has {tensor.name} as {tensor.dtype}; its quantization config needs "
            f"{' or '.join(spec.dtypes)}."
        )
    return tensor


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _gather_fused_experts(
    found: dict[str, Stored],
    name: str,
    shape: tuple[int, ...],
    encoding: Encoding,
    is_transposed: bool,
) -> None:
    """All of a layer's experts in one FP8 tensor. If it is transposed, so are its scales."""
    if found[name].dtype in FLOAT_TYPES:
        return
    if encoding.format.kind != "fp8":
        raise ModelError(
            f"The checkpoint has all of a layer's experts in {found[name].name}. jaxmm reads "
            f"{encoding.format.kind} experts only from a tensor for each."
        )
    experts, outputs, inputs = shape
    stored = {}
    for role, spec in tensor_specs(encoding, outputs, inputs).items():
        suffixes = ("",) if role == "codes" else ("_scale_inv", "_scale", "_weight_scale")
        matrix_shape = spec.shape[::-1] if is_transposed else spec.shape
        tensor = _take(found, name, TensorSpec(suffixes, (experts, *matrix_shape), spec.dtypes))
        assert tensor
        stored[role] = tensor._replace(shape=(experts, *matrix_shape))

    def read() -> Coded:
        arrays = {role: each.read_array().reshape(each.shape) for role, each in stored.items()}
        pieces = []
        for expert in range(experts):
            own = {}
            for role, array in arrays.items():
                matrix = array[expert].T if is_transposed else array[expert]
                own[role] = stored[role]._replace(read=partial(np.asarray, matrix))
            pieces.append(decode(encoding, outputs, inputs, own))
        return joined(pieces, lambda *arrays: np.stack(arrays))

    found[name] = Stored(stored["codes"].name, shape, QUANTISED, read)


def _kv_scale(found: dict[str, Stored], name: str) -> Stored:
    """The scale of a layer's keys or values, under any of its names. It is 1 if there is none."""
    prefix, _, last = name.rpartition(".")
    names = [name, f"{prefix}.{last[0]}_proj.{last}", f"{prefix}.attn.{last}"]
    tensor = next((found.pop(each) for each in names if each in found), None)

    def read() -> np.ndarray:
        if tensor is None:
            return np.ones((), np.float32)
        values = tensor.read_array().astype(np.float32)
        if not (values.size and np.isfinite(values).all() and (values > 0).all()):
            raise ModelError(f"{tensor.name} is damaged: a scale must be finite and positive.")
        return np.array(values.max())  # of the heads' scales; FP8 has range for the others

    return Stored(name, (), "F32", read)
