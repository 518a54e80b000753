"""Finds which of a prompt's tokens are the caller's text, and which of those to drop.

A template may do anything with a text. So its tokens are those that change when it is replaced.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxmm.chat.messages import Conversation, text_part
from jaxmm.params import RawPrompt

_STAND_INS = "01"  # of which at least one differs from a text at each of its ends
MOST_TEXTS = 8  # as each takes two more renderings of the prompt


@dataclass(frozen=True)
class InstructedText(RawPrompt):
    """For an embedder with no template. Its text starts with the instruction."""

    instruction: str = ""


def with_each_text_replaced(conversation: Conversation) -> Iterator[list[Conversation]]:
    """For each of the longest texts but an instruction, a conversation for each stand-in."""
    if isinstance(raw := conversation.raw, InstructedText):
        prompts = [replace(raw, text=raw.instruction + text) for text in _STAND_INS]
        yield [conversation._replace(raw=prompt) for prompt in prompts]
    texts = [
        (len(part["text"]), turn_index, part_index)
        for turn_index, turn in enumerate(conversation.turns)
        for part_index, part in enumerate(turn["content"])
        if part["type"] == "text" and turn["role"] not in ("system", "developer")
    ]
    for _, turn_index, part_index in sorted(texts)[-MOST_TEXTS:]:
        yield [_with_text(conversation, turn_index, part_index, text) for text in _STAND_INS]


def differing(ids: Sequence[int], others: Sequence[Sequence[int]]) -> range:
    """The places in `ids` between the start and the end that it shares with all the others."""
    start = min(_shared(ids, other) for other in others)
    ending = min(_shared(ids[::-1], other[::-1]) for other in others)
    return range(start, len(ids) - ending)


def ends_to_drop(spans: Sequence[range], count: int) -> set[int] | None:
    """So many places, from the ends of the longest spans. None if one would have to go whole."""
    left = list(spans)
    dropped: set[int] = set()
    while len(dropped) < count:
        longest = max(left, key=len, default=range(0))
        if len(longest) < 2:
            return None
        dropped.add(longest[-1])
        left[left.index(longest)] = longest[:-1]
    return dropped


def _shared(ids: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(ids, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(ids), len(other)))


def _with_text(
    conversation: Conversation, turn_index: int, part_index: int, text: str
) -> Conversation:
    turns = list(conversation.turns)
    content = list(turns[turn_index]["content"])
    content[part_index] = text_part(text)
    turns[turn_index] = {**turns[turn_index], "content": content}
    return conversation._replace(turns=turns)
