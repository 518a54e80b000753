"""The files of a folder, or of a repository on the hub, which are fetched when first needed."""

import glob
import json
import os
import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.utils import tqdm

from jaxmm.errors import ModelError, SettingsError, first_line

_INDEX = "model.safetensors.index.json"
_WHOLE = "model.safetensors"
_SHARDS = "model*-of-*.safetensors"


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


class Files:
    def __init__(
        self, name: str | os.PathLike[str], revision: str | None, first: list[str]
    ) -> None:
        """`first` has the patterns of the files to fetch at once."""
        self.name = os.fspath(name)
        self.path = Path(name).expanduser()
        self.on_hub = not self.path.is_dir()
        if self.on_hub:
            if self.path.exists() or self.name.startswith(("/", ".", "~")):
                raise ModelError(f"{self.name} is not a folder.")
            self.path = self._download(first, revision)
        elif revision not in (None, "main"):
            raise SettingsError(f"--revision is for a model on the hub, and {name} is a folder.")

    def has(self, *patterns: str) -> bool:
        """Among those that have been fetched."""
        return any(file.is_file() for pattern in patterns for file in self.path.glob(pattern))

    def names(self, patterns: list[str]) -> list[str]:
        """Likewise, as paths within the folder."""
        files = (file for pattern in patterns for file in self.path.glob(pattern))
        return [file.relative_to(self.path).as_posix() for file in files if file.is_file()]

    def read(self, file: str) -> dict[str, Any]:
        """A JSON file's object, which is empty if there is no such file."""
        content = self.read_value(file)
        if not isinstance(content, dict):
            raise ModelError(f"{file} of {self.name} does not hold a JSON object.")
        return content

    def read_value(self, file: str) -> Any:
        try:
            return json.loads((self.path / file).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {file} of {self.name}: {error}") from error

    def fetch(self, patterns: list[str], large: bool = False) -> None:
        """Large files get a progress bar, unless they are here already."""
        if self.on_hub:
            shows_bar = large and not all(map(self.has, patterns))
            # A snapshot's folder is named after its commit, so all files come from one version.
            self._download(patterns, self.path.name, shows_bar)

    def fetch_weights(self) -> None:
        self.fetch([_INDEX, _WHOLE], large=not self.has(_INDEX, _WHOLE))
        if self._indexed() and self._is_index_current():
            self.fetch([glob.escape(name) for name in self._indexed()], large=True)
        if not self.has(_WHOLE, *map(glob.escape, self._indexed())):
            self.fetch([_SHARDS], large=True)

    def has_weights(self) -> bool:
        """Without fetching them. Where the hub cannot be reached, only those at hand count."""
        names = [file.name for file in self.path.iterdir()]
        if self.on_hub:
            with suppress(Exception):  # the hub's errors share no base class
                names += list_repo_files(self.name, revision=self.path.name)
        return any(fnmatch(name, each) for name in names for each in (_INDEX, _WHOLE, _SHARDS))

    def weight_files(self) -> list[Path]:
        """Among those that have been fetched. Empty if there is none at all."""
        indexed = [self.path / name for name in self._indexed()]
        missing = [file for file in indexed if not file.is_file()]
        if self._is_index_current() and len(missing) < len(indexed):
            if missing:
                raise ModelError(f"{self.name} has no {missing[0].name}, which its index names.")
            return indexed
        if self.has(_WHOLE):
            return [self.path / _WHOLE]
        shards = sorted(self.path.glob(_SHARDS))
        if len({re.sub(r"\d+-of-", "", shard.name) for shard in shards}) > 1:
            raise ModelError(f"{self.name} has shards of several saves, and no index for one.")
        return shards

    def _indexed(self) -> list[str]:
        return sorted(set(self.read(_INDEX).get("weight_map", {}).values()))

    def _is_index_current(self) -> bool:
        """Saving as one file may leave an older index behind. transformers prefers that file."""
        return _WHOLE in self._indexed() or not self.has(_WHOLE)

    def _download(self, patterns: list[str], revision: str | None, shows_bar: bool = False) -> Path:
        bar = None if shows_bar else _NoBar
        try:
            return Path(
                snapshot_download(
                    self.name, revision=revision, allow_patterns=patterns, tqdm_class=bar
                )
            )
        except Exception as error:  # the hub's errors share no base class
            at = f" at revision {revision}" if revision else ""
            raise ModelError(
                f"{self.name} is not a folder, and fetching it from the Hugging Face hub{at} "
                f"failed: {first_line(error)}"
            ) from error
