"""Reads a checkpoint as the model's parameters, of which the host holds only a few at a time."""

import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmm.errors import ModelError
from jaxmm.loading import quantised
from jaxmm.loading.adapter import merge_adapter
from jaxmm.loading.coded import Coded, device_parts, joined, widened
from jaxmm.loading.converted import read_converted
from jaxmm.loading.dummy import dummy_matrix, dummy_part, dummy_tensor, is_large_matrix
from jaxmm.loading.rounding import quantise
from jaxmm.loading.stored import FLOAT_TYPES, QUANTISED, Stored, stored_tensors, unify_experts
from jaxmm.model_files.folder import ADAPTER_CONFIG, MANIFEST
from jaxmm.models.families import Blueprint
from jaxmm.models.schemes.precision import converted_as
from jaxmm.models.weights import Tensor, Weight

type Reader = Callable[[Tensor], np.ndarray | Coded]

logger = logging.getLogger("jaxmm")

_OLD_BUFFERS = ("*.rotary_emb.inv_freq", "*.position_ids")  # which transformers once saved
_READERS = 4
_ELEMENTS_AHEAD = 2**28  # half a GiB in 16 bits; a larger parameter is read alone


class OwnHeadError(ModelError):
    """The weights need another blueprint, which `untied` gives."""


class _Task(NamedTuple):
    """Makes one plain parameter, or all those of one quantised matrix."""

    weights: list[Weight]
    run: Callable[[], list[np.ndarray]]

    @property
    def elements(self) -> int:
        first = self.weights[0]
        return math.prod(first.source.matrix.shape) if first.source.matrix else first.size


def open_weights(blueprint: Blueprint, *, dummy: bool = False) -> Iterator[np.ndarray]:
    """Checks the checkpoint now. The iterator then reads each of the model's parameters in turn."""
    folder = blueprint.folder
    groups = _by_matrix(blueprint.weights)
    if dummy:
        make = partial(_dummy, dtype=blueprint.dtype, large_matrix=cache(dummy_matrix))
        return _run_ahead(_Task(each, partial(make, each)) for each in groups)
    if blueprint.precision.on_load != converted_as(folder):
        as_stored = replace(blueprint.settings, quantization=None, tensor_parallel_size=1)
        plain = open_weights(blueprint.variant(as_stored))
        pairs = zip(groups, plain, strict=True)
        return _run_ahead(_Task(each, partial(_quantised, each, array)) for each, array in pairs)
    if (folder.path / MANIFEST).exists():
        return read_converted(blueprint)
    read = open_checkpoint(blueprint)
    return _run_ahead(_Task(each, partial(_arranged, each, read)) for each in groups)


def open_checkpoint(blueprint: Blueprint) -> Reader:
    """Checks every name, shape and type from the headers, before any weight is loaded."""
    found = _find_tensors(blueprint, blueprint.folder.fetch_weights())
    if scheme := blueprint.precision.scheme:
        quantised.gather_quantised(found, blueprint.tensors, scheme)
    unify_experts(found, blueprint.tensors)

    where = f"The checkpoint of {blueprint.folder.name}"
    missing, extra = unmatched(blueprint, found)
    if missing:
        raise ModelError(f"{where} is missing {_first_few(missing)}.")
    _check_types(blueprint, found, where)
    if extra:
        names = _first_few([found[name].name for name in extra])
        raise ModelError(f"{where} holds {names}, which its config has no place for.")
    for name, expected in blueprint.tensors.items():
        stored = found[name]
        if stored.shape != expected:
            raise ModelError(
                f"{where} has {stored.name} of shape {stored.shape}; its config needs {expected}."
            )
    if _has_own_head(blueprint, found):
        raise OwnHeadError(f"{where} has an output layer of its own, but its config ties it.")
    return lambda tensor: found[tensor.name].read()


def with_own_head(blueprint: Blueprint) -> Blueprint:
    """The blueprint untied, if the weights at hand show an output layer that was trained apart."""
    folder = blueprint.folder
    if not blueprint.model.decoder.is_tied:
        return blueprint
    try:
        files = folder.weights_at_hand()
        has_own_head = files and _has_own_head(blueprint, _find_tensors(blueprint, files))
    except ModelError:  # a plan needs no weights, and loading them will name the fault
        return blueprint
    return untied(blueprint) if has_own_head else blueprint


def untied(blueprint: Blueprint) -> Blueprint:
    logger.warning(
        f"The config of {blueprint.folder.name} ties the output layer to the embedding, but their "
        "weights differ. They are kept apart."
    )
    return Blueprint(blueprint.folder.untied(), blueprint.settings)


