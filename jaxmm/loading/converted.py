"""jaxmm's own checkpoints: its parameters, whole and already arranged, in Orbax's format.

A folder holds the model's configs and tokenizer, `jaxmm.json`, and `weights/000` onwards. Each of
those is an Orbax checkpoint of about a gigabyte, so that the host never holds more. A parameter
keeps the type that it was arranged in, so the folder serves any --dtype as its source does. A
quantised matrix is the parameters of a `QuantisedMatrix`, in the format that the copied configs or
else the manifest's "quantization" gives.

Users keep these folders. A change to any parameter's name or arrangement needs a new version, and a
migration in `read_converted`. Version 2 added the parameters `video-*` and `audio-*`, and the
manifest's list of "encoders". Version 1 reads as one whose only encoder is that of images.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from jaxmm.common.progress import progress
from jaxmm.common.units import GIB
from jaxmm.errors import ModelError, SettingsError, first_line
from jaxmm.model_files.folder import MANIFEST
from jaxmm.models.families import Blueprint

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)
_OPTIONAL = ("video-", "audio-")  # parameters that a setting can leave out
_PART_BYTES = GIB


def check_destination(out: Path) -> None:
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if out.exists() and not is_empty_folder:
        raise SettingsError(f"{out} exists already. Name a new or an empty folder.")


def write_converted(blueprint: Blueprint, arrays: Iterable[np.ndarray], out: Path) -> None:
    """`out` appears whole or not at all. What a killed run leaves beside it has no config.json."""
    out = out.resolve()
    unfinished = out.with_name(f".{out.name}.unfinished-{uuid4().hex[:8]}")
    try:
        unfinished.mkdir(parents=True)
        parts = []
        for index, part in enumerate(_in_parts(blueprint, arrays)):
            parts.append(_write_part(_part_path(unfinished, index), part))
        encoders = list(blueprint.encoders)
        manifest = {"format_version": FORMAT_VERSION, "encoders": encoders, "parts": parts}
        if blueprint.precision.on_load:
            manifest["quantization"] = blueprint.precision.on_load
        if blueprint.folder.adapter_name:
            manifest["adapter"] = blueprint.folder.adapter_name
        (unfinished / MANIFEST).write_text(json.dumps(manifest))
        # config.json comes last, so that an unfinished folder cannot be loaded.
        for name, content in blueprint.folder.small_files().items():
            (unfinished / name).parent.mkdir(exist_ok=True)
            (unfinished / name).write_bytes(content)
        for path in (*unfinished.rglob("*"), unfinished):
            _flush_to_disk(path)
        unfinished.rename(out)
    except (OSError, ValueError) as error:  # Orbax reports a full disk as the second
        raise SettingsError(f"Cannot write {out}: {first_line(error):.300}") from error
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def read_converted(blueprint: Blueprint) -> Iterator[np.ndarray]:
    """Checks the manifest now, and reads each part when the first of its parameters is wanted."""
    folder = blueprint.folder
    manifest = folder.read(MANIFEST)
    version = manifest.get("format_version")
    if version not in _READABLE_VERSIONS:
        raise ModelError(
            f"{folder.name} has format version {version!r:.20}, and this jaxmm reads up to "
            f"{FORMAT_VERSION}. Upgrade jaxmm, or convert the model again."
        )
    try:
        parts = [dict(part) for part in manifest["parts"]]
    except (KeyError, TypeError, ValueError):
        raise ModelError(f"{MANIFEST} of {folder.name} is damaged.") from None
    stored_shapes = {}
    part_index = {}
    for index, part in enumerate(parts):
        for name, shape in part.items():
            stored_shapes[name] = shape
            part_index[name] = index
    wanted_shapes = {}
    for name, weight in zip(blueprint.names, blueprint.weights, strict=True):
        wanted_shapes[name] = list(weight.shape)
    for name in wanted_shapes | stored_shapes:
        is_left_out = blueprint.settings.language_model_only and not name.startswith("decoder-")
        is_left_out |= blueprint.pooling is not None and name.startswith("decoder-head")
        if name not in wanted_shapes and (is_left_out or name.startswith(_OPTIONAL)):
            continue
        if wanted_shapes.get(name) != stored_shapes.get(name):
            raise ModelError(f"The weights of {folder.name} do not match its config at {name}.")
    folder.fetch_converted()

    def arrays() -> Iterator[np.ndarray]:
        held: dict[str, np.ndarray] = {}
        for name in blueprint.names:
            if name not in held:
                held = _read_part(_part_path(folder.path.resolve(), part_index[name]))
            yield held.pop(name)

    return arrays()


def _in_parts(blueprint: Blueprint, arrays: Iterable[np.ndarray]) -> Iterator[dict[str, Any]]:
    """Groups the parameters. Each part is emptied when the next is asked for, to free it."""
    part = {}
    size = 0
    with progress("Converting", sum(weight.size for weight in blueprint.weights)) as advance:
        for name, array in zip(blueprint.names, arrays, strict=True):
            part[name] = array
            size += array.nbytes
            if size >= _PART_BYTES or name == blueprint.names[-1]:
                yield part
                part.clear()
                size = 0
            advance(array.size)


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _part_path(folder: Path, index: int) -> Path:
    return folder / "weights" / f"{index:03}"


def _write_part(path: Path, part: dict[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    import orbax.checkpoint as orbax  # imported late, because it takes a second

    with orbax.Checkpointer(orbax.StandardCheckpointHandler()) as checkpointer:
        checkpointer.save(path, part)
    return {name: array.shape for name, array in part.items()}


def _read_part(path: Path) -> dict[str, np.ndarray]:
    import orbax.checkpoint as orbax

    try:
        with orbax.Checkpointer(orbax.PyTreeCheckpointHandler()) as checkpointer:
            return checkpointer.restore(path)
    except Exception as error:  # Orbax and TensorStore share no error class
        raise ModelError(f"{path} is damaged or cut short: {first_line(error):.300}") from error
