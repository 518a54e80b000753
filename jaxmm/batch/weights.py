"""Tells which weights answer a batch, so that a resumed one never mixes two models' answers."""

from collections.abc import Mapping
from typing import Any

from jaxmm.loading.fingerprint import fingerprint
from jaxmm.model_files.folder import ModelFolder, open_adapter
from jaxmm.options.settings import Settings


def weights_of(model: str, settings: Mapping[str, Any]) -> str | None:
    """None for dummy weights, and for those that have not been fetched."""
    if settings.get("load_format") == "dummy":
        return None
    folder = ModelFolder(model, revision=settings.get("revision"), adapter=settings.get("adapter"))
    modules = Settings(**settings).lora_modules or {}
    return fingerprint(folder, {name: open_adapter(path) for name, path in modules.items()})
