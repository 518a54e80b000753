"""The precision of a model's matrices and KV cache, from its config and the settings."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxmm.errors import ModelError, SettingsError
from jaxmm.model_files.folder import MANIFEST, MODELOPT_CONFIG, ModelFolder
from jaxmm.models.schemes.compressed_tensors import read_compressed_tensors
from jaxmm.models.schemes.fp8 import read_fp8
from jaxmm.models.schemes.int4 import read_awq, read_gptq
from jaxmm.models.schemes.modelopt import read_modelopt
from jaxmm.models.schemes.scheme import Scheme, refuse
from jaxmm.ops.kernel import WeightFormat
from jaxmm.options.settings import QUANTIZATIONS, Settings

# What --quantization makes of a plain checkpoint. Converted checkpoints hold these formats.
ON_LOAD = {
    "fp8": WeightFormat("fp8", 0, fp8_inputs=True),
    "int4": WeightFormat("int4", 64),
}
_READERS: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "modelopt": read_modelopt,
}


class Precision(NamedTuple):
    scheme: Scheme | None = None  # how the checkpoint is quantised
    on_load: str | None = None  # or else what jaxmm quantises it to
    fp8_kv: bool = False

    def format_of(self, tensor_names: Sequence[str]) -> WeightFormat | None:
        """Of a matrix made from these tensors. None unless they are all quantised alike."""
        if self.scheme is None:
            return ON_LOAD[self.on_load] if self.on_load else None
        encodings = [self.scheme.encoding(name) for name in tensor_names]
        first = encodings[0]
        return first.format if first and len(set(encodings)) == 1 else None

    def is_ordered(self, tensor_name: str) -> bool:
        encoding = self.scheme.encoding(tensor_name) if self.scheme else None
        return encoding is not None and encoding.ordered

    def check_name(self, given: str | None, weight_kinds: Sequence[str], model: str) -> None:
        """--quantization must name what the model turned out to be."""
        method = self.scheme.method if self.scheme else None
        if given is None or QUANTIZATIONS[given] in (method, *weight_kinds):
            return
        if not weight_kinds:
            stored = "not quantised" if method is None else f"{method} with no quantised weights"
            advice = " --quantization fp8 or int4 quantises it as it loads." if not method else ""
            raise SettingsError(f"--quantization is {given}, but {model} is {stored}.{advice}")
        stored = " and ".join(weight_kinds) + (f" ({method})" if method else "")
        raise SettingsError(
            f"--quantization is {given}, but {model} is stored as {stored}. Leave the flag out."
        )


def read_precision(folder: ModelFolder, settings: Settings) -> Precision:
    scheme = _read_scheme(folder)
    on_load = converted_as(folder)
    if scheme is None and on_load is None and settings.quantization in ON_LOAD:
        on_load = settings.quantization
    return Precision(scheme, on_load, fp8_kv=settings.kv_cache_dtype != "auto")


def converted_as(folder: ModelFolder) -> str | None:
    """The --quantization with which `jaxmm convert` wrote the folder."""
    kind = folder.read(MANIFEST).get("quantization")
    if kind not in (None, *ON_LOAD):
        raise ModelError(f"{folder.name} was converted to {kind!r:.40}. Upgrade jaxmm.")
    return kind


def _read_scheme(folder: ModelFolder) -> Scheme | None:
    config = folder.read("config.json")
    sections = [section for section in (config, *config.values()) if isinstance(section, dict)]
    found = [
        s[key]
        for s in sections
        for key in ("quantization_config", "compression_config")
        if s.get(key)
    ]
    try:
        method = found[0].get("quant_method") if found else None
        # ModelOpt's own file is the fuller of its two, and older versions wrote no other.
        modelopt = folder.read(MODELOPT_CONFIG)
        if modelopt and method in (None, "modelopt"):
            return read_modelopt(modelopt["quantization"])
        if not found:
            return None
        if method is None:
            is_mlx = "quantization" in config
            refuse("MLX" if is_mlx else "a quantization_config that has no quant_method")
        if method not in _READERS:
            refuse(f"the method {method!r:.40}")
        return _READERS[method](found[0])
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise ModelError(
            f"The quantization config of {folder.name} is not valid: {error!r:.200}"
        ) from error
