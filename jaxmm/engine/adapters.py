"""The LoRA adapters that an engine has in host memory, by name. Any thread may use them."""

import logging
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxmm.errors import ModelError, RequestError, SettingsError
from jaxmm.loading.unmerged import read_adapter
from jaxmm.model_files.files import Files
from jaxmm.model_files.folder import ADAPTER_CONFIG, adapter_weights, open_adapter, template_of
from jaxmm.models.families import Blueprint
from jaxmm.options.lora import LoRARequest, is_adapter_name
from jaxmm.scheduler.request import Adapter

logger = logging.getLogger("jaxmm")


class _Loaded(NamedTuple):
    adapter: Adapter
    origin: tuple[object, ...]  # changes whenever its files may have


class Adapters:
    """A request holds its `Adapter` itself, so unloading or replacing one does not disturb it."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._by_name: dict[str, _Loaded] = {}
        self._reading = threading.Lock()

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def get(self, name: str) -> Adapter | None:
        loaded = self._by_name.get(name)
        return loaded.adapter if loaded else None

    def load(self, name: str, path: str | os.PathLike[str]) -> Adapter:
        """It replaces any other of that name. Files that have not changed are not read again."""
        if self._blueprint.adapters is None:
            raise RequestError("A LoRA adapter needs an engine that has --enable-lora.")
        if not is_adapter_name(name):
            raise RequestError(f"An adapter's name is a short line of text, not {name!r:.40}.")
        with self._reading:
            known = self._by_name.get(name)
            if known and known.origin == (os.fspath(path),):
                return known.adapter
            files = open_adapter(path)
            origin = _origin(files)
            if not known or known.origin != origin:
                known = _Loaded(read_adapter(self._blueprint, name, files), origin)
                self._by_name[name] = known
                self._warn_of_its_template(name, files)
            return known.adapter

    def unload(self, name: str) -> bool:
        """False if there is no such adapter."""
        return self._by_name.pop(name, None) is not None

    def finder(self, given: Any, prompts: int) -> Callable[[], list[Adapter | None]] | None:
        """For a call's `lora_request`. The server passes an `Adapter` in its place."""
        if given is None:
            return None
        listed = list(given) if isinstance(given, list | tuple) else [given] * prompts
        is_valid = all(isinstance(each, LoRARequest | Adapter | None) for each in listed)
        if len(listed) != prompts or not is_valid:
            raise RequestError("lora_request is a LoRARequest, or a list with one for each prompt.")

        def find() -> list[Adapter | None]:
            found = {each: self._resolve(each) for each in dict.fromkeys(listed) if each}
            return [found.get(each) for each in listed]

        return find

    def _resolve(self, request: LoRARequest | Adapter) -> Adapter:
        if isinstance(request, Adapter):
            return request
        if request.lora_path:
            try:
                return self.load(request.lora_name, request.lora_path)
            except (ModelError, SettingsError) as error:
                raise RequestError(str(error)) from error
        if adapter := self.get(request.lora_name):
            return adapter
        known = ", ".join(self.names) or "none"
        raise RequestError(
            f"No adapter is named {request.lora_name!r:.80}. There are: {known:.400}."
        )

    def _warn_of_its_template(self, name: str, files: Files) -> None:
        files.fetch(["chat_template.*"])
        if template_of(files) not in (None, self._blueprint.folder.chat_template()):
            logger.warning(
                f"The adapter {name} has a chat template of its own, but all adapters share the "
                "engine's. If it needs its own, pass that as --chat-template, or use --adapter."
            )


def _origin(files: Files) -> tuple[object, ...]:
    """One from the hub is fetched only once."""
    if files.on_hub:
        return (files.name,)
    stats = [file.stat() for file in (files.path / ADAPTER_CONFIG, adapter_weights(files))]
    return tuple((each.st_dev, each.st_ino, each.st_size, each.st_ctime_ns) for each in stats)
