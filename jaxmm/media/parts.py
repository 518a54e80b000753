"""A message's part that holds media: as the request names it, and once its header is read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from jaxmm.errors import RequestError

IMAGE = "image"
VIDEO = "video"
AUDIO = "audio"
FILE = "file"  # a PDF, which becomes images
HINTS = ("type", "uuid", "cache_control")  # for other servers' caches; ours go by the content


class MediaPart(NamedTuple):
    where: str  # its place in the request, for errors
    source: object  # a URL, a path, bytes or a PIL image, or for a video also a list of those
    kind: str = IMAGE
    settings: Mapping[str, Any] = {}


class Opened:
    """Media of which only the header has been read, so that refusing them costs little."""

    pixels = 0  # of its stored images, which are decoded whole however small a model takes them


class OpenedPart[T: Opened](NamedTuple):
    part: MediaPart
    media: T


def has_frames(part: MediaPart) -> bool:
    """Whether it is a video that is given as a list of images."""
    return part.kind == VIDEO and isinstance(part.source, list)


def sources_of(part: MediaPart) -> list[Any]:
    source: Any = part.source
    return source if has_frames(part) else [source]


@contextmanager
def naming(part: MediaPart) -> Iterator[None]:
    """Puts the part's place in the request before the text of any `RequestError`."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{part.where}: {str(error).removesuffix('.')}.") from error.__cause__


def url_object(part: Mapping[str, Any]) -> dict[str, Any]:
    """What a part holds under its type's name. A source on its own stands for `{"url": ...}`."""
    value = part.get(part["type"])
    return dict(value) if isinstance(value, Mapping) else {"url": value}


def read_part(part: Mapping[str, Any], where: str, kind: str) -> MediaPart:
    """Any setting may stand in the part itself or beside its url. None is checked here."""
    given = url_object(part)
    source = given.pop("url", None)
    if source is None:
        raise RequestError(f"{where} has no {kind}.")
    settings = {key: each for key, each in part.items() if key not in (part["type"], *HINTS)}
    for key, setting in given.items():
        if settings.setdefault(key, setting) != setting:
            raise RequestError(f"{where} gives {key!r:.40} two values.")
    settings = {key: each for key, each in settings.items() if each is not None}
    return MediaPart(where, source, kind, settings)
