"""Checks OpenAI-style messages, and parts their images from their text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxmm.errors import RequestError

type Messages = Sequence[Mapping[str, Any]]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_IMAGE_KEYS = ("url", "detail", "max_image_tokens", "max_dynamic_patch")


class ImagePart(NamedTuple):
    where: str  # its place in the request, for errors
    source: Any
    detail: str | None = None
    max_image_tokens: int | None = None
    max_dynamic_patch: int | None = None


class Conversation(NamedTuple):
    turns: list[dict[str, Any]]  # as chat templates take them: each content is a list of parts
    images: list[ImagePart]


def parse_messages(messages: Any) -> Conversation:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    turns = []
    images: list[ImagePart] = []
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or role not in _ROLES:
            raise RequestError(f"{where} must be an object whose role is {', '.join(_ROLES)}.")
        content = message.get("content")
        if content == [] or (content is None and role == "assistant"):
            content = ""
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        if not isinstance(content, list | tuple):
            raise RequestError(f"{where}.content must be a string or a list of parts.")
        parts = [_part(part, f"{where}.content[{i}]", images) for i, part in enumerate(content)]
        turns.append({"role": _ROLES[role], "content": parts})
    return Conversation(turns, images)


def _part(part: Any, where: str, images: list[ImagePart]) -> dict[str, str]:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text":
        if not isinstance(text := part.get("text"), str):
            raise RequestError(f"{where}.text must be a string.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(f"{where}.text holds half of a surrogate pair.") from None
        return {"type": "text", "text": text}
    if kind in ("image_url", "image"):
        images.append(_image(part.get(kind), where))
        return {"type": "image"}
    raise RequestError(f"{where} has type {kind!r:.40}; jaxmm takes text and image_url parts.")


def _image(value: Any, where: str) -> ImagePart:
    given = value if isinstance(value, Mapping) else {"url": value}
    if given.get("url") is None:
        raise RequestError(f"{where} has no image.")
    if unknown := [key for key in given if key not in _IMAGE_KEYS]:
        raise RequestError(f"{where} sets {unknown[0]!r:.40}; it may set {', '.join(_IMAGE_KEYS)}.")
    if given.get("detail") not in (None, "auto", "low", "high"):
        raise RequestError(f"{where}: detail is auto, low or high, not {given['detail']!r:.40}.")
    return ImagePart(where, *(given.get(key) for key in _IMAGE_KEYS))
