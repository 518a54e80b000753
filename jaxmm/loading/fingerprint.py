"""A digest of a model's weights, which changes when they are trained again and not when copied."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxmm.common.cache import DiskCache
from jaxmm.errors import ModelError
from jaxmm.model_files.folder import ModelFolder


def fingerprint(folder: ModelFolder) -> str | None:
    """Of the weights and any adapter. None if they have not been fetched."""
    files = folder.all_weights_at_hand()
    try:
        with ThreadPoolExecutor() as threads:
            digests = b"".join(threads.map(_digest, files))
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return hashlib.sha256(digests).hexdigest()[:24] if files else None


def _digest(file: Path) -> bytes:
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
