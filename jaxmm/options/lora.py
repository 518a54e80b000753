"""The ways to name a LoRA adapter: in --lora-modules, and in a call."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxmm.errors import SettingsError
from jaxmm.options.parsers import Parser

_MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class LoRARequest:
    """As in vLLM. With no path, it names one of `lora_modules`. The id is not needed."""

    lora_name: str
    lora_int_id: int | None = None
    lora_path: str | os.PathLike[str] = ""


type LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None  # for all prompts, or each


def is_adapter_name(name: Any) -> bool:
    return isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()


def _read_modules(name: str, given: Any) -> dict[str, str]:
    """From a mapping of names to paths, or from items like NAME=PATH or vLLM's JSON objects."""
    items = [given] if isinstance(given, str) else given
    try:
        pairs = list(given.items()) if isinstance(given, Mapping) else list(map(_pair, items))
        modules = {key: os.fspath(path) for key, path in pairs}
    except (ValueError, LookupError, TypeError, AttributeError):
        modules = {"": ""}
    if not all(is_adapter_name(key) and path for key, path in modules.items()):
        raise SettingsError(f"{name} is like NAME=PATH NAME=PATH, not {given!r:.80}.")
    if len(modules) < len(pairs):
        raise SettingsError(f"{name} gives one name to two adapters.")
    return modules


def _pair(item: str) -> tuple[str, str]:
    if item.startswith("{"):
        module = json.loads(item)
        return module["name"], module["path"]
    name, _, path = item.partition("=")
    return name, path


MODULES = Parser(list[str], _read_modules, "NAME=PATH")
