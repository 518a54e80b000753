"""The method `compressed-tensors`, whose groups of modules each have a format."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxmm.models.schemes.scheme import (
    Encoding,
    Scheme,
    any_of,
    checked_group,
    fp8_blocks,
    listed,
    refuse,
    require_keys,
)
from jaxmm.ops.kernel import WeightFormat

_METHOD = "compressed-tensors"
_PACKINGS = {"fp8": None, "int4": "pack-quantized", "nvfp4": "nvfp4-pack-quantized"}


class _Targets:
    """A list of exact names, `re:` patterns and classes."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._entries = set(entries)
        self._pattern = any_of(entry[3:] for entry in entries if entry.startswith("re:"))

    def closeness(self, names: list[str]) -> int:
        """0 if none matches. A name outranks a pattern, which outranks a class."""
        if self._entries.intersection(names):
            return 3
        if any(map(self._pattern.match, names)):
            return 2
        return 1 if "Linear" in self._entries else 0


def read_compressed_tensors(config: Mapping[str, Any]) -> Scheme:
    require_keys(_METHOD, config, transform_config={})
    require_keys(_METHOD, config.get("sparsity_config") or {}, format="dense")
    groups = list((config.get("config_groups") or {}).values())
    if groups and config.get("quantization_status") != "frozen":  # as older versions wrote it
        require_keys(_METHOD, config, quantization_status="compressed")
    ignored = _Targets(listed(config, "ignore"))
    encodings = [
        (
            _Targets(listed(group, "targets")),
            _encoding(group, group.get("format") or config.get("format")),
        )
        for group in groups
        if group.get("weights")
    ]

    def match(names: list[str]) -> Encoding | None:
        # An exact name does not cover a module's children, so neither does that of the experts.
        own_names = [name for name in names if not name.endswith(".experts")]
        if not encodings or ignored.closeness(own_names):
            return None
        targets, encoding = max(encodings, key=lambda pair: pair[0].closeness(names))
        return encoding if targets.closeness(names) else None

    inputs = [group.get("input_activations") for group in groups]
    static_inputs = any(each and each.get("dynamic") is not True for each in inputs)
    kv = config.get("kv_cache_scheme")
    if kv:
        require_keys(f"{_METHOD}' kv_cache_scheme", kv, type="float", num_bits=8)
    return Scheme(_METHOD, match, static_inputs, fp8_kv=bool(kv))


def _encoding(group: Mapping[str, Any], packing: str | None) -> Encoding:
    weights = group["weights"]
    number = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    is_grouped = strategy in ("group", "tensor_group")
    size = checked_group(_METHOD, weights["group_size"]) if is_grouped else 0
    symmetric = weights.get("symmetric", True)
    # A checkpoint that was made for 16-bit activations keeps them.
    fp8_inputs = bool(group.get("input_activations"))

    if number == "float8" and symmetric and strategy == "block":
        format = fp8_blocks(_METHOD, weights["block_structure"], fp8_inputs)
    elif number == "float8" and symmetric and strategy in ("tensor", "channel", "group"):
        format = WeightFormat("fp8", size, fp8_inputs=fp8_inputs)
    elif number == "int4" and strategy in ("channel", "group"):
        format = WeightFormat("int4", size)
    elif number == "float4" and symmetric and strategy == "tensor_group":
        format = WeightFormat("nvfp4", size)
    else:
        refuse(f"{_METHOD}' {number} weights, scaled by {strategy} (format {packing!r:.40})")
    is_readable = _PACKINGS[format.kind] in (None, packing) or packing == "mixed-precision"
    if not is_readable or packing == "mxfp8-quantized":
        refuse(f"{_METHOD}' format {packing!r:.40}")
    ordered = weights.get("actorder") in ("group", "dynamic", True) and format.kind == "int4"
    return Encoding("compressed-tensors", format, strategy == "tensor", symmetric, ordered)
