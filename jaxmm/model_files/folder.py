"""A model's files: its own, under those of any adapter, and with any overrides of its config."""

import copy
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxmm.errors import ModelError, SettingsError
from jaxmm.model_files.files import Files
from jaxmm.model_files.overrides import overridden, sections
from jaxmm.options.settings import Settings

# Without PyTorch, transformers greets every import with a warning about models that we never use.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

MANIFEST = "jaxmm.json"  # which marks a converted checkpoint
MODELOPT_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
MODULES = "modules.json"  # sentence-transformers'
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_CONFIGS = [
    "config.json",
    MANIFEST,
    MODELOPT_CONFIG,
    "generation_config.json",
    "*processor_config.json",
    MODULES,
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "[0-9]_*/config.json",
]
_NAMED_TEMPLATES = "additional_chat_templates"
_TOKENIZER = ["tokenizer*", "vocab.json", "merges.txt", "*_tokens*.json", "chat_template.*"]
_TOKENIZER.append(f"{_NAMED_TEMPLATES}/*.jinja")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_OF_THE_WEIGHTS = (MANIFEST, MODELOPT_CONFIG)  # an adapter cannot stand in for these
_CONVERTED = ["weights/*"]


def require(what: str, config: Any, **implemented: Any) -> None:
    """Refuses an option that is set to anything but the one value that jaxmm implements."""
    for key, value in implemented.items():
        found = config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)
        if found is not None and found != value:
            raise ModelError(f"jaxmm does not implement {what} whose {key} is {found!r}.")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silences warnings about formats that transformers cannot load and jaxmm reads itself."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


class ModelFolder:
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = os.fspath(model)
        self._base = _open(model, revision)
        self.adapter = self._base if self._base.has(ADAPTER_CONFIG) else None
        if adapter is not None:
            self.adapter = self._given_adapter(adapter)
        self._config = self._base.read("config.json")
        # As in transformers, the hub's weights beside an adapter are taken to have it merged.
        is_merged = self.adapter is self._base and self._base.on_hub and self._base.has_weights()
        if is_merged or (self.adapter is self._base and not self._config):
            self._base = _base_of(self._base)
            self._config = self._base.read("config.json")
        elif self.adapter is self._base and not self._base.has_weights():
            with suppress(ModelError):  # its own config is enough to plan; loading will say more
                self._base = _base_of(self._base)
        if not self._config:
            raise ModelError(f"{self._base.name} has no config.json.")
        if self.adapter and self._base.has(MANIFEST):
            raise SettingsError(
                f"{self._base.name} has been converted. Give the adapter its original model."
            )
        if overrides:
            self._config = overridden(self._config, overrides)
        self.was_tied = False  # true if only jaxmm's `untied` has given the head its own weights

    @classmethod
    def for_settings(cls, model: str | os.PathLike[str], settings: Settings) -> "ModelFolder":
        revision, adapter = settings.revision, settings.adapter
        return cls(model, revision=revision, adapter=adapter, overrides=settings.hf_overrides)

    @property
    def path(self) -> Path:
        return self._base.path

    @property
    def is_remote(self) -> bool:
        """Whether its weights may have to be downloaded."""
        return self._base.on_hub

    @property
    def adapter_name(self) -> str | None:
        """Of the adapter that is merged as it loads, or was when it was converted."""
        return self.adapter.name if self.adapter else self.read(MANIFEST).get("adapter")

    def untied(self) -> "ModelFolder":
        """The same, but with an output layer that is not the embedding."""
        other = copy.copy(self)
        vars(other).pop("config", None)
        other._config = overridden(self._config, {"tie_word_embeddings": False})
        other.was_tied = True
        return other

    def read(self, file: str) -> dict[str, Any]:
        """A JSON file's object, which is empty if there is no such file."""
        if file == "config.json":
            return copy.deepcopy(self._config)
        return self._holder(file).read(file)

    def modules(self) -> Any:
        """The list of sentence-transformers' modules. It is empty if there is no such file."""
        return self._holder(MODULES).read_value(MODULES)

    @property
    def generation_config(self) -> dict[str, Any]:
        """With config.json's end tokens, if it has none of its own."""
        generation = self.read("generation_config.json")
        for section in sections(self._config):
            if generation.get("eos_token_id") is None and "eos_token_id" in section:
                generation["eos_token_id"] = section["eos_token_id"]
        return generation

    @cached_property
    def config(self) -> Any:
        """config.json as transformers reads it, with its defaults for the keys left out."""
        return self.parse(self.read("config.json"))

    def parse(self, config: Mapping[str, Any]) -> Any:
        """A config in transformers' spelling, as the class that transformers has for it."""
        from transformers import CONFIG_MAPPING

        try:
            with quiet_transformers():
                return CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
        except Exception as error:
            raise ModelError(f"config.json of {self.name} is not valid: {error}") from error

    @cached_property
    def image_settings(self) -> dict[str, Any]:
        """The image settings, from where newer or older versions of transformers save them."""
        nested = self.read("processor_config.json").get("image_processor")
        return nested or self.read("preprocessor_config.json")

    @cached_property
    def video_settings(self) -> dict[str, Any]:
        nested = self.read("processor_config.json").get("video_processor")
        return nested or self.read("video_preprocessor_config.json")

    @cached_property
    def audio_settings(self) -> dict[str, Any]:
        nested = self.read("processor_config.json").get("feature_extractor")
        return nested or self.read("preprocessor_config.json")

    def fetch_tokenizer(self) -> bool:
        """Fetches the tokenizer's files, and returns whether the model has a tokenizer."""
        for files in self._layers:
            files.fetch(_TOKENIZER)
        return self.tokenizer_files.has("tokenizer*")

    @property
    def tokenizer_files(self) -> Files:
        return self._holder(*_VOCABULARIES)

    def chat_template(self) -> str | None:
        for files in self._layers:
            if template := template_of(files):
                return template
        return None

    def named_template(self, name: str) -> str:
        file = f"{_NAMED_TEMPLATES}/{Path(name).name}.jinja"
        return read_template(self._holder(file).path / file)

    def weights_at_hand(self) -> list[Path]:
        return self._base.weight_files()

    def all_weights_at_hand(self) -> list[Path]:
        """A converted checkpoint's too, and any adapter's files. Empty until all are here."""
        converted = sorted(file for file in self.path.glob("weights/**/*") if file.is_file())
        files = converted if self._base.has(MANIFEST) else self.weights_at_hand()
        if not files or not self.adapter:
            return files
        if not self.adapter.has(ADAPTER_WEIGHTS):
            return []
        return [*files, self.adapter.path / ADAPTER_CONFIG, self.adapter.path / ADAPTER_WEIGHTS]

    @property
    def has_weights_beside_its_adapter(self) -> bool:
        return self.adapter is self._base and self._base.has_weights()

    def fetch_weights(self) -> list[Path]:
        self._base.fetch_weights()
        files = self._base.weight_files()
        if not files and self.adapter is self._base:
            _base_of(self._base)  # which says why it was not found
        if not files:
            raise ModelError(
                f"{self._base.name} has no model.safetensors. jaxmm reads weights from safetensors "
                "files; --load-format dummy runs without any."
            )
        return files

    def fetch_converted(self) -> None:
        self._base.fetch(_CONVERTED, large=True)

    def small_files(self) -> dict[str, bytes]:
        """The configs and the tokenizer, as they are in use. config.json comes last."""
        holders: dict[str, Files] = {}
        for files in reversed(self._layers):
            holders |= dict.fromkeys(files.names(_CONFIGS), files)
        holders |= dict.fromkeys(self.tokenizer_files.names(_TOKENIZER), self.tokenizer_files)
        contents = {
            name: (files.path / name).read_bytes()
            for name, files in holders.items()
            if name not in (MANIFEST, "config.json")
        }
        if self.adapter and (template := self.chat_template()):
            contents["chat_template.json"] = json.dumps({"chat_template": template}).encode()
        return {**contents, "config.json": json.dumps(self._config, indent=2).encode()}

    @property
    def _layers(self) -> list[Files]:
        """An adapter's files come first, as they are those that it was trained with."""
        if self.adapter and self.adapter is not self._base:
            return [self.adapter, self._base]
        return [self._base]

    def _holder(self, *files: str) -> Files:
        if self.adapter and files[0] not in _OF_THE_WEIGHTS and self.adapter.has(*files):
            return self.adapter
        return self._base

    def _given_adapter(self, name: str | os.PathLike[str]) -> Files:
        adapter = open_adapter(name)
        if self.adapter and self.adapter.path.resolve() != adapter.path.resolve():
            raise SettingsError(f"{self.name} has an adapter of its own, and only one is merged.")
        return self.adapter or adapter


