"""Checks OpenAI-style messages, and separates their media from their text."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from jaxmm.chat.history import parse_calls
from jaxmm.chat.ordering import Message, Turn, with_results_in_order
from jaxmm.errors import RequestError
from jaxmm.media.kinds import KINDS, KINDS_BY_PART_TYPE
from jaxmm.media.parts import IMAGE, VIDEO, MediaPart
from jaxmm.params import RawPrompt

type Messages = Sequence[Mapping[str, Any]]
type Part = dict[str, str]  # text, or the place of an image, a video or audio

THINKING = "thinking"  # the type of a part that is a thought, and its key

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_MAX_MESSAGES = 10_000
_MAX_PARTS = 50_000  # and tool calls, in all the messages


class Conversation[Media](NamedTuple):
    turns: list[Turn]
    media: list[Media]  # each a `MediaPart`, or later an `OpenedPart`
    raw: RawPrompt | None = None  # in place of turns

    def with_media[Other](self, media: list[Other]) -> "Conversation[Other]":
        return Conversation(self.turns, media, self.raw)


class Placed(dict[str, Any]):
    """A message or a part that jaxmm made. An error names it by its place in what was sent."""

    def __init__(self, where: str, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self.where = where


def with_places(messages: Messages) -> list[tuple[str, Any]]:
    """An index counts only the messages that are as the caller sent them."""
    indices = count()
    return [
        (each.where if isinstance(each, Placed) else f"messages[{next(indices)}]", each)
        for each in messages
    ]


def parse_prompt(prompt: Any) -> Conversation[MediaPart]:
    if isinstance(prompt, RawPrompt):
        return _raw(prompt)
    if not isinstance(prompt, list | tuple) or not prompt:
        raise RequestError("messages must be a list of at least one message.")
    if len(prompt) > _MAX_MESSAGES:
        raise RequestError(f"There are {len(prompt):,} messages; the limit is {_MAX_MESSAGES:,}.")
    parts = sum(map(_count_parts, prompt))
    if parts > _MAX_PARTS:
        raise RequestError(
            f"The messages have {parts:,} parts and tool calls; the limit is {_MAX_PARTS:,}."
        )
    checked = [_message(message, where) for where, message in with_places(prompt)]
    messages = list(with_results_in_order(checked))
    media = [part for message in messages for part in message.media]
    return Conversation([message.turn for message in messages], media)


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def _count_parts(message: Any) -> int:
    if not isinstance(message, Mapping):
        return 0
    lists = (message.get("content"), message.get("tool_calls"))
    return sum(len(items) for items in lists if isinstance(items, list | tuple))


def _raw(prompt: RawPrompt) -> Conversation[MediaPart]:
    """Token ids are not looked at here, on the caller's thread, before their count is checked."""
    has_text = isinstance(prompt.text, str | list | tuple)
    if not has_text or not isinstance(prompt.images, list | tuple):
        raise RequestError("A raw prompt has text or a list of token ids, and a list of images.")
    if (prompt.images or prompt.videos) and not isinstance(prompt.text, str):
        raise RequestError("A prompt with images or videos must be text, not token ids.")
    if len(prompt.images) > _MAX_PARTS:
        raise RequestError(f"There are {len(prompt.images):,} images; the limit is {_MAX_PARTS:,}.")
    media = [
        KINDS[IMAGE].read({"type": IMAGE, IMAGE: image}, f"images[{index}]")
        for index, image in enumerate(prompt.images)
    ]
    for index, video in enumerate(prompt.videos):
        part = video if isinstance(video, Mapping) else {VIDEO: video}
        media.append(KINDS[VIDEO].read({**part, "type": VIDEO}, f"videos[{index}]"))
    return Conversation([], media, prompt)


def _message(message: Any, where: str) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where} must be an object whose role is {', '.join(_ROLES)}.")
    turn: Turn = {"role": _ROLES[role]}
    if role == "assistant" and message.get("tool_calls"):
        if not isinstance(message["tool_calls"], list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list.")
        turn["tool_calls"] = parse_calls(message["tool_calls"], f"{where}.tool_calls")
    extras = {
        "name": message.get("name"),
        "tool_call_id": message.get("tool_call_id"),
        "reasoning_content": message.get("reasoning") or message.get("reasoning_content"),
    }
    turn |= {key: value for key, value in extras.items() if isinstance(value, str)}

    parts = []
    media = []
    thoughts = []
    for index, part in enumerate(_content(message, where)):
        place = part.where if isinstance(part, Placed) else f"{where}.content[{index}]"
        type_name = part.get("type") if isinstance(part, Mapping) else None
        if type_name == "text" or (type_name == "refusal" and role == "assistant"):
            parts.append(text_part(_text(part, type_name, place)))
        elif type_name == THINKING and role == "assistant":
            thoughts.append(_text(part, type_name, place))
        elif type_name == THINKING and turn["role"] == "system":  # Mistral's shows how to think
            parts.append({"type": THINKING, THINKING: _text(part, type_name, place)})
        elif isinstance(type_name, str) and type_name in KINDS_BY_PART_TYPE:
            media.append(KINDS_BY_PART_TYPE[type_name].read(part, place))
            parts.append({"type": media[-1].kind})
        else:
            raise RequestError(
                f"{place} has type {type_name!r:.40}; jaxmm takes text, image_url, video_url, "
                "audio_url, input_audio and file parts. The assistant may also have thinking and "
                "refusal parts, and a system message thinking parts."
            )
    if thoughts:
        # Some clients send one thought both as a field and as a part.
        field = turn.get("reasoning_content")
        if field and field not in thoughts:
            thoughts.insert(0, field)
        turn["reasoning_content"] = "\n".join(thoughts)
    if not parts and "tool_calls" not in turn:
        parts = [text_part("")]
    turn["content"] = parts
    return Message(turn, media)


def _content(message: Mapping[str, Any], where: str) -> Sequence[Any]:
    """A message's parts, not yet checked."""
    content = message.get("content")
    if message["role"] == "assistant" and content in (None, ""):
        content = message.get("refusal") or ""
    if isinstance(content, str):
        return [text_part(content)] if content else []
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where}.content must be a string or a list of parts.")
    return content


def _text(part: Mapping[str, Any], key: str, where: str) -> str:
    text = part.get(key)
    if not isinstance(text, str):
        raise RequestError(f"{where}.{key} must be a string.")
    return text
