"""A PDF in a request. Its pages take its place, as images."""

from collections.abc import Mapping
from typing import Any

from jaxmm.errors import RequestError
from jaxmm.media.decoders import Decoders
from jaxmm.media.document import Pdf
from jaxmm.media.kinds.image import PART_SETTINGS, read_image
from jaxmm.media.parts import FILE, HINTS, MediaPart, url_object
from jaxmm.media.sources import as_url, bytes_or_path


def read_file(part: Mapping[str, Any], where: str) -> MediaPart:
    """Its pages take the settings that an image would."""
    given = url_object(part)
    given.pop("filename", None)
    if unknown := [key for key in part if key not in ("file", *HINTS, *PART_SETTINGS)]:
        raise RequestError(
            f"{where} sets {unknown[0]!r:.40}; a file takes {', '.join(PART_SETTINGS)}."
        )
    if given.pop("file_id", None):
        raise RequestError(f"{where} has a file_id, but jaxmm stores no files. Send file_data.")
    data = given.pop("file_data", None)
    link = given.pop("file_url", None)
    if data or link:
        given["url"] = as_url(data) if isinstance(data, str) else data or link
    if given.get("url") is None:
        raise RequestError(f"{where} has no file_data.")
    return read_image({**part, "file": given}, where)._replace(kind=FILE)


def open_file(part: MediaPart, decoders: Decoders) -> Pdf:
    return Pdf(bytes_or_path(part.source, "a file"), decoders)
