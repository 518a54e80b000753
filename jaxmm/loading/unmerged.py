"""Reads a LoRA adapter in PEFT's format as factors for the model's own layers, which stay apart.

A layer's weight is the checkpoint's matrices after fusing, reordering and padding. So the rows of
each up factor are moved as the weight's rows were, and the columns of each down factor likewise.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jaxmm.errors import ModelError
from jaxmm.loading.adapter import factor_pairs, lora_scale, refuse_variants
from jaxmm.loading.checkpoint import Reader, adapted_name, open_checkpoint, unmatched
from jaxmm.loading.fingerprint import file_digest
from jaxmm.model_files.files import Files
from jaxmm.model_files.folder import ADAPTER_CONFIG, MANIFEST, adapter_weights
from jaxmm.models.adapter_layout import matrices_of
from jaxmm.models.families import Blueprint
from jaxmm.models.layers import Linear
from jaxmm.models.matrix import source_of
from jaxmm.models.splits import padded_to
from jaxmm.models.weights import Tensor
from jaxmm.scheduler.request import Adapter

_ADVICE = "That cannot be served beside other adapters. Merge this one with --adapter."


class _Pair(NamedTuple):
    down: np.ndarray  # float32[rank, in]
    up: np.ndarray  # float32[out, rank], with the scale


def read_adapter(blueprint: Blueprint, name: str, files: Files) -> Adapter:
    layout = blueprint.adapters
    assert layout
    where = f"The adapter {name}"
    pairs = _pairs(blueprint, files, where)

    @cache
    def open_base() -> Reader:
        if blueprint.settings.load_format == "dummy" or blueprint.folder.read(MANIFEST):
            raise ModelError(f"{where} needs the tower's scales from the original checkpoint.")
        return open_checkpoint(blueprint)

    factors = {}
    for index, layer in enumerate(layout.layers):
        if any(matrix.name in pairs for matrix in matrices_of(layer.linear)):
            rank = layout.pools[layer.pool].rank
            down, up = _arranged(layer.linear, pairs, rank, open_base)
            factors[index] = _as_upload(layer.linear, down, up, blueprint)
            if not np.isfinite(factors[index].astype(np.float32)).all():
                raise ModelError(f"{where} has values that are not finite in {blueprint.dtype}.")
    config = json.dumps(files.read(ADAPTER_CONFIG), sort_keys=True).encode()
    digest = hashlib.sha256(file_digest(adapter_weights(files)) + config).digest()
    changes_encoders = any(not layout.layers[index].is_in_decoder for index in factors)
    return Adapter(name, digest, changes_encoders, factors)


def _pairs(blueprint: Blueprint, files: Files, where: str) -> dict[str, _Pair]:
    """By the names of the matrices that they change."""
    layout = blueprint.adapters
    assert layout
    config = files.read(ADAPTER_CONFIG)
    refuse_variants(config, files.name)
    stored_pairs, whole = factor_pairs(adapter_weights(files), where)
    if whole:
        raise ModelError(f"{where} replaces {min(whole)}. {_ADVICE}")
    if not stored_pairs:
        raise ModelError(f"{where} has no factors, so it would change nothing.")
    served = {matrix.name: matrix for each in layout.layers for matrix in matrices_of(each.linear)}
    pairs = {}
    for (module, _), stored in stored_pairs.items():
        name = adapted_name(blueprint, blueprint.tensors, f"{module}.weight")
        if name not in served:
            _refuse_unless_unused(blueprint, name, f"{where} changes {module}")
            continue
        down, up = (stored[side].read_array().astype(np.float32) for side in "AB")
        rank = len(down)
        outputs, inputs = served[name].shape
        if (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            raise ModelError(
                f"{where} has {module} of shape {len(up), *down.shape[1:]}, and the model of "
                f"{outputs, inputs}. It was trained on another model."
            )
        if rank > layout.rank:
            raise ModelError(
                f"{where} has a rank of {rank}, and --max-lora-rank is {layout.rank}. Raise that."
            )
        pairs[name] = _Pair(down, up * lora_scale(config, module, rank, where))
    if not pairs:
        raise ModelError(f"{where} changes only parts of the model that are not in use.")
    return pairs


def _refuse_unless_unused(blueprint: Blueprint, name: str, change: str) -> None:
    """A part that never runs, such as the tower under --language-model-only, needs no factors."""
    is_in_use = name in blueprint.tensors or name in blueprint.model.decoder.end_tensors
    if is_in_use or ".experts." in name:
        raise ModelError(f"{change}, which is not a plain linear layer. {_ADVICE}")
    _, unknown = unmatched(blueprint, [name])
    if unknown:
        raise ModelError(f"{change}, which the model does not have.")


def _arranged(
    linear: Linear, pairs: Mapping[str, _Pair], rank: int, open_base: Callable[[], Reader]
) -> _Pair:
    """Factors whose product has the layer's shape. Each matrix has a stretch of the rank."""
    *outputs, inputs = linear.weight.shape
    down = np.zeros((rank, matrices_of(linear)[0].shape[1]), np.float32)
    ups = []
    used = 0
    for matrix in matrices_of(linear):
        ups.append(np.zeros((matrix.shape[0], rank), np.float32))
        if pair := pairs.get(matrix.name):
            stretch = slice(used, used + len(pair.down))
            down[stretch], ups[-1][:, stretch] = pair
            used = stretch.stop
    if arrange_rows := source_of(linear.weight).arrange_rows:
        return _Pair(padded_to(down, (rank, inputs)), arrange_rows(*ups).reshape(*outputs, rank))
    rows, columns, gains = _origins(linear, open_base)
    up = np.concatenate([np.zeros((1, rank), np.float32), *ups])[rows] * gains[:, None]
    return _Pair(np.pad(down, ((0, 0), (1, 0)))[:, columns], up.reshape(*outputs, rank))