def _find_tensors(blueprint: Blueprint, files: list[Path]) -> dict[str, Stored]:
    """By their canonical names, with any adapter merged."""
    folder = blueprint.folder
    model = blueprint.model
    head, embedding = model.decoder.end_tensors
    tensors = list(stored_tensors(files))
    found = {model.canonical_name(stored.name): stored for stored in tensors}
    if blueprint.pooling and embedding not in found:
        # sentence-transformers saves the model that lies inside the one with the output layer.
        inner = {model.canonical_name(f"model.{stored.name}"): stored for stored in tensors}
        found = inner if embedding in inner else found
    is_tied = model.decoder.is_tied or folder.was_tied
    either = found.get(embedding) or found.get(head)  # a tied pair may be stored under either name
    if is_tied and either:
        found = {head: either, embedding: either, **found}
    if folder.adapter:
        merge_adapter(found, folder, partial(adapted_name, blueprint, found))
        if is_tied and either and folder.read(ADAPTER_CONFIG).get("ensure_weight_tying"):
            trained = found[head] if found[embedding] is either else found[embedding]
            found |= {head: trained, embedding: trained}
    return found


def adapted_name(blueprint: Blueprint, found: Collection[str], name: str) -> str:
    """An adapter may have been trained on the whole model, its inner model, or its decoder."""
    canonical = blueprint.model.canonical_name(name)
    decoder = blueprint.model.decoder
    inside = decoder.end_tensors[1].removesuffix("embed_tokens.weight")
    in_decoder = inside + name.removeprefix("model.")
    in_inner = blueprint.model.canonical_name(f"model.{name}")
    return next((each for each in (canonical, in_decoder, in_inner) if each in found), canonical)


def _has_own_head(blueprint: Blueprint, found: dict[str, Stored]) -> bool:
    decoder = blueprint.model.decoder
    head, embedding = (found.get(name) for name in decoder.end_tensors)
    if blueprint.pooling:  # which reads the output layer by its own name, if at all
        return False
    if not decoder.is_tied or head is None or embedding is None or head is embedding:
        return False
    return not np.array_equal(head.read_array(), embedding.read_array())


def _check_types(blueprint: Blueprint, found: dict[str, Stored], where: str) -> None:
    """The plan was made from the config, so the tensors must be quantised as that says."""
    for weight in blueprint.weights:
        for tensor in weight.source.tensors:
            stored = found[tensor.name]
            if weight.source.matrix and stored.dtype != QUANTISED:
                raise ModelError(
                    f"{where} has {stored.name} as {stored.dtype}, but its quantization config "
                    "does not list that among the layers to leave alone."
                )
            if stored.dtype not in (*FLOAT_TYPES, QUANTISED):
                raise ModelError(
                    f"{where} has {stored.name} as {stored.dtype}, but its config does not say "
                    "how that is quantised."
                )


def unmatched(blueprint: Blueprint, names: Collection[str]) -> tuple[set[str], set[str]]:
    """The tensors that the model needs and does not find, and those that it has no use for."""
    decoder = blueprint.model.decoder
    unused = [*blueprint.model.unused_tensors, *_OLD_BUFFERS]
    if decoder.is_tied or blueprint.pooling:
        unused += decoder.end_tensors
    if blueprint.precision.scheme:
        unused += quantised.UNUSED
    missing = blueprint.tensors.keys() - names
    extra = set()
    for name in set(names) - blueprint.tensors.keys():
        if blueprint.settings.language_model_only and not name.startswith(decoder.prefixes):
            continue
        if not any(fnmatch(name, pattern) for pattern in unused):
            extra.add(name)
    return missing, extra


def _by_matrix(weights: list[Weight]) -> list[list[Weight]]:
    groups = []
    for source, same in groupby(weights, lambda weight: weight.source):
        parts = list(same)
        groups += [parts] if source.matrix else [[weight] for weight in parts]
    return groups


def _arranged(weights: list[Weight], read: Reader) -> list[np.ndarray]:
    source = weights[0].source
    stored: list[Any] = [read(tensor) for tensor in source.tensors]
    if source.matrix:
        parts = device_parts(joined(stored, source.arrange), source.matrix)
        return [parts[weight.part] for weight in weights]
    arrays = [widened(each) if isinstance(each, Coded) else each for each in stored]
    return [source.arrange(*arrays).reshape(weights[0].shape)]


def _quantised(weights: list[Weight], plain: np.ndarray) -> list[np.ndarray]:
    matrix = weights[0].source.matrix
    if matrix is None:
        return [plain]
    parts = quantise(plain, matrix)
    return [parts[weight.part] for weight in weights]


def _dummy(weights: list[Weight], dtype: Any, large_matrix: Any) -> list[np.ndarray]:
    """`large_matrix` gives the same array again for a shape that it has made before."""
    if weights[0].source.matrix:
        return [dummy_part(weight) for weight in weights]
    if is_large_matrix(weights[0]):  # arranging it would only copy it
        return [large_matrix(weights[0].shape, weights[0].dtype)]
    return _arranged(weights, partial(dummy_tensor, dtype))


def _run_ahead(tasks: Iterable[_Task]) -> Iterator[np.ndarray]:
    """Each parameter in turn. Threads make the next few meanwhile."""
    pending: deque[tuple[Future[list[np.ndarray]], int]] = deque()  # with each one's elements
    with ThreadPoolExecutor(_READERS, "jaxmm-read") as pool:
        for task in tasks:
            while pending and sum(size for _, size in pending) + task.elements > _ELEMENTS_AHEAD:
                yield from pending.popleft()[0].result()
            pending.append((pool.submit(task.run), task.elements))
        while pending:
            yield from pending.popleft()[0].result()


def _first_few(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more tensors"
