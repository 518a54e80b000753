"""A digest of a model's weights, which changes when they are trained again and not when copied."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxmm.common.cache import DiskCache
from jaxmm.errors import ModelError
from jaxmm.model_files.files import Files
from jaxmm.model_files.folder import ADAPTER_CONFIG, ModelFolder, adapter_weights


def fingerprint(folder: ModelFolder, unmerged: Mapping[str, Files] = {}) -> str | None:
    """Of the weights and any adapters by name. None if they have not been fetched."""
    files = folder.all_weights_at_hand()
    names = sorted(unmerged)
    for name in names if files else ():
        files += [unmerged[name].path / ADAPTER_CONFIG, adapter_weights(unmerged[name])]
    try:
        with ThreadPoolExecutor() as threads:
            digests = b"".join(threads.map(file_digest, files))
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return hashlib.sha256(digests + "\n".join(names).encode()).hexdigest()[:24] if files else None


def file_digest(file: Path) -> bytes:
    """Every byte counts, as training may change one row. It is kept while the file is untouched."""
    status = file.stat()
    key = f"{file.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    cache = DiskCache("digests")
    digest = cache.read(key)
    if digest is None:
        with file.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").digest()
        cache.write(key, digest)
    return digest
