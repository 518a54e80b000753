"""Digests of the starts of a request's prompt, by which a later request is matched to it.

The body has not been validated. Whatever is not understood here is left for a replica to refuse.
"""

import hashlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from jaxmm_serving.protocols.billing_line import without_billing_line

_NOT_CONTENT = ("type", "cache_control")  # clients change these in a turn that they send again
_MEDIA_WORDS = ("image", "video", "audio", "file", "document")  # in the types of such parts
_SYSTEM_ROLES = ("system", "developer")
_BLOCK = 64  # characters or token ids of a raw prompt
_MOST_PREFIXES = 1024  # what follows them hardly tells two conversations apart
_KEPT_AT_EACH_END = 4
_MOST_SOUGHT = 10_000


class Prefixes(NamedTuple):
    sought: list[bytes]  # shortest first
    kept: list[bytes]  # those by which later requests should find this one


NO_PREFIXES = Prefixes([], [])


def prefixes_of(body: Any, key_number: str = "") -> Prefixes:
    """For a body of any protocol. Like the caches, they match only under one API key and salt."""
    if not isinstance(body, dict):
        return NO_PREFIXES
    parameters = body.get("parameters")  # LightLLM's
    salt = (parameters if isinstance(parameters, dict) else body).get("cache_salt")
    digest = _Digest([f"{key_number}:", salt])
    if conversation := body.get("messages") or body.get("input"):
        items = _as_list(conversation)
        digests = list(islice(_of_conversation(body, items, digest), _MOST_PREFIXES))
        return Prefixes(digests, digests[:_KEPT_AT_EACH_END] + digests[-_KEPT_AT_EACH_END:])
    # A raw prompt does not show where its system prompt ends, so only all of it is kept.
    prompt = body.get("prompt") or body.get("inputs")
    digests = list(islice(_of_raw_prompt(body, prompt, digest), _MOST_PREFIXES))
    return Prefixes(digests, digests[-1:])


def _of_conversation(body: dict[str, Any], items: list[Any], digest: "_Digest") -> Iterator[bytes]:
    """One after each image or file, one before each of the model's turns, and one at the end.

    None ends with the system prompt or an instruction, which unrelated conversations share.
    """
    system = {"role": "system", "content": body.get("instructions") or body.get("system")}
    has_begun = False
    for item in without_billing_line([system, *items]):
        fields = item if isinstance(item, dict) else {"content": item}
        if fields.get("role") in _SYSTEM_ROLES:
            if not has_begun:  # a later one is often a reminder, which the next turn leaves out
                digest.add(fields.get("content"))
            continue
        if has_begun and _is_from_the_model(fields):
            yield digest.value()
        has_begun = True
        for part in _as_list(fields.get("content") or fields):
            digest.add(part)
            if any(word in _type_of(part) for word in _MEDIA_WORDS):
                yield digest.value()
    if has_begun:
        yield digest.value()


def _of_raw_prompt(body: dict[str, Any], prompt: Any, digest: "_Digest") -> Iterator[bytes]:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]  # of several
    if not isinstance(prompt, str | list):
        return
    media = body.get("multimodal_params")
    if isinstance(media, dict) and media.get("images"):
        digest.add(_as_list(media["images"])[0])  # a later turn may add others
        yield digest.value()
    for block in range(len(prompt) // _BLOCK):
        digest.add(prompt[block * _BLOCK : (block + 1) * _BLOCK])
        yield digest.value()


class _Digest:
    """Of the strings and numbers in JSON values, so a text is the same alone or in a block."""

    def __init__(self, salt: Any) -> None:
        self._hash = hashlib.sha256()
        self.add(salt)

    def add(self, value: Any) -> None:
        unseen = [value]
        while unseen:
            value = unseen.pop()
            if isinstance(value, dict):
                unseen += [value[key] for key in sorted(value) if key not in _NOT_CONTENT]
            elif isinstance(value, list):
                unseen += reversed(value)
            elif value is not None:
                self._hash.update(str(value).encode(errors="surrogatepass"))

    def value(self) -> bytes:
        return self._hash.digest()


def _is_from_the_model(item: dict[str, Any]) -> bool:
    """In the Responses API, a thought and a call are items with no role."""
    return item.get("role") == "assistant" or _type_of(item).endswith(("reasoning", "_call"))


def _type_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    return kind if isinstance(kind, str) else ""


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