def _origins(linear: Linear, open_base: Callable[[], Reader]) -> tuple[np.ndarray, ...]:
    """Where each row and each column of a layer's weight comes from, and each row's gain.

    It arranges matrices that hold their own indices. They count from 1, and 0 is padding.
    """
    source = source_of(linear.weight)
    matrices = matrices_of(linear)
    first_rows = np.cumsum([1, *(matrix.shape[0] for matrix in matrices)])

    def arrange(of_matrix: Callable[[Tensor], Any], of_gain: Callable[[Tensor], Any]) -> np.ndarray:
        filled = [
            np.broadcast_to(
                np.float32((of_matrix if each in matrices else of_gain)(each)), each.shape
            )
            for each in source.tensors
        ]
        return source.arrange(*filled).reshape(-1, linear.weight.shape[-1])

    def row_numbers(matrix: Tensor) -> np.ndarray:
        return first_rows[matrices.index(matrix)] + np.arange(matrix.shape[0])[:, None]

    rows = arrange(row_numbers, lambda _: 1).max(axis=1)
    columns = arrange(lambda matrix: 1 + np.arange(matrix.shape[1]), lambda _: 1).max(axis=0)
    gains = np.ones(len(rows), np.float32)
    if len(matrices) < len(source.tensors):
        gains = arrange(lambda _: 1, open_base())[:, columns.argmax()]
    return rows.astype(int), columns.astype(int), gains


def _as_upload(
    linear: Linear, down: np.ndarray, up: np.ndarray, blueprint: Blueprint
) -> np.ndarray:
    """Each device's two factors in turn. One is divided as the weight is, and the other whole."""
    split = linear.weight.split if blueprint.devices > 1 else None
    parts = []
    for device in range(blueprint.devices):
        own_down, own_up = down, up
        if split and linear.row_parallel:
            own_down = split.part(down, device, blueprint.devices)
        elif split:
            own_up = split.part(up, device, blueprint.devices)
        parts += [own_down.ravel(), own_up.ravel()]
    with np.errstate(over="ignore"):  # the caller looks for that
        return np.concatenate(parts).astype(blueprint.dtype)
