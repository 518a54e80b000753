"""The method `fp8`, in which Qwen publishes: a scale for each block, or for the whole tensor."""

import re
from collections.abc import Mapping
from typing import Any

from jaxmm.models.schemes.scheme import (
    Encoding,
    Scheme,
    any_of,
    fp8_blocks,
    is_head,
    listed,
    require_keys,
)
from jaxmm.ops.kernel import WeightFormat


def read_fp8(config: Mapping[str, Any]) -> Scheme:
    require_keys("fp8", config, fmt="e4m3", scale_fmt="float")
    if block := config.get("weight_block_size"):
        encoding = Encoding("fp8", fp8_blocks("fp8", block, fp8_inputs=True))
    else:
        encoding = Encoding("fp8", WeightFormat("fp8", 0, fp8_inputs=True), per_tensor=True)
    entries = listed(config, "ignored_layers", "modules_to_not_convert")
    # Whole parts of a name must match, or `mlp.gate` would catch `mlp.gate_proj`.
    skipped = re.compile(rf"(?:^|\.)(?:{any_of(map(_as_pattern, entries)).pattern})(?:\.|$)")

    def match(names: list[str]) -> Encoding | None:
        return None if is_head(names) or any(map(skipped.search, names)) else encoding

    return Scheme("fp8", match, static_inputs=config.get("activation_scheme") == "static")


def _as_pattern(entry: str) -> str:
    """transformers takes an entry as an expression, and most are plain names."""
    return re.escape(entry) if re.fullmatch(r"[\w.]+", entry) else entry
