"""Keeps trials' outcomes on disk, under a key of everything that could change them."""

import hashlib
import json
import logging
import os
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from jaxmm.ops.backends import Choice
from jaxmm.pallas.kernel import Site, Tiles

logger = logging.getLogger("jaxmm")

_FORMAT_VERSION = 1
_PACKAGES = (
    "jaxmm",
    "jax",
    "jaxlib",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "triton",
    "jax-triton",
)


class Outcome(NamedTuple):
    seconds: float = 0.0  # the geometric mean over the site's cases
    temp_bytes: int = 0
    failure: str | None = None


def versions(packages: tuple[str, ...] = _PACKAGES) -> dict[str, str]:
    """Of those that are installed."""
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in packages}
    return {name: package.version for name, package in found.items() if package}


@cache
def _software() -> str:
    package = Path(__file__).parent.parent
    sources = [*package.glob("pallas/**/*.py"), *package.glob("ops/*.py"), package / "compat.py"]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(sources)))
    return f"{_FORMAT_VERSION} {versions()} {digest.hexdigest()}"


class Store:
    def __init__(self, card: str) -> None:
        base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxmm"
        self.folder, self._card = Path(os.environ.get("JAXMM_CACHE_DIR") or base) / "kernels", card

    def read(self, site: Site) -> dict[Choice, Outcome]:
        """Empty if there is no entry, or a damaged one."""
        try:
            return {
                Choice(entry["backend"], Tiles(**entry["tiles"])): Outcome(
                    float(entry["seconds"]), int(entry["temp_bytes"]), entry["failure"]
                )
                for entry in json.loads(self._path(site).read_bytes())["outcomes"]
            }
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    def write(self, site: Site, outcomes: dict[Choice, Outcome]) -> None:
        entries = [
            {"backend": choice.backend, "tiles": choice.tiles._asdict(), **outcome._asdict()}
            for choice, outcome in outcomes.items()
        ]
        about = {"format_version": _FORMAT_VERSION, "card": self._card, "site": site._asdict()}
        path = self._path(site)
        draft = path.with_suffix(f".{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps({**about, "outcomes": entries}, indent=1))
            draft.replace(path)
        except OSError as error:
            logger.warning("Kernel timings cannot be kept, so each start repeats them: %s", error)

    def _path(self, site: Site) -> Path:
        key = hashlib.sha256(f"{self._card} {site} {_software()}".encode()).hexdigest()
        return self.folder / f"{site.op}-{key[:24]}.json"
