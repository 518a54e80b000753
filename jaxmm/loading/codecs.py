"""The tensors in which each method stores a matrix, and how they become a `Coded`.

N counts a matrix's outputs, K its inputs and G its groups of inputs.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmm.common.units import cdiv
from jaxmm.errors import ModelError
from jaxmm.loading.coded import Coded
from jaxmm.loading.stored import FLOAT_TYPES, Stored
from jaxmm.models.schemes.scheme import Encoding
from jaxmm.ops.scaled import INT4_MIDDLE

_FP8 = ("F8_E4M3",)
_WORDS = ("I32",)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble in which each of a word's outputs lies
_ONE_IN_EACH_NIBBLE = np.uint32(0x11111111)


class TensorSpec(NamedTuple):
    """A tensor of a module. Its axes of size 1 may be absent, or be elsewhere."""

    suffixes: tuple[str, ...]  # any one of these
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]
    optional: bool = False


def tensor_specs(encoding: Encoding, n: int, k: int) -> dict[str, TensorSpec]:
    """By the part that each plays."""
    format = encoding.format
    g = cdiv(k, format.group) if format.group else 1
    if format.kind == "fp8":
        scales = (1, 1) if encoding.per_tensor else (cdiv(n, format.shared_by), g)
        return {
            "codes": TensorSpec(("weight",), (n, k), _FP8),
            # Despite its name, `weight_scale_inv` multiplies.
            "scales": TensorSpec(("weight_scale_inv", "weight_scale"), scales, FLOAT_TYPES),
        }
    if format.kind == "nvfp4":
        is_modelopt = encoding.method == "modelopt"
        return {
            "codes": TensorSpec(
                ("weight" if is_modelopt else "weight_packed",), (n, k // 2), ("U8",)
            ),
            "scales": TensorSpec(("weight_scale",), (n, g), _FP8),
            "gain": TensorSpec(
                ("weight_scale_2" if is_modelopt else "weight_global_scale",), (), FLOAT_TYPES
            ),
        }
    if encoding.method == "compressed-tensors":
        found = {
            "codes": TensorSpec(("weight_packed",), (n, cdiv(k, 8)), _WORDS),
            "scales": TensorSpec(("weight_scale",), (n, g), FLOAT_TYPES),
            "shape": TensorSpec(("weight_shape",), (2,), ("I64", "I32"), optional=True),
            "groups": TensorSpec(("weight_g_idx",), (k,), _WORDS, optional=not encoding.ordered),
        }
        if not encoding.symmetric:
            found["zeros"] = TensorSpec(("weight_zero_point",), (cdiv(n, 8), g), _WORDS)
        return found
    codes = (k, cdiv(n, 8)) if encoding.method == "awq" else (cdiv(k, 8), n)
    return {
        "codes": TensorSpec(("qweight",), codes, _WORDS),
        "scales": TensorSpec(("scales",), (g, n), FLOAT_TYPES),
        "zeros": TensorSpec(("qzeros",), (g, cdiv(n, 8)), _WORDS),
        "groups": TensorSpec(("g_idx",), (k,), _WORDS, optional=not encoding.ordered),
    }


def decode(encoding: Encoding, n: int, k: int, stored: Mapping[str, Stored]) -> Coded:
    """`stored` has been checked against `tensor_specs`."""
    wanted = tensor_specs(encoding, n, k)
    arrays = {
        role: tensor.read_array().reshape(wanted[role].shape) for role, tensor in stored.items()
    }
    if "shape" in arrays and arrays["shape"].tolist() != [n, k]:
        raise ModelError(f"{stored['shape'].name} says {arrays['shape']}, not {n} by {k}.")
    name = stored["codes"].name
    decoder = {"fp8": _decode_fp8, "int4": _decode_int4, "nvfp4": _decode_nvfp4}
    coded = decoder[encoding.format.kind](encoding, name, arrays, n, k)
    _check_values(coded, stored, arrays)
    if "groups" in arrays:
        coded = _sorted_by_group(coded, encoding, stored["groups"].name, arrays["groups"])
    return coded


def _decode_fp8(
    encoding: Encoding, name: str, arrays: Mapping[str, np.ndarray], n: int, k: int
) -> Coded:
    rows_per_scale = n if encoding.per_tensor else encoding.format.shared_by
    scales = np.repeat(arrays["scales"].astype(np.float32), rows_per_scale, axis=0)[:n]
    return Coded(name, encoding.format, arrays["codes"].view(np.uint8), scales)


def _decode_nvfp4(
    encoding: Encoding, name: str, arrays: Mapping[str, np.ndarray], n: int, k: int
) -> Coded:
    gain = arrays["gain"].astype(np.float32)
    if encoding.method == "compressed-tensors" and gain != 0:
        gain = np.reciprocal(gain)
    gains = np.full((n, 1), gain, np.float32)
    scales = arrays["scales"].view(np.uint8)
    return Coded(name, encoding.format, _nibbles(arrays["codes"]), scales, gains=gains)


def _decode_int4(
    encoding: Encoding, name: str, arrays: Mapping[str, np.ndarray], n: int, k: int
) -> Coded:
    if encoding.method == "compressed-tensors":
        codes = _nibbles(arrays["codes"])
        scales = arrays["scales"]
        zeros = np.full(scales.shape, INT4_MIDDLE, np.uint8)
        if "zeros" in arrays:
            zeros = _nibbles(arrays["zeros"].T).T[:n]
    elif encoding.method == "awq":
        codes = _awq_nibbles(arrays["codes"]).T
        scales = arrays["scales"].T
        zeros = _awq_nibbles(arrays["zeros"]).T[:n]
    else:
        codes = _nibbles(arrays["codes"].T)
        scales = arrays["scales"].T
        words = arrays["zeros"].view(np.uint32)
        # The first format subtracts 1 from each nibble, borrows and all. Symmetric checkpoints are
        # published with either value under either name, so there the value decides.
        is_first_format = encoding.method == "gptq"
        if encoding.symmetric:
            is_first_format = words.flat[0] == (INT4_MIDDLE - 1) * _ONE_IN_EACH_NIBBLE
        if is_first_format:
            words = words + _ONE_IN_EACH_NIBBLE
        zeros = _nibbles(words).T[:n]
    if encoding.symmetric and np.any(zeros != INT4_MIDDLE):
        raise ModelError(
            f"{name.removesuffix('qweight')}qzeros holds zero points other than {INT4_MIDDLE}, "
            "but the config says sym."
        )
    return Coded(name, encoding.format, codes[:n, :k], scales, zeros)


def _nibbles(packed: np.ndarray) -> np.ndarray:
    """Each row's four-bit codes, from the lowest bits on."""
    pairs = np.ascontiguousarray(packed).view(np.uint8).astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def _awq_nibbles(words: np.ndarray) -> np.ndarray:
    return _nibbles(words).reshape(len(words), -1, 8)[..., _AWQ_PLACES].reshape(len(words), -1)


