"""The methods `awq` and `gptq`."""

import re
from collections.abc import Mapping
from typing import Any

from jaxmm.models.schemes.scheme import (
    Encoding,
    Scheme,
    any_of,
    checked_group,
    is_head,
    listed,
    refuse,
    require_keys,
)
from jaxmm.ops.kernel import WeightFormat


def read_awq(config: Mapping[str, Any]) -> Scheme:
    require_keys("awq", config, bits=4, w_bit=4, zero_point=True)
    layout = config.get("version") or config.get("format") or "gemm"
    if layout.lower() != "gemm":
        refuse(f"awq's version {layout!r:.40}")
    group = checked_group("awq", config.get("group_size", config.get("q_group_size", 128)))
    encoding = Encoding("awq", WeightFormat("int4", group))
    skipped = _substrings(config)

    def match(names: list[str]) -> Encoding | None:
        return None if is_head(names) or any(map(skipped.search, names)) else encoding

    return Scheme("awq", match)


def read_gptq(config: Mapping[str, Any]) -> Scheme:
    usual = _gptq_encoding(config)
    skipped = _substrings(config)
    rules = _gptq_rules(config)
    only = [name for step in config.get("modules_in_block_to_quantize") or () for name in step]

    def match(names: list[str]) -> Encoding | None:
        if any(map(skipped.search, names)):
            return None
        if is_head(names) and not config.get("lm_head"):
            return None
        if only and not any(name.endswith(tuple(only)) for name in names):
            return None
        for pattern, encoding in rules:
            if any(map(pattern.match, names)):
                return encoding
        return usual

    return Scheme("gptq", match)


def _gptq_rules(config: Mapping[str, Any]) -> list[tuple[re.Pattern[str], Encoding | None]]:
    """In the order in which GPTQModel tries them: those that skip a module, then the others."""
    dynamic = config.get("dynamic") or {}
    rules = []
    for rule in sorted(dynamic, key=lambda rule: not rule.startswith("-:")):
        pattern = re.compile(rule.removeprefix("-:").removeprefix("+:"))
        encoding = None if rule.startswith("-:") else _gptq_encoding({**config, **dynamic[rule]})
        rules.append((pattern, encoding))
    return rules


def _gptq_encoding(config: Mapping[str, Any]) -> Encoding:
    require_keys("gptq", config, bits=4, pack_dtype="int32", is_marlin_format=False, rotation=None)
    layout: Any = config.get("checkpoint_format") or config.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2"):
        refuse(f"gptq's format {layout!r:.40}")
    group = checked_group("gptq", config.get("group_size", 128))
    format = WeightFormat("int4", group)
    ordered = bool(group and config.get("desc_act") and not config.get("static_groups"))
    return Encoding(layout, format, symmetric=config.get("sym", True), ordered=ordered)


def _substrings(config: Mapping[str, Any]) -> re.Pattern[str]:
    """A module is left alone if its name holds any of these."""
    return any_of(map(re.escape, listed(config, "modules_to_not_convert")))