def open_adapter(name: str | os.PathLike[str]) -> Files:
    adapter = _open(name, None)
    if not adapter.has(ADAPTER_CONFIG):
        raise ModelError(f"The adapter {adapter.name} has no {ADAPTER_CONFIG}.")
    return adapter


def adapter_weights(adapter: Files) -> Path:
    adapter.fetch([ADAPTER_WEIGHTS], large=True)
    if not adapter.has(ADAPTER_WEIGHTS):
        raise ModelError(
            f"{adapter.name} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}. Save the adapter as "
            "safetensors, or remove its config if it has been merged already."
        )
    return adapter.path / ADAPTER_WEIGHTS


def template_of(files: Files) -> str | None:
    """The processor's, which knows about images where the tokenizer's may not."""
    if files.has("chat_template.json"):
        return files.read("chat_template.json").get("chat_template")
    if files.has("chat_template.jinja"):
        return read_template(files.path / "chat_template.jinja")
    for file in ("processor_config.json", "tokenizer_config.json"):
        found = files.read(file).get("chat_template")
        if isinstance(found, list):  # several, each with a name
            found = {each["name"]: each["template"] for each in found}.get("default")
        if found:
            return found
    return None


def read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"Cannot read the chat template {path}: {error}") from error


def _open(name: str | os.PathLike[str], revision: str | None) -> Files:
    return Files(name, revision, [*_CONFIGS, ADAPTER_CONFIG])


def _base_of(adapter: Files) -> Files:
    config = adapter.read(ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    try:
        if not isinstance(name, str) or not name:
            raise ModelError("Its config names no base.")
        base = _open(name, config.get("revision"))
        return adapter if base.path.resolve() == adapter.path.resolve() else base
    except ModelError as error:
        raise ModelError(
            f"{adapter.name} is an adapter, whose base was not found. {str(error).rstrip('.')}. "
            f"Give the base as MODEL, with --adapter {adapter.name}."
        ) from error