def _check_values(
    coded: Coded, stored: Mapping[str, Stored], arrays: Mapping[str, np.ndarray]
) -> None:
    kind = coded.format.kind
    if kind == "fp8" and np.isnan(coded.codes.view(jnp.float8_e4m3fn)).any():
        raise ModelError(f"{coded.name} is damaged: it holds NaN.")
    for role in arrays.keys() & {"scales", "gain"}:
        values = arrays[role].astype(np.float32)
        fault = None
        if not np.isfinite(values).all():
            fault = "a value that is not finite"
        elif kind != "int4" and (values < 0).any():  # AutoRound's int4 scales have either sign
            fault = "a negative value"
        elif not values.any() and _has_weights(coded):
            fault = "nothing but zeros"
        if fault:
            raise ModelError(f"{stored[role].name} is damaged: it holds {fault}.")


def _has_weights(coded: Coded) -> bool:
    """A dead expert has none, and may rightly have scales of zero. Its zeros have either sign."""
    magnitude_bits = {"fp8": 0x7F, "nvfp4": 0x07, "int4": 0x0F}[coded.format.kind]
    return bool(np.ptp(coded.codes & magnitude_bits) > 0)


def _sorted_by_group(coded: Coded, encoding: Encoding, name: str, groups: np.ndarray) -> Coded:
    """With activation order a group's inputs are scattered. Sorting brings them together."""
    inputs = len(groups)
    size = encoding.format.group or inputs
    consecutive = np.arange(inputs) // size
    if not encoding.ordered:
        if not np.array_equal(groups, consecutive):
            raise ModelError(f"{name} is out of order, but the config sets no activation order.")
        return coded
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if inputs % size or not np.array_equal(groups[order], consecutive):
        raise ModelError(f"{name} does not put {size} inputs in each of its groups.")
    return coded._replace(codes=coded.codes.take(order, axis=1), order=order)
