"""The tensors of safetensors files, known from their headers and read only when asked for."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxmm.errors import ModelError
from jaxmm.loading.coded import Coded, joined

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
QUANTISED = "quantised"  # the type of a matrix that `quantised.py` has gathered from its tensors
_NUMPY_TYPES: dict[str, Any] = {
    "BF16": jnp.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": jnp.float8_e4m3fn,
    "I32": np.int32,
    "I64": np.int64,
    "U8": np.uint8,
}
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


class Stored(NamedTuple):
    name: str  # as the file spells it
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray | Coded]

    def read_array(self) -> np.ndarray:
        array = self.read()
        assert not isinstance(array, Coded)
        return array


def stored_tensors(files: Iterable[Path]) -> Iterator[Stored]:
    """safetensors checks each file. Its NumPy reader has no FP8, so the bytes are read here."""
    for file in files:
        try:
            with safe_open(file, framework="numpy"), file.open("rb") as opened:
                header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
                data_start = opened.tell()
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{file} is damaged or cut short: {error}") from error
        header.pop("__metadata__", None)
        for name, entry in header.items():
            shape = tuple(entry["shape"])
            offset = data_start + entry["data_offsets"][0]
            read = partial(_read, file, name, offset, shape, entry["dtype"])
            yield Stored(name, shape, entry["dtype"], read)


def expert_pieces(name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors that hold a projection of a layer's experts, one expert each."""
    match = _FUSED_EXPERTS.fullmatch(name)
    if not match:
        return {}
    experts, outputs, inputs = shape
    projections = match[2].split("_")
    return {
        f"{match[1]}.{expert}.{projection}_proj.weight": (outputs // len(projections), inputs)
        for expert in range(experts)
        for projection in projections
    }


def transposed_experts(
    found: Mapping[str, Stored], wanted: Mapping[str, tuple[int, ...]]
) -> set[str]:
    """The names of the fused experts that are stored as `[experts, in, out]`.

    Only shapes tell. A square projection lies as its layer's other does, which cannot be square.
    """
    fused = {name: match[1] for name in found if (match := _FUSED_EXPERTS.fullmatch(name))}
    flipped = set()
    for name in fused.keys() & wanted.keys():
        experts, outputs, inputs = wanted[name]
        if found[name].shape == (experts, inputs, outputs):
            flipped.add(name)
    layers = {fused[name] for name in flipped if found[name].shape != wanted[name]}
    return {name for name in flipped if fused[name] in layers}


def unify_experts(found: dict[str, Stored], wanted: Mapping[str, tuple[int, ...]]) -> None:
    """Changes `found` so that each projection of a layer's experts is one `[experts, out, in]`.

    A checkpoint holds it so, or transposed, or as a tensor for each expert.
    """
    transposed = transposed_experts(found, wanted)
    for name, shape in wanted.items():
        piece_shapes = expert_pieces(name, shape)
        if piece_shapes and name in found:
            stored = found[name]
            if name in transposed and stored.dtype != QUANTISED:
                found[name] = stored._replace(shape=shape, read=partial(_transposed, stored))
        elif any(piece in found for piece in piece_shapes):
            pieces = _take_pieces(found, piece_shapes)
            found[name] = pieces[0]._replace(shape=shape, read=partial(_stacked, pieces, shape))


def _take_pieces(found: dict[str, Stored], shapes: Mapping[str, tuple[int, ...]]) -> list[Stored]:
    for name, shape in shapes.items():
        if name not in found or found[name].shape != shape:
            raise ModelError(f"The checkpoint has no {name} of shape {shape}.")
    first, *others = [found.pop(name) for name in shapes]
    for piece in others:
        if piece.dtype != first.dtype and not {piece.dtype, first.dtype} <= set(FLOAT_TYPES):
            raise ModelError(
                f"The checkpoint has {first.name} as {first.dtype} and {piece.name} as "
                f"{piece.dtype}, but a layer's experts must be alike."
            )
    return [first, *others]


def _transposed(stored: Stored) -> np.ndarray:
    return stored.read_array().swapaxes(1, 2)


def _stacked(pieces: list[Stored], shape: tuple[int, ...]) -> np.ndarray | Coded:
    def stack(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays).reshape(*shape[:2], -1)

    contents: list[Any] = [piece.read() for piece in pieces]
    if pieces[0].dtype == QUANTISED:
        return joined(contents, stack, stacked=shape[0])
    return stack(*contents)


def _read(file: Path, name: str, offset: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if dtype not in _NUMPY_TYPES:
        raise ModelError(f"{file} has {name} as {dtype}, which jaxmm does not read.")
    try:
        flat = np.fromfile(file, _NUMPY_TYPES[dtype], math.prod(shape), offset=offset)
        return flat.reshape(shape)
    except (OSError, ValueError) as error:
        raise ModelError(f"{file} is damaged or cut short: {error}") from error
